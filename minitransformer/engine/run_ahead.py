"""Keeping an accelerator busy, by starting the next decode before this one's tokens are read.

    device   [ step 1 ][ step 2 ][ step 3 ]
    host     start 2   read 1, start 3   read 2, start 4

The step ahead takes its tokens straight from the device's memory. If the scheduler then asks for
another batch, its result is thrown away. That does no harm, since it only wrote KV into slots that
nobody reads yet. A request takes on new states only when their step's result is read.
"""

from collections.abc import Sequence

import jax
from jaxtyping import Array

from minitransformer.engine.request import Result, Row
from minitransformer.engine.runner import ModelRunner, Started
from minitransformer.store.pages import PageTable


class RunAheadRunner(ModelRunner):
    # The decode that comes next if no request joins or leaves: each row's table and start.
    _expected: Sequence[tuple[PageTable, int]] = ()
    _ahead: Started | None = None  # that decode, if it has been started
    _last_chunk: Array | None = None

    def decode(self, rows: Sequence[Row]) -> list[Result]:
        now = [(row.request.table, row.start) for row in rows]
        is_expected, ahead, self._ahead = now == self._expected, self._ahead, None
        started = ahead if is_expected and ahead is not None else self.start_decode(rows)
        self._expected = [(table, start + 1) for table, start in now]
        # Try only once the batch has held still for a step, so that little is thrown away.
        if is_expected and all(map(self._can_go_on, rows)):
            next_rows = [Row(row.request, row.end, 1) for row in rows]
            self._ahead = self.start_decode(next_rows, after=started)
        return self.fetch(rows, started)

    def wait_for_chunk(self, x: Array) -> None:
        """For the chunk before this one, so that the device always has work in hand."""
        before, self._last_chunk = self._last_chunk, None
        jax.block_until_ready(before)
        self._last_chunk = x

    def _can_go_on(self, row: Row) -> bool:
        request = row.request
        has_a_slot = row.end < len(request.table.pages) * self.tuning.page_size
        return has_a_slot and request.num_new_tokens + 1 < request.max_new_tokens
