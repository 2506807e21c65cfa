"""Memory for stored KV: numbered slots, each with one token's keys and values for every layer.

In a cache, a token's slot is its position. Here any token can go in any slot, so a prefix can be
split anywhere without moving a number.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int
from numpy.typing import ArrayLike

from minitransformer.model.cache import NOWHERE, KVCache, write_slots
from minitransformer.model.config import Config
from minitransformer.model.sharding import empty_cache
from minitransformer.model.tuning import tuning


class SlotPool:
    """Hands out slots, and copies KV between them and a cache. Not thread-safe.

    Memory is taken as it is needed, in slabs of one shape, which share one compiled copy.
    """

    def __init__(self, config: Config, max_bytes: int, mesh: Mesh | None) -> None:
        """`mesh` is None unless the model is spread over several devices."""
        most_slots = max_bytes // config.kv_bytes_per_token
        num_slabs = -(-max_bytes // tuning().slab_bytes)
        self.config, self.mesh = config, mesh
        self.slab_size = most_slots // num_slabs
        if self.slab_size == 0:
            raise ValueError(
                f"max_bytes={max_bytes:,} cannot hold one token of this model, "
                f"which takes {config.kv_bytes_per_token:,} bytes"
            )
        self.capacity = num_slabs * self.slab_size
        self.clear()

    def clear(self) -> None:
        self.slabs = [empty_cache(self.config, self.slab_size, self.mesh)]
        self._released: list[int] = []
        self._first_unused = 0

    def allocate(self, count: int) -> list[int]:
        """Take `count` slots. The caller has made sure that so many are free."""
        slots = [self._released.pop() for _ in range(min(count, len(self._released)))]
        unused = range(self._first_unused, self._first_unused + count - len(slots))
        self._first_unused = unused.stop
        while len(self.slabs) * self.slab_size < self._first_unused:
            self.slabs.append(empty_cache(self.config, self.slab_size, self.mesh))
        return sorted([*slots, *unused])

    def release(self, slots: Sequence[int]) -> None:
        self._released += slots

    def save(self, cache: KVCache, positions: Sequence[int], slots: Sequence[int]) -> None:
        """Copy the cache's tokens at `positions` into `slots`."""
        for slab, rows, in_cache in self._by_slab(slots, positions):
            self.slabs[slab] = copy_slots(cache, in_cache, self.slabs[slab], rows)

    def restore(self, slots: Sequence[int], cache: KVCache) -> KVCache:
        """Make `slots` the cache's contents. Consumes the cache passed in."""
        for slab, rows, in_cache in self._by_slab(slots, range(len(slots))):
            cache = copy_slots(self.slabs[slab], rows, cache, in_cache)
        return cache.with_length(len(slots))

    def warm_up(self, cache: KVCache) -> KVCache:
        """Compile both copies by copying nothing. Consumes the cache passed in."""
        self.slabs[0] = copy_slots(cache, [0], self.slabs[0], [NOWHERE])
        return copy_slots(self.slabs[0], [0], cache, [NOWHERE])

    def _by_slab(
        self, slots: Sequence[int], positions: Sequence[int]
    ) -> Iterator[tuple[int, Int[np.ndarray, "n"], Int[np.ndarray, "n"]]]:
        """Each slab, the slots' rows in it, and the cache positions that go with them."""
        slabs, rows = np.divmod(np.asarray(slots, np.int64), self.slab_size)
        in_cache = np.asarray(positions)
        for slab in np.unique(slabs):
            yield int(slab), rows[slabs == slab], in_cache[slabs == slab]


def copy_slots(
    source: KVCache, source_slots: ArrayLike, target: KVCache, target_slots: ArrayLike
) -> KVCache:
    """Copy tokens' KV from one set of buffers to another. Consumes `target`.

    They go in padded groups of one size, so that the copy compiles once.
    """
    size, pairs = tuning().copy_size, np.array([source_slots, target_slots], np.int32)
    pairs = np.pad(pairs, ((0, 0), (0, -pairs.shape[1] % size)), constant_values=NOWHERE)
    for start in range(0, pairs.shape[1], size):
        origins, destinations = pairs[:, start : start + size]
        target = _copy(source, origins, target, destinations)
    return target


@partial(jax.jit, donate_argnames="target")
def _copy(
    source: KVCache,
    source_slots: Int[Array, "n"],
    target: KVCache,
    target_slots: Int[Array, "n"],
) -> KVCache:
    def copy_buffer(origin: Array, destination: Array) -> Array:
        rows = jnp.take(origin, source_slots, axis=1, mode="clip")
        return write_slots(destination, target_slots, rows)

    keys = tuple(map(copy_buffer, source.keys, target.keys))
    values = tuple(map(copy_buffer, source.values, target.values))
    return KVCache(keys, values, target.length)
