"""Causal attention, twice: as the textbook writes it, and in tiles over a cache.

Each token has a query (what it looks for), a key (what it is found by) and a value (what it hands
over). Its result is an average of the values so far, weighted by how well their keys match its
query. A head does this once; a layer has several. Queries come grouped by the key/value head that
they share, so keys and values are never repeated.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from minitransformer.model.tuning import tuning


def causal_attention(
    queries: Float[Array, "K G T H"], keys: Float[Array, "K T H"], values: Float[Array, "K T H"]
) -> Float[Array, "K G T H"]:
    """softmax(queries · keysᵀ / √H) · values, with the future masked. Holds T x T scores."""
    positions = jnp.arange(queries.shape[2])
    weights = jax.nn.softmax(causal_scores(queries, keys, positions, positions), axis=-1)
    return jnp.einsum("KGTS,KSH->KGTH", weights, values).astype(queries.dtype)


def causal_scores(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K S H"],
    query_positions: Int[Array, "T"],
    key_positions: Int[Array, "S"],
) -> Float[Array, "K G T S"]:
    """How well each query matches each key; minus infinity for keys in its future."""
    visible = key_positions[None, :] <= query_positions[:, None]
    return jnp.where(visible, raw_scores(queries, keys), -jnp.inf)


def raw_scores(
    queries: Float[Array, "K G T H"], keys: Float[Array, "K S H"]
) -> Float[Array, "K G T S"]:
    queries = queries * queries.shape[-1] ** -0.5  # there are fewer of these than of scores
    return jnp.einsum("KGTH,KSH->KGTS", queries, keys, preferred_element_type=jnp.float32)


# A softmax's weighted average is a numerator over a denominator, and both are sums over the keys.
# So they can be built up a tile of keys at a time: the "online softmax". For each query it keeps
# the highest score so far, the numerator and the denominator.
Sums = tuple[Float[Array, "K G T 1"], Float[Array, "K G T H"], Float[Array, "K G T 1"]]


def tiled_attention(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K S H"],
    values: Float[Array, "K S H"],
    query_positions: Int[Array, "T"],
    length: Int[Array, ""],
) -> Float[Array, "K G T H"]:
    """The same result over the first `length` slots of a buffer, one tile of keys at a time.

    The loops end at `length`, so empty slots cost nothing. Tiles start at multiples of their
    size, wherever the queries start. A token's sums are thus added in the same order however the
    prompt was split, and so they round the same way.
    """
    size = tuning().key_tile

    def add_past_tile(tile: Array, sums: Sums) -> Sums:
        scores = raw_scores(queries, read_tile(keys, tile, size))
        return add_to_softmax(sums, scores, read_tile(values, tile, size))

    def add_masked_tile(tile: Array, sums: Sums) -> Sums:
        slots = tile * size + jnp.arange(size)
        scores = causal_scores(queries, read_tile(keys, tile, size), query_positions, slots)
        # Unused slots may hold anything, and a weight of 0 does not cancel a NaN.
        tile_values = jnp.where(slots[:, None] < length, read_tile(values, tile, size), 0)
        return add_to_softmax(sums, scores, tile_values)

    # Tiles that end before the first query hide nothing from any query, and are faster unmasked.
    past_tiles, live_tiles = query_positions[0] // size, (length + size - 1) // size
    sums = jax.lax.fori_loop(0, past_tiles, add_past_tile, empty_softmax(queries))
    _, numerator, denominator = jax.lax.fori_loop(past_tiles, live_tiles, add_masked_tile, sums)
    return (numerator / denominator).astype(queries.dtype)


def empty_softmax(queries: Float[Array, "K G T H"]) -> Sums:
    """The peak starts low but finite, lest a wholly masked tile give -inf minus -inf."""
    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    return zeros + jnp.finfo(jnp.float32).min, jnp.zeros(queries.shape, jnp.float32), zeros


def add_to_softmax(
    sums: Sums, scores: Float[Array, "K G T S"], values: Float[Array, "K S H"]
) -> Sums:
    """The sums, with one more tile of keys in them."""
    peak, numerator, denominator = sums
    # Exponentials are taken relative to the highest score so far, lest they overflow.
    # When that peak rises, what was summed before shrinks to match.
    new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
    shrink = jnp.exp(peak - new_peak)
    weights = jnp.exp(scores - new_peak)
    numerator = numerator * shrink + _weighted_sum(weights, values)
    # The `where` changes no value, and is only for bit-identity. It stops XLA from fusing this
    # multiply and add into one rounding, which it would do for some chunk sizes and not for others.
    denominator = jnp.where(shrink > 0, denominator * shrink, 0)
    return new_peak, numerator, denominator + weights.sum(axis=-1, keepdims=True)


def read_tile(buffer: Shaped[Array, "_ S ..."], tile: Array, size: int) -> Array:
    """Slots `tile * size` onwards. Those past the buffer's end read as 0."""
    whole_tiles = buffer.shape[1] // size
    if whole_tiles * size == buffer.shape[1]:
        return jax.lax.dynamic_slice_in_dim(buffer, tile * size, size, axis=1)
    # A slice that ran past the end would be moved back, onto the wrong slots. So pad the last.
    last = buffer[:, whole_tiles * size :]
    last = jnp.pad(last, [(0, 0), (0, size - last.shape[1])] + [(0, 0)] * (buffer.ndim - 2))
    if whole_tiles == 0:
        return last
    whole = jax.lax.dynamic_slice_in_dim(buffer, tile * size, size, axis=1)
    return jnp.where(tile < whole_tiles, whole, last)


def _weighted_sum(
    weights: Float[Array, "K G T S"], values: Float[Array, "K S H"]
) -> Float[Array, "K G T H"]:
    """weights · values. The padding is only for bit-identity: skip it on a first reading.

    XLA rounds a small or ragged product another way, so the answer would depend on T. A prefill is
    therefore padded to 64 queries and a multiple of 16 columns, which most already have.
    """
    (_, groups, rows, _), head_width = weights.shape, values.shape[-1]
    extra_rows = max(math.ceil(64 / groups) - rows, 0) if rows > 1 else 0
    weights = jnp.pad(weights.astype(values.dtype), ((0, 0), (0, 0), (0, extra_rows), (0, 0)))
    values = jnp.pad(values, ((0, 0), (0, 0), (0, -head_width % 16)))
    total = jnp.einsum("KGTS,KSH->KGTH", weights, values, preferred_element_type=jnp.float32)
    return total[:, :, :rows, :head_width]
