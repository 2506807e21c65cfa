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
from minitransformer.kernels.dense import dense_attention
from minitransformer.kernels.tuning import ACCELERATOR
from minitransformer.model import flat
from minitransformer.model.block import Step
from minitransformer.store import pool
from tests.steps import padding_for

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


def layers(name, config, step, run=flat.run_blocks_in_place, in_pool=True):
    """The program that runs a group of layers."""
    model, cache = model_and_cache(name, config)
    caches = pool_of(name, config) if in_pool else cache.layers
    x = jax.ShapeDtypeStruct((len(step.positions), config.width), config.dtype)
    return run.lower(
        flat.FlatModel(model).blocks, on(name, x), step, caches, [None] * len(caches)
    ).compile()


def pool_of(name, config):
    def stored(buffer):
        return jax.ShapeDtypeStruct(buffer.shape, pool.stored_dtype(buffer.dtype))

    return on(name, jax.tree.map(stored, model_and_cache(name, config)[1].layers))


def dense(name, config, num_tokens, tiling, run=flat.run_blocks_in_place):
    positions = np.zeros(num_tokens, np.int32)
    attend = jax.tree_util.Partial(dense_attention, length=np.int32(0), tiling=tiling)
    return layers(name, config, Step(positions, positions, attend), run, in_pool=False)


def paged(name, config, tuning=ACCELERATOR, **sizes):
    return layers(name, config, padding_for(model_and_cache(name, config)[0], tuning, **sizes))


def whole_decode(name, config):
    """A small batch with its embedding and logits, which the engine compiles apart."""

    def run(model, step, caches):
        model = flat.FlatModel(model)
        x, _ = model.run(step.positions, step, caches, ACCELERATOR, donate=True)
        return model.logits(x, np.arange(len(x))), caches

    model = model_and_cache(name, config)[0]
    step = padding_for(model, ACCELERATOR, rows=8, num_keys=1)
    return jax.jit(run, donate_argnums=2).lower(model, step, pool_of(name, config)).compile()


def copy(name, config, write=pool.write_slots):
    """What a copy to or from the store runs in each layer: a read of some slots, and a write."""
    cache, slots = pool_of(name, config)[0], np.zeros(512, np.int32)
    rows = on(name, jax.eval_shape(pool.read_slots, cache, slots))
    return pool.read_slots.lower(cache, slots).compile(), write.lower(cache, slots, rows).compile()


@cache
def step(name, kind, tuning=ACCELERATOR):
    config, chunk, batch = bench_config(name), tuning.chunk_sizes[-1], tuning.batch_sizes[-1]
    return {
        "prefill": lambda: dense(name, config, chunk, tuning.prefill_tiling(chunk)),
        "decode": lambda: dense(name, config, 1, tuning.decode_tiling(CONTEXT)),
        "paged prefill": lambda: paged(name, config, tuning, count=chunk),
        "paged decode": lambda: paged(name, config, tuning, rows=1, num_keys=CONTEXT),
        "batch": lambda: paged(name, config, tuning, rows=batch, num_keys=batch * CONTEXT),
    }[kind]()
