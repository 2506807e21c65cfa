"""Figures for the lessons on batches and on smaller caches."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from minitransformer.bench.timing import Timing
from minitransformer.checkpoints.cache_size import CacheSize
from minitransformer.colours import REFERENCE, WHOLE_MODEL
from minitransformer.course.notebook import Picture
from minitransformer.plotting import new_figure

_LINES = "o-", "s--", "^:", "D-.", "v-", "x--", "+:"


def batch_steps(timings: Mapping[int, Timing]) -> Picture:
    figure, (axes,) = new_figure(1)
    sizes, times = np.array(list(timings)), np.array([1000 * t.median for t in timings.values()])
    axes.plot(sizes, sizes * times[0], ":", color=REFERENCE, label="one after another")
    axes.plot(sizes, times, "o-", color=WHOLE_MODEL, label="in a batch")
    axes.set(xlabel="sequences", ylabel="time for a token each (ms)", xticks=sizes, ylim=(0, None))
    axes.set_title(f"{sizes[-1]} sequences take {times[-1] / times[0]:.1f} times as long as one")
    axes.legend(frameon=False)
    return Picture(figure, "The time of a decode step against the number of sequences in it")


def magnitudes(arrays: Mapping[str, Float[np.ndarray, "T H"]]) -> Picture:
    figure, row = new_figure(len(arrays), stacked=True, sharex=True)
    for axes, (name, array) in zip(row, arrays.items(), strict=True):
        figure.colorbar(axes.imshow(abs(array), aspect="auto", cmap="Greys"), label="size")
        sizes = abs(array).mean(axis=0)
        ratio = sizes.max() / np.median(sizes)
        axes.set(
            ylabel="token", title=f"{name}: the largest channel is {ratio:.0f} times the median"
        )
        axes.grid(False)
    row[-1].set_xlabel("channel")
    return Picture(figure, "The size of each number in one head's keys and values")


def sequence_sizes(sizes: Mapping[str, CacheSize], lengths: Sequence[int]) -> Picture:
    figure, (axes,) = new_figure(1)
    greys = np.linspace(0, 0.55, len(sizes))
    for (name, size), line, grey in zip(sizes.items(), _LINES, greys, strict=False):
        megabytes = [size.sequence_bytes(length) / 1e6 for length in lengths]
        axes.loglog(lengths, megabytes, line, color=str(grey), label=name)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="tokens in the sequence", ylabel="its cache (MB)")
    least = [min(sizes, key=lambda name: sizes[name].sequence_bytes(n)) for n in lengths]
    axes.set_title(f"The smallest is {least[0]}'s when short,\nand {least[-1]}'s when long")
    axes.legend(frameon=False, fontsize="small")
    return Picture(
        figure, "The size of one sequence's cache against its length, for several models"
    )
