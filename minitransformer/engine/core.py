"""The engine's core. It has no thread and no text, so you can turn it by hand.

docs/experiments.md shows how: `add` some requests, and call `step` while it `has_work`.
"""

from itertools import chain

from minitransformer.engine.request import Request, Result
from minitransformer.engine.run_ahead import RunAheadRunner
from minitransformer.engine.runner import ModelRunner
from minitransformer.engine.scheduler import Scheduler
from minitransformer.kernels.tuning import Tuning
from minitransformer.model.flat import HEADS, FlatModel
from minitransformer.store.index import Match, Scope
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pool import Layout


class EngineCore:
    def __init__(self, store: PagedStore, tuning: Tuning) -> None:
        self.store = store
        sizes = tuning.batch_sizes[-1], tuning.next_chunk, tuning.chunk_beside_streams
        self.scheduler = Scheduler(store, *sizes)
        self.runner = (RunAheadRunner if tuning.runs_ahead else ModelRunner)(store, tuning)

    def add(self, request: Request) -> None:
        """Put a request in line."""
        self.reserve(request.model, request.capacity)
        self.scheduler.waiting.append(request)

    def abort(self, request: Request, error: BaseException | None = None) -> None:
        """End a request early. With no `error`, its reply so far counts as whole, and is stored."""
        if request.status != "over":
            self.scheduler.finish(request, error)

    def step(self) -> list[tuple[Request, Result]]:
        """Schedule, run, and take note. Returns what came of each request that ran."""
        batch = self.scheduler.schedule()
        results = self.runner.run(batch)
        self.scheduler.update(batch, results)
        return [(row.request, result) for row, result in zip(batch.rows, results, strict=True)]

    @property
    def has_work(self) -> bool:
        """Whether anyone is waiting for a token."""
        requests = chain(self.scheduler.running, self.scheduler.waiting)
        return any(request.is_wanted for request in requests)

    def reserve(self, model: FlatModel, num_tokens: int) -> None:
        """See that the pool suits this model, and has room for a sequence of `num_tokens`."""
        layout = Layout(model.cache_shapes, model.placement(HEADS), model.state_shapes)
        self.store.reserve(layout, num_tokens)

    def pin(self, tokens: list[int], scope: Scope) -> Match:
        """Keep the longest stored prefix of `tokens` from eviction and expiry."""
        self.store.expire()
        match = self.store.index.match(tokens, self.store.clock(), scope)
        self.store.index.pin(match)
        return match

    def reset(self) -> None:
        """Drop every request, and all KV. After a failed step, none of it can be trusted."""
        self.scheduler.running.clear()
        self.scheduler.waiting.clear()
        self.store.reset()
