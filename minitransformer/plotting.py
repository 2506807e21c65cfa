"""The frame that every figure shares."""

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
