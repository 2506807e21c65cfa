"""Comparing an attempt with the right result, and with the results of common mistakes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Attempt = Callable[..., Any]


class Mistake(Exception):
    """Its message is the hint."""


def expect(result: Any, right: Any, case: str, known: Mapping[str, Any] | None = None) -> None:
    """Compare with the right result. `known` maps hints to the results that earn them."""
    if result is None:
        raise Mistake("It returned None: is a `return` missing?")
    if isinstance(result, tuple) or np.shape(result) != np.shape(right):
        found = "a tuple" if isinstance(result, tuple) else f"shape {np.shape(result)}"
        raise Mistake(f"For {case}, expected shape {np.shape(right)} and got {found}.")
    if same(result, right):
        return
    for hint, wrong in (known or {}).items():
        if same(result, wrong):
            raise Mistake(hint)
    if not np.isfinite(result).all():
        raise Mistake(f"For {case} it gave NaN or infinity. Subtract the top score before `exp`.")
    detail = (
        f"expected {right:,} and got {result:,}" if np.ndim(right) == 0 else "the numbers differ"
    )
    raise Mistake(f"For {case}, {detail}.")


def same(first: Any, second: Any) -> bool:
    return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=0, atol=1e-4)
