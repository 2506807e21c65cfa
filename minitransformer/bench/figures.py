"""One figure per suite. Titles state what this run found."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from minitransformer.bench.results import Measurement, SuiteResult
from minitransformer.bench.scaling import size_of
from minitransformer.bench.serving import WAITS, finding_name, loads_in
from minitransformer.bench.tables import case_name
from minitransformer.colours import ATTENTION, COMPUTED, REFERENCE, REUSED, WHOLE_MODEL
from minitransformer.plotting import new_figure

_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")


def scaling_figure(suite: SuiteResult) -> Figure:
    figure, panels = new_figure(2)
    found = suite.findings
    for axes, size, meaning in zip(
        panels, "nd", ("prompt tokens", "heads x head width"), strict=True
    ):
        model = "whole model" if size == "n" else "one-layer model"
        for part, label, colour, marker in [
            ("attention", "one layer's attention", ATTENTION, "o"),
            ("model", model, WHOLE_MODEL, "s"),
        ]:
            points = suite.series(f"{part}_{size}")
            sizes = [size_of(point) for point in points]
            plot_timings(axes, sizes, points, label=label, color=colour, marker=marker)
            per_flop = 1000 * points[-1].timing.median / points[-1].flops
            counted = "FLOPs, scaled to fit" if part == "model" else None
            axes.plot(
                sizes, [p.flops * per_flop for p in points], ":", color=REFERENCE, label=counted
            )
        if size == "d" and (wider := suite.series("attention_head_width")):
            style = {"color": ATTENTION, "marker": "o", "mfc": "white", "ls": "--", "lw": 1}
            plot_timings(axes, list(map(size_of, wider)), wider, label="with wider heads", **style)
        log_axes(axes, [size_of(point) for point in suite.series(f"attention_{size}")])
        axes.set(xlabel=f"{size} ({meaning})", ylabel="time (ms)")
        axes.set_ylim(bottom=axes.get_ylim()[0] / 2)  # room for the legend
        axes.set_title(
            f"Attention grows as "
            f"${size}^{{{found[f'attention_{size}_time_exponent']:.2f}}}$\n"
            f"and the model as ${size}^{{{found[f'model_{size}_time_exponent']:.2f}}}$"
        )
        axes.legend(frameon=False, loc="lower right")
    return figure


def prefix_figure(suite: SuiteResult) -> Figure:
    pairs = list(zip(suite.series("cold"), suite.series("hit"), strict=True))
    suffixes = sorted({hit.new for _, hit in pairs})
    figure, panels = new_figure(len(suffixes), sharey=True)
    for axes, suffix in zip(panels, suffixes, strict=True):
        colds, hits = zip(*(pair for pair in pairs if pair[1].new == suffix), strict=True)
        prefixes = [hit.cached for hit in hits]
        plot_timings(axes, prefixes, colds, label="cold", color=COMPUTED, marker="s")
        plot_timings(axes, prefixes, hits, label="prefix reused", color=REUSED, marker="o")
        log_axes(axes, prefixes)
        axes.set(xlabel="prefix (tokens)", ylabel="time to first token (ms)")
        axes.set_title(
            f"With {suffix:,} new tokens, a hit on {prefixes[-1]:,}\n"
            f"is {colds[-1].timing.median / hits[-1].timing.median:.1f} times as fast as cold"
        )
        axes.legend(frameon=False)
    return figure


def decode_figure(suite: SuiteResult) -> Figure:
    figure, (both, alone) = new_figure(2)
    without, cached = suite.series("without_cache"), suite.series("with_cache")
    contexts = [point.cached for point in cached]
    plot_timings(both, contexts, without, label="no cache", color=COMPUTED, marker="s")
    for axes in (both, alone):
        plot_timings(axes, contexts, cached, label="KV cache", color=REUSED, marker="o")
        axes.set(xlabel="context (tokens)", ylabel="time per token (ms)")
        axes.legend(frameon=False)
    log_axes(both, contexts)
    first, last = cached[0].timing.median, cached[-1].timing.median
    saving = without[-1].timing.median / last
    both.set_title(
        f"At {contexts[-1]:,} tokens, the cache makes\na step {saving:,.0f} times as fast"
    )
    alone.set_title(
        f"A cached step takes {last / first:.1f} times as long\n"
        f"at {contexts[-1]:,} tokens as at {contexts[0]:,}"
    )
    alone.set(xlim=(0, None), ylim=(0, None))
    alone.xaxis.set_major_formatter(_PLAIN_NUMBERS)
    return figure


def roofline_figure(suite: SuiteResult) -> Figure:
    ratios = {case_name(p): p.timing.median / p.floor for p in suite.measurements if p.floor}
    rate, bandwidth = (
        (suite.findings[name] or 0) / 1e9 for name in ("flops_per_second", "bytes_per_second")
    )
    return _ratio_bars(
        ratios,
        f"Steps take {min(ratios.values()):.1f} to {max(ratios.values()):.1f} times their floor\n"
        f"at {rate:,.0f} GFLOP/s and {bandwidth:,.0f} GB/s",
        "time / floor (1 is the device's limit)",
    )


def throughput_figure(suite: SuiteResult) -> Figure:
    pairs = {
        "a queue with a shared prefix,\nagainst no cache": ("uncached_request", "queued_request"),
        "eight sequences in a batch,\nagainst one": ("solo_token", "batched_token"),
        "three tenants by longest prefix,\nagainst arrival": (
            "arrival_order",
            "longest_prefix_order",
        ),
    }
    ratios = {
        name: suite.series(slow)[0].timing.median / suite.series(fast)[0].timing.median
        for name, (slow, fast) in pairs.items()
    }
    title = f"A queue that shares a prefix\nruns {next(iter(ratios.values())):.1f} times as fast"
    return _ratio_bars(ratios, title, "times the rate", rows="")


def serving_figure(suite: SuiteResult) -> Figure:
    figure, panels = new_figure(2)
    loads, titles = loads_in(suite), ("wait for the first token", "wait between tokens")
    for axes, wait, title in zip(panels, WAITS, titles, strict=True):
        medians = {}
        for policy, colour, marker in [
            ("static", REFERENCE, "s"),
            ("continuous", WHOLE_MODEL, "o"),
        ]:
            for percentile, name, line in [(99, "99th percentile", ":"), (50, "median", "-")]:
                names = (finding_name(policy, wait, percentile, load) for load in loads)
                times = [1000 * (suite.findings[each] or 0) for each in names]
                axes.plot(loads, times, marker + line, color=colour, label=f"{policy}, {name}")
            medians[policy] = times[-1]
        axes.set(xlabel="load (1 keeps an unbatched engine just busy)", ylabel=f"{title} (ms)")
        axes.set(xticks=loads, ylim=(0, 1.45 * axes.get_ylim()[1]))  # room for the legend
        axes.set_title(
            f"At a load of {loads[-1]:g}, the median {title}\nis {medians['continuous']:,.0f} ms "
            f"if continuous, {medians['static']:,.0f} ms if static"
        )
        axes.legend(frameon=False, loc="upper left")
    return figure


def transformers_figure(suite: SuiteResult) -> Figure:
    pairs = zip(suite.series("minitransformer"), suite.series("transformers"), strict=True)
    ratios = {case_name(ours): ours.timing.median / peer.timing.median for ours, peer in pairs}
    wins = sum(ratio < 1 for ratio in ratios.values())
    title = f"minitransformer is the faster in {wins} of {len(ratios)} cases"
    return _ratio_bars(ratios, title, "our time / transformers' time (under 1 is faster)")


FIGURES: dict[str, Callable[[SuiteResult], Figure]] = {
    "scaling": scaling_figure,
    "prefix": prefix_figure,
    "decode": decode_figure,
    "roofline": roofline_figure,
    "throughput": throughput_figure,
    "serving": serving_figure,
    "transformers": transformers_figure,
}


def plot_timings(
    axes: Axes, sizes: Sequence[int], points: Sequence[Measurement], **style: Any
) -> None:
    """Medians in milliseconds, with bars from the fastest sample to the slowest."""
    timings = [point.timing for point in points]
    median, fastest, slowest = (
        1000 * np.array([(t.median, t.fastest, t.slowest) for t in timings]).T
    )
    axes.errorbar(sizes, median, (median - fastest, slowest - median), capsize=2, **style)


def log_axes(axes: Axes, sizes: Sequence[int]) -> None:
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(sizes)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_PLAIN_NUMBERS)


def _ratio_bars(
    ratios: dict[str, float], title: str, label: str, rows: str = "cached + new tokens"
) -> Figure:
    figure, (axes,) = new_figure(1)
    bars = axes.barh(list(ratios), list(ratios.values()), color=WHOLE_MODEL)
    axes.bar_label(bars, fmt="%.2f", padding=4, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color=REFERENCE, linestyle="--", zorder=1)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set(title=title, xlabel=label, ylabel=rows)
    return figure
