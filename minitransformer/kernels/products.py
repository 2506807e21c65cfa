"""Matrix products, in the forms that are fast and that keep a prefill bit-identical."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# A step with at most this many rows is a decode, and is computed in whatever way is fastest.
# Every chunk of a prefill has more, and is computed in a way that does not depend on how many.
FEW_ROWS = 16


def product(formula: str, first: Array, second: Array) -> Array:
    """An einsum in full float32. Unless asked, GPUs and TPUs round its inputs to fewer bits."""
    return jnp.einsum(
        formula, first, second, precision="highest", preferred_element_type=jnp.float32
    )


def project(x: Float[Array, "T I"], weight: Float[Array, "O I"]) -> Float[Array, "T O"]:
    """x @ weight.T, in float32."""
    if len(x) > FEW_ROWS:
        # With the weight stored [out, in], a CPU computes a row alike whatever comes with it.
        return product("TI,OI->TO", x, weight)
    # For few rows a CPU is far faster with the operands swapped. The barrier keeps XLA from
    # swapping them back to save the transpose.
    return jax.lax.optimization_barrier(product("OI,TI->OT", weight, x)).T


def row_mean(x: Float[Array, "... width"]) -> Float[Array, "... 1"]:
    """x.mean(-1), as a product with ones, because XLA's own adds in another order for few rows."""
    ones = jnp.ones((2, x.shape[-1]))  # two rows, or XLA turns the product back into a sum
    return product("...I,OI->...O", x, ones)[..., :1] / x.shape[-1]


def add(first: Array, second: Array) -> Array:
    """first + second, where each is a product that must be rounded before they are added.

    XLA may fuse a multiply and an add into one rounding, and does in some programs but not in
    others. The `where` changes no value, and keeps the two apart.
    """
    first, second = (jnp.where(jnp.isnan(term), jnp.nan, term) for term in (first, second))
    return first + second


def match_scores(
    queries: Float[Array, "K G T H"], keys: Float[Array, "K S H"]
) -> Float[Array, "K G T S"]:
    """queries @ keys.T. For a single query, swapping the operands helps as in `project`."""
    if queries.shape[2] > 1:
        return product("KGTH,KSH->KGTS", queries, keys)
    return jnp.moveaxis(
        jax.lax.optimization_barrier(product("KSH,KGTH->KSGT", keys, queries)), 1, 3
    )


def weighted_sum(
    weights: Float[Array, "K G T S"], values: Float[Array, "K S H"]
) -> Float[Array, "K G T H"]:
    """weights @ values.

    XLA rounds a small or ragged product another way, so the answer would depend on T. A prefill is
    therefore padded to 64 queries and a multiple of 16 columns, which most already have.
    """
    (_, groups, rows, _), head_width = weights.shape, values.shape[-1]
    extra_rows = max(math.ceil(64 / groups) - rows, 0) if rows > FEW_ROWS else 0
    weights = jnp.pad(weights.astype(values.dtype), ((0, 0), (0, 0), (0, extra_rows), (0, 0)))
    values = jnp.pad(values, ((0, 0), (0, 0), (0, -head_width % 16)))
    return product("KGTS,KSH->KGTH", weights, values)[:, :, :rows, :head_width]
