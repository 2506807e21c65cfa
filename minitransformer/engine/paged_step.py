"""One step as compiled code, and the padded arrays that tell it what to do."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.paged import PageTable, page_table, paged_attention
from minitransformer.kernels.tuning import Reading
from minitransformer.model.cache import Step, run_step
from minitransformer.model.sharding import whole_everywhere
from minitransformer.store.pages import Lease, Pages
from minitransformer.store.pool import KV, NOWHERE


class Shape(NamedTuple):
    """Each of these is compiled once."""

    rows: int  # sequences: one for a prefill
    num_tokens: int  # of all the rows together
    reading: Reading
    page_size: int
    most_pages: int  # that the rows could have between them
    windows: tuple[int | None, ...] = (None,)  # each that some layer has gets a table of its own

    def reading_for(self, window: int | None) -> Reading:
        most = self.rows * (window + 2 * self.page_size) if window else None  # with part-seen pages
        return self.reading if most is None else self.reading.within(most)


class Inputs(NamedTuple):
    step: Step
    tables: list[PageTable]
    last_tokens: Int[ArrayLike, "rows"]  # where in the step each row's last token is


def padded_inputs(
    shape: Shape, pages: Pages, leases: Sequence[Lease], new_tokens: Sequence[Sequence[int]]
) -> Inputs:
    """Each lease is followed by its new tokens, and all have equally many."""
    count = len(new_tokens[0]) if leases else 0
    tokens, positions, slots = np.zeros((3, shape.num_tokens), np.int32)
    slots[:] = NOWHERE
    for row, lease in enumerate(leases):
        start, place = lease.length, slice(row * count, (row + 1) * count)
        tokens[place], positions[place] = new_tokens[row], range(start, start + count)
        slots[place] = pages.slots(lease, start, start + count)
    held = [(lease.pages, lease.length) for lease in leases]
    sizes = count, shape.rows, shape.most_pages, shape.page_size
    tables = [page_table(held, *sizes, shape.reading_for(each), each) for each in shape.windows]
    last_tokens = np.arange(1, shape.rows + 1, dtype=np.int32) * count - 1
    return Inputs(Step(tokens, positions, slots), tables, last_tokens)


@partial(jax.jit, static_argnames=("structure", "shape"), donate_argnames="kv")
def paged_step(
    structure: Any, weights: list[Array], shape: Shape, inputs: Inputs, kv: KV
) -> tuple[Float[Array, "rows V"], KV]:
    """Each row's last logits, and the pool with the step's KV in it."""
    model, (step, tables, last_tokens) = jax.tree.unflatten(structure, weights), inputs

    def read(queries: Array, keys: Array, values: Array, window: int | None = None) -> Array:
        table = tables[shape.windows.index(window)]
        sizes = shape.page_size, shape.reading_for(window), window
        return paged_attention(queries, keys, values, step.positions, table, *sizes)

    x, keys, values = run_step(model, step, *kv, read)
    return whole_everywhere(model.unembed(x[last_tokens])), (keys, values)
