"""Time to first token with and without a stored prefix, through the engine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count, product

import jax

from minitransformer.bench.plans import Plan
from minitransformer.bench.results import Measurement, SuiteResult
from minitransformer.bench.timing import Timer, compilations
from minitransformer.bench.workloads import (
    Hits,
    bench_engine,
    cold_request,
    random_tokens,
    step_measurement,
)
from minitransformer.engine.engine import Engine
from minitransformer.model.transformer import Transformer


def run(model: Transformer, plan: Plan, timer: Timer) -> SuiteResult:
    engine = bench_engine(model, plan.capacity)
    timer.progress("compiling the engine")
    with compilations() as compiled:
        engine.warm_up(batches=False)
    measurements = hit_against_cold(engine, plan.prefixes, plan.suffixes, timer)
    measurements += miss_against_no_store(engine, plan.prefixes[1], timer)
    return SuiteResult(measurements, {"warm_up_compile_seconds": sum(compiled)})


def hit_against_cold(
    engine: Engine, prefixes: Sequence[int], suffixes: Sequence[int], timer: Timer
) -> list[Measurement]:
    """A hit's time includes the look-up, and the copy of its last partial page."""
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


def miss_against_no_store(engine: Engine, length: int, timer: Timer) -> list[Measurement]:
    """What the store costs when it does not help: a whole request, until its KV has been stored."""
    prompt, strangers = random_tokens(length), count()

    def request(use_cache: bool) -> object:
        engine.generate(prompt, 1, use_cache=use_cache, namespace=str(next(strangers)))
        return jax.live_arrays()  # for the timer to wait on

    cases = {"miss": partial(request, True), "store_off": partial(request, False)}
    # The difference is small, so it takes more rounds to show through the noise.
    timings = replace(timer, rounds=5 * timer.rounds).compare(cases, "a miss against no store")
    return [step_measurement(name, engine.model.config, 0, length, timings[name]) for name in cases]
