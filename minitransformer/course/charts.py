"""Figures of time and error, for lessons 3, 4, 5, 7 and 8. Titles state what the run found."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from minitransformer.bench.figures import (
    decode_figure,
    log_axes,
    plot_timings,
    prefix_figure,
)
from minitransformer.bench.results import Measurement, SuiteResult
from minitransformer.bench.scaling import growth, size_of
from minitransformer.bench.timing import Timing
from minitransformer.colours import ATTENTION, COMPUTED, REFERENCE, REUSED, WHOLE_MODEL
from minitransformer.course.experiments import HITS_SUITE, SCALING_SUITE
from minitransformer.course.notebook import Picture, recorded
from minitransformer.model import costs
from minitransformer.model.config import Config
from minitransformer.plotting import new_figure

_RECORDED_MARKERS = "x+1234"
_ZERO = 1e-8  # where a logarithmic axis shows an error of exactly 0


def attention_growth(against_n: Sequence[Measurement], against_d: Sequence[Measurement]) -> Picture:
    figure, panels = new_figure(2)
    labels = ("n (prompt tokens)", "d (heads x head width)")
    for axes, points, label in zip(panels, (against_n, against_d), labels, strict=True):
        slope = _draw_series(axes, points, ATTENTION)
        axes.set(xlabel=label, title=f"Attention's time has slope {slope:.2f} in {label[0]}")
    return Picture(figure, "Attention's time against n and against d, on log-log axes")


def wider_heads(wider: Sequence[Measurement], more: Sequence[Measurement]) -> Picture:
    figure, (axes,) = new_figure(1)
    slopes = []
    for points, label, fill in [(more, "more heads", ATTENTION), (wider, "wider heads", "white")]:
        sizes = [size_of(point) for point in points]
        plot_timings(axes, sizes, points, label=label, color=ATTENTION, marker="o", mfc=fill)
        slopes.append(growth(points, [point.timing.median for point in points]))
    log_axes(axes, [size_of(point) for point in more])
    axes.set(xlabel="d (heads x head width)", ylabel="time (ms)")
    axes.set_title(f"The slope is {slopes[0]:.2f} with more heads,\nand {slopes[1]:.2f} with wider")
    axes.legend(frameon=False)
    return Picture(figure, "Attention's time against d, for more heads and for wider heads")


def model_growth(points: Sequence[Measurement], config: Config) -> Picture:
    figure, (times, slopes) = new_figure(2)
    slope = _draw_series(times, points, WHOLE_MODEL)
    times.set(
        xlabel="n (prompt tokens)",
        title=f"The whole model: slope {slope:.2f} over the last three n",
    )

    far = np.geomspace(128, 2**20, 40).round()
    counted = _local_slopes(far, [costs.step_flops(config, int(n)) for n in far])
    measured = _local_slopes([p.new for p in points], [p.timing.median for p in points])
    slopes.plot(*counted, ":", color=REFERENCE, label="counted FLOPs")
    slopes.plot(*measured, "o-", color=WHOLE_MODEL, label="your device's time")
    slopes.axvline(costs.crossover(config), color="0.8", zorder=0, label="crossover, by FLOPs")
    slopes.set(xscale="log", xlabel="n (prompt tokens)", ylabel="slope between neighbouring sizes")
    slopes.set_xticks([256, 4096, 65_536, 2**20], ["256", "4,096", "65,536", "1,048,576"])
    slopes.minorticks_off()
    slopes.set_title(f"Size by size, it goes from {measured[1][0]:.2f} to {measured[1][-1]:.2f}")
    slopes.legend(frameon=False, loc="lower right")
    return Picture(figure, "The whole model's time against n, and its slope on the way from 1 to 2")


def decode_steps(points: list[Measurement]) -> Picture:
    figure = decode_figure(SuiteResult(points))
    return Picture(figure, "Time per token against the context, with and without a KV cache")


def donation(timings: Mapping[tuple[bool, int], Timing]) -> Picture:
    """`timings` is keyed by (donated, capacity)."""
    figure, (axes,) = new_figure(1)
    capacities = sorted({capacity for _, capacity in timings})
    for donated, label, style in [(False, "copied", "s-"), (True, "donated", "o-")]:
        times = [1000 * timings[donated, capacity].median for capacity in capacities]
        axes.plot(
            capacities, times, style, color=WHOLE_MODEL if donated else ATTENTION, label=label
        )
    log_axes(axes, capacities)
    ratio = timings[False, capacities[-1]].median / timings[True, capacities[-1]].median
    axes.set(xlabel="capacity (slots)", ylabel="time to write one slot (ms)")
    axes.set_title(f"In the largest buffer, a write that copies\ntakes {ratio:,.0f} times as long")
    axes.legend(frameon=False)
    return Picture(
        figure, "A write's time against the buffer's capacity, with and without donation"
    )


def hit_against_cold(points: list[Measurement]) -> Picture:
    own = SuiteResult(points)
    figure = prefix_figure(own)
    for axes, suffix in zip(figure.axes, sorted({p.new for p in own.series("hit")}), strict=True):
        for marker, (device, suite) in zip(cycle(_RECORDED_MARKERS), recorded(HITS_SUITE).items()):
            pairs = zip(suite.series("cold"), suite.series("hit"), strict=True)
            rows = [
                (h.cached, c.timing.median, h.timing.median) for c, h in pairs if h.new == suffix
            ]
            if not rows:  # the reader chose a suffix that was not recorded
                continue
            prefixes, *times = np.array(rows).T
            lines = axes.plot(
                prefixes, 1000 * np.array(times).T, f"{marker}--", color=REFERENCE, lw=0.8
            )
            lines[0].set_label(f"recorded: {device}")
        axes.legend(frameon=False, fontsize="small")
    return Picture(figure, "Time to first token against the prefix's length, cold and with a hit")


def timelines(first_token: Sequence[float], per_token: Sequence[float], reply: int) -> Picture:
    """Each sequence is (cold, hit), in seconds."""
    figure, (bars, curve) = new_figure(2)
    first, step = 1000 * np.array(first_token), 1000 * np.array(per_token)
    names = ["cold", "hit"]
    bars.barh(
        names,
        first,
        color=[COMPUTED, REUSED],
        height=0.5,
        label=["first token, cold", "first token, hit"],
    )
    bars.barh(
        names,
        step * (reply - 1),
        left=first,
        color="0.75",
        height=0.5,
        label=f"{reply - 1} more tokens",
    )
    bars.invert_yaxis()
    bars.set(xlabel="time since the request (ms)", ylabel="request")
    bars.set_title(
        f"A hit starts sooner. Each later token takes\n"
        f"{step[0]:.1f} ms cold, and {step[1]:.1f} ms after a hit"
    )
    bars.legend(frameon=False, loc="lower right")

    lengths = 4 ** np.arange(7)
    totals = first[:, None] + step.mean() * (lengths - 1)
    saved = 100 * (1 - totals[1] / totals[0])
    curve.plot(lengths, saved, "o-", color=REUSED)
    curve.set(xscale="log", ylim=(0, 100), ylabel="share of the request's time saved (%)")
    curve.set_xticks(lengths, [f"{length:,}" for length in lengths])
    curve.minorticks_off()
    curve.set_xlabel("reply (tokens; projected at the measured pace)")
    curve.set_title(
        f"The hit saves {saved[0]:.0f}% for one token,\nand {saved[-1]:.0f}% for {lengths[-1]:,}"
    )
    return Picture(figure, "Timelines of a cold request and a hit, and the saving by reply length")


def logit_errors(
    splits: Sequence[int],
    correct: Mapping[str, Sequence[float]],
    bugs: Mapping[str, Sequence[float]],
    tolerance: float,
) -> Picture:
    figure, (axes,) = new_figure(1)
    figure.set_size_inches(9, 4.6)
    shades = cycle([ATTENTION, "#8E2F68", "black", WHOLE_MODEL])
    for marker, (name, errors) in zip(cycle("s^xD"), bugs.items()):
        axes.plot(
            splits,
            np.maximum(errors, _ZERO),
            f"{marker}:",
            color=next(shades),
            label=f"bug: {name}",
        )
    for fill, (name, errors) in zip(cycle([REUSED, "white"]), correct.items()):
        axes.plot(
            splits,
            np.maximum(errors, _ZERO),
            "o-",
            color=REUSED,
            mfc=fill,
            label=f"correct: {name}",
        )
    axes.axhline(tolerance, color=REFERENCE, linestyle="--", label="the tolerance")
    axes.set(yscale="log", xlabel="split (tokens reused)", ylabel="largest logit error")
    caught = sum(max(errors) > tolerance for errors in bugs.values())
    name, errors = next(iter(correct.items()))
    axes.set_title(
        f"Rounding in {name} stays under {max(errors):.0e};\n"
        f"{caught} of {len(bugs)} bugs cross the tolerance"
    )
    figure.legend(loc="outside right center", frameon=False)
    return Picture(figure, "Logit error by split on a log axis, for correct code and planted bugs")


def _draw_series(axes: Axes, points: Sequence[Measurement], colour: str) -> float:
    """Draw one series beside its FLOPs and the recorded devices, and return its fitted slope."""
    sizes, seconds = [size_of(p) for p in points], [p.timing.median for p in points]
    plot_timings(axes, sizes, points, color=colour, marker="o", label="your device")
    flops = np.array([p.flops for p in points], float)
    label = f"FLOPs, scaled (slope {growth(points, flops.tolist()):.2f})"
    axes.plot(sizes, 1000 * seconds[-1] * flops / flops[-1], ":", color="black", label=label)
    for marker, (device, suite) in zip(cycle(_RECORDED_MARKERS), recorded(SCALING_SUITE).items()):
        if points[0].series == "attention_d" and not suite.series("attention_head_width"):
            continue  # such a record widened the heads in this series, where we add more
        theirs = [(size_of(p), 1000 * p.timing.median) for p in suite.series(points[0].series)]
        axes.plot(
            *np.array(theirs).T, f"{marker}--", color=REFERENCE, lw=0.8, label=f"recorded: {device}"
        )
    log_axes(axes, sizes)
    axes.set_ylabel("time (ms)")
    axes.legend(frameon=False, fontsize="small")
    return growth(points, seconds)


def _local_slopes(
    sizes: Sequence[float] | np.ndarray, cost: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    logs = np.log(sizes)
    return np.exp((logs[1:] + logs[:-1]) / 2), np.diff(np.log(cost)) / np.diff(logs)
