"""The package's programs, compiled by XLA's CUDA compiler for GPUs that are only described."""

from functools import cache

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies

import minitransformer as mt
from minitransformer.engine.paged_step import Shape, padded_inputs, paged_step
from minitransformer.kernels.tuning import ACCELERATOR
from minitransformer.model import inference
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


@cache
def gpu(name):
    description = DESCRIPTION.format(name=name, **GPUS[name])
    topology = topologies.get_topology_desc(
        name, "cuda", topology="1x1x1", target_config=description
    )
    return topology.devices[0]


def on(device, arrays):
    """Their shapes alone, as if on that device."""
    placement = jax.sharding.SingleDeviceSharding(device)
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=placement), arrays
    )


def model_and_cache(device, config, capacity):
    model = nnx.eval_shape(lambda: mt.Transformer(config, rngs=nnx.Rngs(0)))
    return on(device, (model, jax.eval_shape(lambda: mt.KVCache.empty(config, capacity))))


def dense(device, config, capacity, num_tokens, reading):
    model, cache = model_and_cache(device, config, capacity)
    tokens = np.zeros(num_tokens, np.int32)
    return inference._forward_in_place.lower(model, tokens, num_tokens, cache, reading).compile()


def paged(device, config, capacity, rows, num_tokens, reading):
    model, cache = model_and_cache(device, config, capacity)
    size = ACCELERATOR.page_size
    shape = Shape(rows, num_tokens, reading, size, capacity // size)
    inputs, (weights, structure) = (
        padded_inputs(shape, Pages(size, 0), [], []),
        jax.tree.flatten(model),
    )
    return paged_step.lower(structure, weights, shape, inputs, (cache.keys, cache.values)).compile()
