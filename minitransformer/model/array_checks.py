"""Checks of tokens and caches, which JAX may be tracing. `checks` has those that need no JAX."""

from collections.abc import Callable
from inspect import signature
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from minitransformer.model.checks import (
    check_function,
    check_integer,
    check_token_array,
    check_type,
    checked_token_ids,
)
from minitransformer.model.config import Config
from minitransformer.model.dtypes import vector_bytes

if TYPE_CHECKING:
    from minitransformer.model.cache import KVCache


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
    if len(ids) > config.context_length:
        raise ValueError(
            f"{len(ids):,} tokens do not fit the model's context of {config.context_length:,}"
        )
    return ids


def checked_attention(attention: Any) -> Callable[..., Array]:
    """The same function, watched: a result of the wrong shape could be reshaped without a word."""
    check_function("attention", attention)

    def checked(queries: Array, *others: Array, **window: int) -> Array:
        if window and not _takes_a_window(attention):
            raise ValueError("this model has windowed layers, so attention must take `window=None`")
        attended = attention(queries, *others, **window)
        if (found := getattr(attended, "shape", attended)) != queries.shape:
            raise ValueError(f"attention must give the queries' shape {queries.shape}, not {found}")
        return attended

    return checked


def _takes_a_window(attention: Callable[..., Array]) -> bool:
    parameters = signature(attention).parameters.values()
    return any(each.name == "window" or each.kind == each.VAR_KEYWORD for each in parameters)


def buffer_layout(
    config: Config, capacity: int, least: int = 1
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of one layer's keys, or of its values."""
    check_type("config", config, Config)
    check_integer("capacity", capacity, minimum=least)
    dtype = np.dtype(config.kv_dtype or config.dtype)
    slot = vector_bytes(config.head_width, dtype.name) // dtype.itemsize
    return (config.num_kv_heads, capacity, slot), dtype


def check_cache(cache: "KVCache", config: Config) -> None:
    """Every buffer is checked, because JAX would clamp or cast a wrong one without a word."""
    for name, buffers in (("keys", cache.keys), ("values", cache.values)):
        if len(buffers) != config.num_layers:
            raise ValueError(
                f"this cache has {name} for {len(buffers)} layers, "
                f"but the model needs {config.num_layers}"
            )
        needed = buffer_layout(config, cache.capacity, least=0)
        for layer, buffer in enumerate(buffers):
            if (buffer.shape, buffer.dtype) != needed:
                raise ValueError(
                    f"this cache's {name}[{layer}] is {buffer.dtype} of shape {buffer.shape}, "
                    f"but the model needs {needed[1]} of shape {needed[0]}"
                )
            if not isinstance(buffer, jax.core.Tracer | np.ndarray) and buffer.is_deleted():
                raise ValueError(
                    "this cache was consumed by donate=True: use the one that call returned"
                )
    if not is_traced(cache.length):
        check_integer("a cache's length", np.asarray(cache.length).tolist(), minimum=0)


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
