"""Pages, and who holds them. There are no arrays here, only page numbers.

A `KVCache` sets aside room for the longest sequence, and shares none of it. Pages mend both
faults. One large pool of slots is cut into equal pages. A sequence takes pages as it grows, from
anywhere, and sequences that start alike hold the same ones. With pages of 4 tokens:

    position     0 1 2 3   4 5 6 7   8 9
    sequence A   page 5    page 0    page 3      position 9 is in slot 3 * 4 + 1
    sequence B   page 5    page 2                page 5 has two holders
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class PageTable:
    """The pages that one sequence holds, in order. vLLM calls it a block table."""

    pages: list[int] = field(default_factory=list)
    length: int = 0  # how many of its tokens have their KV
    offered: int = 0  # how many of those have been offered to the store
    states: Any = ()  # a hybrid model's, after those `length` tokens


class Pages:
    """Hands out `total` pages of `size` slots. A page is free again when its last holder leaves."""

    def __init__(self, size: int, total: int = 0) -> None:
        self.size, self.total = size, total
        self.holders: Counter[int] = Counter()  # the reference count of each page in use
        self._returned: list[int] = []  # a heap, so that the lowest is reused first

    @property
    def free(self) -> int:
        return self.total - len(self.holders)

    def needed_for(self, num_tokens: int) -> int:
        return (num_tokens + self.size - 1) // self.size

    def slots(self, table: PageTable, start: int, end: int) -> list[int]:
        """Where the KV of these positions is."""
        size = self.size
        return [
            table.pages[position // size] * size + position % size for position in range(start, end)
        ]

    def take(self) -> int:
        """One must be free. If none has been returned, those in use are 0, 1, 2 and so on."""
        page = heapq.heappop(self._returned) if self._returned else len(self.holders)
        self.holders[page] = 1
        return page

    def grow(self, table: PageTable, num_tokens: int) -> bool:
        """Add pages until the table has room for `num_tokens`. False if too few are free."""
        missing = self.needed_for(num_tokens) - len(table.pages)
        if missing > self.free:
            return False
        table.pages += [self.take() for _ in range(missing)]
        return True

    def share(self, pages: Iterable[int]) -> None:
        self.holders.update(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page] == 0:
                del self.holders[page]
                heapq.heappush(self._returned, page)
