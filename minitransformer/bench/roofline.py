"""The device's two limits, arithmetic and memory, and how far each case is from them."""

from functools import partial

import jax
import jax.numpy as jnp

from minitransformer.bench.plans import Plan
from minitransformer.bench.results import SuiteResult
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import Steps, step_measurement
from minitransformer.model import costs
from minitransformer.model.config import Config
from minitransformer.model.transformer import Transformer


def run(model: Transformer, plan: Plan, timer: Timer) -> SuiteResult:
    config = model.config
    rate = matrix_rate(plan.matrix_size, config.dtype, timer)
    bandwidth = memory_bandwidth(plan.stream_bytes, timer)
    steps = Steps(model, plan.capacity)
    timings = timer.compare({case: partial(steps.run, *case) for case in plan.cases}, "roofline")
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
    """FLOPs a second in a large square product. A limit, so the fastest sample counts."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = partial(jax.jit(lambda x, weights: x @ weights.T), matrix, matrix)
    return 2 * size**3 / timer.time(product, "matrix rate").fastest


def memory_bandwidth(num_bytes: int, timer: Timer) -> float:
    """Bytes read a second, by whichever is faster of a sum and a matrix-vector product."""
    matrix, vector = jnp.ones((num_bytes // 4096, 1024)), jnp.ones(1024)
    cases = {
        "sum": partial(jax.jit(jnp.sum), matrix),
        "product": partial(jax.jit(jnp.matmul), matrix, vector),
    }
    timings = timer.compare(cases, "memory bandwidth")
    return matrix.nbytes / min(timing.fastest for timing in timings.values())
