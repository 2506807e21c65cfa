"""Choosing the next token. Done in NumPy, so that no setting or seed makes JAX compile."""

import numpy as np
from jaxtyping import Float

from minitransformer.model.checks import check_integer, check_number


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
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.random = np.random.default_rng(seed)

    def __call__(self, logits: Float[np.ndarray, "V"]) -> int:
        if not np.isfinite(logits).all():
            raise ValueError("the model gave NaN or infinite logits: check its weights")
        if self.temperature == 0:
            return int(logits.argmax())
        return int(self.random.choice(len(logits), p=self.probabilities(logits)))

    def probabilities(self, logits: Float[np.ndarray, "V"]) -> Float[np.ndarray, "V"]:
        """Temperature, then the k likeliest, then the fewest of those that add up to top_p."""
        weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k is not None or self.top_p < 1:
            likeliest = np.argsort(-logits, kind="stable")
            running_total = np.cumsum(weights[likeliest[: self.top_k]])
            keep = np.searchsorted(running_total, self.top_p * running_total[-1]) + 1
            weights[likeliest[keep:]] = 0
        return weights / weights.sum()
