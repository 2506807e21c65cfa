"""One decode step for several sequences that live in one cache.

A decode step is slow because it reads every weight, and all of the KV, to serve one token. A batch
reads them once for several. Here its sequences share one buffer, and a table says which slots each
may see. So a prefix that they have in common is held once, and read once:

    slot         0 1 2 3 4 5 6 7
    sequence 0   x x x x . . x .      slots 0 to 2 are the shared prefix
    sequence 1   x x x . x x . x      6 and 7 are written by this step

Unlike in a plain cache, a token's slot is not its position.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minitransformer.model.attention import (
    Sums,
    add_to_softmax,
    empty_softmax,
    raw_scores,
    read_tile,
)
from minitransformer.model.cache import NOWHERE, KVCache, write_slots
from minitransformer.model.transformer import Transformer
from minitransformer.model.tuning import tuning


@partial(jax.jit, donate_argnames="cache")
def decode_batch(
    model: Transformer,
    tokens: Int[Array, "T"],
    slots: Int[Array, "T"],
    visible: Bool[Array, "T capacity"],
    cache: KVCache,
) -> tuple[Float[Array, "T V"], KVCache]:
    """Run one token of each sequence, and put its KV in its slot. Consumes the cache.

    A row sees its own slot too. One whose slot is NOWHERE is padding: its logits mean nothing.
    """
    positions = visible.sum(axis=1) - 1
    length = cache.length + (slots != NOWHERE).sum(dtype=jnp.int32)
    x = model.embed(tokens, positions)
    all_keys, all_values = [], []
    for block, keys, values in zip(model.blocks, cache.keys, cache.values, strict=True):
        queries, new_keys, new_values = block.before_attention(x, positions)
        all_keys.append(write_slots(keys, slots, new_keys))
        all_values.append(write_slots(values, slots, new_values))
        attended = _attention(queries, all_keys[-1], all_values[-1], visible, length)
        x = block.after_attention(x, attended)
    return model.unembed(x), KVCache(tuple(all_keys), tuple(all_values), length)


@jax.jit  # so that Python traces it for one layer only
def _attention(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K S H"],
    values: Float[Array, "K S H"],
    visible: Bool[Array, "T S"],
    length: Int[Array, ""],
) -> Float[Array, "K G T H"]:
    """`tiled_attention`, with the table in place of the causal mask."""
    size = tuning().key_tile

    def add_tile(tile: Array, sums: Sums) -> Sums:
        in_use = tile * size + jnp.arange(size) < length
        scores = raw_scores(queries, read_tile(keys, tile, size))
        scores = jnp.where(read_tile(visible, tile, size) & in_use, scores, -jnp.inf)
        return add_to_softmax(
            sums, scores, jnp.where(in_use[:, None], read_tile(values, tile, size), 0)
        )

    live_tiles = (length + size - 1) // size
    _, numerator, denominator = jax.lax.fori_loop(0, live_tiles, add_tile, empty_softmax(queries))
    return (numerator / denominator).astype(queries.dtype)
