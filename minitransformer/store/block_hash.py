"""A prefix index as a table of blocks, which reuses a prefix in whole blocks.

This is how vLLM caches. A block's name is a hash of its tokens and of the name of the block before
it. So the name stands for the whole prefix, and one flat dictionary does the work of a tree:

    scope ── [5 6] ── [7 8] ── [9       in blocks of 2, the 9 is not stored
               a        b               a = SHA-256(scope, 5 6), b = SHA-256(a, 7 8)

A collision would hand one prompt another's KV, so the hash is a cryptographic one.
"""

import itertools
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice, takewhile

from minitransformer.model.checks import check_integer
from minitransformer.store.index import Match, PrefixIndex, Run, Scope, swap_last_handles


@dataclass(eq=False, slots=True)
class Block:
    name: bytes
    handles: Sequence[int]
    # For drawing the table only:
    scope: Scope
    tokens: Sequence[int]
    parent: bytes | None
    serial: int
    # For forgetting:
    last_used: float = 0.0
    references: int = 0  # vLLM's name for pins: how many users need it to stay


class BlockHashIndex(PrefixIndex):
    """Looks blocks up one after another, and evicts a prompt's last block first."""

    def __init__(self, block_size: int = 16) -> None:
        check_integer("block_size", block_size, minimum=1)
        self.block_size = block_size
        super().__init__()

    def clear(self) -> None:
        self.num_tokens, self._serials = 0, itertools.count()
        self._blocks: OrderedDict[bytes, Block] = OrderedDict()  # least recently used first

    def peek(self, tokens: Sequence[int], scope: Scope = None) -> int:
        return len(self._stored(self.names(tokens, scope))) * self.block_size

    def match(self, tokens: Sequence[int], now: float, scope: Scope = None) -> Match:
        blocks = self._stored(self.names(tokens, scope))
        self._use(blocks, now)
        return Match([handle for block in blocks for handle in block.handles], blocks)

    def insert(
        self, tokens: Sequence[int], new_handles: Sequence[int], now: float, scope: Scope = None
    ) -> None:
        size, names = self.block_size, list(self.names(tokens, scope))
        blocks = self._stored(names)
        self._check_handles((len(names) - len(blocks)) * size, new_handles)
        new_tokens, new_handles = tuple(tokens[len(blocks) * size :]), tuple(new_handles)
        for number, name in enumerate(names[len(blocks) :]):
            part = slice(number * size, (number + 1) * size)
            parent = blocks[-1].name if blocks else None
            self._blocks[name] = Block(
                name, new_handles[part], scope, new_tokens[part], parent, next(self._serials)
            )
            blocks.append(self._blocks[name])
        self.num_tokens += len(new_handles)
        self._use(blocks, now)

    def repoint(self, match: Match, handles: list[int]) -> list[int]:
        return swap_last_handles(reversed(match.end), handles)

    def pin(self, match: Match) -> None:
        for block in match.end:
            block.references += 1

    def unpin(self, match: Match) -> None:
        for block in match.end:
            block.references -= 1

    def evict(self, count: int) -> list[int]:
        return self._forget(islice(self._unreferenced(), max(-(-count // self.block_size), 0)))

    def expire(self, used_before: float) -> list[int]:
        return self._forget(takewhile(lambda b: b.last_used < used_before, self._unreferenced()))

    def runs(self) -> Iterator[Run]:
        children = defaultdict(list)
        for block in sorted(self._blocks.values(), key=lambda block: -block.serial):
            children[block.parent].append(block)
        waiting = [(block, 0) for block in children[None]]
        while waiting:
            block, depth = waiting.pop()
            yield Run(block.scope, tuple(block.tokens), depth, block.last_used, block.references)
            waiting += [(child, depth + 1) for child in children[block.name]]

    def names(self, tokens: Sequence[int], scope: Scope = None) -> Iterator[bytes]:
        """The name of each whole block of `tokens`."""
        numbers = array("q", list(tokens))  # of fixed width, lest [1, 23] read as [12, 3]
        content, step = numbers.tobytes(), self.block_size * numbers.itemsize
        name = sha256(repr(scope).encode()).digest()
        for end in range(step, len(content) + 1, step):
            name = sha256(name + content[end - step : end]).digest()
            yield name

    def _stored(self, names: Iterable[bytes]) -> list[Block]:
        return [self._blocks[name] for name in takewhile(self._blocks.__contains__, names)]

    def _use(self, blocks: list[Block], now: float) -> None:
        for block in reversed(blocks):  # so the tail is evicted first: a head is of use without it
            block.last_used = now
            self._blocks.move_to_end(block.name)

    def _unreferenced(self) -> Iterator[Block]:
        return (block for block in self._blocks.values() if block.references == 0)

    def _forget(self, blocks: Iterable[Block]) -> list[int]:
        freed = [
            handle for block in list(blocks) for handle in self._blocks.pop(block.name).handles
        ]
        self.num_tokens -= len(freed)
        return freed
