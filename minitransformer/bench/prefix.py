"""Time to first token with and without a stored prefix, through the engine."""

from collections.abc import Sequence
from functools import partial
from itertools import product

from minitransformer.bench.plans import Plan
from minitransformer.bench.results import Measurement, SuiteResult
from minitransformer.bench.timing import Timer, compilations
from minitransformer.bench.workloads import Hits, bench_engine, cold_request, step_measurement
from minitransformer.engine.engine import Engine
from minitransformer.model.transformer import Transformer


def run(model: Transformer, plan: Plan, timer: Timer) -> SuiteResult:
    engine = bench_engine(model, plan.capacity)
    timer.progress("compiling the engine")
    with compilations() as compiled:
        engine.warm_up()
    measurements = hit_against_cold(engine, plan.prefixes, plan.suffixes, timer)
    return SuiteResult(measurements, {"warm_up_compile_seconds": sum(compiled)})


def hit_against_cold(
    engine: Engine, prefixes: Sequence[int], suffixes: Sequence[int], timer: Timer
) -> list[Measurement]:
    """A hit's time includes the look-up, and copying the prefix's KV out of the store."""
    timer.progress("storing the prefix")
    hits = Hits(engine, max(prefixes))
    cases = {}
    for suffix, prefix in product(suffixes, prefixes):
        cases["cold", prefix, suffix] = partial(cold_request, engine, prefix + suffix)
        cases["hit", prefix, suffix] = partial(hits.run, prefix, suffix)
    measurements = []
    for (series, prefix, suffix), timing in timer.compare(cases, "hit against cold").items():
        cached, new = (prefix, suffix) if series == "hit" else (0, prefix + suffix)
        measurements.append(step_measurement(series, engine.model.config, cached, new, timing))
    return measurements
