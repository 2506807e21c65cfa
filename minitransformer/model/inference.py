"""`prefill`, `decode` and `forward`: the door to `cache.extend`.

They check the arguments, pad the tokens to a few sizes so that little is compiled, and hand
`extend` a faster attention than the textbook's.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minitransformer.kernels.packing import unpacked
from minitransformer.kernels.tiled import dense_attention, without_unused
from minitransformer.kernels.tuning import Reading, Tuning, default_tuning
from minitransformer.model.array_checks import (
    check_cache,
    checked_attention,
    checked_tokens,
    is_traced,
)
from minitransformer.model.attention import Attention
from minitransformer.model.cache import KVCache, extend
from minitransformer.model.checks import check_type
from minitransformer.model.sharding import whole_everywhere
from minitransformer.model.transformer import Tokens, Transformer


def prefill(
    model: Transformer,
    tokens: Tokens,
    cache: KVCache,
    *,
    donate: bool = False,
    all_logits: bool = False,
    attention: Attention | None = None,
    tuning: Tuning | None = None,
) -> tuple[Float[Array, "V"] | Float[Array, "T V"], KVCache]:
    """Append `tokens` at `cache.length`; return the last token's logits and the new cache.

    The cache passed in stays usable. With `donate=True` it is consumed, which saves a copy.
    Your own `attention` is called once per layer, with all the tokens and outside `jit`, so it
    can print or keep what it sees.
    """
    ids = _checked_to_fit(model, tokens, cache)
    if attention is not None:
        return _forward(model, ids, len(ids), cache, all_logits=all_logits, attention=attention)
    tuning, pad = tuning or default_tuning(), jnp.pad if is_traced(ids) else np.pad
    pieces, largest, reading = [], tuning.chunk_sizes[-1], tuning.prefill_reading()
    for start in range(0, len(ids), largest):
        chunk = ids[start : start + largest]
        padded = pad(chunk, (0, tuning.padded_chunk(len(chunk)) - len(chunk)))
        logits, cache = _step(model, padded, len(chunk), cache, reading, all_logits, donate)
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
        return _forward(model, ids, 1, cache, attention=attention)
    # Under jit or scan the length is unknown, so a fixed span has to cover the whole buffer.
    num_keys = cache.capacity if is_traced(cache.length) else int(cache.length) + 1
    reading = (tuning or default_tuning()).decode_reading(num_keys)
    return _step(model, ids, 1, cache, reading, False, donate)


def _step(
    model: Transformer,
    tokens: Int[np.ndarray, "T"] | Int[Array, "T"],
    count: int,
    cache: KVCache,
    reading: Reading,
    all_logits: bool,
    donate: bool,
) -> tuple[Float[Array, "V"] | Float[Array, "T V"], KVCache]:
    # The next call reads the length. Computed ahead of the step, it is ready before the step is.
    length = None if is_traced(cache.length) else jnp.add(cache.length, np.int32(count))
    step = _forward_in_place if donate else forward
    logits, cache = step(model, tokens, count, cache, reading, all_logits)
    return logits, cache if length is None else replace(cache, length=length)


def _forward(
    model: Transformer,
    tokens: Int[np.ndarray, "T"] | Int[Array, "T"],
    count: int | Int[Array, ""],
    cache: KVCache,
    reading: Reading | None = None,
    all_logits: bool = False,
    attention: Attention | None = None,
) -> tuple[Float[Array, "V"] | Float[Array, "T V"], KVCache]:
    """Append the first `count` of `tokens` to the cache; return the last one's logits.

    The other tokens are padding. Their KV lands past the new length, where it does not matter.

    Compiled code cannot raise. So a step that does not fit writes nothing, gives NaN logits, and
    sets the length past the capacity, which makes every later step fail too.
    """
    check_cache(cache, model.config)
    if reading is None:  # as when a user calls `forward`. The length is not known in here
        tuning = default_tuning()
        is_decode = len(tokens) == 1
        reading = tuning.decode_reading(cache.capacity) if is_decode else tuning.prefill_reading()
    end = cache.length + jnp.asarray(count, jnp.int32)
    fits = (count >= 0) & (count <= len(tokens)) & (end <= _room(model, cache))
    start, end = (jnp.where(fits, length, cache.capacity + 1) for length in (cache.length, end))

    def attend(
        queries: Array, keys: Array, values: Array, positions: Array, slots: Array, **window: int
    ) -> Array:
        if attention is None:
            return dense_attention(queries, keys, values, positions, end, reading, **window)
        keys, values = (
            without_unused(unpacked(each, queries.dtype), slots < end) for each in (keys, values)
        )
        return checked_attention(attention)(queries, keys, values, positions, slots, **window)

    x, cache = extend(model, jnp.asarray(tokens), replace(cache, length=start), attend)
    logits = model.unembed(x) if all_logits else model.unembed(x[count - 1][None])[0]
    logits = whole_everywhere(jnp.where(fits & (count > 0), logits, jnp.nan))
    return logits, replace(cache, length=end)


_compile = partial(jax.jit, _forward, static_argnames=("reading", "all_logits", "attention"))
forward = _compile()
# Donation lets XLA write into the old cache's buffers, where it would otherwise copy them.
_forward_in_place = _compile(donate_argnames="cache")


def _room(model: Transformer, cache: KVCache) -> int:
    return min(cache.capacity, model.config.context_length)


def _checked_to_fit(model: Transformer, tokens: Any, cache: KVCache) -> Any:
    check_type("model", model, Transformer)
    check_type("cache", cache, KVCache)
    check_cache(cache, model.config)
    ids = checked_tokens(tokens, model.config)
    if not is_traced(cache.length) and int(cache.length) + len(ids) > _room(model, cache):
        raise ValueError(
            f"{int(cache.length):,} cached and {len(ids):,} new tokens do not fit: the cache's "
            f"capacity is {cache.capacity:,} and the context {model.config.context_length:,}"
        )
    return ids
