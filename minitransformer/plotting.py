"""The frame that every figure shares."""

import copy
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def new_figure(panels: int, stacked: bool = False, **options: Any) -> tuple[Figure, list[Axes]]:
    size = (6.5, 0.8 + 2 * panels) if stacked else (max(5 * panels, 6.5), 4.2)
    figure = Figure(size, dpi=110, layout="constrained")
    grid = (panels, 1) if stacked else (1, panels)
    row = list(figure.subplots(*grid, squeeze=False, **options).flat)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
    return figure, row


def in_one_column(figure: Figure) -> Figure | None:
    """A copy with its panels one above another, if they are side by side."""
    if not any(place.get_gridspec().ncols > 1 for place in _panels(figure).values()):
        return None
    panels = _panels(figure := copy.deepcopy(figure))
    figure.set_size_inches(5, 4.2 * len(panels))
    for axes, place in zip(panels, figure.add_gridspec(len(panels), 1), strict=True):
        axes.set_subplotspec(place)
        axes.tick_params(labelleft=True)
    for text in (*figure.texts, *(axes.title for axes in panels)):
        text.set_wrap(True)
    return figure


def _panels(figure: Figure) -> dict[Axes, Any]:
    """Each one's place in the grid. A colour bar has none."""
    return {axes: place for axes in figure.axes if (place := axes.get_subplotspec())}
