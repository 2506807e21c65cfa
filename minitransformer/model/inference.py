"""`prefill`, `decode` and `forward`: running new tokens on top of a `KVCache`.

All three check their arguments and call `extend`. `prefill` first cuts its tokens into chunks, and
pads those to a few sizes so that little is compiled.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial  # a `partial` that is a pytree, so compiled code can be given one
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.dense import dense_attention
from minitransformer.kernels.packing import unpacked
from minitransformer.kernels.tiled import without_unused
from minitransformer.kernels.tuning import Tuning, default_tuning
from minitransformer.model.array_checks import (
    check_cache,
    checked_attention,
    checked_tokens,
    is_traced,
)
from minitransformer.model.attention import Attention
from minitransformer.model.block import Step
from minitransformer.model.cache import KVCache
from minitransformer.model.checks import check_type
from minitransformer.model.flat import FlatModel
from minitransformer.model.transformer import Tokens, Transformer

Logits = Float[Array, "V"] | Float[Array, "T V"]


def prefill(
    model: Transformer,
    tokens: Tokens,
    cache: KVCache,
    *,
    donate: bool = False,
    all_logits: bool = False,
    attention: Attention | None = None,
    tuning: Tuning | None = None,
) -> tuple[Logits, KVCache]:
    """Append `tokens` at `cache.length`; return the last token's logits and the new cache.

    The cache passed in stays usable. With `donate=True` it is consumed, which saves a copy.
    Your own `attention` is called once per layer, with all the tokens and outside `jit`, so it
    can print or keep what it sees.
    """
    ids = _checked_to_fit(model, tokens, cache)
    if attention is not None:
        return _extend_with(attention, model, ids, cache, all_logits)
    tuning, pad = tuning or default_tuning(), jnp.pad if is_traced(ids) else np.pad
    flat, pieces, start = FlatModel(model), [], 0
    while start < len(ids):
        chunk = ids[start : start + tuning.next_chunk(len(ids) - start)]
        start += len(chunk)
        padded = pad(chunk, (0, tuning.padded_chunk(len(chunk)) - len(chunk)))
        logits, cache = extend(flat, padded, len(chunk), cache, tuning, all_logits, donate)
        pieces.append(logits)
    return jnp.concatenate(pieces)[: len(ids)] if all_logits else logits, cache


def decode(
    model: Transformer,
    token: int | Int[Array, ""],
    cache: KVCache,
    *,
    donate: bool = False,
    attention: Attention | None = None,
    tuning: Tuning | None = None,
) -> tuple[Float[Array, "V"], KVCache]:
    """Append one token: a prefill of one row, with no padding."""
    if np.ndim(token) != 0:
        raise ValueError(f"decode takes one token id, not shape {np.shape(token)}; use prefill")
    ids = _checked_to_fit(model, [token], cache)
    if attention is not None:
        return _extend_with(attention, model, ids, cache, all_logits=False)
    return extend(FlatModel(model), ids, 1, cache, tuning or default_tuning(), donate=donate)


@partial(jax.jit, static_argnames=("tuning", "all_logits"))
def forward(
    model: Transformer,
    tokens: Int[ArrayLike, "T"],
    count: int | Int[Array, ""],
    cache: KVCache,
    tuning: Tuning | None = None,
    all_logits: bool = False,
) -> tuple[Logits, KVCache]:
    """`extend`, compiled as one program."""
    check_cache(cache, model)
    tuning = tuning or default_tuning()
    return extend(FlatModel(model), jnp.asarray(tokens), count, cache, tuning, all_logits)


def extend(
    model: FlatModel,
    tokens: Int[np.ndarray, "T"] | Int[Array, "T"],
    count: int | Int[Array, ""],
    cache: KVCache,
    tuning: Tuning,
    all_logits: bool = False,
    donate: bool = False,
) -> tuple[Logits, KVCache]:
    """Append the first `count` of `tokens` to the cache; return the last one's logits.

    The other tokens are padding. Their KV lands past the new length, where it does not matter.
    """
    if len(tokens) > 1:
        tiling = tuning.prefill_tiling(len(tokens))
    else:  # under jit or scan the length is unknown, so the whole buffer may have to be read
        num_keys = cache.capacity if is_traced(cache.length) else int(cache.length) + 1
        tiling = tuning.decode_tiling(num_keys)
    sizes = len(tokens), cache.capacity, model.config.context_length, all_logits
    positions, length, wanted = _place(cache.length, count, *sizes)
    # In this cache, a token's slot is its position.
    attend, layers = Partial(dense_attention, length=length, tiling=tiling), cache.layers
    before = [cache.states] if cache.states else []
    step = Step(positions, positions, attend, jnp.int32(count) if before else None)
    x, after = model.run(tokens, step, layers, tuning, donate, before)
    return model.logits(x, wanted), replace(
        KVCache.of(layers, length, *after), unmoved=cache.unmoved
    )


@partial(jax.jit, static_argnames=("size", "capacity", "context", "all_logits"))
def _place(
    length: Array, count: Array, size: int, capacity: int, context: int, all_logits: bool
) -> tuple[Int[Array, "T"], Int[Array, ""], Int[Array, "..."]]:
    """The new tokens' positions, the cache's new length, and which tokens' logits are wanted.

    Compiled code cannot raise. So a step that does not fit is put past the cache's end, where it
    writes nothing, and where every later step fails too. Its logits are NaN.
    """
    end = length + jnp.asarray(count, jnp.int32)
    fits = (count >= 0) & (count <= size) & (end <= min(capacity, context))
    start, end = jnp.where(fits, length, capacity + 1), jnp.where(fits, end, capacity + 1)
    wanted = jnp.where(fits & (count > 0), jnp.arange(size) if all_logits else count - 1, size)
    return start + jnp.arange(size), end, wanted


def _extend_with(
    attention: Attention, model: Transformer, tokens: Array, cache: KVCache, all_logits: bool
) -> tuple[Logits, KVCache]:
    """`extend` with a user's own attention, and so not compiled."""
    sizes = len(tokens), cache.capacity, model.config.context_length, all_logits
    positions, length, wanted = _place(cache.length, len(tokens), *sizes)
    slots = jnp.arange(cache.capacity)

    def attend(
        layer: int, queries: Array, keys: Array, values: Array, at: Array, window: int | None
    ) -> Array:
        # The unused slots lie in every query's future, so a causal mask hides them.
        keys, values = (
            without_unused(unpacked(each, queries.dtype), slots < length) for each in (keys, values)
        )
        return checked_attention(attention, layer)(queries, keys, values, at, slots, window=window)

    x, layers = model.embed(tokens, positions), cache.layers
    states: list[Any] = list(cache.states)
    for layer, block in enumerate(model.blocks):
        step = Step(positions, positions, partial(attend, layer))
        if states and states[layer]:
            x, (states[layer],) = block(x, step, states[layer : layer + 1])  # type: ignore[arg-type]
        else:
            x, layers[layer] = block(x, step, layers[layer] or layers[block.kind.reads])
    logits = model.unembed(jnp.take(x, wanted.ravel(), axis=0, mode="fill"))
    cache = replace(KVCache.of(layers, length, tuple(states)), unmoved=cache.unmoved)
    return logits if all_logits else logits[0], cache


def _checked_to_fit(model: Transformer, tokens: Any, cache: KVCache) -> Any:
    check_type("model", model, Transformer)
    check_type("cache", cache, KVCache)
    check_cache(cache, model)
    ids, context = checked_tokens(tokens, model.config), model.config.context_length
    if not is_traced(cache.length) and int(cache.length) + len(ids) > min(cache.capacity, context):
        raise ValueError(
            f"{int(cache.length):,} cached and {len(ids):,} new tokens do not fit: the cache's "
            f"capacity is {cache.capacity:,} and the context {context:,}"
        )
    return ids
