"""The arrays behind the pages: each layer's cache, with one slot for every token of every page.

Compiled code is made for one size of array, so a pool that grew as it filled would keep stopping
for the compiler. It is made at its full size instead. On a CPU that costs nothing until it is used.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Sharding
from jaxtyping import Array, Int

from minitransformer.devices import free_bytes
from minitransformer.kernels.packing import BFLOAT16_BITS
from minitransformer.model.block import LayerCache

NOWHERE = 2**31 - 1  # a slot past the end of any buffer: what is written there is dropped
SLOTS_PER_COPY = 256
ROUNDING_BYTES = 2**22  # so that pools of nearly one size share their compiled code
MOST_OF_FREE_MEMORY = 0.8  # a step needs some too
_OUT_OF_MEMORY = (jax.errors.JaxRuntimeError, MemoryError, OSError)


class Layout(NamedTuple):
    """Models with equal layouts can keep their KV in one pool."""

    shapes: list[LayerCache | None]  # of each layer's cache, if it had just one slot
    placement: Sharding
    states: Any = ()  # the shapes of one sequence's, if the model is a hybrid

    @property
    def token_bytes(self) -> int:
        return _bytes_in(self.shapes)

    @property
    def state_bytes(self) -> int:
        return _bytes_in(self.states)


def _bytes_in(shapes: Any) -> int:
    return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(shapes))


class Pool:
    """It has no arrays until `resize`, since it is the first model that says what a slot holds."""

    layout: Layout

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.layers: list[Any] = []  # a LayerCache for each, or None if it keeps no KV

    @property
    def num_pages(self) -> int:
        return next((each.keys.shape[1] // self.page_size for each in self.layers if each), 0)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in jax.tree.leaves(self.layers))

    def resize(self, layout: Layout, least: int, wanted: int, in_use: Sequence[int]) -> int:
        """Make room for the `wanted` pages, or as many as the device can hold. Returns how many."""
        page_bytes = layout.token_bytes * self.page_size
        may_fit = int(MOST_OF_FREE_MEMORY * self.free_bytes(layout.placement)) // page_bytes
        count = max(min(wanted, may_fit), least)
        while True:
            rounded = count + -count % max(ROUNDING_BYTES // page_bytes, 1)
            if self.num_pages >= rounded:
                return count
            try:
                buffer = partial(_buffer, rounded * self.page_size, layout.placement)
                layers = jax.block_until_ready(jax.tree.map(buffer, layout.shapes))
                break
            except _OUT_OF_MEMORY:  # another process may hold much of the device
                if count == least:
                    raise
                count = max(count // 2, least)
        slots = [slot for page in in_use for slot in self._slots_of(page)]
        copy_slots(self.layers, slots, layers, slots)
        self.layout, self.layers = layout, layers
        return count

    def free_bytes(self, placement: Sharding) -> float:
        return placement.num_devices * min(map(free_bytes, placement.addressable_devices))

    def copy_page(self, source: int, target: int) -> None:
        slots = self._slots_of(source), self._slots_of(target)
        copy_slots(self.layers, slots[0], self.layers, slots[1], at_once=self.page_size)

    def is_intact(self) -> bool:
        """False if a program failed after it had been given the buffers to overwrite."""
        with suppress(RuntimeError):
            jax.block_until_ready(self.layers)
            return True
        return False

    def _slots_of(self, page: int) -> range:
        return range(page * self.page_size, (page + 1) * self.page_size)


def stored_dtype(dtype: Any) -> Any:
    return BFLOAT16_BITS if dtype == jnp.bfloat16 else dtype


def _buffer(num_slots: int, placement: Sharding, one_slot: jax.ShapeDtypeStruct) -> Array:
    heads, _, width = one_slot.shape
    dtype = stored_dtype(one_slot.dtype)
    if placement.device_set == {jax.devices()[0]} and jax.default_backend() == "cpu":
        return jax.device_put(_unwritten((heads, num_slots, width), dtype), placement)
    return jnp.zeros((heads, num_slots, width), dtype, device=placement)


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _unwritten(shape: tuple[int, ...], dtype: Any) -> Array:
    """The operating system finds memory for each part of an array when that is first written.

    `jnp.empty` would write zeros to it all. This has a function fill it, which writes nothing.
    """
    return buffer_callback(lambda context, out: None, jax.ShapeDtypeStruct(shape, dtype))()


def copy_slots(
    source: Sequence[LayerCache],
    source_slots: Sequence[int],
    target: list[LayerCache],
    target_slots: Sequence[int],
    at_once: int = SLOTS_PER_COPY,
) -> None:
    """In every layer. Each of the `target` caches is consumed, and replaced in its list."""
    for from_slots, to_slots in zip(
        in_groups(source_slots, at_once), in_groups(target_slots, at_once), strict=True
    ):
        for layer, cache in enumerate(source):
            if cache is not None:
                target[layer] = write_slots(target[layer], to_slots, read_slots(cache, from_slots))


def in_groups(slots: Sequence[int], size: int = SLOTS_PER_COPY) -> Iterator[Int[np.ndarray, "n"]]:
    """Padded to one size, so that a copy of any length compiles once."""
    padded = np.pad(np.array(slots, np.int32), (0, -len(slots) % size), constant_values=NOWHERE)
    return iter(padded.reshape(-1, size))


@jax.jit
def read_slots(cache: LayerCache, slots: Int[Array, "n"]) -> LayerCache:
    return jax.tree.map(lambda buffer: jnp.take(buffer, slots, axis=1, mode="clip"), cache)


@partial(jax.jit, donate_argnames="cache")
def write_slots(cache: LayerCache, slots: Int[Array, "n"], new: Any) -> LayerCache:
    """The bits are copied as they are, whatever dtype `new` has."""

    def write(buffer: Array, rows: Array) -> Array:
        return buffer.at[:, slots].set(rows.view(buffer.dtype), mode="drop")

    return jax.tree.map(write, cache, new)
