"""The package's programs, compiled by XLA's CUDA compiler for GPUs that are only described."""

from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental import topologies

import minitransformer as mt
from minitransformer.bench.plans import plan_for
from minitransformer.engine.paged_step import Shape, padded_inputs, paged_step
from minitransformer.kernels.tuning import ACCELERATOR
from minitransformer.model import inference
from minitransformer.store import pool
from minitransformer.store.pages import Pages

DESCRIPTION = """gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {threads}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {block_memory}
  shared_memory_per_core: {core_memory} core_count: {cores} fpus_per_core: {fpus}
  clock_rate_ghz: {clock} memory_bandwidth: {bandwidth} l2_cache_size: {l2}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  device_memory_size: {memory} cuda_compute_capability {{ {capability} }}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 13 }}
device_description_str: "{name}"
"""
GPUS = {
    "H100": {
        "capability": "major: 9 feature_extension: ACCELERATED_FEATURES",
        **{"cores": 132, "fpus": 128, "threads": 2048, "clock": 1.98},
        **{"block_memory": 232_448, "core_memory": 233_472, "l2": 50 * 2**20},
        **{"bandwidth": 3_352_320_000_000, "memory": 84_942_979_072},
    },
    "T4": {
        "capability": "major: 7 minor: 5",
        **{"cores": 40, "fpus": 64, "threads": 1024, "clock": 1.59},
        **{"block_memory": 65_536, "core_memory": 65_536, "l2": 4 * 2**20},
        **{"bandwidth": 320_000_000_000, "memory": 15_800_000_000},
    },
}


SLOTS = 2**19  # in a cache or a pool: so many that nothing else is as large as one of its buffers
CONTEXT = 4000


@cache
def gpu(name):
    description = DESCRIPTION.format(name=name, **GPUS[name])
    try:
        topology = topologies.get_topology_desc(
            name, "cuda", topology="1x1x1", target_config=description
        )
    except Exception as error:
        pytest.fail(f"Cannot run: XLA's CUDA compiler did not start: {error}", pytrace=False)
    return topology.devices[0]


def bench_config(name):
    """Two layers, which show the pattern, of what `bench` would choose on that GPU."""
    memory = {"bytes_limit": 0.75 * GPUS[name]["memory"], "bytes_in_use": 0}
    capability = gpu(name).compute_capability
    device = Mock(platform="gpu", compute_capability=capability, memory_stats=lambda: memory)
    return replace(plan_for(device, full=True).config, num_layers=2)


def on(name, arrays):
    """Their shapes alone, as if on that GPU."""
    placement = jax.sharding.SingleDeviceSharding(gpu(name))
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement), arrays
    )


def model_and_cache(name, config):
    model = nnx.eval_shape(lambda: mt.Transformer(config, rngs=nnx.Rngs(0)))
    return on(name, (model, jax.eval_shape(lambda: mt.KVCache.empty(config, SLOTS))))


def dense(name, config, num_tokens, reading, step=inference._forward_in_place):
    model, cache = model_and_cache(name, config)
    return step.lower(model, np.zeros(num_tokens, np.int32), num_tokens, cache, reading).compile()


def paged(name, config, rows, num_tokens, reading):
    model, cache = model_and_cache(name, config)
    size, (weights, structure) = ACCELERATOR.page_size, jax.tree.flatten(model)
    shape = Shape(rows, num_tokens, reading, size, config.context_length // size)
    inputs = padded_inputs(shape, Pages(size, 0), [], [])
    return paged_step.lower(structure, weights, shape, inputs, (cache.keys, cache.values)).compile()


def copy(name, config, read=pool._read, write=pool._write):
    """What a copy to or from the store runs: a read of some slots, and a write of them."""
    cache, slots = model_and_cache(name, config)[1], np.zeros(512, np.int32)
    kv = cache.keys, cache.values
    rows = on(name, jax.eval_shape(read, kv, slots))
    return read.lower(kv, slots).compile(), write.lower(kv, slots, rows).compile()


@cache
def step(name, kind, tuning=ACCELERATOR):
    config, chunk, batch = bench_config(name), tuning.chunk_sizes[-1], tuning.batch_sizes[-1]
    prefill = tuning.prefill_reading()
    decode = tuning.decode_reading(CONTEXT)
    return {
        "prefill": lambda: dense(name, config, chunk, prefill),
        "decode": lambda: dense(name, config, 1, decode),
        "paged prefill": lambda: paged(name, config, 1, chunk, prefill),
        "paged decode": lambda: paged(name, config, 1, 1, decode),
        "batch": lambda: paged(name, config, batch, batch, tuning.decode_reading(batch * CONTEXT)),
    }[kind]()
