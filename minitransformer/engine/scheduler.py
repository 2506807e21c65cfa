"""Who runs in the next step. Needs no JAX.

A step is either one chunk of one prompt, or one new token for every request that is decoding. The
two kinds take turns, so a long prompt holds nobody up for more than a chunk: *chunked prefill*. And
requests join and leave between any two steps: *continuous batching*.

    waiting ──admit──▶ prefilling ──▶ decoding ──▶ over
       ▲                                 │
       └───────────── preempt ───────────┘
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

from minitransformer.engine.request import Batch, Request, Result, Row, Sample
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pages import PageTable
from minitransformer.store.saved_states import INTERVAL

UNREAD_TOKENS = 16  # a stream that is this far ahead of its reader is taken to have none


class Scheduler:
    def __init__(
        self,
        store: PagedStore,
        batch_size: int,
        next_chunk: Callable[[int], int],  # how many to run at once, of the tokens that are left
        chunk_beside_streams: int,
    ) -> None:
        self.store, self.batch_size = store, batch_size
        self.next_chunk, self.chunk_beside_streams = next_chunk, chunk_beside_streams
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # in the order that they were admitted
        self._just_prefilled = False

    def schedule(self) -> Batch:
        """Choose the next step's rows, and see that they have pages to write their KV in."""
        self.store.expire()
        decoding = self._make_room_to_decode()
        # One prompt at a time, so that each finds what the last has stored.
        if not self._those("prefilling"):
            self._admit_next()
        decoding = [each for each in decoding if each.status == "decoding"]  # if not just preempted
        prefilling = self._those("prefilling")
        prefill_now = bool(prefilling) and not (decoding and self._just_prefilled)
        self._just_prefilled = prefill_now
        if not prefill_now:
            return Batch([Row(each, each.table.length, 1) for each in decoding], is_prefill=False)
        (request,) = prefilling
        count = self.next_chunk(self._next_stop(request) - request.table.length)
        if any(each.is_streamed for each in decoding):  # their readers would notice a long pause
            count = min(count, self.chunk_beside_streams)
        return Batch([Row(request, request.table.length, count)], is_prefill=True)

    def update(self, batch: Batch, results: Sequence[Result]) -> None:
        """Take note of a step that has run."""
        for row, result in zip(batch.rows, results, strict=True):
            request = row.request
            if isinstance(result, Exception):
                request.table.length = 0  # its KV may be wrong, so none is offered to the store
                self.finish(request, result)
                continue
            is_a_stop, request.table.length = row.end == self._next_save(request), row.end
            if is_a_stop:
                self._keep(request, row.end)
            if result is not None:
                self._add_token(request, result)

    def finish(self, request: Request, error: BaseException | None = None) -> None:
        """End a request, and free its pages. With an `error`, its reply is not stored."""
        request.error = error
        if request.status == "waiting":
            self.waiting.remove(request)
        else:
            self._stop(request, keep_reply=error is None and not self._is_stale(request))
        request.status = "over"

    def preempt(self, request: Request) -> None:
        """Take its pages away. It keeps its tokens, so it can be prefilled again and go on."""
        self._stop(request, keep_reply=True)
        request.status = "waiting"
        self.waiting.appendleft(request)

    def _add_token(self, request: Request, sample: Sample) -> None:
        if request.status == "prefilling":
            request.status = "decoding"
            self._keep(request, request.table.length)  # now, so that others can share the prompt
        if request.max_new_tokens > 0:
            request.tokens.append(sample.token)
        if sample.token in request.end_tokens or request.num_new_tokens == request.max_new_tokens:
            self.finish(request)

    def _admit_next(self) -> None:
        """Only the first in line may start, so small requests cannot starve a large one."""
        request = next((each for each in self.waiting if each.is_wanted), None)
        if request is None:
            return
        if sum(each.is_wanted for each in self.running) >= self._seats([request]):
            return
        store, tokens, scope = self.store, request.tokens, request.scope
        began = time.perf_counter()
        most_reused = len(tokens) - 1  # the last token must run, since the store keeps no logits
        if not self._make_room_to_admit(request, most_reused):
            return
        if scope is not None:
            stored = store.find(tokens, scope, request.options.max_reused)
            if request.on_admit is not None and request.admitted_at is None:
                request.on_admit(stored)
            if request.options.max_reused is not None:
                most_reused = min(most_reused, request.options.max_reused)
                if not self._make_room_to_admit(request, most_reused):  # it may now need more
                    return
            request.save_at.add(min(stored, most_reused))  # where it parts from an earlier prompt
            request.table = store.borrow(tokens[:most_reused], scope)
        store.pages.grow(request.table, len(tokens))
        self.waiting.remove(request)
        self.running.append(request)
        request.status = "prefilling"
        if request.admitted_at is None:  # otherwise it is being resumed after a preemption
            request.admitted_at, request.cached_tokens = began, request.table.length

    def _make_room_to_admit(self, request: Request, most_reused: int) -> bool:
        """A newcomer waits for pages, but takes those of a stream that nobody is reading."""
        unread = [r for r in self.running if r.num_new_tokens >= r.tokens_wanted + UNREAD_TOKENS]
        while not self.store.can_lend(request.tokens, request.scope, most_reused):
            if unread:
                self.preempt(unread.pop())
            elif self.running:
                return False
            else:  # pinned prefixes have overfilled the store, so the pool must grow
                self.store.reserve(self.store.pool.layout, len(request.tokens))
        return True

    def _make_room_to_decode(self) -> list[Request]:
        """Those who can decode next. When pages run out, the last in line gives its pages up."""
        # A stream whose reader has paused comes along only if there is a seat to spare.
        line = deque(sorted(self._those("decoding"), key=lambda request: not request.is_wanted))
        seats, chosen = self._seats(line), list[Request]()
        while line and len(chosen) < seats:
            if self.store.pages.grow(line[0].table, len(line[0].tokens)):
                chosen.append(line.popleft())
            else:
                self.preempt(line.pop())
        return chosen

    def _next_stop(self, request: Request) -> int:
        return min(self._next_save(request) or len(request.tokens), len(request.tokens))

    def _next_save(self, request: Request) -> int | None:
        """A hybrid model's state can be saved only between two steps, so a chunk must end there."""
        if not self.store.saved.state_bytes or request.scope is None:
            return None
        length, most = request.table.length, request.options.max_stored
        places = [*request.save_at, request.prompt_length, (length // INTERVAL + 1) * INTERVAL]
        places = [place if most is None else min(place, most) for place in places]
        return min(
            (n for n in map(self.store.index.whole_blocks, places) if n > length), default=None
        )

    def _seats(self, requests: Sequence[Request]) -> int:
        return max([self.batch_size, *(request.batch_size for request in requests)])

    def _those(self, status: str) -> list[Request]:
        return [request for request in self.running if request.status == status]

    def _stop(self, request: Request, keep_reply: bool) -> None:
        length = request.table.length
        self._keep(request, length if keep_reply else min(length, request.prompt_length))
        self.store.pages.release(request.table.pages)
        self.running.remove(request)
        request.table = PageTable()

    def _keep(self, request: Request, length: int) -> None:
        """Offer the store a request's first tokens, unless it has been offered them before."""
        if request.options.max_stored is not None:
            length = min(length, request.options.max_stored)
        if request.scope is not None and length > request.table.offered:
            tokens = request.tokens[:length]
            self.store.keep(request.table, tokens, request.scope, request.lifetimes)
            request.table.offered = length

    def _is_stale(self, request: Request) -> bool:
        """For `generate_many` only: whether the queue's later prompts have evicted this one.

        To store it again, with its reply, would evict the prefix that the queue now needs.
        """
        peek = self.store.index.peek
        return request.is_queued and peek(request.tokens, request.scope) < request.prompt_length
