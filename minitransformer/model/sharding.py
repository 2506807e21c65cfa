"""Spreading a model and its cache over several devices, by heads.

This is placement only: XLA sees where the arrays are, and splits the work to match. Each device
has some heads, with their KV, and a slice of the feed-forward network. Heads never need each
other, so devices talk just twice a layer, to add up the results of `output` and `down`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from minitransformer.model.cache import KVCache
from minitransformer.model.checks import check_type
from minitransformer.model.config import Config
from minitransformer.model.flat import HEADS, whole_everywhere
from minitransformer.model.transformer import Transformer

_SPLIT_BY_OUTPUTS = {"query", "key", "value", "gate", "up", "output_gate"}
_SPLIT_BY_INPUTS = {"output", "down"}


def shard(model: Transformer, mesh: Mesh) -> Transformer:
    """A copy of the model, spread over all of the mesh's devices."""
    check_type("model", model, Transformer)
    mesh, model = head_mesh(mesh, model.config), nnx.clone(model)
    for path, weight in parameters(model):
        # Other processes' devices can be reached only from the host's memory.
        numbers = np.asarray(weight[...]) if mesh.is_multi_process else weight[...]
        weight.set_value(jax.device_put(numbers, placement(path, weight.shape, mesh)))
    return model


def parameters(model: Transformer) -> list[tuple[Sequence[object], nnx.Param]]:
    """Each with its path, such as ("blocks", 0, "query", "weight")."""
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


def head_mesh(mesh: Mesh, config: Config) -> Mesh:
    """The same devices along one axis, on which XLA is free to choose how results are split."""
    check_type("mesh", mesh, Mesh)
    check_type("config", config, Config)
    for layer, name in product(range(config.num_layers), ("num_kv_heads", "mlp_width")):
        if (size := getattr(config.of_layer(layer), name)) % mesh.size:
            raise ValueError(f"{mesh.size} devices cannot share {name} = {size} equally")
    return Mesh(mesh.devices.flatten(), (HEADS,))


def placement(path: Sequence[object], shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """Where a parameter goes. A matrix is [outputs, inputs], with each head's rows together."""
    if _SPLIT_BY_OUTPUTS.intersection(path):
        split = PartitionSpec(HEADS)
    elif len(shape) == 1:  # norms and the other biases are small: every device has them
        split = PartitionSpec()
    elif _SPLIT_BY_INPUTS.intersection(path):
        split = PartitionSpec(None, HEADS)
    elif shape[0] % mesh.size == 0:  # an embedding table, by whichever side divides
        split = PartitionSpec(HEADS)
    else:
        split = PartitionSpec(None, None if shape[1] % mesh.size else HEADS)
    return NamedSharding(mesh, split)


def empty_cache(config: Config, capacity: int, mesh: Mesh | None) -> KVCache:
    """`KVCache.empty`, with each head's buffers on the device that has that head."""
    if mesh is None:
        return KVCache.empty(config, capacity)
    mesh = head_mesh(mesh, config)
    shapes = jax.eval_shape(lambda: KVCache.empty(config, capacity))

    def zeros(like: jax.Array, *split: str) -> jax.Array:  # never whole on any one device
        return jnp.zeros(like.shape, like.dtype, device=NamedSharding(mesh, PartitionSpec(*split)))

    return replace(
        shapes,
        keys=jax.tree.map(lambda buffer: zeros(buffer, HEADS), shapes.keys),
        values=jax.tree.map(lambda buffer: zeros(buffer, HEADS), shapes.values),
        states=jax.tree.map(zeros, shapes.states),
        length=zeros(shapes.length),
    )


def from_each_device(own: bytes, sharding: Any) -> list[bytes]:
    """Every process offers equally many bytes, and all get those of each device's process."""
    row, mesh = np.frombuffer(own, np.uint8)[None], sharding.mesh
    placement = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    rows = jax.make_array_from_callback((mesh.size, len(own)), placement, lambda index: row)
    return [each.tobytes() for each in np.asarray(_gathered(rows))]


_gathered = jax.jit(whole_everywhere)
