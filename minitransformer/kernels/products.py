"""Matrix products, each in its plain form and in a CPU's, which is faster or bit-identical."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# A step with at most this many tokens is a decode, and is computed in whatever way is fastest.
# Every chunk of a prefill has more, and is computed in a way that does not depend on how many.
FEW_ROWS = 16
barrier = jax.lax.optimization_barrier  # keeps XLA from rewriting a form back into the slower one
Function = TypeVar("Function", bound=Callable[..., Any])


def product(formula: str, first: Array, second: Array) -> Array:
    """An einsum in full float32. Unless asked, GPUs and TPUs round its inputs to fewer bits."""
    return jnp.einsum(
        formula, first, second, precision="highest", preferred_element_type=jnp.float32
    )


def on_a_cpu(special: Callable[..., Any]) -> Callable[[Function], Function]:
    """The function below runs on accelerators, and `special`, which gives the same, on a CPU."""

    def choose(plain: Any) -> Any:
        return wraps(plain)(partial(jax.lax.platform_dependent, cpu=special, default=plain))

    return choose


def _project(x: Float[Array, "T I"], weight: Float[Array, "O I"]) -> Float[Array, "T O"]:
    """XLA's speed on a CPU depends greatly on how a product is written. Each form won by timing."""
    is_narrow = weight.dtype != jnp.float32
    if len(x) > FEW_ROWS or (len(x) > 1 and is_narrow):
        # With the weight stored [out, in], a CPU computes a row alike whatever comes with it.
        return product("TI,OI->TO", x, weight)
    if is_narrow:  # a product would first write out the whole weight in float32
        return (weight.astype(jnp.float32) * barrier(x.astype(jnp.float32))).sum(axis=-1)[None]
    if len(x) == 1 and len(weight) % 2 == 0:  # one thread would do a small matrix alone
        halves = weight.reshape(2, -1, weight.shape[1])
        return barrier(product("BOI,BI->BO", halves, jnp.tile(x, (2, 1)))).reshape(1, -1)
    # The weight is read as it lies if it comes first, and would be rearranged if it came second.
    return barrier(product("OI,TI->OT", weight, x)).T


@on_a_cpu(_project)
def project(x: Float[Array, "T I"], weight: Float[Array, "O I"]) -> Float[Array, "T O"]:
    """x @ weight.T, in float32."""
    return product("TI,OI->TO", x, weight)


@jax.jit
def _row_mean(x: Float[Array, "... T width"]) -> Float[Array, "... T 1"]:
    """Adds each row's second half to its first, again and again, which fixes the order.

    A sum or a matrix product would add in an order that depends on the number of rows, and on the
    processor.
    """
    if x.ndim == 1 or x.shape[-2] <= FEW_ROWS:
        return x.mean(axis=-1, keepdims=True)
    width = x.shape[-1]
    power_of_two = 2 ** (width - 1).bit_length()
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, max(power_of_two, 2) - width)])
    x = add(*jnp.split(x, 2, axis=-1))  # the terms may be products, such as squares
    while x.shape[-1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=-1))
    return x / width


@on_a_cpu(_row_mean)
def row_mean(x: Float[Array, "... T width"]) -> Float[Array, "... T 1"]:
    return x.mean(axis=-1, keepdims=True)


def add(first: Array, second: Array) -> Array:
    """first + second, where each is a product that must be rounded before they are added.

    XLA may fuse a multiply and an add into one rounding, and does in some programs but not in
    others.
    """
    return _rounded(first) + _rounded(second)


def inverse_root(x: Array) -> Array:
    """1 / √x. XLA's own `rsqrt` is an estimate, whose last bit depends on the instruction used."""
    return 1 / _rounded(jnp.sqrt(x))


def _rounded(x: Array) -> Array:
    """It changes no value, but XLA cannot merge what made `x` with what uses it."""
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def _computed_once(table: Float[Array, "T n"]) -> Float[Array, "T n"]:
    """XLA would work RoPE's sines out again for every head. It cannot fuse them past a product."""
    return product("TI,OI->TO", table, jnp.eye(table.shape[1]))


@on_a_cpu(_computed_once)
def computed_once(table: Float[Array, "T n"]) -> Float[Array, "T n"]:
    return table


def _padded_queries(array: Float[Array, "K G T n"]) -> Array:
    """XLA rounds a product of under 64 queries another way, so the answer would depend on T."""
    _, groups, rows, _ = array.shape
    extra_rows = max(math.ceil(64 / groups) - rows, 0) if rows > FEW_ROWS else 0
    return jnp.pad(array, ((0, 0), (0, 0), (0, extra_rows), (0, 0)))


def _match_scores(queries: Float[Array, "K G T H"], keys: Float[Array, "K S H"]) -> Array:
    heads, _, rows, _ = queries.shape
    if rows == 1:  # swapping the operands helps as in `_project`
        return jnp.moveaxis(barrier(product("KSH,KGTH->KSGT", keys, queries)), 1, 3)
    padded = _padded_queries(queries) if heads == 1 else queries  # with more, T changes no bit
    return product("KGTH,KSH->KGTS", padded, keys)[:, :, :rows]


@on_a_cpu(_match_scores)
def match_scores(
    queries: Float[Array, "K G T H"], keys: Float[Array, "K S H"]
) -> Float[Array, "K G T S"]:
    return product("KGTH,KSH->KGTS", queries, keys)


def _piece_scores(queries: Float[Array, "K N W G H"], keys: Float[Array, "K N S H"]) -> Array:
    if queries.shape[2] > 1:
        return product("KNWGH,KNSH->KNWGS", queries, keys)
    swapped = barrier(product("KNSH,KNWGH->KNSWG", keys, queries))
    return jnp.moveaxis(swapped, 2, 4)


@on_a_cpu(_piece_scores)
def piece_scores(
    queries: Float[Array, "K N W G H"], keys: Float[Array, "K N S H"]
) -> Float[Array, "K N W G S"]:
    return product("KNWGH,KNSH->KNWGS", queries, keys)


def _weighted_sum(weights: Float[Array, "K G T S"], values: Float[Array, "K S H"]) -> Array:
    """The values are padded too, to a multiple of 16 columns, which most already have."""
    rows, head_width = weights.shape[2], values.shape[-1]
    weights = _padded_queries(weights.astype(values.dtype))
    values = jnp.pad(values, ((0, 0), (0, 0), (0, -head_width % 16)))
    return product("KGTS,KSH->KGTH", weights, values)[:, :, :rows, :head_width]


@on_a_cpu(_weighted_sum)
def weighted_sum(
    weights: Float[Array, "K G T S"], values: Float[Array, "K S H"]
) -> Float[Array, "K G T H"]:
    return product("KGTS,KSH->KGTH", weights.astype(values.dtype), values)


def _add_to_rows(totals: Array, rows: Int[Array, "N"], parts: Array) -> Array:
    return totals.at[:, rows].add(parts, mode="drop")


@on_a_cpu(_add_to_rows)
def add_to_rows(
    totals: Float[Array, "K rows G H"], rows: Int[Array, "N"], parts: Float[Array, "K N G H"]
) -> Float[Array, "K rows G H"]:
    """Add each part to its row. A GPU would do `.at[].add` in a different order on each run."""
    is_its_own = jnp.arange(totals.shape[1])[:, None] == rows
    return totals + jnp.where(is_its_own[..., None, None], parts[:, None], 0).sum(axis=2)
