"""Dropping tokens from a cache, so that a stream can run on past its capacity."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from minitransformer.kernels.packing import packed, unpacked
from minitransformer.model.array_checks import check_cache, is_traced
from minitransformer.model.block import LayerCache
from minitransformer.model.cache import KVCache
from minitransformer.model.checks import check_type
from minitransformer.model.flat import Flat
from minitransformer.model.transformer import Transformer


class Unmoved(NamedTuple):
    """A narrow cache's keys as they were first written, which `evict` keeps beside the moved ones.

    Each rotation has to be rounded again. If each began from the last, the errors would add up.
    """

    keys: tuple[Any, ...]
    shifts: Int[ArrayLike, "slots"]  # how far each has moved since
    length: Any  # the keys from here on came later, and have not moved

    def truncated(self, length: Int[Array, ""]) -> "Unmoved":
        return self._replace(length=jnp.minimum(self.length, length))


def evict(model: Transformer, cache: KVCache, *, keep: Any) -> KVCache:
    """A cache with only the slots in `keep`, which close up to the positions 0, 1, 2 and so on.

    RoPE's rotations add up, so a key moves to a new position by being rotated back. But it
    was computed with the dropped tokens in view, so a prefill of the kept ones would differ.
    """
    check_type("model", model, Transformer)
    check_type("cache", cache, KVCache)
    check_cache(cache, model)
    if model.config.family == "gpt2":
        raise ValueError(
            "this model has learned positions. They are mixed into all of its keys and values, "
            "so a token cannot be moved to another: prefill the kept tokens afresh"
        )
    if cache.states:
        raise ValueError(
            "this model has layers that keep a state. Every token is mixed into it, so none can "
            "be taken out again: prefill the kept tokens afresh"
        )
    slots = _checked_slots(keep, cache)
    # All the slots are moved, so that there is one shape to compile.
    sources = np.concatenate([slots, np.arange(len(slots), cache.capacity)]).astype(np.int32)
    length = jnp.full_like(cache.length, np.int32(len(slots)))
    before = cache.unmoved or Unmoved(cache.keys, np.zeros_like(sources), np.int32(0))
    had_moved = sources < int(before.length)
    shifts = np.where(had_moved, np.asarray(before.shifts)[sources], 0)
    shifts = (shifts + np.arange(len(sources)) - sources).astype(np.int32)
    layers, originals = zip(
        *(
            _moved(own, first, had_moved, sources, shifts, Flat.of(block)) if own else (None, None)
            for block, own, first in zip(model.blocks, cache.layers, before.keys, strict=True)
        ),
        strict=True,
    )
    is_narrow = (model.config.kv_dtype or model.config.dtype) != "float32"
    unmoved = Unmoved(originals, jnp.asarray(shifts), length + 0) if is_narrow else None
    return replace(KVCache.of(layers, length), unmoved=unmoved)


@jax.jit
def _moved(
    cache: LayerCache,
    first_keys: Array,
    had_moved: Bool[Array, "S"],
    sources: Int[Array, "S"],
    shifts: Int[Array, "S"],
    block: Flat,
) -> tuple[LayerCache, Array]:
    """The layer's new cache, and its keys as they were first written."""
    kept = jnp.where(had_moved[:, None], first_keys[:, sources], cache.keys[:, sources])
    rotated = block.module().with_positions(unpacked(kept, jnp.float32), shifts)
    # Packing rounds, so a key that stays where it is keeps its bits.
    keys = jnp.where(shifts[:, None] == 0, kept, packed(rotated, kept.dtype))
    return LayerCache(keys, cache.values[:, sources]), kept


def _checked_slots(keep: Any, cache: KVCache) -> Int[np.ndarray, "kept"]:
    if is_traced([keep, cache.length]):
        raise ValueError("evict has to check its slots, so it cannot be called inside jit")
    slots, length = np.asarray(keep), int(cache.length)
    if slots.ndim != 1 or (slots.size and slots.dtype.kind not in "iu"):
        raise ValueError("keep must be a list of slots, such as [*range(4), *range(100, 164)]")
    if length > cache.capacity:
        raise ValueError("this cache has overflowed, so what it holds cannot be trusted")
    slots = slots.astype(np.int64)
    if (np.diff([-1, *slots, length]) <= 0).any():
        raise ValueError(f"keep must be in rising order, and within the {length:,} slots in use")
    return slots
