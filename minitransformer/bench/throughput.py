"""Many requests: a shared prefix, a batched decode, and tenants who compete for one store."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from minitransformer.bench.plans import Plan
from minitransformer.bench.results import SuiteResult
from minitransformer.bench.timing import Seconds, Timer
from minitransformer.bench.workloads import bench_engine, random_tokens, step_measurement
from minitransformer.engine.engine import Engine
from minitransformer.engine.prefix_store import PrefixStore
from minitransformer.model.transformer import Transformer

SEQUENCES, TENANTS, REQUESTS_PER_TENANT = 8, 3, 4


def run(model: Transformer, plan: Plan, timer: Timer) -> SuiteResult:
    engine = bench_engine(model, plan.capacity)
    timer.progress("compiling the engine")
    engine.warm_up()
    parts = [part(engine, plan, timer) for part in (shared_prefix, batched_decode, tenants)]
    return SuiteResult(
        [measurement for part in parts for measurement in part.measurements],
        {name: value for part in parts for name, value in part.findings.items()},
    )


def shared_prefix(engine: Engine, plan: Plan, timer: Timer) -> SuiteResult:
    """Time per request. The queue starts on an empty store; uncached is sampled, one per round."""
    count, prefix, new, reply = plan.queue
    prompts = [random_tokens(prefix) + random_tokens(new, seed) for seed in range(1, count + 1)]
    cases = {
        "uncached_request": partial(_per, 1, engine, prompts[:1], reply, timer, use_cache=False),
        "queued_request": partial(_per, count, engine, prompts, reply, timer),
    }
    timings = timer.compare(cases, "a queue with a shared prefix")
    return SuiteResult(
        [step_measurement(name, engine.model.config, prefix, new, timings[name]) for name in cases],
        {
            "queued_requests": count,
            "uncached_requests_sampled": timings["uncached_request"].samples,
        },
    )


def batched_decode(engine: Engine, plan: Plan, timer: Timer) -> SuiteResult:
    """Time per reply token, for short prompts that share nothing. Their prefill is included."""
    _, _, length, queued_reply = plan.queue
    reply = 4 * queued_reply  # long enough for decode to outweigh the prefill
    prompts = [random_tokens(length, seed) for seed in range(SEQUENCES)]
    cases = {
        name: partial(_per, count * reply, engine, prompts[:count], reply, timer)
        for name, count in [("solo_token", 1), ("batched_token", SEQUENCES)]
    }
    timings = timer.compare(cases, "batched decode")
    config = engine.model.config
    return SuiteResult([step_measurement(name, config, length, 1, timings[name]) for name in cases])


def tenants(engine: Engine, plan: Plan, timer: Timer) -> SuiteResult:
    """Time per request when three tenants take turns, and the store has room for two."""
    config, prefix, new = engine.model.config, plan.prefixes[0], plan.suffixes[0]
    store = PrefixStore(2 * (prefix + new) * config.kv_bytes_per_token, ttl=None)
    engine = Engine(engine.model, engine.tokenizer, store=store, capacity=engine.capacity)
    prompts = [
        random_tokens(prefix, seed=turn % TENANTS) + random_tokens(new, seed=100 + turn)
        for turn in range(TENANTS * REQUESTS_PER_TENANT)
    ]
    findings: dict[str, float | None] = {}

    def serve(order: str) -> Seconds:
        read_before = store.stats().read_tokens
        seconds = _per(len(prompts), engine, prompts, 1, timer, order=order)
        read = store.stats().read_tokens - read_before
        findings[f"{order}_order_hit_rate"] = read / sum(map(len, prompts))
        return seconds

    cases = {f"{order}_order": partial(serve, order) for order in ("arrival", "longest_prefix")}
    timings = timer.compare(cases, "three tenants")
    return SuiteResult(
        [step_measurement(name, config, prefix, new, timings[name]) for name in cases], findings
    )


def _per(
    units: int,
    engine: Engine,
    prompts: Sequence[list[int]],
    reply: int,
    timer: Timer,
    **options: Any,
) -> Seconds:
    """The time to serve the prompts from an empty store, divided into so many units."""
    engine.store.clear()
    started = timer.clock()
    engine.generate_many(prompts, reply, **options)
    return Seconds((timer.clock() - started) / units)
