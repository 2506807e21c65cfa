"""Attention over pages, for one sequence's chunk or for one token each of several sequences.

It visits every page that any row needs, once. A table says which rows may see which. So a prefix
that a batch has in common is read from memory once per step, and not once per row:

    page              7   2   9   4     sequence 0 has pages [7, 2, 9]
    first position    0  32  64  64     sequence 1 has pages [7, 2, 4]
    row 0 sees it     x   x   x   .
    row 1 sees it     x   x   .   x

One sequence's pages are visited in order. Its tiles then hold just what a dense cache's would, so
the two give the same bits.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from minitransformer.kernels.tiled import Mask, Tile, attend_in_tiles, in_sight
from minitransformer.kernels.tuning import Reading


class PageTable(NamedTuple):
    """The table above, cut into tiles. It has a fixed size, and only the first tiles are in use."""

    pages: Int[ArrayLike, "tiles n"]
    first_positions: Int[ArrayLike, "tiles n"]
    filled: Int[ArrayLike, "tiles n"]  # how many of each page's slots are in use
    seen_by: Bool[ArrayLike, "tiles n rows"]  # a single row stands for every token of a chunk
    open_tiles: Int[ArrayLike, ""]  # so many at the start are wholly in every row's past
    num_tiles: Int[ArrayLike, ""]


def page_table(
    leases: Sequence[tuple[Sequence[int], int]],
    new_tokens: int,
    rows: int,
    most_pages: int,
    page_size: int,
    reading: Reading,
    window: int | None = None,
) -> PageTable:
    """`leases` has each sequence's pages, and its length before this step's `new_tokens`.

    The pages behind a `window` are left out. A loop leaves out whole tiles, so that the others hold
    what a dense cache's would.
    """
    per_tile = reading.tile // page_size
    size = most_pages if reading.span is None else reading.span // page_size
    size += -size % per_tile
    columns, seen_by = np.zeros((3, size), np.int32), np.zeros((size, rows), bool)
    entry_of: dict[int, int] = {}
    for row, (pages, length) in enumerate(leases):
        first = max(length - window + 1, 0) // page_size if window else 0
        first -= first % per_tile if reading.span is None else 0
        starts = np.arange(first * page_size, length + new_tokens, page_size)
        pages = pages[first : first + len(starts)]
        filled = np.minimum(length + new_tokens - starts, page_size)
        entries = [entry_of.setdefault(page, len(entry_of)) for page in pages]
        columns[:, entries], seen_by[entries, row] = (pages, starts, filled), True
    in_common = int(np.cumprod(seen_by[:, : len(leases)].all(axis=1)).sum())  # leading pages only
    past = 0 if window else min((length // page_size for _, length in leases), default=0)
    open_tiles, num_tiles = min(in_common, past) // per_tile, -(-len(entry_of) // per_tile)
    by_tile = *columns.reshape(3, -1, per_tile), seen_by.reshape(-1, per_tile, rows)
    return PageTable._make([*by_tile, np.int32(open_tiles), np.int32(num_tiles)])


@partial(jax.jit, static_argnames=("page_size", "reading", "window"))  # traced once for all layers
def paged_attention(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K slots H"],
    values: Float[Array, "K slots H"],
    query_positions: Int[Array, "T"],
    table: PageTable,
    page_size: int,
    reading: Reading,
    window: int | None = None,
) -> Float[Array, "K G T H"]:
    pages, first_positions, filled, seen_by, open_tiles, num_tiles = map(jnp.asarray, table)
    (heads, _, head_width), offsets = keys.shape, jnp.arange(page_size)
    # From pages to slots. Done inside the loop, this would be fused into the scores, and be slow.
    positions = (first_positions[..., None] + offsets).reshape(len(pages), -1)
    in_use = (offsets < filled[..., None]).reshape(len(pages), -1)
    seen_by = jnp.repeat(seen_by.swapaxes(1, 2), page_size, axis=2)

    def read_tile(number: Array) -> Tile:
        def gather(buffer: Array) -> Array:
            by_page = buffer.reshape(heads, -1, page_size, head_width)
            found = by_page.at[:, pages[number]].get(mode="promise_in_bounds")
            return found.reshape(heads, -1, head_width)

        return gather(keys), gather(values)

    def read_mask(number: Array) -> Mask:
        is_near = in_sight(query_positions, positions[number], window)
        return seen_by[number] & is_near, in_use[number]

    return attend_in_tiles(queries, read_tile, read_mask, open_tiles, num_tiles, reading)
