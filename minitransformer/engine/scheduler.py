"""Who runs in the next step. Needs no JAX.

A step is either one chunk of one prompt, or one new token for every job that is decoding. The two
kinds take turns, so a long prompt holds nobody up for more than a chunk: *chunked prefill*. And
jobs join and leave between any two steps: *continuous batching*.

    waiting ──admit──▶ prefilling ──▶ decoding ──▶ over
       ▲                                 │
       └───────────── preempt ───────────┘
"""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field

from minitransformer.store.index import Scope
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pages import Lease


@dataclass(eq=False, kw_only=True)
class Job(ABC):
    """All that the scheduler and the loop know of a request."""

    tokens: list[int]  # the prompt, and then the reply so far
    scope: Scope  # whom it may share KV with. With None, it does not use the store
    max_stored: int  # how many of its tokens to leave in the store
    # Callers differ in these two: a queue wants large batches, and a stream short pauses.
    batch_size: int  # it starts only while fewer jobs than this are running
    longest_wait: int  # the most tokens of another's prompt that may run between two of its own
    lease: Lease = field(default_factory=Lease)
    is_prefilling: bool = True
    is_over: bool = False  # it has finished, failed or been cancelled

    @abstractmethod
    def reuse(self, stored: int) -> int:
        """How much of its `stored` prefix to reuse. Its final token must run, to give logits."""

    @abstractmethod
    def start(self) -> None:
        """Told when it has been given its pages."""

    @abstractmethod
    def add_token(self, token: int) -> None:
        """Append a sampled token, and set `is_over` if that ends the reply."""


class Scheduler:
    def __init__(self, store: PagedStore, chunk_size: int) -> None:
        self.store, self.chunk_size = store, chunk_size
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # in the order that they were admitted
        self._just_prefilled = False

    def schedule(self) -> tuple[list[Job], int]:
        """The jobs to run now, and how many tokens of each."""
        self._make_room_to_decode()
        if self.waiting and not any(job.is_prefilling for job in self.running):
            self._admit(self.waiting[0])  # one at a time, so each finds what the last has stored
        prefilling = [job for job in self.running if job.is_prefilling]
        decoding = [job for job in self.running if not job.is_prefilling]
        if not prefilling or (decoding and self._just_prefilled):
            self._just_prefilled = False
            return decoding, 1
        self._just_prefilled = True
        remaining = len(prefilling[0].tokens) - prefilling[0].lease.length
        return prefilling, min(remaining, self.chunk_size, *(job.longest_wait for job in decoding))

    def keep(self, job: Job) -> None:
        """Offer the store what the job has computed since its last offer."""
        length = min(job.lease.length, job.max_stored)
        if job.scope is not None and length > job.lease.offered:
            self.store.keep(job.lease, job.tokens[:length], job.scope)
            job.lease.offered = length

    def remove_those_over(self) -> None:
        while self.waiting and self.waiting[0].is_over:
            self.waiting.popleft()
        for job in [job for job in self.running if job.is_over]:
            self._stop(job)

    def preempt(self, job: Job) -> None:
        """Take its pages away. It keeps its tokens, so it can be prefilled again and go on."""
        self._stop(job)
        self.waiting.appendleft(job)

    def _admit(self, job: Job) -> None:
        """Only the first in line may start, so small jobs cannot starve a large one."""
        store, pages = self.store, self.store.pages
        reused = job.reuse(stored=store.index.peek(job.tokens, job.scope))
        reused = store.index.whole_blocks(reused)  # for a radix tree, that changes nothing
        needed = pages.needed_for(len(job.tokens)) - reused // pages.size  # whole ones are shared
        if len(self.running) < job.batch_size and needed <= pages.free:
            if job.scope is not None:
                job.lease = store.borrow(job.tokens[:reused], job.scope)
            store.grow(job.lease, len(job.tokens))
            self.running.append(self.waiting.popleft())
            job.start()

    def _make_room_to_decode(self) -> None:
        """When pages run out, the decoding job that came last gives its pages up."""
        decoding = deque(job for job in self.running if not job.is_prefilling)
        while decoding:
            if self.store.grow(decoding[0].lease, len(decoding[0].tokens)):
                decoding.popleft()
            else:
                self.preempt(decoding.pop())

    def _stop(self, job: Job) -> None:
        self.keep(job)
        self.store.pages.release(job.lease.pages)
        self.running.remove(job)
        job.lease, job.is_prefilling = Lease(), True
