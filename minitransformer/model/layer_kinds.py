"""How a layer's attention departs from the plain kind, as in Llama 3, Mistral and Gemma. No JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from minitransformer.model.checks import check_integer, check_number


@dataclass(frozen=True, kw_only=True)
class LayerKind:
    rope_base: float
    # A model is stretched to a longer context by turning some of RoPE's pairs more slowly.
    rope_speeds: tuple[float, ...] = (1.0,)  # one for all the pairs, or one for each
    window: int | None = None  # a token sees only the latest so many, itself included
    query_scale: float = 1.0  # multiplies the scores

    def __post_init__(self) -> None:
        for number in (self.rope_base, self.query_scale, *self.rope_speeds):
            check_number("each of RoPE's settings", number)
        if self.window is not None:
            check_integer("a window", self.window, minimum=1)

    @property
    def rope(self) -> tuple[float, tuple[float, ...]]:
        """The last two arguments of `rotate`."""
        return self.rope_base, self.rope_speeds

    def windowed(self, attention: Callable[..., Any]) -> Callable[..., Any]:
        """Only a layer that has a window tells of it, so other models' attention need not ask."""
        return attention if self.window is None else partial(attention, window=self.window)
