"""Attention one tile of keys at a time, so that no array of all the scores is ever held.

A softmax's weighted average is a numerator over a denominator, and both are sums over the keys.
So they can be built up a tile at a time. This is the "online softmax" of FlashAttention.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from minitransformer.kernels.packing import unpacked
from minitransformer.kernels.products import match_scores, weighted_sum
from minitransformer.kernels.tuning import Reading

Tile = tuple[Float[Array, "K S H"], Float[Array, "K S H"]]  # keys and values
Mask = tuple[Bool[Array, "T S"], Bool[Array, "S"]]  # which query sees which slot; which are in use
# For each query: the highest score so far, the numerator and the denominator.
Sums = tuple[Float[Array, "K G T 1"], Float[Array, "K G T H"], Float[Array, "K G T 1"]]


def attend_in_tiles(
    queries: Float[Array, "K G T H"],
    read_tile: Callable[[Array], Tile],
    read_mask: Callable[[Array], Mask],
    open_tiles: Int[ArrayLike, ""],
    num_tiles: Int[ArrayLike, ""],
    reading: Reading,
    first_tile: Int[ArrayLike, ""] = 0,
) -> Float[Array, "K G T H"]:
    """The loop runs from `first_tile` to `num_tiles`, so unused memory costs nothing.

    Those before `open_tiles` hide nothing from any query, and are faster for having no mask.
    """
    if reading.span is not None:  # numbers that the compiler knows, so no loop needs the host
        first_tile, open_tiles, num_tiles = 0, 0, -(-reading.span // reading.tile)
    scaled = queries * queries.shape[-1] ** -0.5  # there are fewer of these than of scores

    def add_tile(is_masked: bool, number: Array, sums: Sums) -> Sums:
        peak, numerator, denominator = sums
        keys, values = (unpacked(each, queries.dtype) for each in read_tile(number))
        scores = match_scores(scaled, keys)
        if is_masked:
            visible, in_use = read_mask(number)
            scores, values = jnp.where(visible, scores, -jnp.inf), without_unused(values, in_use)
        # Exponentials are taken relative to the highest score so far, so that none overflows.
        # When that peak rises, what was summed before shrinks to match.
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        shrink, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        numerator = numerator * shrink + weighted_sum(weights, values)
        # The `where` changes no value. It stops XLA from fusing this multiply and add into one
        # rounding, which it would do for some chunk sizes and not for others.
        denominator = jnp.where(shrink > 0, denominator * shrink, 0)
        return new_peak, numerator, denominator + weights.sum(axis=-1, keepdims=True)

    # The peak starts low but finite, or a wholly hidden tile would give -inf minus -inf.
    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    sums = zeros + jnp.finfo(jnp.float32).min, jnp.zeros(queries.shape, jnp.float32), zeros
    sums = jax.lax.fori_loop(first_tile, open_tiles, partial(add_tile, False), sums)
    sums = jax.lax.fori_loop(open_tiles, num_tiles, partial(add_tile, True), sums)
    _, numerator, denominator = sums
    return (numerator / denominator).astype(queries.dtype)


def in_sight(
    queries: Int[Array, "T"], keys: Int[Array, "S"], window: int | None
) -> Bool[Array, "T S"]:
    """By their positions."""
    is_past = keys <= queries[:, None]
    return is_past & (keys > queries[:, None] - window) if window else is_past


def without_unused(values: Float[Array, "K S H"], in_use: Bool[Array, "S"]) -> Array:
    """An unused slot may hold anything, and a weight of 0 does not cancel a NaN."""
    return jnp.where(in_use[:, None], values, 0)


@partial(jax.jit, static_argnames=("reading", "window"))  # traced once, not once per layer
def dense_attention(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K S H"],
    values: Float[Array, "K S H"],
    query_positions: Int[Array, "T"],
    length: Int[Array, ""],
    reading: Reading,
    window: int | None = None,
) -> Float[Array, "K G T H"]:
    """Causal attention over the first `length` slots of a buffer whose slot i is position i.

    Tiles start at multiples of their size, wherever the queries start. A token's sums are thus
    added in the same order however the prompt was split, and so they round the same way.
    """
    if window and (span := (reading := reading.within(window)).span):
        # A decode of a fixed span. Only distances count, so we can move the window to the start.
        span = min(span, keys.shape[1])
        start = jnp.clip(length - span, 0, keys.shape[1] - span)
        keys, values = (
            jax.lax.dynamic_slice_in_dim(each, start, span, axis=1) for each in (keys, values)
        )
        query_positions, length = query_positions - start, length - start
    tile = reading.tile

    def read_tile(number: Array) -> Tile:
        return _slice(keys, number, tile), _slice(values, number, tile)

    def read_mask(number: Array) -> Mask:
        positions = number * tile + jnp.arange(tile)
        return in_sight(query_positions, positions, window), positions < length

    open_tiles, num_tiles = query_positions[0] // tile, (length + tile - 1) // tile
    first_tile: int | Array = 0
    if window:
        first_tile = open_tiles = jnp.maximum(query_positions[0] - window + 1, 0) // tile
    return attend_in_tiles(
        queries, read_tile, read_mask, open_tiles, num_tiles, reading, first_tile
    )


def _slice(buffer: Float[Array, "K S H"], number: Array, tile: int) -> Float[Array, "K tile H"]:
    """Slots `number * tile` onwards. Those past the buffer's end read as 0."""
    whole_tiles = buffer.shape[1] // tile
    if whole_tiles * tile == buffer.shape[1]:
        return jax.lax.dynamic_slice_in_dim(buffer, number * tile, tile, axis=1)
    # A slice that ran past the end would be moved back, onto the wrong slots. So pad the last.
    last = buffer[:, whole_tiles * tile :]
    last = jnp.pad(last, [(0, 0), (0, tile - last.shape[1]), (0, 0)])
    if whole_tiles == 0:
        return last
    whole = jax.lax.dynamic_slice_in_dim(buffer, number * tile, tile, axis=1)
    return jnp.where(number < whole_tiles, whole, last)
