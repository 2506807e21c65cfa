"""A suite's result as Markdown tables."""

from collections.abc import Sequence
from typing import Any

from minitransformer.bench.results import Measurement, Result, SuiteResult
from minitransformer.bench.serving import PERCENTILES, POLICIES, WAITS, finding_name, loads_in
from minitransformer.bench.timing import Timing

_SCALING_TITLES = {
    "attention_n": "One layer's attention against n",
    "model_n": "The whole model against n",
    "attention_d": "One layer's attention against d",
    "attention_head_width": "The same, with heads that get wider and no more numerous",
    "model_d": "A one-layer model against d",
}
# Series that are set side by side, and what the ratio of their times is called.
_PAIRS = (
    ("cold", "hit", "cold / hit"),
    ("without_cache", "with_cache", "without / with"),
    ("decode_after_cold", "decode_after_hit", "cold / hit"),
    ("miss", "store_off", "miss / off"),
    ("uncached_request", "queued_request", "times the rate"),
    ("solo_token", "batched_token", "times the rate"),
    ("arrival_order", "longest_prefix_order", "times the rate"),
    ("longest_pause", "whole_prefill", "pause / prefill"),
    ("minitransformer", "transformers", "ours / theirs"),
)


def device_name(environment: dict[str, Any]) -> str:
    cores = f", {environment['cpu_cores']} cores" if environment["backend"] == "cpu" else ""
    return f"{environment['device']}{cores}"


def describe_run(result: Result) -> str:
    return (
        f"{device_name(result.environment)}; shape {result.plan['shape']}, {result.plan['dtype']}"
    )


def case_name(point: Measurement) -> str:
    return f"{point.cached:,} + {point.new:,}"


def suite_markdown(name: str, suite: SuiteResult) -> str:
    parts = [f"## {name}"]
    for series, title in _SCALING_TITLES.items():
        if suite.series(series):
            parts += [f"{title}:", _scaling_table(suite.series(series))]
    if suite.series("step"):
        parts.append(_roofline_table(suite.series("step")))
    parts += [_pair_table(suite, *pair) for pair in _PAIRS if suite.series(pair[0])]
    if loads_in(suite):
        for wait in WAITS:
            parts += [f"Milliseconds, {wait.replace('_', ' ')}:", _waits_table(suite, wait)]
    if suite.checks:
        parts.append(_checks_table(suite))
    return "\n\n".join(parts) + "\n"


def _scaling_table(points: Sequence[Measurement]) -> str:
    rows = [
        (f"{p.new:,}", f"{p.width:,}", _number(p.flops / 1e9), _time(p.timing), _compile(p))
        for p in points
    ]
    return _table(("n", "d", "GFLOPs", "ms (spread)", "compile s"), rows)


def _roofline_table(points: Sequence[Measurement]) -> str:
    rows = [
        (
            case_name(p),
            _time(p.timing),
            _number(p.floor * 1000),
            _number(p.timing.median / p.floor),
            _compile(p),
        )
        for p in points
        if p.floor
    ]
    return _table(("cached + new", "ms (spread)", "floor ms", "time / floor", "compile s"), rows)


def _pair_table(suite: SuiteResult, first: str, second: str, ratio: str) -> str:
    rows = [
        (
            case_name(b),
            _time(a.timing),
            _time(b.timing),
            _number(a.timing.median / b.timing.median),
            _compile(a, b),
        )
        for a, b in zip(suite.series(first), suite.series(second), strict=True)
    ]
    times = (f"{series.replace('_', ' ')}, ms" for series in (first, second))
    return _table(("cached + new", *times, ratio, "compile s"), rows)


def _waits_table(suite: SuiteResult, wait: str) -> str:
    columns = [(policy, percentile) for percentile in PERCENTILES for policy in POLICIES]

    def cell(load: float, policy: str, percentile: int) -> str:
        return _number(1000 * (suite.findings[finding_name(policy, wait, percentile, load)] or 0))

    rows = [[f"{load:g}", *(cell(load, *each) for each in columns)] for load in loads_in(suite)]
    names = (f"{policy}, {'median' if at == 50 else f'p{at}'}" for policy, at in columns)
    return _table(("load", *names), rows)


def _checks_table(suite: SuiteResult) -> str:
    rows = [
        (
            check.name,
            "not finite" if check.difference is None else f"{check.difference:.2g}",
            "none" if check.bound is None else f"{check.bound:.2g}",
            "FAILED" if not check.passed else "reported" if check.bound is None else "passed",
        )
        for check in suite.checks
    ]
    return _table(("check", "difference", "bound", "verdict"), rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _time(timing: Timing) -> str:
    median, low, high = (_number(s * 1000) for s in (timing.median, timing.fastest, timing.slowest))
    return f"{median} ({low} to {high})"


def _compile(*points: Measurement) -> str:
    return f"{sum(point.timing.compile_time for point in points):.1f}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
