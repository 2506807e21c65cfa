"""The arrays behind the pages: for each layer, a buffer of keys and a buffer of values."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Float, Int, Shaped

from minitransformer.model.array_checks import buffer_layout
from minitransformer.model.cache import Buffers
from minitransformer.model.config import Config

NOWHERE = 2**31 - 1  # a slot past the end of any buffer: what is written there is dropped
PAGES_PER_COPY = 8
ROUNDING_BYTES = 2**22  # so that pools of nearly one size share their compiled code
KV = tuple[Buffers, Buffers]  # keys and values


class Pool:
    """Takes memory as its pages come into use. It doubles, since each size is compiled anew."""

    def __init__(self, config: Config, page_size: int, placement: Sharding | None) -> None:
        self.config, self.page_size, self.placement = config, page_size, placement
        self._first_pages = self._most_pages = 0
        self.reset()

    @property
    def num_pages(self) -> int:
        return self.kv[0][0].shape[1] // self.page_size

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.config.kv_bytes_per_token

    def reset(self) -> None:
        none = tuple(self._zeros(0) for _ in range(self.config.num_layers))
        self.kv: KV = none, none

    def plan(self, first: int, most: int) -> None:
        """Say how many pages to start with, and how many there can ever be."""
        self._first_pages, self._most_pages = first, most

    def cover(self, page: int) -> None:
        """Grow, if need be, until that page exists."""
        if page < self.num_pages:
            return
        num_pages = min(max(page + 1, 2 * self.num_pages, self._first_pages), self._most_pages)
        num_pages += -num_pages % max(ROUNDING_BYTES // self.page_bytes, 1)
        buffers, layers = [*self.kv[0], *self.kv[1]], self.config.num_layers
        self.reset()  # so that each old buffer is freed as soon as it has been replaced
        for number, old in enumerate(buffers):
            buffers[number] = _starting_with(self._zeros(num_pages), old)
        self.kv = tuple(buffers[:layers]), tuple(buffers[layers:])

    def copy_page(self, source: int, target: int) -> None:
        self.cover(target)
        offsets = np.arange(self.page_size, dtype=np.int32)
        rows = _read(self.kv, source * self.page_size + offsets)
        self.kv = _write(self.kv, target * self.page_size + offsets, rows)

    def copy_in(self, dense: KV, positions: Sequence[int], slots: Sequence[int]) -> None:
        """Copy a dense cache's tokens at `positions` into `slots`."""
        self.cover(max(slots, default=-1) // self.page_size)
        for sources, targets in self._in_groups(positions, slots):
            self.kv = _write(self.kv, targets, _read(dense, sources))

    def copy_out(self, slots: Sequence[int], dense: KV) -> KV:
        """Put `slots` at the start of a dense cache's buffers, which are consumed."""
        for sources, targets in self._in_groups(slots, range(len(slots))):
            dense = _write(dense, targets, _read(self.kv, sources))
        return dense

    def rows(self, slots: Sequence[int]) -> Shaped[np.ndarray, "2 layers K n H"]:
        """These slots' keys and values, on the host."""
        groups = [np.array(_read(self.kv, sources)) for sources, _ in self._in_groups(slots, slots)]
        return np.ascontiguousarray(np.concatenate(groups, axis=3)[:, :, :, : len(slots)])

    def with_rows(self, dense: KV | None, slots: Sequence[int], rows: np.ndarray) -> KV:
        """The pool's buffers, or a `dense` cache's, consumed and with such rows in these slots."""
        if dense is None:
            self.cover(max(slots) // self.page_size)
        kv = dense or self.kv
        for sources, targets in self._in_groups(range(len(slots)), slots):
            keys, values = rows.take(sources, axis=3, mode="clip")
            kv = _write(kv, targets, (tuple(keys), tuple(values)))
        return kv

    def _in_groups(self, sources: Sequence[int], targets: Sequence[int]) -> Iterator[np.ndarray]:
        """Padded to one size, so that a copy of any length compiles once."""
        size, pairs = PAGES_PER_COPY * self.page_size, np.array([sources, targets], np.int32)
        pairs = np.pad(pairs, ((0, 0), (0, -pairs.shape[1] % size)), constant_values=NOWHERE)
        return (pairs[:, start : start + size] for start in range(0, pairs.shape[1], size))

    def _zeros(self, num_pages: int) -> Float[Array, "K slots H"]:
        layout = buffer_layout(self.config, num_pages * self.page_size, least=0)
        return jnp.zeros(*layout, device=self.placement)


@partial(jax.jit, donate_argnames="larger")
def _starting_with(larger: Float[Array, "K more H"], old: Float[Array, "K slots H"]) -> Array:
    return larger.at[:, : old.shape[1]].set(old)


@jax.jit
def _read(kv: KV, slots: Int[Array, "n"]) -> KV:
    return jax.tree.map(lambda buffer: jnp.take(buffer, slots, axis=1, mode="clip"), kv)


@partial(jax.jit, donate_argnames="kv")
def _write(kv: KV, slots: Int[Array, "n"], rows: KV) -> KV:
    return jax.tree.map(lambda buffer, new: buffer.at[:, slots].set(new, mode="drop"), kv, rows)
