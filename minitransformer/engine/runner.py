"""Running a step on the device: jobs become padded arrays, and those go through compiled code."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from minitransformer.engine.request import Request
from minitransformer.engine.sampling import Sampler
from minitransformer.engine.snapshot import Snapshot
from minitransformer.kernels.paged import PageTable, page_table, paged_attention
from minitransformer.kernels.tuning import Tuning
from minitransformer.model.cache import Step, run_step
from minitransformer.store.pages import Pages
from minitransformer.store.pool import KV, NOWHERE, Pool

Logits = Float[Array, "V"]


class Runner:
    """The `run` that the loop is given."""

    def __init__(self, pool: Pool, pages: Pages, tuning: Tuning) -> None:
        self.pool, self.pages, self.tuning = pool, pages, tuning

    def __call__(self, requests: Sequence[Request], count: int) -> list[Logits]:
        by_model = defaultdict(list)  # engines that share a store may have different weights
        for request in requests:
            by_model[request.model.identity].append(request)
        logits: dict[Request, Logits] = {}
        for batch in by_model.values():
            logits.update(zip(batch, self._run(batch, count), strict=True))
        return [logits[request] for request in requests]

    def compile(self, model: Snapshot, batch_sizes: Sequence[int]) -> None:
        """Compile each chunk size, these batch sizes, sampling and the copy of a page."""
        shapes = [(1, size) for size in self.tuning.chunk_sizes] + [(n, n) for n in batch_sizes]
        programs = [_paged_step.lower(*self._arguments(model, [], 0, *shape)) for shape in shapes]
        with ThreadPoolExecutor(os.cpu_count()) as threads:  # one program keeps few cores busy
            list(threads.map(lambda program: program.compile(), programs))
        for shape in shapes:  # with no requests, every token is padding and nothing is written
            logits, _, self.pool.kv = _paged_step(*self._arguments(model, [], 0, *shape))
            Sampler(temperature=0, top_k=None, top_p=1, seed=0)(logits[0]).block_until_ready()
        self.pool.copy_page(0, 0)

    def _run(self, batch: Sequence[Request], count: int) -> Sequence[Logits]:
        if batch[0].is_prefilling:
            rows, num_tokens = 1, self.tuning.padded_chunk(count)
        else:
            rows = num_tokens = self.tuning.padded_batch(len(batch))
        arguments = self._arguments(batch[0].model, batch, count, rows, num_tokens)
        logits, is_finite, self.pool.kv = _paged_step(*arguments)
        if batch[0].is_prefilling:
            is_finite.block_until_ready()  # or chunks would pile up ahead of a cancellation
        elif len(batch) > 1 and not np.asarray(is_finite)[: len(batch)].all():
            # A weight of 0 does not cancel a NaN, so one row's NaN spoils the others. Part them.
            return [self._run([request], count)[0] for request in batch]
        return logits[: len(batch)]

    def _arguments(
        self, model: Snapshot, batch: Sequence[Request], count: int, rows: int, num_tokens: int
    ) -> tuple[Any, ...]:
        """The next `count` tokens of each request, padded to so many rows and tokens in all."""
        tokens, positions, slots = np.zeros((3, num_tokens), np.int32)
        slots[:] = NOWHERE
        for row, request in enumerate(batch):
            start, place = request.lease.length, slice(row * count, (row + 1) * count)
            tokens[place] = request.tokens[start : start + count]
            positions[place] = range(start, start + count)
            slots[place] = self.pages.slots(request.lease, start, start + count)
        last_tokens = np.arange(1, rows + 1, dtype=np.int32) * count - 1

        page_size, tile = self.pages.size, self.tuning.key_tile
        most = min(self.pool.num_pages, rows * self.pages.needed_for(model.config.context_length))
        leases = [(request.lease.pages, request.lease.length) for request in batch]
        table = page_table(leases, count, rows, most, page_size, tile)
        step = Step(tokens, positions, slots)
        return model.structure, model.weights, step, table, last_tokens, self.pool.kv, page_size


@partial(jax.jit, static_argnames=("structure", "page_size"), donate_argnames="kv")
def _paged_step(
    structure: Any,
    weights: list[Array],
    step: Step,
    table: PageTable,
    last_tokens: Int[Array, "rows"],
    kv: KV,
    page_size: int,
) -> tuple[tuple[Logits, ...], Bool[Array, "rows"], KV]:
    """Each row's logits, whether they are finite, and the pool with the step's KV in it."""
    model = jax.tree.unflatten(structure, weights)
    read = partial(
        paged_attention, query_positions=step.positions, table=table, page_size=page_size
    )
    x, keys, values = run_step(model, step, *kv, read)
    logits = model.unembed(x[last_tokens])
    return tuple(logits), jnp.isfinite(logits).all(axis=1), (keys, values)
