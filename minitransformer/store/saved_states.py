"""Where a model with states can resume: the states that were saved along the stored prefixes.

A state is of use only if the KV of all tokens before it is stored too. So each hangs on its last
token's slot, and goes when that token does. There are no arrays here, only references to them.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from minitransformer.store.index import Scope

INTERVAL = 512  # tokens. A state is saved at least this often, so no more than this is run again
SHARE = 0.5  # of the store's budget, at most


@dataclass(slots=True)
class Saved:
    states: Any
    length: int
    name: bytes
    rank: int = 0  # the lowest is the first to go


class SavedStates:
    """With `state_bytes` of 0 the model has no states, and can resume anywhere."""

    def __init__(self, state_bytes: int = 0, budget: int = 0) -> None:
        self.state_bytes = state_bytes
        self.most = max(int(SHARE * budget) // state_bytes, 1) if state_bytes else 0
        self._by_slot: dict[int, Saved] = {}
        self._by_name: dict[bytes, Saved] = {}
        self._lengths: Counter[int] = Counter()
        self._saves = 0

    def __len__(self) -> int:
        return len(self._by_slot)

    @property
    def nbytes(self) -> int:
        return len(self) * self.state_bytes

    def latest(self, tokens: Sequence[int], scope: Scope) -> int:
        """The length of the longest prefix of `tokens` that has a state. Changes nothing."""
        if not self.state_bytes:
            return len(tokens)
        lengths = sorted(length for length in self._lengths if length <= len(tokens))
        names = _names(tokens, lengths, scope)
        return max(
            (self._by_name[name].length for name in names if name in self._by_name), default=0
        )

    def use(self, slot: int) -> Any:
        """The state after that token. One that has served outlasts many that only might."""
        saved = self._by_slot[slot]
        saved.rank = self._saves + 2 * self.most
        return saved.states

    def add(self, tokens: Sequence[int], scope: Scope, slot: int, states: Any) -> None:
        self._saves += 1
        if slot not in self._by_slot:
            if len(self) >= self.most:
                self.drop([min(self._by_slot, key=lambda slot: self._by_slot[slot].rank)])
            (name,) = _names(tokens, [len(tokens)], scope)
            self._by_slot[slot] = self._by_name[name] = Saved(states, len(tokens), name)
            self._lengths[len(tokens)] += 1
        self._by_slot[slot].rank = max(self._by_slot[slot].rank, self._saves)

    def move(self, old_slots: Sequence[int], new_slots: Sequence[int]) -> None:
        pairs = zip(old_slots, new_slots, strict=True)
        self._by_slot |= {new: self._by_slot.pop(old) for old, new in pairs if old in self._by_slot}

    def drop(self, slots: Iterable[int]) -> None:
        for slot in list(filter(self._by_slot.__contains__, slots)):
            saved = self._by_slot.pop(slot)
            del self._by_name[saved.name]
            self._lengths[saved.length] -= 1
            if not self._lengths[saved.length]:
                del self._lengths[saved.length]

    def clear(self) -> None:
        self.drop(list(self._by_slot))


def _names(tokens: Sequence[int], lengths: Iterable[int], scope: Scope) -> Iterable[bytes]:
    """A hash of each of these prefixes, which are in rising order."""
    so_far, start = sha256(repr(scope).encode()), 0
    for length in lengths:
        so_far.update(array("q", tokens[start:length]))
        yield so_far.digest()
        start = length
