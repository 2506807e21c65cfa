"""Memory for stored KV: numbered slots, each with one token's keys and values for every layer.

In a cache, a token's slot is its position. Here any token can go in any slot, so a prefix can be
split anywhere without moving a number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from minitransformer.model.cache import KVCache, write_slots
from minitransformer.model.config import Config

# Memory is taken as it is needed, in equal slabs, and tokens are copied in equal batches.
# Equal shapes mean that the copy compiles once in each direction.
SLAB_BYTES = 64 * 2**20
COPY_BATCH = 256
_NO_SLOT = np.iinfo(np.int32).max


class SlotPool:
    """Hands out slots, and copies KV between them and a cache. Not thread-safe."""

    def __init__(self, config: Config, max_bytes: int) -> None:
        most_slots = max_bytes // config.kv_bytes_per_token
        num_slabs = -(-max_bytes // SLAB_BYTES)
        self.config = config
        self.slab_size = most_slots // num_slabs
        if self.slab_size == 0:
            raise ValueError(
                f"max_bytes={max_bytes:,} cannot hold one token of this model, "
                f"which takes {config.kv_bytes_per_token:,} bytes"
            )
        self.capacity = num_slabs * self.slab_size
        self.clear()

    def clear(self) -> None:
        self.slabs = [KVCache.empty(self.config, self.slab_size)]
        self._released: list[int] = []
        self._first_unused = 0

    @property
    def num_free(self) -> int:
        return len(self._released) + self.capacity - self._first_unused

    def allocate(self, count: int) -> list[int]:
        """Take `count` slots, or as many as are free."""
        count = min(count, self.num_free)
        slots = [self._released.pop() for _ in range(min(count, len(self._released)))]
        unused = range(self._first_unused, self._first_unused + count - len(slots))
        self._first_unused = unused.stop
        while len(self.slabs) * self.slab_size < self._first_unused:
            self.slabs.append(KVCache.empty(self.config, self.slab_size))
        return sorted([*slots, *unused])

    def release(self, slots: Sequence[int]) -> None:
        self._released += slots

    def save(self, cache: KVCache, start: int, slots: Sequence[int]) -> None:
        """Copy the cache's tokens from position `start` on into `slots`."""
        for slab, rows, positions in self._batches(slots, start):
            self.slabs[slab] = _copy(cache, positions, self.slabs[slab], rows)

    def restore(self, slots: Sequence[int], cache: KVCache) -> KVCache:
        """Make `slots` the cache's contents. Consumes the cache passed in."""
        for slab, rows, positions in self._batches(slots, start=0):
            cache = _copy(self.slabs[slab], rows, cache, positions)
        return replace(cache, length=jnp.asarray(len(slots), jnp.int32))

    def warm_up(self, cache: KVCache) -> KVCache:
        """Compile both copies by copying nothing. Consumes the cache passed in."""
        nothing = np.full(COPY_BATCH, _NO_SLOT, np.int32)
        self.slabs[0] = _copy(cache, nothing, self.slabs[0], nothing)
        return _copy(self.slabs[0], nothing, cache, nothing)

    def _batches(
        self, slots: Sequence[int], start: int
    ) -> Iterator[tuple[int, Int[np.ndarray, "batch"], Int[np.ndarray, "batch"]]]:
        """Each batch is a slab, rows in that slab, and the cache positions that go with them."""
        slabs, rows = np.divmod(np.asarray(slots, np.int64), self.slab_size)
        for slab in np.unique(slabs):
            members = np.flatnonzero(slabs == slab)
            for first in range(0, len(members), COPY_BATCH):
                batch = members[first : first + COPY_BATCH]
                yield int(slab), _padded(rows[batch]), _padded(start + batch)


def _padded(indices: Int[np.ndarray, "n"]) -> Int[np.ndarray, "batch"]:
    padding = (0, COPY_BATCH - len(indices))
    return np.pad(indices.astype(np.int32), padding, constant_values=_NO_SLOT)


@partial(jax.jit, donate_argnames="target")
def _copy(
    source: KVCache,
    source_slots: Int[Array, "batch"],
    target: KVCache,
    target_slots: Int[Array, "batch"],
) -> KVCache:
    def copy_buffer(origin: Array, destination: Array) -> Array:
        rows = jnp.take(origin, source_slots, axis=1, mode="clip")
        return write_slots(destination, target_slots, rows)

    keys = tuple(map(copy_buffer, source.keys, target.keys))
    values = tuple(map(copy_buffer, source.values, target.values))
    return KVCache(keys, values, target.length)
