"""The store lends pages. A request borrows the longest stored prefix, grows, and leaves its tokens.

The index's handle for a token is that token's slot. The store is one more holder of each page that
has a stored token in it. So it can evict a prefix at any time: whoever is using those pages still
holds them, and comes to no harm.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from minitransformer.store.index import Lifetimes, PrefixIndex, Scope
from minitransformer.store.pages import Pages, PageTable
from minitransformer.store.saved_states import SavedStates

if TYPE_CHECKING:
    from minitransformer.store.pool import Layout, Pool

SPARE_PAGES = 64  # beyond the budget, because a prompt's last page is seldom full


@dataclass
class PagedStore:
    index: PrefixIndex
    pages: Pages
    pool: "Pool"
    max_bytes: int  # the budget
    ttl: float | None  # the seconds for which an unused token is kept
    clock: Callable[[], float]
    token_bytes: int = 0  # `reserve` sets these two
    max_pages: int = 0  # the store's share; the other pages are for running requests
    tokens_in_page: Counter[int] = field(default_factory=Counter)  # stored tokens only
    counts: Counter[str] = field(default_factory=Counter)
    saved: SavedStates = field(default_factory=SavedStates)  # only a hybrid model has any

    def reserve(self, layout: "Layout", num_tokens: int) -> None:
        """Size the pool, so that a sequence of `num_tokens` can run however full the store is."""
        pages = self.pages
        if not pages.total:
            max_tokens = self.max_bytes // layout.token_bytes
            if self.max_bytes < (least := layout.token_bytes + layout.state_bytes):
                raise ValueError(
                    f"max_bytes={self.max_bytes:,} cannot hold one token of this model, "
                    f"which takes {least:,} bytes"
                )
            self.saved = SavedStates(layout.state_bytes, self.max_bytes)
            self.token_bytes = layout.token_bytes
            self.max_pages = min(max_tokens, pages.needed_for(max_tokens) + SPARE_PAGES)
        elif layout != self.pool.layout:
            raise ValueError(
                "this store already serves a model whose KV has another shape or dtype, "
                "or is on other devices; give each a PrefixStore of its own"
            )
        # The store is over its share only if all that it has is pinned.
        room, stored = pages.needed_for(num_tokens), len(self.tokens_in_page)
        wanted = max(self.max_pages, stored) + room
        if wanted > pages.total:
            least = max(stored + room, pages.total, 1)
            pages.total = self.pool.resize(layout, least, wanted, in_use=list(pages.holders))
            if pages.total < wanted:
                self.max_pages = pages.total - room
                logging.getLogger(__name__).warning(
                    "The device has memory for only %d of the store's max_bytes=%d.",
                    *(self.max_pages * pages.size * self.token_bytes, self.max_bytes),
                )

    def peek(self, tokens: Sequence[int], scope: Scope) -> int:
        """The length of the longest stored prefix that a model can resume from. Changes nothing."""
        return self._in_memory(tokens, scope)

    def find(self, tokens: Sequence[int], scope: Scope, most: int | None = None) -> int:
        """How many tokens' KV there is to `borrow`. A store with a disk reads the `most` needed."""
        return self.index.peek(tokens, scope)

    def resume_point(self, tokens: Sequence[int], scope: Scope) -> int:
        """How many of the tokens just found a `borrow` gets: all, or those up to a saved state."""
        return self.saved.latest(tokens, scope)

    def can_lend(self, tokens: Sequence[int], scope: Scope, most_reused: int) -> bool:
        """Whether there are pages for all of `tokens`, less those that a hit would share."""
        shared = self._in_memory(tokens[:most_reused], scope) // self.pages.size
        return self.pages.needed_for(len(tokens)) - shared <= self.pages.free

    def borrow(self, tokens: Sequence[int], scope: Scope) -> PageTable:
        """A table that holds the longest prefix to resume from."""
        table = self._share(tokens[: self._in_memory(tokens, scope)], scope)
        if self.saved.state_bytes and table.length:
            table.states = self.saved.use(self._last_slot(tokens[: table.length], scope))
        return table

    def keep(
        self, table: PageTable, tokens: Sequence[int], scope: Scope, lifetimes: Lifetimes = ()
    ) -> None:
        """Store these first tokens of a table, as far as the budget allows. Nothing is copied."""
        # Evict until they fit. `tokens[:start]` are stored already, and `tokens[start:end]` can be.
        start, end, evicted = self.index.make_room(tokens, self._room(), self.clock(), scope)
        self._forget(evicted, "evicted_tokens")
        if start < end:
            self._insert(table, tokens[:end], start, scope)
        if table.states and table.length == len(tokens) == self.index.peek(tokens, scope):
            self._keep_states(table, tokens, scope, is_a_fork=start == end)

    def _insert(self, table: PageTable, tokens: Sequence[int], start: int, scope: Scope) -> None:
        now, end = self.clock(), len(tokens)
        # With pages of 4, say that tokens 4 and 5 are stored in page 2, and the request copied it
        # to page 7 and added two more. Point 4 and 5 at page 7 too, so that page 2 can be freed.
        copies = self._hold(table, start - start % self.pages.size, start)
        match = self.index.match(tokens, now, scope)
        self.saved.move(match.handles[start - len(copies) :], copies)
        originals = self.index.repoint(match, copies)
        self._let_go(originals)
        self.index.insert(tokens, self._hold(table, start, end), now, scope)
        self.counts["written_tokens"] += end - start
        # Pages that are only part full can use up the store's share before the budget is reached.
        while len(self.tokens_in_page) > self.max_pages and (evicted := self.index.evict(1)):
            self._forget(evicted, "evicted_tokens")

    def expire(self) -> None:
        if self.ttl is not None:
            self._forget(self.index.expire(used_before=self.clock() - self.ttl), "expired_tokens")

    def clear(self) -> None:
        self.index.clear()
        self.saved.clear()
        self.pages.release(self.tokens_in_page)
        self.tokens_in_page.clear()

    def warm_up(self) -> None:
        """Compile what `borrow` runs."""
        self.pool.copy_page(0, 0)

    def reset(self) -> None:
        """Drop the pool and all that is in it, whoever holds it. `reserve` will make a new one."""
        self.index.clear()
        self.saved.clear()
        self.tokens_in_page.clear()
        self.pages, self.pool.layers = Pages(self.pages.size), []

    def _in_memory(self, tokens: Sequence[int], scope: Scope) -> int:
        return self.saved.latest(tokens[: self.index.peek(tokens, scope)], scope)

    def _last_slot(self, tokens: Sequence[int], scope: Scope) -> int:
        return self.index.match(tokens, self.clock(), scope).handles[-1]

    def _share(self, tokens: Sequence[int], scope: Scope) -> PageTable:
        """Share the stored prefix's whole pages. Copy a partial one, which the borrower will fill.

        Because of such copies, the slots for one page's worth of a prefix may lie in several pages.
        We take the page of its last token, since that was written after all of the others.
        """
        slots, size = self.index.match(tokens, self.clock(), scope).handles, self.pages.size
        self.counts.update({"hits" if slots else "misses": 1, "read_tokens": len(slots)})
        ends_of_whole_pages = slots[size - 1 :: size]
        table = PageTable([slot // size for slot in ends_of_whole_pages], len(slots))
        self.pages.share(table.pages)
        if len(slots) % size:
            table.pages.append(self.pages.take())
            self.pool.copy_page(slots[-1] // size, table.pages[-1])
        return table

    def _keep_states(
        self, table: PageTable, tokens: Sequence[int], scope: Scope, is_a_fork: bool
    ) -> None:
        """Tokens make way for them, if any that are not pinned can."""
        slot = self._last_slot(tokens, scope)
        self.saved.add(tokens, scope, slot, table.states)
        if is_a_fork:  # a second prompt has come this far, so a third is likely to
            self.saved.use(slot)
        self._forget(self.index.evict(self.index.num_tokens - self._room()), "evicted_tokens")
        if self.index.num_tokens > self._room():
            self.saved.drop([slot])

    def _room(self) -> int:
        """In tokens."""
        return (self.max_bytes - self.saved.nbytes) // self.token_bytes

    def _hold(self, table: PageTable, start: int, end: int) -> list[int]:
        """Count these positions as stored, and return their slots."""
        slots = self.pages.slots(table, start, end)
        added = Counter(slot // self.pages.size for slot in slots)
        self.pages.share(page for page in added if page not in self.tokens_in_page)
        self.tokens_in_page.update(added)
        return slots

    def _forget(self, slots: list[int], reason: str) -> None:
        self.counts[reason] += len(slots)
        self.saved.drop(slots)
        self._let_go(slots)

    def _let_go(self, slots: list[int]) -> None:
        for page in (slot // self.pages.size for slot in slots):
            self.tokens_in_page[page] -= 1
            if self.tokens_in_page[page] == 0:
                del self.tokens_in_page[page]
                self.pages.release([page])
