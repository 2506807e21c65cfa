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
    """A narrow copy of a wide figure, with its panels one above another."""
    if figure.get_figwidth() <= 8:
        return None
    figure = copy.deepcopy(figure)
    panels = [axes for axes in figure.axes if axes.get_subplotspec()]  # so not a colour bar
    figure.set_size_inches(5, 4.2 * len(panels))
    grid = figure.add_gridspec(len(panels), 1)
    for row, axes in enumerate(panels):
        axes.set_subplotspec(grid[row])
        axes.tick_params(labelleft=True)
    for text in (*figure.texts, *(axes.title for axes in panels)):
        text.set_wrap(True)
    for legend in figure.legends:
        legend.set_loc("outside lower center")
        figure.set_figheight(figure.get_figheight() + 1)
    return figure
