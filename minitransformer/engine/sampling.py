"""Choosing the next token. It happens on the device, so only the choice has to be fetched."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.model.checks import check_integer, check_number

NOT_FINITE = -1  # in place of a token, since compiled code cannot raise


class Sampler:
    """One request's settings: greedy at temperature 0, and otherwise a seeded draw."""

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
        self.temperature = 0 if temperature < 1e-30 else min(temperature, 1e30)  # as float32 can
        self.top_k, self.top_p = min(top_k or 0, 2**31 - 1), top_p
        self.random = np.random.default_rng(seed)
        self._seeds: list[np.uint32] = []

    def seed_for(self, number: int) -> np.uint32:
        """For a reply's token of that number. A step that is run twice must draw the same."""
        while len(self._seeds) <= number:
            self._seeds.append(self.random.integers(2**32, dtype=np.uint32))
        return self._seeds[number]


def sample(
    logits: Float[Array, "rows V"], draws: Sequence[tuple[Sampler, int]], *, branch: bool
) -> Int[Array, "rows"]:
    """A token for each row, given its sampler and the token's number. Further rows are padding.

    With `branch`, each row does only the work that it needs. But on a GPU the host decides every
    branch. So without it, all rows do whatever any needs, and nothing waits.
    """
    drawing = [sampler for sampler, _ in draws if sampler.temperature > 0]
    if not drawing:
        return _likeliest(logits)
    rows = [(each.seed_for(n), each.temperature, each.top_k, each.top_p) for each, n in draws]
    columns = zip(*rows, *[(0, 0, 0, 1)] * (len(logits) - len(rows)), strict=True)
    # Arrays of fixed types, so that no setting makes JAX compile again.
    settings = map(np.array, columns, (np.uint32, np.float32, np.int32, np.float32))
    may_sort = any(sampler.top_k != 0 or sampler.top_p != 1 for sampler in drawing)
    return _drawn(logits, *settings, may_sort=may_sort, branch=branch)


@jax.jit
def _likeliest(logits: Float[Array, "rows V"]) -> Int[Array, "rows"]:
    return _unless_not_finite(logits.argmax(axis=1), logits)


@partial(jax.jit, static_argnames=("may_sort", "branch"))
def _drawn(logits: Float[Array, "rows V"], *settings: Array, may_sort: bool, branch: bool) -> Array:
    def choose(row: tuple[Array, ...]) -> Int[Array, ""]:
        logits, seed, temperature, top_k, top_p = row

        def draw() -> Array:
            adjusted = adjusted_logits(logits, temperature, top_k, top_p, may_sort)
            return jax.random.categorical(jax.random.key(seed), adjusted)

        return jax.lax.cond(temperature > 0, draw, logits.argmax)

    rows = logits, *settings  # under vmap, a `cond` computes both of its sides and picks one
    tokens = jax.lax.map(choose, rows) if branch else jax.vmap(choose)(rows)
    return _unless_not_finite(tokens, logits)


def _unless_not_finite(tokens: Int[Array, "rows"], logits: Float[Array, "rows V"]) -> Array:
    return jnp.where(jnp.isfinite(logits).all(axis=1), tokens, NOT_FINITE).astype(jnp.int32)


def adjusted_logits(
    logits: Float[Array, "V"],
    temperature: ArrayLike,
    top_k: ArrayLike,
    top_p: ArrayLike,
    may_sort: bool = True,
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
    if not may_sort:
        return scaled
    return jax.lax.cond((top_k != 0) | (top_p != 1), without_the_unlikely, lambda: scaled)
