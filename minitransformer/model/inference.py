"""Prefill and decode. Both are one step, `forward`: run new tokens on top of a cache."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minitransformer.model.attention import tiled_attention
from minitransformer.model.cache import NOWHERE, KVCache, check_cache, write_slots
from minitransformer.model.checks import check_type
from minitransformer.model.transformer import Block, Tokens, Transformer, checked_tokens, is_traced
from minitransformer.model.tuning import tuning


def _forward(
    model: Transformer, tokens: Int[Array, "T"], count: int | Int[Array, ""], cache: KVCache
) -> tuple[Float[Array, "V"], KVCache]:
    """Append the first `count` of `tokens` to the cache; return the last one's logits.

    The other tokens are padding. With 3 cached and a count of 2 padded to 4, the positions are
    [3, 4, 5, 6], the slots written are [3, 4, nowhere, nowhere], and the new length is 5.

    Compiled code cannot raise. So a step that does not fit writes nothing, gives NaN logits, and
    sets the length past the capacity, which makes every later step fail too.
    """
    positions = cache.length + jnp.arange(len(tokens))
    end = cache.length + jnp.asarray(count, jnp.int32)
    fits = (count >= 0) & (count <= len(tokens)) & (end <= _room(model, cache))
    slots = jnp.where(fits & (positions < end), positions, NOWHERE)
    length = jnp.where(fits, end, cache.capacity + 1)

    x = model.embed(jnp.asarray(tokens), positions)
    all_keys, all_values = [], []
    for block, keys, values in zip(model.blocks, cache.keys, cache.values, strict=True):
        x, keys, values = _cached_block(block, x, positions, slots, length, keys, values)
        all_keys.append(keys)
        all_values.append(values)

    logits = model.unembed(x[count - 1][None])[0]
    logits = jnp.where(fits & (count > 0), logits, jnp.nan)
    return logits, KVCache(tuple(all_keys), tuple(all_values), length)


@jax.jit  # so that Python traces one layer, and not every layer
def _cached_block(
    block: Block,
    x: Float[Array, "T D"],
    positions: Int[Array, "T"],
    slots: Int[Array, "T"],
    length: Int[Array, ""],
    keys: Float[Array, "K capacity H"],
    values: Float[Array, "K capacity H"],
) -> tuple[Float[Array, "T D"], Float[Array, "K capacity H"], Float[Array, "K capacity H"]]:
    """A layer of the plain pass, except that the new keys and values join the old ones."""
    queries, new_keys, new_values = block.before_attention(x, positions)
    keys = write_slots(keys, slots, new_keys)
    values = write_slots(values, slots, new_values)
    attended = tiled_attention(queries, keys, values, positions, length)
    return block.after_attention(x, attended), keys, values


forward = jax.jit(_forward)
# Donation lets XLA write into the old cache's buffers, where it would otherwise copy them.
forward_in_place = jax.jit(_forward, donate_argnames="cache")


def prefill(
    model: Transformer, tokens: Tokens, cache: KVCache, *, donate: bool = False
) -> tuple[Float[Array, "V"], KVCache]:
    """Append `tokens` at `cache.length`; return the last token's logits and the new cache.

    The cache passed in stays usable. With `donate=True` it is consumed, which saves a copy.
    """
    ids = _checked_to_fit(model, tokens, cache)
    step = forward_in_place if donate else forward
    pad = jnp.pad if is_traced(ids) else np.pad
    sizes = tuning().chunk_sizes  # JAX compiles once per shape, so there are only a few
    for start in range(0, len(ids), sizes[-1]):
        chunk = ids[start : start + sizes[-1]]
        size = next(size for size in sizes if size >= len(chunk))
        logits, cache = step(model, pad(chunk, (0, size - len(chunk))), len(chunk), cache)
    return logits, cache


def decode(
    model: Transformer, token: int | Int[Array, ""], cache: KVCache, *, donate: bool = False
) -> tuple[Float[Array, "V"], KVCache]:
    """Append one token: a prefill of one row, with no padding."""
    if np.ndim(token) != 0:
        raise ValueError(f"decode takes one token id, not shape {np.shape(token)}; use prefill")
    step = forward_in_place if donate else forward
    return step(model, _checked_to_fit(model, [token], cache), 1, cache)


def _room(model: Transformer, cache: KVCache) -> int:
    return min(cache.capacity, model.config.context_length)


def _checked_to_fit(model: Transformer, tokens: Any, cache: KVCache) -> Any:
    check_type("model", model, Transformer)
    check_cache(cache, model.config)
    ids = checked_tokens(tokens, model.config)
    if not is_traced(cache.length) and int(cache.length) + len(ids) > _room(model, cache):
        raise ValueError(
            f"{int(cache.length):,} cached and {len(ids):,} new tokens do not fit: the cache's "
            f"capacity is {cache.capacity:,} and the context {model.config.context_length:,}"
        )
    return ids
