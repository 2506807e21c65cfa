"""What a prefix index does: map token prefixes to handles, one per token. It never sees an array.

A handle stands for one token's KV: for the store, it is a slot in the pool. A scope keeps prompts
apart: for the store, it is a model and a namespace. The caller tells the time, which never goes
back. No index is thread-safe.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Scope = str | tuple[str, ...] | None


@dataclass(frozen=True)
class Match:
    """The longest stored prefix of some tokens."""

    handles: list[int]
    end: Any  # the index's own record of where it ends


@dataclass(frozen=True)
class Run:
    """A node or a block, as seen from outside. It follows the latest run of a smaller depth."""

    scope: Scope
    tokens: tuple[int, ...]
    depth: int
    last_used: float
    pins: int


class PrefixIndex(ABC):
    block_size = 1  # tokens are stored, found and forgotten in whole blocks of this many
    num_tokens: int  # held now
    has_store = False  # handles mean something to one store only

    def __init__(self) -> None:
        self.clear()

    @abstractmethod
    def clear(self) -> None:
        """Forget everything."""

    @abstractmethod
    def peek(self, tokens: Sequence[int], scope: Scope = None) -> int:
        """The length of the longest stored prefix of `tokens`. Changes nothing."""

    @abstractmethod
    def match(self, tokens: Sequence[int], now: float, scope: Scope = None) -> Match:
        """Find the longest stored prefix of `tokens`, and mark just that much as used."""

    @abstractmethod
    def insert(
        self, tokens: Sequence[int], new_handles: Sequence[int], now: float, scope: Scope = None
    ) -> None:
        """Store the whole blocks of `tokens`, given a handle for each token past the match."""

    @abstractmethod
    def pin(self, match: Match) -> None:
        """Keep a match from eviction and expiry until `unpin`."""

    @abstractmethod
    def unpin(self, match: Match) -> None:
        """Undo one `pin`."""

    @abstractmethod
    def evict(self, count: int) -> list[int]:
        """Forget `count` tokens (in whole blocks), oldest and tail first; return their handles."""

    @abstractmethod
    def expire(self, used_before: float) -> list[int]:
        """Forget the tokens last used before that time; return their handles."""

    @abstractmethod
    def runs(self) -> Iterator[Run]:
        """All that is stored, depth first, with branches in the order that they came."""

    def make_room(
        self, tokens: Sequence[int], capacity: int, now: float, scope: Scope = None
    ) -> tuple[int, int, list[int]]:
        """Evict until `tokens` fit within `capacity`, or as much of their head as can.

        Returns (start, end, evicted handles): `tokens[:start]` are stored, and `tokens[start:end]`
        can now be inserted.
        """
        match = self.match(tokens, now, scope)
        start = len(match.handles)
        wanted = self.whole_blocks(len(tokens)) - start
        self.pin(match)  # making room must not evict what the new tokens follow
        evicted = self.evict(wanted - (capacity - self.num_tokens))
        self.unpin(match)
        return start, start + min(wanted, self.whole_blocks(capacity - self.num_tokens)), evicted

    def whole_blocks(self, length: int) -> int:
        return length - length % self.block_size

    def _check_handles(self, new_tokens: int, new_handles: Sequence[int]) -> None:
        if len(new_handles) != new_tokens:
            raise ValueError(f"{new_tokens} new tokens came with {len(new_handles)} handles")
