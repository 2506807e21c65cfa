"""The disk as a second tier, behind the store's pages.

Whatever is offered to the store is also written to disk at once. So nothing need be done when it
leaves memory, or when the process ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minitransformer.store.disk import CHUNK, Chunk, Disk
from minitransformer.store.index import Scope
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pages import Lease
from minitransformer.store.pool import KV, Pool


@dataclass(kw_only=True)
class TieredStore(PagedStore):
    disk: Disk
    pool: Pool

    def keep(self, lease: Lease, tokens: Sequence[int], scope: Scope) -> None:
        def rows(start: int, end: int) -> np.ndarray:
            return self.pool.rows(self.pages.slots(lease, start, end)).view(np.uint8)

        super().keep(lease, tokens, scope)
        self.disk.save(tokens, scope, rows, self.pool.config.kv_bytes_per_token)


class Fetch:
    """One prompt's way to the disk: `look` says how much there is, and then that can be placed.

    Looking reads and checks the files, so a hit that the server has promised is certain.
    """

    def __init__(self, store: TieredStore) -> None:
        self.store = store
        self._chunks: dict[int, tuple[int, np.ndarray]] = {}  # by start: its end, and its bytes
        self._found: list[Chunk] = []
        self._in_memory = 0

    def look(self, tokens: Sequence[int], scope: Scope, in_memory: int) -> int:
        """How many of the tokens are to be had, from memory and then from disk."""
        end = self._in_memory = in_memory
        self._found = list(self.store.disk.find(tokens, scope))
        for chunk in self._found:
            if chunk.start + chunk.shared > end:
                if self._chunks.get(chunk.start, (0,))[0] < chunk.start + chunk.shared:
                    if (kv := self.store.disk.read(chunk)) is None:
                        break
                    self._chunks[chunk.start] = chunk.start + chunk.shared, kv
                end = chunk.start + chunk.shared
        return end

    def into_pages(self, lease: Lease, end: int) -> None:
        """Lengthen a lease, which has the pages for it, up to `end`."""
        if end <= self._in_memory:  # an index of blocks may have rounded the hit down
            end = lease.length
        for positions, kv in self._pieces(lease.length, end):
            slots = self.store.pages.slots(lease, positions.start, positions.stop)
            self.store.pool.kv = self.store.pool.with_rows(None, slots, kv)
        lease.length = max(lease.length, end)

    def into_dense(self, dense: KV, start: int, end: int) -> KV:
        for positions, kv in self._pieces(start, end):
            dense = self.store.pool.with_rows(dense, positions, kv)
        return dense

    def _pieces(self, start: int, end: int) -> list[tuple[range, np.ndarray]]:
        chunks, self._chunks, pieces = self._chunks, {}, []
        self.store.disk.renew(chunk.path for chunk in self._found if chunk.start < end)
        if end > start:
            self.store.counts.update(disk_hits=1, disk_read_tokens=end - start)
            for first in range(start - start % CHUNK, end, CHUNK):
                positions = range(max(first, start), min(first + CHUNK, end))
                kv = chunks[first][1].view(self.store.pool.kv[0][0].dtype)
                within = slice(positions.start - first, positions.stop - first)
                pieces.append((positions, kv[..., within, :]))
        return pieces
