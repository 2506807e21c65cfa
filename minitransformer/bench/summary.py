"""What a suite's figures mean, in a few plain sentences."""

from collections.abc import Callable, Iterator

from minitransformer.bench.results import Measurement, Result, SuiteResult
from minitransformer.bench.serving import SHARERS, finding_name, loads_in


def summary(result: Result) -> str:
    """A paragraph for each suite, as Markdown."""
    paragraphs = (
        " ".join([*_SENTENCES.get(name, lambda suite: [])(suite), *_failures(suite)])
        for name, suite in result.suites.items()
    )
    return "\n\n".join(filter(None, paragraphs))


def _equivalence(suite: SuiteResult) -> Iterator[str]:
    if all(check.passed for check in suite.checks):
        largest = max(check.difference or 0 for check in suite.checks if check.bound is not None)
        yield f"Caching changes no answer: in float32, no logit moved by more than {largest:.1g}."


def _scaling(suite: SuiteResult) -> Iterator[str]:
    def doubling(series: str) -> str:
        exponent = suite.findings[f"{series}_time_exponent"] or 0
        return f"{2**exponent:.1f} times as long (an exponent of {exponent:.2f})"

    yield "Attention's work is n² · d, for n tokens and heads whose widths add up to d."
    yield f"In long prompts, twice the tokens take {doubling('attention_n')},"
    yield f"and twice the heads {doubling('attention_d')}."
    yield f"Heads twice as wide take {doubling('attention_head_width')}:"
    yield "they have no more scores to put through the softmax."
    yield f"For the whole model, twice the tokens take {doubling('model_n')}."
    by_flops, by_time = (suite.findings[f"crossover_tokens_by_{by}"] for by in ("flops", "time"))
    yield f"Attention is most of its arithmetic beyond {by_flops:,.0f} tokens,"
    yield (
        f"and most of its time beyond about {by_time:,.0f}."
        if by_time
        else "but these times show no such point."
    )


def _prefix(suite: SuiteResult) -> Iterator[str]:
    cold, hit = max(_pairs(suite, "cold", "hit"), key=lambda pair: (pair[1].cached, -pair[1].new))
    yield f"With {hit.cached:,} tokens found in the store and {hit.new:,} new ones, the first token"
    yield f"comes after {_ms(hit)}. Without the store it takes {_ms(cold)},"
    yield f"or {_ratio(cold, hit):.1f} times as long."
    ((miss, off),) = _pairs(suite, "miss", "store_off")
    yield f"A request that finds nothing takes {_ratio(miss, off):.2f} times as long for looking."


def _decode(suite: SuiteResult) -> Iterator[str]:
    pairs = _pairs(suite, "without_cache", "with_cache")
    (_, first), (without, last) = pairs[0], pairs[-1]
    yield f"With a KV cache, the token after {first.cached:,} others takes {_ms(first)},"
    yield f"and the token after {last.cached:,} takes {_ms(last)}."
    yield f"Without one, that token takes {_ratio(without, last):,.0f} times as long."


def _roofline(suite: SuiteResult) -> Iterator[str]:
    rate, bandwidth = (suite.findings[f"{what}_per_second"] or 0 for what in ("flops", "bytes"))
    yield f"This device does {rate / 1e9:,.0f} billion operations a second,"
    yield f"and reads {bandwidth / 1e9:,.0f} GB. Those limits set a floor under every step's time."
    for name, is_decode in [("A prefill", False), ("A decode step", True)]:
        points = [point for point in suite.measurements if (point.new == 1) == is_decode]
        if ratios := [point.timing.median / point.floor for point in points if point.floor]:
            yield f"{name} takes {min(ratios):.1f} to {max(ratios):.1f} times its floor."


def _throughput(suite: SuiteResult) -> Iterator[str]:
    queue, batch, order = (
        _ratio(*_pairs(suite, *names)[0])
        for names in [
            ("uncached_request", "queued_request"),
            ("solo_token", "batched_token"),
            ("arrival_order", "longest_prefix_order"),
        ]
    )
    yield f"A queue of {suite.findings['queued_requests']:.0f} requests that share a prefix"
    yield f"is served {queue:.1f} times as fast as one at a time with no store."
    yield f"Eight replies in a batch give tokens {batch:.1f} times as fast as one."
    yield f"When the store is too small, sorting a queue by prefix makes it {order:.1f} times as"
    before, after = (suite.findings[f"{by}_order_hit_rate"] for by in ("arrival", "longest_prefix"))
    yield f"fast, because {after:.0%} of its tokens are reused rather than {before:.0%}."


def _serving(suite: SuiteResult) -> Iterator[str]:
    load = loads_in(suite)[-1]
    continuous, static = (
        1000 * (suite.findings[finding_name(policy, "first_token", 50, load)] or 0)
        for policy in ("continuous", "static")
    )
    yield f"When requests come {load:g} times as fast as they could be served one by one,"
    yield f"a typical one waits {continuous:,.0f} ms for its first token if it may join a running"
    yield f"batch, and {static:,.0f} ms if it may not."
    ((pause, prefill),) = _pairs(suite, "longest_pause", "whole_prefill")
    yield f"A prompt that takes {_ms(prefill)} holds up another's stream for at most {_ms(pause)}."
    memory = suite.findings["kv_of_16_sharing_requests_over_one"]
    yield f"{SHARERS} requests that share a prefix use {memory:.2f} times the memory of one."


def _transformers(suite: SuiteResult) -> Iterator[str]:
    ratios = [_ratio(*pair) for pair in _pairs(suite, "minitransformer", "transformers")]
    yield f"minitransformer takes {min(ratios):.2f} to {max(ratios):.2f} times as long as"
    yield f"transformers, and is the faster in {sum(r < 1 for r in ratios)} of {len(ratios)} cases."


def _failures(suite: SuiteResult) -> list[str]:
    return [f"This check failed: {check.name}." for check in suite.checks if not check.passed]


def _pairs(suite: SuiteResult, first: str, second: str) -> list[tuple[Measurement, Measurement]]:
    return list(zip(suite.series(first), suite.series(second), strict=True))


def _ratio(first: Measurement, second: Measurement) -> float:
    return first.timing.median / second.timing.median


def _ms(point: Measurement) -> str:
    milliseconds = 1000 * point.timing.median
    return f"{milliseconds:,.{0 if milliseconds >= 20 else 1}f} ms"


_SENTENCES: dict[str, Callable[[SuiteResult], Iterator[str]]] = {
    "equivalence": _equivalence,
    "scaling": _scaling,
    "prefix": _prefix,
    "decode": _decode,
    "roofline": _roofline,
    "throughput": _throughput,
    "serving": _serving,
    "transformers": _transformers,
}
