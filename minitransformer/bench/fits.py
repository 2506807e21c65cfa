"""Reading a growth law off measured points."""

from collections.abc import Sequence

import numpy as np

LARGEST = 3  # small sizes mostly measure overhead, so exponents are fitted to the last few


def exponent(sizes: Sequence[float], costs: Sequence[float]) -> float:
    """The p in cost = c · size^p: the slope on log-log axes."""
    if len(set(sizes)) < 2:
        raise ValueError("a slope needs at least two different sizes")
    return float(np.polyfit(np.log(sizes), np.log(costs), 1)[0])


def exponent_at_largest(sizes: Sequence[float], costs: Sequence[float]) -> float:
    largest = sorted(zip(sizes, costs, strict=True))[-LARGEST:]
    return exponent([size for size, _ in largest], [cost for _, cost in largest])


def fitted_crossover(lengths: Sequence[int], seconds: Sequence[float]) -> float | None:
    """Fit seconds = a·n + b·n², and return the n at which the terms are equal, if there is one."""
    n = np.asarray(lengths, float)
    # Dividing by the time weighs each point by its relative error.
    terms = np.stack([n, n**2], axis=1) / np.asarray(seconds)[:, None]
    (linear, quadratic), *_ = np.linalg.lstsq(terms, np.ones(len(n)))
    return float(linear / quadratic) if linear > 0 and quadratic > 0 else None
