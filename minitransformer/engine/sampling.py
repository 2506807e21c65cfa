"""Choosing the next token. It happens on the device, so only the choice has to be fetched."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.model.checks import check_integer, check_number

NOT_FINITE = -1  # in place of a token, since compiled code cannot raise


class Sampler:
    """Greedy at temperature 0; otherwise a seeded draw. Each call advances the draw."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        check_number("temperature", temperature, allow_zero=True)
        check_number("top_p", top_p)
        if top_p > 1:
            raise ValueError(f"top_p must be at most 1, not {top_p!r}")
        if top_k is not None:
            check_integer("top_k", top_k, minimum=1)
        if seed is not None:
            check_integer("seed", seed, minimum=0)
        # Arrays of fixed types, so that no setting makes JAX compile again.
        self.settings = (
            np.float32(0 if temperature < 1e-30 else min(temperature, 1e30)),
            np.int32(min(top_k or 0, 2**31 - 1)),
            np.float32(top_p),
        )
        self.random = np.random.default_rng(seed)

    def __call__(self, logits: Float[ArrayLike, "V"]) -> Int[Array, "1"]:
        return _choose(logits, self.random.integers(2**32, dtype=np.uint32), *self.settings)


@jax.jit
def _choose(
    logits: Float[Array, "V"], seed: Array, temperature: Array, top_k: Array, top_p: Array
) -> Int[Array, "1"]:
    def draw() -> Array:
        return jax.random.categorical(
            jax.random.key(seed), adjusted_logits(logits, temperature, top_k, top_p)
        )

    token = jax.lax.cond(temperature > 0, draw, logits.argmax)
    return jnp.where(jnp.isfinite(logits).all(), token, NOT_FINITE).astype(jnp.int32)[None]


def adjusted_logits(
    logits: Float[Array, "V"], temperature: ArrayLike, top_k: ArrayLike, top_p: ArrayLike
) -> Float[Array, "V"]:
    """Temperature, then the k likeliest (0 is all), then the fewest of those that reach top_p."""
    scaled = (logits - logits.max()) / temperature

    def without_the_unlikely() -> Array:
        likeliest, rank = jnp.argsort(-logits), jnp.arange(len(logits))
        in_top_k = (top_k == 0) | (rank < top_k)
        chances = jax.nn.softmax(scaled[likeliest], where=in_top_k)
        in_top_p = (rank == 0) | (top_p == 1) | (jnp.cumsum(chances) - chances < top_p)
        return scaled.at[likeliest].add(jnp.where(in_top_k & in_top_p, 0, -jnp.inf))

    # Sorting a vocabulary is slow, so it is done only when needed.
    return jax.lax.cond((top_k != 0) | (top_p != 1), without_the_unlikely, lambda: scaled)
