"""A store that also keeps its KV on disk. The engine uses it just as it does any other.

Whatever is offered to the store is written to disk at once. So nothing need be done when it leaves
memory, or when the process ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from minitransformer.store.as_bytes import Bytes, bytes_of, read_kv, states_from, write_kv
from minitransformer.store.chunk_files import CHUNK
from minitransformer.store.disk import Disk
from minitransformer.store.index import Lifetimes, Scope
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pages import PageTable


@dataclass
class _Found:
    """What the latest `find` found, for the `borrow` that follows it."""

    in_memory: int = 0
    length: int = 0
    paths: list[Path] = field(default_factory=list)  # of all its chunks, from the first
    kv: dict[int, Bytes] = field(default_factory=dict)  # of those that memory lacks, by their start
    states: dict[int, Any] = field(default_factory=dict)  # that have been read, by their length


@dataclass(kw_only=True)
class DiskStore(PagedStore):
    disk: Disk
    _found: _Found = field(default_factory=_Found)

    def peek(self, tokens: Sequence[int], scope: Scope) -> int:
        in_memory = super().peek(tokens, scope)
        length = sum(chunk.shared for chunk in self.disk.find(tokens, scope))
        if self.saved.state_bytes:
            found = self.disk.find_states(tokens[:length], scope, longer_than=in_memory)
            length = next((state.start + state.shared for state in found), 0)
        return max(in_memory, length)

    def find(self, tokens: Sequence[int], scope: Scope, most: int | None = None) -> int:
        """The files are read and checked now, since one of them might be damaged."""
        in_memory = super().find(tokens, scope)
        found = self._found = _Found(in_memory, length=in_memory)
        for chunk in self.disk.find(tokens[:most], scope):
            if chunk.start + chunk.shared > found.length:
                if (kv := self.disk.read(chunk)) is None:
                    break
                found.kv[chunk.start], found.length = kv, chunk.start + chunk.shared
            found.paths.append(chunk.path)
        return found.length

    def resume_point(self, tokens: Sequence[int], scope: Scope) -> int:
        in_memory = super().resume_point(tokens, scope)
        files = self.disk.find_states(tokens, scope, in_memory) if self.saved.state_bytes else ()
        for file in files:
            length, states = file.start + file.shared, self._found.states
            if length not in states and (content := self.disk.read(file)) is not None:
                states[length] = states_from(content, self.pool.layout)
            if length in states:
                return length
        return in_memory

    def borrow(self, tokens: Sequence[int], scope: Scope) -> PageTable:
        """As much as memory has, and then the rest from the files."""
        end = self.resume_point(tokens[: self._found.length], scope)
        found, self._found = self._found, _Found()
        if end in found.states:
            table = self._share(tokens[:end], scope)
            table.states = found.states[end]
        else:
            table = super().borrow(tokens, scope)
        start = table.length
        if end > found.in_memory:
            self.pages.grow(table, end)
            for first, kv in found.kv.items():
                own = range(max(first, start), min(first + CHUNK, end))
                slots = self.pages.slots(table, own.start, own.stop)
                if slots:
                    write_kv(self.pool.layers, slots, kv[..., own.start - first :, :])
            table.length = end
            self.counts.update(disk_hits=1, disk_read_tokens=end - start)
        paths = found.paths[: -(-table.length // CHUNK)]
        if table.states:
            used = self.disk.find_states(tokens[: table.length], scope, table.length - 1)
            paths += [file.path for file in used]
        self.disk.note_a_read(paths)
        return table

    def keep(
        self, table: PageTable, tokens: Sequence[int], scope: Scope, lifetimes: Lifetimes = ()
    ) -> None:
        def read(start: int, end: int) -> Bytes:
            return read_kv(self.pool.layers, self.pages.slots(table, start, end))

        super().keep(table, tokens, scope)
        if not lifetimes:
            self.disk.save(tokens, scope, read, self.token_bytes)
        for end, seconds in lifetimes:
            self.disk.save(tokens[:end], scope, read, self.token_bytes, seconds)
        if not table.states:
            return
        if table.length == len(tokens):
            longest = max(
                (seconds for end, seconds in lifetimes if end >= len(tokens)), default=None
            )
            self.disk.save_state(tokens, scope, partial(bytes_of, table.states), longest)
        for end, seconds in lifetimes:  # the prefixes that it was asked to keep are renewed
            if end <= len(tokens):
                self.disk.save_state(tokens[:end], scope, None, seconds)

    def expire(self) -> None:
        super().expire()
        self.disk.expire()

    def clear(self) -> None:
        super().clear()
        self.disk.clear()

    def warm_up(self) -> None:
        """Copy a slot onto itself, which compiles the way to the disk and back."""
        super().warm_up()
        write_kv(self.pool.layers, [0], read_kv(self.pool.layers, [0]))
