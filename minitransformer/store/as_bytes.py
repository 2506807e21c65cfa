"""KV and states as the bytes that go into a file, and back."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt8

from minitransformer.model.block import LayerCache
from minitransformer.model.states import States
from minitransformer.store.chunk_files import CHUNK
from minitransformer.store.pool import Layout, in_groups, read_slots, write_slots

# Keys, and then values. If the layers differ in shape, all their heads lie side by side as one.
Bytes = UInt8[np.ndarray, "2 layers K tokens bytes"]


def read_kv(layers: Sequence[LayerCache | None], slots: Sequence[int]) -> Bytes:
    (padded,) = in_groups(slots, CHUNK)
    read = jax.device_get([read_slots(cache, padded) for cache in layers if cache])
    kv = [np.stack(cache)[:, :, : len(slots)].view(np.uint8) for cache in read]
    if _are_alike(layers):
        return np.stack(kv, axis=1)
    heads = [head for each in kv for head in each.swapaxes(0, 1)]
    return np.concatenate(heads, axis=-1)[:, None, None]


def write_kv(layers: list[LayerCache | None], slots: Sequence[int], kv: Bytes) -> None:
    """At most a chunk. Each of the caches is consumed, and replaced in its list."""
    (padded,) = in_groups(slots, CHUNK)
    kv, start, are_alike = kv.take(range(CHUNK), axis=3, mode="clip"), 0, _are_alike(layers)
    for number, (layer, cache) in enumerate(each for each in enumerate(layers) if each[1]):
        assert cache is not None
        if are_alike:
            own = kv[:, number]
        else:
            end = start + cache.keys.nbytes // cache.keys.shape[1]
            own, start = np.stack(np.split(kv[:, 0, 0, :, start:end], len(cache.keys), -1), 1), end
        layers[layer] = write_slots(cache, padded, LayerCache(*own.view(cache.keys.dtype)))


def bytes_of(states: States) -> UInt8[np.ndarray, "bytes"]:
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(states)]).view(np.uint8)


def states_from(content: UInt8[np.ndarray, "bytes"], layout: Layout) -> Any:
    shapes, structure = jax.tree.flatten(layout.states)
    parts = np.split(content.view(np.float32), np.cumsum([each.size for each in shapes])[:-1])
    arrays = [
        jax.device_put(p.reshape(s.shape), s.sharding) for p, s in zip(parts, shapes, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)


def _are_alike(layers: Sequence[LayerCache | None]) -> bool:
    return len({buffer.shape for buffer in jax.tree.leaves(layers)}) == 1
