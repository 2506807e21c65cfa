"""The device's two limits, arithmetic and memory, and how far each case is from them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from minitransformer.bench.plans import Plan
from minitransformer.bench.results import SuiteResult
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import Hits, bench_engine, engine_case, step_measurement
from minitransformer.model import costs
from minitransformer.model.config import Config
from minitransformer.model.transformer import Transformer


def run(model: Transformer, plan: Plan, timer: Timer) -> SuiteResult:
    config = model.config
    rate = matrix_rate(plan.matrix_size, config.dtype, timer)
    bandwidth = memory_bandwidth(plan.stream_bytes, timer)
    engine = bench_engine(model, plan.capacity)
    timer.progress("compiling the engine")
    engine.warm_up(batches=False)
    hits = Hits(engine, max(cached for cached, _ in plan.cases))
    timings = timer.compare({case: engine_case(hits, *case) for case in plan.cases}, "roofline")
    measurements = [
        step_measurement("step", config, *case, timing, floor(config, *case, rate, bandwidth))
        for case, timing in timings.items()
    ]
    return SuiteResult(measurements, {"flops_per_second": rate, "bytes_per_second": bandwidth})


def floor(config: Config, cached: int, new: int, rate: float, bandwidth: float) -> float:
    """A step can be no faster than its arithmetic, nor than its memory traffic."""
    flops, traffic = costs.step_flops(config, new, cached), costs.step_bytes(config, new, cached)
    return max(flops / rate, traffic / bandwidth)


def matrix_rate(size: int, dtype: str, timer: Timer) -> float:
    """FLOPs a second in a large square product, as precise as the model's are."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda x, weights: jnp.matmul(x, weights.T, precision="highest"))
    return 2 * size**3 / _least_time(partial(multiply, matrix, matrix), timer, "matrix rate")


def memory_bandwidth(num_bytes: int, timer: Timer) -> float:
    """Bytes read a second, by whichever is faster of a sum and a matrix-vector product."""
    matrix, vector = jnp.ones((num_bytes // 4096, 1024)), jnp.ones(1024)
    cases = partial(jax.jit(jnp.sum), matrix), partial(jax.jit(jnp.matmul), matrix, vector)
    return matrix.nbytes / min(_least_time(case, timer, "memory bandwidth") for case in cases)


def _least_time(case: Callable[[], object], timer: Timer, title: str) -> float:
    """For a limit, the fastest sample counts.

    An accelerator's is of several calls in a row, or the wait for each to start would count too.
    """
    calls = 1 if jax.default_backend() == "cpu" else 8
    return timer.time(lambda: [case() for _ in range(calls)], title).fastest / calls
