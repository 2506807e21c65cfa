"""The frame that every figure shares."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def new_figure(panels: int, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(5 * panels, 6.5), 4.2), dpi=110, layout="constrained")
    row = list(figure.subplots(1, panels, squeeze=False, **options)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
    return figure, row
