"""Causal attention, twice: as the textbook writes it, and in tiles over a cache.

Each token has a query (what it looks for), a key (what it is found by) and a value (what it hands
over). Its result is an average of the values so far, weighted by how well their keys match its
query. A head does this once; a layer has several. Queries come grouped by the key/value head that
they share, so keys and values are never repeated.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

KEY_TILE = 256


def causal_attention(
    queries: Float[Array, "K G T H"], keys: Float[Array, "K T H"], values: Float[Array, "K T H"]
) -> Float[Array, "K G T H"]:
    """softmax(queries · keysᵀ / √H) · values, with the future masked. Holds T x T scores."""
    positions = jnp.arange(queries.shape[2])
    weights = jax.nn.softmax(causal_scores(queries, keys, positions, positions), axis=-1)
    return _weighted_sum(weights, values).astype(queries.dtype)


def causal_scores(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K S H"],
    query_positions: Int[Array, "T"],
    key_positions: Int[Array, "S"],
) -> Float[Array, "K G T S"]:
    """How well each query matches each key; minus infinity for keys in its future."""
    scores = jnp.einsum("KGTH,KSH->KGTS", queries, keys, preferred_element_type=jnp.float32)
    visible = key_positions[None, :] <= query_positions[:, None]
    return jnp.where(visible, scores * queries.shape[-1] ** -0.5, -jnp.inf)


def _weighted_sum(
    weights: Float[Array, "K G T S"], values: Float[Array, "K S H"]
) -> Float[Array, "K G T H"]:
    weights, head_width = weights.astype(values.dtype), values.shape[-1]
    # Real heads come in multiples of 16. For others, XLA's rounding would depend on T.
    values = jnp.pad(values, ((0, 0), (0, 0), (0, -head_width % 16)))
    total = jnp.einsum("KGTS,KSH->KGTH", weights, values, preferred_element_type=jnp.float32)
    return total[..., :head_width]


def tiled_attention(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K S H"],
    values: Float[Array, "K S H"],
    query_positions: Int[Array, "T"],
    length: Int[Array, ""],
) -> Float[Array, "K G T H"]:
    """The same result over the first `length` slots of a buffer, one tile of keys at a time.

    A softmax is a sum of exponentials over another, and both sums can be built up in parts
    (the "online softmax"). The loop ends at `length`, so empty slots cost nothing.

    Tiles start at multiples of KEY_TILE, wherever the queries start. A token's sums are thus
    added in the same order however the prompt was split, and so they round the same way.
    """

    def add_tile(tile: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, numerator, denominator = state
        slots = tile * KEY_TILE + jnp.arange(KEY_TILE)
        tile_keys = jnp.take(keys, slots, axis=1, mode="clip")
        tile_values = jnp.take(values, slots, axis=1, mode="clip")
        # Unused slots may hold anything, and a weight of 0 does not cancel a NaN.
        tile_values = jnp.where(slots[:, None] < length, tile_values, 0)
        scores = causal_scores(queries, tile_keys, query_positions, slots)

        # Exponentials are taken relative to the highest score so far, lest they overflow.
        # When that peak rises, what was summed before shrinks to match.
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        shrink = jnp.exp(peak - new_peak)
        weights = jnp.exp(scores - new_peak)
        numerator = numerator * shrink + _weighted_sum(weights, tile_values)
        # The `where` changes no value. It stops XLA from fusing this multiply and add into one
        # rounding, which it would do for some chunk sizes and not for others.
        denominator = jnp.where(shrink > 0, denominator * shrink, 0)
        denominator = denominator + weights.sum(axis=-1, keepdims=True)
        return new_peak, numerator, denominator

    per_query = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    nothing_seen = (per_query - jnp.inf, jnp.zeros(queries.shape, jnp.float32), per_query)
    live_tiles = (length + KEY_TILE - 1) // KEY_TILE
    _, numerator, denominator = jax.lax.fori_loop(0, live_tiles, add_tile, nothing_seen)
    return (numerator / denominator).astype(queries.dtype)
