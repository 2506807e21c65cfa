"""The store lends pages. A request borrows the longest stored prefix, grows, and leaves its tokens.

The index's handle for a token is that token's slot. The store is one more holder of each page that
has a stored token in it. So it can evict a prefix at any time: whoever is using those pages still
holds them, and comes to no harm.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from minitransformer.store.index import PrefixIndex, Scope
from minitransformer.store.pages import Lease, Pages


@dataclass
class PagedStore:
    index: PrefixIndex
    pages: Pages
    copy_page: Callable[[int, int], None]  # from one page of the pool to another
    max_tokens: int  # the budget
    max_pages: int  # the rest of the pages are for running requests
    ttl: float | None  # the seconds for which an unused token is kept
    clock: Callable[[], float]
    tokens_in_page: Counter[int] = field(default_factory=Counter)  # stored tokens only
    counts: Counter[str] = field(default_factory=Counter)

    def look_up(self, tokens: Sequence[int], scope: Scope) -> list[int]:
        """The slots of the longest stored prefix of `tokens`, which is renewed."""
        slots = self.index.match(tokens, self.clock(), scope).handles
        self.counts.update({"hits" if slots else "misses": 1, "read_tokens": len(slots)})
        return slots

    def borrow(self, tokens: Sequence[int], scope: Scope) -> Lease:
        """Share the stored prefix's whole pages. Copy a partial one, which the borrower will fill.

        Each token was written into a page that already had the tokens before it. So for each page's
        worth of the prefix, the page that holds its last token holds all of it.
        """
        slots, size = self.look_up(tokens, scope), self.pages.size
        ends_of_whole_pages = slots[size - 1 :: size]
        lease = Lease([slot // size for slot in ends_of_whole_pages], len(slots))
        self.pages.share(lease.pages)
        if len(slots) % size:
            lease.pages.append(self.pages.take())
            self.copy_page(slots[-1] // size, lease.pages[-1])
        return lease

    def grow(self, lease: Lease, num_tokens: int) -> bool:
        """Add pages until the lease has room for so many tokens. False if too few are free."""
        missing = self.pages.needed_for(num_tokens) - len(lease.pages)
        if missing > self.pages.free:
            return False
        lease.pages += [self.pages.take() for _ in range(missing)]
        return True

    def keep(self, lease: Lease, tokens: Sequence[int], scope: Scope) -> None:
        """Store these first tokens of a lease, as far as the budget allows. Nothing is copied."""
        now = self.clock()
        # Evict until they fit. `tokens[:start]` are stored already, and `tokens[start:end]` can be.
        start, end, evicted = self.index.make_room(tokens, self.max_tokens, now, scope)
        self._forget(evicted, "evicted_tokens")
        if start == end:
            return
        # Say that tokens 4 and 5 are stored in page 2, and the lease copied it to page 7 and added
        # two more. Then point 4 and 5 at page 7 as well, so that page 2 can be freed.
        copies = self._hold(lease, start - start % self.pages.size, start)
        originals = self.index.repoint(self.index.match(tokens, now, scope), copies)
        self._let_go(originals)
        self.index.insert(tokens[:end], self._hold(lease, start, end), now, scope)
        self.counts["written_tokens"] += end - start
        # Pages that are only part full can use up the store's share before the budget is reached.
        while len(self.tokens_in_page) > self.max_pages and (evicted := self.index.evict(1)):
            self._forget(evicted, "evicted_tokens")

    def expire(self) -> None:
        if self.ttl is not None:
            self._forget(self.index.expire(used_before=self.clock() - self.ttl), "expired_tokens")

    def clear(self) -> None:
        self.index.clear()
        self.pages.release(self.tokens_in_page)
        self.tokens_in_page.clear()

    def _hold(self, lease: Lease, start: int, end: int) -> list[int]:
        """Count these positions as stored, and return their slots."""
        slots = self.pages.slots(lease, start, end)
        added = Counter(slot // self.pages.size for slot in slots)
        self.pages.share(page for page in added if page not in self.tokens_in_page)
        self.tokens_in_page.update(added)
        return slots

    def _forget(self, slots: list[int], reason: str) -> None:
        self.counts[reason] += len(slots)
        self._let_go(slots)

    def _let_go(self, slots: list[int]) -> None:
        for page in (slot // self.pages.size for slot in slots):
            self.tokens_in_page[page] -= 1
            if self.tokens_in_page[page] == 0:
                del self.tokens_in_page[page]
                self.pages.release([page])
