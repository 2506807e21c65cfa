"""Pool, pages, store, scheduler and runner, sized and joined. For one thread at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import cast

from minitransformer.devices import free_bytes
from minitransformer.engine import loop
from minitransformer.engine.disk_tier import Fetch, TieredStore
from minitransformer.engine.lockstep import Lockstep
from minitransformer.engine.request import Request
from minitransformer.engine.runner import Runner
from minitransformer.engine.scheduler import Scheduler
from minitransformer.engine.snapshot import Snapshot
from minitransformer.kernels.tuning import Tuning
from minitransformer.store.disk import Disk
from minitransformer.store.index import PrefixIndex, Scope
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pages import Lease, Pages
from minitransformer.store.pool import KV, Pool

SPARE_PAGES = 64  # beyond the budget, because a prompt's last page is seldom full
FIRST_BYTES = 2**26  # of the budget, taken at first


class _NotRun(Exception):
    """Cuts short a step whose requests have already been given their error."""


class Machine:
    """The pages are the store's share, plus room for the longest request that may come.

    The store never takes that room, so the first request in line can always run in the end.
    Running requests may also use whatever the store has left of its share.
    """

    def __init__(
        self,
        model: Snapshot,
        index: PrefixIndex,
        max_bytes: int,
        ttl: float | None,
        clock: Callable[[], float],
        tuning: Tuning,
        disk: Disk | None = None,
    ) -> None:
        max_tokens = max_bytes // model.config.kv_bytes_per_token
        if max_tokens == 0:
            raise ValueError(
                f"max_bytes={max_bytes:,} cannot hold one token of this model, "
                f"which takes {model.config.kv_bytes_per_token:,} bytes"
            )
        self.layout = model.kv_layout
        self.lockstep = None
        if model.mesh is not None and model.spans_processes:
            if disk is not None:
                raise ValueError("a model on several processes cannot have a store on disk")
            self.lockstep = Lockstep(model.mesh, clock)
            clock = self.lockstep.clock
        self.pool = Pool(model.config, tuning.page_size, model.kv_placement)
        self.pages = pages = Pages(tuning.page_size, total=0)
        pages.total = share = min(max_tokens, pages.needed_for(max_tokens) + SPARE_PAGES)
        store = index, pages, self.pool.copy_page, max_tokens, share, ttl, clock
        self.store = (
            PagedStore(*store) if disk is None else TieredStore(*store, disk=disk, pool=self.pool)
        )
        self.scheduler = Scheduler(self.store, tuning.chunk_sizes[-1])
        self.runner = Runner(self.pool, pages, tuning)
        self._room = 0

    def requests(self) -> Iterator[Request]:
        jobs = chain(self.scheduler.running, self.scheduler.waiting)
        return (cast(Request, job) for job in jobs if not job.is_over)

    @property
    def is_wanted(self) -> bool:
        """Whether anyone is waiting for a token."""
        return any(request.num_new_tokens < request.wanted for request in self.requests())

    def agree_on_the_time(self) -> None:
        if self.lockstep is not None:
            self.lockstep.read_the_clock()

    def enqueue(self, request: Request, capacity: int) -> None:
        if self.lockstep is not None:
            self.lockstep.agree_on(request)
        self.reserve(capacity)
        request.fetch = None if request.scope is None else self.new_fetch()
        if not request.is_over:
            self.scheduler.waiting.append(request)

    def new_fetch(self) -> Fetch | None:
        return Fetch(self.store) if isinstance(self.store, TieredStore) else None

    def reserve(self, num_tokens: int) -> None:
        """Make sure that a sequence so long can run, however full the store is."""
        self._room = room = max(self._room, self.pages.needed_for(num_tokens))
        # The store goes over its share only if nothing in it can be evicted.
        share = max(self.store.max_pages, len(self.store.tokens_in_page))
        self.pages.total = max(self.pages.total, share + room)
        self.pool.plan(first=room + FIRST_BYTES // self.pool.page_bytes, most=self.pages.total)

    def step(self) -> None:
        with self._recovering():
            if self.lockstep is not None:
                self.lockstep.count_a_step()
            self.reserve(0)  # in case the store has gone over its share
            try:
                loop.step(self.scheduler, self._run)
            except _NotRun:
                self.scheduler.remove_those_over()

    def remove_those_over(self) -> None:
        with self._recovering():
            self.scheduler.remove_those_over()

    def warm_up(self, model: Snapshot, batch_sizes: Sequence[int]) -> None:
        """A pool that grew would need new code, so take all of it now, if the device has room."""
        with self._recovering():
            missing_bytes = (self.pages.total - self.pool.num_pages) * self.pool.page_bytes
            placement = model.weights[0].sharding
            free: float = min(map(free_bytes, placement.addressable_devices))
            free = free if self.lockstep is None else min(self.lockstep.exchange(free))
            fits = missing_bytes <= placement.num_devices * free
            self.pool.cover(self.pages.total - 1 if fits else 0)
            self.runner.compile(model, batch_sizes, self._room)
            if isinstance(self.store, TieredStore):  # copy a slot onto itself, to compile that
                self.pool.kv = self.pool.with_rows(None, [0], self.pool.rows([0]))

    def write(self, tokens: Sequence[int], scope: Scope, dense: KV) -> None:
        """Store a dense cache's tokens, as a request would that had computed them."""
        # A disk has room for more than the memory has, and may lack any of it.
        has_a_disk = isinstance(self.store, TieredStore)
        tokens, lease = tokens if has_a_disk else tokens[: self.store.max_tokens], Lease()
        with self._recovering():
            self.store.expire()
            self.reserve(len(tokens))
            while not self.store.grow(lease, len(tokens)):
                self.scheduler.preempt(self.scheduler.running[-1])
            stored = self.store.index.peek(tokens, scope)
            # A page has to hold all the tokens before those that are stored in it.
            start = 0 if has_a_disk else stored - stored % self.pages.size
            slots = self.pages.slots(lease, start, len(tokens))
            self.pool.copy_in(dense, range(start, len(tokens)), slots)
            self.store.keep(lease, tokens, scope)
            self.pages.release(lease.pages)

    def _run(self, requests: Sequence[Request], count: int) -> Sequence[int | None]:
        self.pool.cover(max((max(request.lease.pages) for request in requests), default=0))
        before = self.pool.kv
        try:
            return self.runner(requests, count)
        except Exception as error:
            if self.pool.kv is not before or before[0][0].is_deleted():
                raise
            # The pool is untouched, as when a model will not compile. Nobody else need suffer.
            for request in requests:
                request.end(error)
            raise _NotRun from error

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """After a fault such as running out of memory, the pool's contents cannot be trusted."""
        try:
            yield
        except BaseException as error:
            for request in list(self.requests()):
                request.end(error)
            self.scheduler.running.clear()
            self.scheduler.waiting.clear()
            self.store.clear()
            self.pages.release(list(self.pages.holders.elements()))
            self.pool.reset()
            raise
