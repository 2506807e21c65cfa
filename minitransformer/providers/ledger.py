"""Which prefixes a provider would have cached. It holds their names, and no text or KV."""

from collections import OrderedDict
from typing import NamedTuple


class Entry(NamedTuple):
    lifetime: float
    last_used: float  # when the last request to write or read it began
    ready_at: float  # when the response to the request that wrote it began

    def has_expired(self, now: float) -> bool:
        return now - self.last_used > self.lifetime

    def is_readable(self, now: float) -> bool:
        return self.ready_at <= now and not self.has_expired(now)


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[bytes, Entry] = {}
        # Among entries of one lifetime, the least recently used expires first.
        self._queues: dict[float, OrderedDict[bytes, None]] = {}

    def record(self, name: bytes, entry: Entry) -> None:
        self.forget(name)
        self.entries[name] = entry
        self._queues.setdefault(entry.lifetime, OrderedDict())[name] = None

    def forget(self, name: bytes) -> None:
        if (entry := self.entries.pop(name, None)) is not None:
            del self._queues[entry.lifetime][name]

    def prune(self, now: float, most_per_lifetime: int) -> None:
        """Drop what has expired, and the oldest beyond a limit, so that memory stays flat."""
        for queue in self._queues.values():
            while queue:
                oldest = next(iter(queue))
                if len(queue) <= most_per_lifetime and not self.entries[oldest].has_expired(now):
                    break
                self.forget(oldest)
