"""The model runner: from a batch to padded arrays, through the model, to sampled tokens.

JAX hands the device its work and returns at once. The host waits only when it reads a result. So
each step here has two halves: one *starts* the work, and the other *fetches* its tokens.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial  # a `partial` that is a pytree, so compiled code can be given one
from jaxtyping import Array, Float, Int

from minitransformer.engine.request import Batch, Result, Row, Sample
from minitransformer.engine.sampling import NOT_FINITE, Draw, logprobs_of, sample
from minitransformer.kernels.batched import BatchShape, batch_tables, batched_attention, plan_batch
from minitransformer.kernels.tiled import paged_attention
from minitransformer.kernels.tuning import Tuning
from minitransformer.model.block import Step
from minitransformer.model.flat import FlatModel
from minitransformer.model.states import States, zeros_like
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pool import NOWHERE


class Started(NamedTuple):
    """A step's results, which the device may still be working on."""

    logits: Float[Array, "rows V"]
    tokens: Int[Array, "rows"]
    logprobs: Float[Array, "rows"] | None
    states: Sequence[States] = ()  # a hybrid model's, for each row


class ModelRunner:
    def __init__(self, store: PagedStore, tuning: Tuning) -> None:
        self.store, self.tuning = store, tuning
        self._empty_states = lru_cache(1)(zeros_like)

    def run(self, batch: Batch) -> list[Result]:
        """A result for each row."""
        by_model = defaultdict(list)  # engines that share a store may have different models
        for row in batch.rows:
            by_model[row.request.model.identity].append(row)
        results: dict[Row, Result] = {}
        for rows in by_model.values():
            try:
                own = [self.prefill(*rows)] if batch.is_prefill else self.decode(rows)
            except Exception as error:
                if not self.store.pool.is_intact():
                    raise
                own = [error] * len(rows)  # as when a model will not compile; others can go on
            results.update(zip(rows, own, strict=True))
        return [results[row] for row in batch.rows]

    def prefill(self, row: Row) -> Result:
        model = row.request.model
        tokens, step = self.prefill_inputs(model, [row], row.count)
        x, states = self.run_layers(model, tokens, step, self.states_of(model, [row], 1))
        _take_on([row], states)
        if not row.is_last:
            self.wait_for_chunk(x)
            return None
        logits = model.logits(x, np.array([row.count - 1], np.int32))
        return self.fetch([row], self.start_sampling([row], logits))[0]

    def wait_for_chunk(self, x: Array) -> None:
        """Without a wait, a prompt's chunks would pile up on the device, past cancelling."""
        x.block_until_ready()

    def decode(self, rows: Sequence[Row]) -> list[Result]:
        return self.fetch(rows, self.start_decode(rows))

    def start_decode(self, rows: Sequence[Row], after: Started | None = None) -> Started:
        """It goes on from the rows' requests, or from a step that has only been started."""
        model = rows[0].request.model
        tokens, step = self.decode_inputs(model, rows)
        states = self.states_of(model, rows, len(tokens))
        if after is not None:
            tokens, states = after.tokens, after.states
        x, states = self.run_layers(model, tokens, step, states)
        return self.start_sampling(rows, model.logits(x))._replace(states=states)

    def run_layers(
        self, model: FlatModel, tokens: Int[Array, "T"], step: Step, states: Sequence[States]
    ) -> tuple[Float[Array, "T D"], list[States]]:
        return model.run(tokens, step, self.store.pool.layers, self.tuning, True, states)

    def start_sampling(self, rows: Sequence[Row], logits: Float[Array, "rows V"]) -> Started:
        requests = [row.request for row in rows]
        draws = [
            Draw(request.options, request.seed, row.end - request.prompt_length)
            for row, request in zip(rows, requests, strict=True)
        ]
        tokens = sample(logits, draws, branch=not self.tuning.runs_ahead)
        wants_logprobs = any(request.options.logprobs for request in requests)
        return Started(logits, tokens, logprobs_of(logits, tokens) if wants_logprobs else None)

    def fetch(self, rows: Sequence[Row], started: Started) -> list[Result]:
        tokens, logprobs = jax.device_get((started.tokens, started.logprobs))
        _take_on(rows, started.states)

        def result(number: int, row: Row) -> Result:
            if tokens[number] == NOT_FINITE:
                return ValueError("the model gave NaN or infinite logits: check its weights")
            request = row.request
            keeps_logits = request.keeps_logits and row.end == request.prompt_length
            return Sample(
                int(tokens[number]),
                float(logprobs[number]) if request.options.logprobs else None,
                np.array(started.logits)[number] if keeps_logits else None,
            )

        return [result(number, row) for number, row in enumerate(rows)]

    # From rows to arrays. `warm_up` gives no rows, and then every token is padding.

    def prefill_inputs(
        self, model: FlatModel, rows: Sequence[Row], count: int
    ) -> tuple[Int[Array, "T"], Step]:
        """Attention gets the request's pages as a table, with a line for each tile of keys."""
        size = self.tuning.padded_chunk(count)
        tiling = self.tuning.prefill_tiling(size)
        per_tile = tiling.tile // self.tuning.page_size
        pages, length = np.zeros((self._most_pages(model) // per_tile + 1, per_tile), np.int32), 0
        for row in rows:
            own, length = row.request.table.pages, row.end
            pages.flat[: len(own)] = own
        attend = Partial(paged_attention, pages=pages, length=np.int32(length), tiling=tiling)
        tokens, step = self._padded(model, rows, size, attend)
        return tokens, step._replace(num_real=np.int32(count) if model.state_bytes else None)

    def decode_inputs(
        self, model: FlatModel, rows: Sequence[Row], shape: BatchShape | None = None
    ) -> tuple[Int[Array, "rows"], Step]:
        page_lists, lengths = [row.request.table.pages for row in rows], [row.end for row in rows]
        planned, pieces = plan_batch(page_lists, lengths, self.tuning)
        shape, most_pages = shape or planned, self._most_pages(model)
        tables = batch_tables(shape, pieces, lengths, model.windows, most_pages, self.tuning)
        return self._padded(model, rows, shape.num_rows, Partial(batched_attention, tables=tables))

    def states_of(self, model: FlatModel, rows: Sequence[Row], size: int) -> Sequence[States]:
        """One for each of `size` sequences, if the model has states. Padding has the empty ones."""
        if not model.state_bytes:
            return ()
        empty = self._empty_states(model.state_shapes)
        return [row.request.table.states or empty for row in rows] + [empty] * (size - len(rows))

    def _padded(
        self, model: FlatModel, rows: Sequence[Row], size: int, attend: Partial
    ) -> tuple[Int[Array, "T"], Step]:
        """The rows' tokens end to end, and then padding, whose KV is written nowhere."""
        tokens, positions, slots = np.zeros((3, size), np.int32)
        slots[:], first = NOWHERE, 0
        for row in rows:
            own = slice(first, first := first + row.count)
            tokens[own] = row.tokens or 0  # in run_ahead.py, the token is not known yet
            positions[own] = range(row.start, row.end)
            slots[own] = self.store.pages.slots(row.request.table, row.start, row.end)
        # This is `tokens`, copied to each of the model's devices.
        placed = jax.make_array_from_callback((size,), model.placement(), lambda part: tokens[part])
        return placed, Step(positions, slots, attend)

    def _most_pages(self, model: FlatModel) -> int:
        """The most that one sequence can have. Tables are padded to it, to keep one shape."""
        for_the_context = self.store.pages.needed_for(model.config.context_length)
        return min(for_the_context, self.store.pool.num_pages)


def _take_on(rows: Sequence[Row], states: Sequence[States]) -> None:
    for row, own in zip(rows, states, strict=False):
        row.request.table.states = own
