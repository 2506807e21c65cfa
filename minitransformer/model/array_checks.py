"""Checks of tokens and caches, which JAX may be tracing. `checks` has those that need no JAX."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from minitransformer.model.checks import (
    check_fits_context,
    check_function,
    check_integer,
    check_token_array,
    checked_token_ids,
)
from minitransformer.model.config import Config

if TYPE_CHECKING:
    from minitransformer.model.cache import KVCache
    from minitransformer.model.transformer import Transformer


def is_traced(value: Any) -> bool:
    """Under jit, scan or vmap an array has a shape, but no value that Python could check."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def checked_tokens(tokens: Any, config: Config) -> Int[np.ndarray, "T"] | Int[Array, "T"]:
    """The ids as an array: NumPy's where possible, since JAX compiles for each new length."""
    ids: np.ndarray | Array
    if is_traced(tokens):
        ids = jnp.asarray(tokens)
        check_token_array(ids)
    else:
        ids = checked_token_ids(tokens, config.vocab_size)
    check_fits_context(len(ids), config.context_length)
    return ids


def checked_attention(attention: Any, layer: int) -> Callable[..., Array]:
    """A user's attention, for one layer. It is told `window` and `layer` only if it needs them."""
    check_function("attention", attention)
    parameters = signature(attention).parameters
    is_bound = isinstance(attention, partial) and "layer" in attention.keywords
    if "layer" in parameters and not is_bound:
        attention = partial(attention, layer=layer)
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())

    def checked(queries: Array, *others: Array, window: int | None) -> Array:
        if window and "window" not in parameters and not takes_any:
            raise ValueError("this model has windowed layers, so attention must take `window=None`")
        attended = attention(queries, *others, **({"window": window} if window else {}))
        # A result of the wrong shape could be reshaped later, with no error.
        if (found := getattr(attended, "shape", attended)) != queries.shape:
            raise ValueError(f"attention must give the queries' shape {queries.shape}, not {found}")
        return attended

    return checked


def check_cache(cache: "KVCache", model: "Transformer") -> None:
    """Every buffer is checked, because JAX would clamp or cast a wrong one without a word."""
    for name, buffers in (("keys", cache.keys), ("values", cache.values)):
        if len(buffers) != len(model.blocks):
            raise ValueError(
                f"this cache has {name} for {len(buffers)} layers, "
                f"but the model needs {len(model.blocks)}"
            )
    if all(keys is None for keys in cache.keys):
        raise ValueError("this cache has no keys")
    for layer, block in enumerate(model.blocks):
        kv = (
            block.cache_shapes(block.config, cache.capacity)
            if block.kind.keeps_kv
            else (None, None)
        )
        _check_array(f"keys[{layer}]", cache.keys[layer], kv[0])
        _check_array(f"values[{layer}]", cache.values[layer], kv[1])
        arrays = jax.tree.leaves(cache.states[layer : layer + 1])
        for array, shape in zip_longest(arrays, block.kind.state_shapes(block.config.width)):
            _check_array(
                f"states[{layer}]", array, shape and jax.ShapeDtypeStruct(shape, "float32")
            )
    if not is_traced(cache.length):
        check_integer("a cache's length", np.asarray(cache.length).tolist(), minimum=0)


def _check_array(name: str, array: Any, needed: Any) -> None:
    found, wanted = (None if a is None else (a.dtype, a.shape) for a in (array, needed))
    if found != wanted:
        said = [f"{each[0]} of shape {each[1]}" if each else "None" for each in (found, wanted)]
        raise ValueError(f"this cache's {name} is {said[0]}, but the model needs {said[1]}")
    if found and not isinstance(array, jax.core.Tracer | np.ndarray) and array.is_deleted():
        raise ValueError("this cache was consumed by donate=True: use the one that call returned")


def checked_shorter_length(cache: "KVCache", length: Any) -> Int[Array, ""]:
    """Traced code cannot raise. There, a bad length marks the cache as overflowed."""
    if is_traced([length, cache.length]):
        length = jnp.asarray(length)
        if length.ndim or length.dtype.kind not in "iu":
            raise ValueError(f"length must be one whole number, not {length.dtype}{length.shape}")
        is_valid = (length >= 0) & (length <= cache.length) & (cache.length <= cache.capacity)
        return jnp.where(is_valid, length.astype(jnp.int32), cache.capacity + 1)
    check_integer("length", np.asarray(length).tolist(), minimum=0)  # it may be a JAX scalar
    if int(length) > min(int(cache.length), cache.capacity):
        raise ValueError(f"a cache of {int(cache.length):,} tokens cannot be cut to {length}")
    return jnp.full_like(cache.length, np.int32(int(length)))
