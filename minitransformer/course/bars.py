"""One bar per request, for lessons 9 and 13."""

from collections.abc import Mapping, Sequence

import numpy as np

from minitransformer.colours import COMPUTED, REFERENCE, REUSED
from minitransformer.course.notebook import Picture
from minitransformer.plotting import new_figure

Row = tuple[str, Sequence[int]]  # a request's name, and its tokens of each kind
ENGINE_KINDS = {"reused": REUSED, "computed": COMPUTED}
PROVIDER_KINDS = {"read": REUSED, "written": COMPUTED, "plain": REFERENCE}


def request_bars(panels: Mapping[str, Sequence[Row]], with_shares: bool = True) -> Picture:
    """A row's tokens are (reused, computed), or as a provider counts: (read, written, plain).

    A panel's share means something only if its rows are one run of traffic.
    """
    figure, row_of_axes = new_figure(len(panels), stacked=True, sharex=True)
    figure.set_figheight(0.8 + sum(0.8 + 0.26 * len(rows) for rows in panels.values()))
    for axes, (title, rows) in zip(row_of_axes, panels.items(), strict=True):
        tokens = np.array([counts for _, counts in rows])
        kinds = ENGINE_KINDS if tokens.shape[1] == 2 else PROVIDER_KINDS
        starts = tokens.cumsum(axis=1) - tokens
        for column, (kind, colour) in enumerate(kinds.items()):
            axes.barh(
                range(len(rows)),
                tokens[:, column],
                left=starts[:, column],
                color=colour,
                label=kind,
            )
        axes.set_yticks(range(len(rows)), [name for name, _ in rows], parse_math=False)
        axes.invert_yaxis()
        axes.grid(False, axis="y")
        share = f": {tokens[:, 0].sum() / tokens.sum():.0%} {next(iter(kinds))}"
        axes.set_title(title + share * with_shares)
    longest = max(sum(counts) for rows in panels.values() for _, counts in rows)
    axes.set(xlabel="prompt tokens", xlim=(0, 1.03 * longest))
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return Picture(figure, f"One bar per request, divided into tokens {', '.join(kinds)}")
