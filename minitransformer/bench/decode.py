"""Time per token against the context, with a KV cache and without."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from minitransformer.bench.plans import Plan
from minitransformer.bench.results import Measurement, SuiteResult
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import Steps, step_measurement
from minitransformer.model.transformer import Transformer


def run(model: Transformer, plan: Plan, timer: Timer) -> SuiteResult:
    return SuiteResult(step_against_context(model, plan.contexts, timer, plan.capacity))


def step_against_context(
    model: Transformer, contexts: Sequence[int], timer: Timer, capacity: int | None = None
) -> list[Measurement]:
    """Without a cache, each new token means a prefill of the whole context.

    The buffer is the same size throughout, so any growth comes from the context alone.
    """
    steps, config = Steps(model, capacity or max(contexts) + 1), model.config
    without = timer.compare({n: partial(steps.run, 0, n + 1) for n in contexts}, "without a cache")
    # Those runs left real KV in the buffer. Steps this short need more rounds to settle.
    cached = replace(timer, rounds=5 * timer.rounds).compare(
        {n: partial(steps.run, n, 1) for n in contexts}, "with a cache"
    )
    return [
        *(step_measurement("without_cache", config, 0, n + 1, without[n]) for n in contexts),
        *(step_measurement("with_cache", config, n, 1, cached[n]) for n in contexts),
    ]
