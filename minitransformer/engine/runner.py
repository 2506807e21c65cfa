"""Running a step on the device, and sampling from it there.

JAX hands the device its work and returns at once. The host waits only when it reads a result. So
an accelerator can be kept busy by *running ahead*: the next decode is handed over before this one's
tokens are read, and takes them straight from the device's memory.

    device   [ step 1 ][ step 2 ][ step 3 ]
    host     start 2   read 1, start 3   read 2, start 4
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from minitransformer.engine.paged_step import Inputs, Shape, padded_inputs, paged_step
from minitransformer.engine.request import Request
from minitransformer.engine.sampling import NOT_FINITE, Sampler, sample
from minitransformer.engine.snapshot import Snapshot
from minitransformer.kernels.tuning import Tuning
from minitransformer.model.config import Config
from minitransformer.store.pages import Lease, Pages
from minitransformer.store.pool import Pool


class _Next(NamedTuple):
    """The decode that comes next if no request joins or leaves."""

    leases: list[Lease]
    lengths: list[int]
    tokens: Int[Array, "rows"] | None = None  # its result, if it has been started

    def is_for(self, leases: Sequence[Lease]) -> bool:
        expected = list(zip(map(id, self.leases), self.lengths, strict=True))
        return expected == [(id(lease), lease.length) for lease in leases]


class Runner:
    """The `run` that the loop is given."""

    def __init__(self, pool: Pool, pages: Pages, tuning: Tuning) -> None:
        self.pool, self.pages, self.tuning = pool, pages, tuning
        self._next = _Next([], [])
        self._last_chunk: Array | None = None

    def __call__(self, requests: Sequence[Request], count: int) -> list[int | None]:
        if requests and requests[0].is_prefilling:
            return [self._prefill(requests[0], count)]
        by_model = defaultdict(list)  # engines that share a store may have different weights
        for request in requests:
            by_model[request.model.identity].append(request)
        tokens: dict[Request, int] = {}
        for batch in by_model.values():
            tokens.update(zip(batch, self._decode(batch), strict=True))
        return [tokens[request] for request in requests]

    def compile(self, model: Snapshot, batch_sizes: Sequence[int], longest: int) -> None:
        """Compile sampling, a page's copy, and every step of sequences up to `longest` pages."""
        config = model.config
        shapes = {self._prefill_shape(config, count) for count in self.tuning.chunk_sizes} | {
            self._decode_shape(config, rows, pages)
            for rows in batch_sizes
            for pages in range(1, min(rows * longest, self.pool.num_pages) + 1)
        }
        # With no leases, every token is padding and nothing is written.
        steps = [(shape, self._inputs(model, shape, [], [])) for shape in sorted(shapes, key=str)]
        with ThreadPoolExecutor(os.cpu_count()) as threads:  # one compilation uses few cores
            lowered = (
                paged_step.lower(model.structure, model.weights, *step, self.pool.kv)
                for step in steps
            )
            list(threads.map(lambda program: program.compile(), lowered))
        for step in steps:
            logits = self._start(model, *step)
            for temperature, top_k in [(0, None), (1, None), (1, 1)]:
                self._sample(logits, [(Sampler(temperature, top_k, 1, 0), 0)]).block_until_ready()
        self.pool.copy_page(0, 0)

    def _prefill(self, request: Request, count: int) -> int | None:
        """Gives None for a chunk that is not the last."""
        model, lease, end = request.model, request.lease, request.lease.length + count
        shape = self._prefill_shape(model.config, count)
        inputs = self._inputs(model, shape, [lease], [request.tokens[lease.length : end]])
        logits = self._start(model, shape, inputs)
        last_chunk, self._last_chunk = self._last_chunk, None
        if end < len(request.tokens):
            # Wait, or chunks would pile up ahead of a cancellation.
            jax.block_until_ready(last_chunk if self.tuning.runs_ahead else logits)
            self._last_chunk = logits
            return None
        token = self._sample(logits, [(request.sampler, request.num_new_tokens)])
        if request.first_logits is None:
            request.first_logits = np.array(logits)[0]
        return np.asarray(token).item()

    def _decode(self, batch: Sequence[Request]) -> list[int]:
        leases = [request.lease for request in batch]
        is_steady = self._next.is_for(leases)
        tokens = self._next.tokens if is_steady else None
        tokens = self._start_decode(batch) if tokens is None else tokens
        self._next = _Next(leases, [lease.length + 1 for lease in leases])
        # If the batch then changes, the step ahead is wasted. So try only once it has held still.
        if self.tuning.runs_ahead and is_steady and all(map(self._has_room_ahead, batch)):
            self._next = self._next._replace(tokens=self._start_decode(batch, after=tokens))
        chosen = np.asarray(tokens)[: len(batch)].tolist()
        if len(batch) > 1 and NOT_FINITE in chosen:
            # A weight of 0 does not cancel a NaN, so one row's NaN spoils the others. Part them.
            return [self._decode([request])[0] for request in batch]
        return chosen

    def _has_room_ahead(self, request: Request) -> bool:
        """The step ahead writes into a slot that the request holds and nobody yet reads."""
        has_slot = request.lease.length + 1 < len(request.lease.pages) * self.pages.size
        return has_slot and request.num_new_tokens + 1 < request.limit

    def _start_decode(
        self, batch: Sequence[Request], after: Int[Array, "rows"] | None = None
    ) -> Int[Array, "rows"]:
        """The batch's next step or, given the tokens that it will choose, the one `after` that."""
        model, ahead = batch[0].model, int(after is not None)
        leases = [replace(each.lease, length=each.lease.length + ahead) for each in batch]
        num_pages = len(set().union(*(lease.pages for lease in leases)))
        shape = self._decode_shape(model.config, len(batch), num_pages)
        inputs = self._inputs(model, shape, leases, [each.tokens[-1:] for each in batch], after)
        draws = [(each.sampler, each.num_new_tokens + ahead) for each in batch]
        return self._sample(self._start(model, shape, inputs), draws)

    def _prefill_shape(self, config: Config, count: int) -> Shape:
        reading = self.tuning.prefill_reading()
        most = min(self.pool.num_pages, self.pages.needed_for(config.context_length))
        return Shape(
            1, self.tuning.padded_chunk(count), reading, self.pages.size, most, _windows(config)
        )

    def _decode_shape(self, config: Config, count: int, num_pages: int) -> Shape:
        rows = self.tuning.padded_batch(count)
        reading = self.tuning.decode_reading(num_pages * self.pages.size)
        most = min(self.pool.num_pages, rows * self.pages.needed_for(config.context_length))
        return Shape(rows, rows, reading, self.pages.size, most, _windows(config))

    def _inputs(
        self,
        model: Snapshot,
        shape: Shape,
        leases: Sequence[Lease],
        new_tokens: Sequence[Sequence[int]],
        on_device: Array | None = None,
    ) -> Inputs:
        inputs = padded_inputs(shape, self.pages, leases, new_tokens)
        if on_device is None and self.tuning.runs_ahead and shape.rows == shape.num_tokens:
            # Placed as sampled tokens are, so that one compiled program serves for both.
            tokens = np.asarray(inputs.step.tokens)
            on_device = jax.make_array_from_callback(
                tokens.shape, model.everywhere, lambda part: tokens[part]
            )
        if on_device is None:
            return inputs
        return inputs._replace(step=inputs.step._replace(tokens=on_device))

    def _start(self, model: Snapshot, shape: Shape, inputs: Inputs) -> Float[Array, "rows V"]:
        arguments = model.structure, model.weights, shape, inputs
        logits, self.pool.kv = paged_step(*arguments, self.pool.kv)
        return logits

    def _sample(self, logits: Array, draws: Sequence[tuple[Sampler, int]]) -> Int[Array, "rows"]:
        return sample(logits, draws, branch=not self.tuning.runs_ahead)


def _windows(config: Config) -> tuple[int | None, ...]:
    return tuple(dict.fromkeys(kind.window for kind in config.layer_kinds)) or (None,)
