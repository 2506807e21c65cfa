"""Where the rules meet the engine. The ledger decides the hit, and the engine is held to it.

So usage is true: the tokens reported as read are the tokens whose prefill was skipped.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from minitransformer.engine.engine import Engine
from minitransformer.engine.reply import Reply
from minitransformer.engine.request import Request
from minitransformer.engine.thread import Event as EngineEvent
from minitransformer.engine.thread import Listener
from minitransformer.providers import diagnostics, rules
from minitransformer.providers.prompt import Layout, Prompt
from minitransformer.providers.raw import Json
from minitransformer.providers.usage import Usage
from minitransformer.server.restarts import load_ledger, save_ledger

MOST_ENTRIES = 100_000  # of each lifetime; far more than a store here has room for


@dataclass(frozen=True)
class Ask:
    """What a request wants done with its prompt."""

    max_tokens: int
    options: dict[str, Any]  # for the engine: sampling and stop strings
    stream: bool
    previous_id: str | None = None  # to be compared with, for diagnostics
    compare: Callable[..., Json | None] | None = None  # gives those, if this API has any
    stream_usage: bool = True


@dataclass(frozen=True)
class Call:
    id: str
    owner: str  # stands for the organisation and the workspace
    began: float
    body: Json  # as it was sent
    whole_body: Json  # with any earlier turns that it only referred to
    prompt: Prompt
    tokens: list[int]
    layout: Layout
    ask: Ask


@dataclass(frozen=True)
class Progress:
    """Sent when the first token is ready, and again, with the reply, at the end."""

    usage: Usage
    ready_at: float | None = None  # None if there never was a first token
    miss_reason: Json | None = None
    reply: Reply | None = None


@dataclass(frozen=True)
class Ending:
    progress: Progress | None  # None if the call ended in the queue, and never touched the cache
    error: BaseException | None


Event = Progress | str | Ending


class Service:
    """Many calls run at once, but only the engine's thread reads or writes the ledger.

    A call's hit is decided in the very step that gives it its pages. So nothing can be evicted
    between the decision and the hit.
    """

    def __init__(self, engine: Engine, clock: Callable[[], float]) -> None:
        if engine.store.ttl is not None or engine.store.index.block_size != 1:
            raise ValueError("the rules decide every hit: give the engine PrefixStore(ttl=None)")
        self.engine, self.clock = engine, clock
        self.ledger = load_ledger(engine.store.disk, clock())
        self.recent = diagnostics.RecentRequests()
        if (disk := engine.store.disk) is not None:
            engine.store.thread.call(lambda: disk.use_clock(clock))

    def expire(self) -> None:
        """Without this, an idle server would leave prompts on disk past their lifetimes."""
        thread = self.engine.store.thread
        thread.post(thread.core.store.expire)

    def stop(self) -> None:
        store = self.engine.store
        store.thread.ask(lambda _: save_ledger(store.disk, self.ledger, self.clock()))

    def request(self, call: Call, tell: Callable[[Event], None]) -> tuple[Request, Listener]:
        """What to submit to the engine. It tells a Progress, any streamed pieces, and an Ending."""
        namespace, ask = call.prompt.cache_name(call.owner), call.ask
        request = self.engine.request(
            call.tokens, ask.max_tokens, namespace=namespace, **ask.options
        )
        decision: rules.Decision
        progress: Progress | None = None

        def decide(held: int) -> None:
            nonlocal decision
            store = self.engine.store.thread.core.store

            def resume_point(length: int) -> int:
                return store.resume_point(call.tokens[: min(length, held)], request.scope)

            decision = self._decide(call, request, resume_point)

        def hear(event: EngineEvent) -> None:
            nonlocal progress
            if not isinstance(event, str):
                tell(_ending(request, progress, event))
                return
            if progress is None:  # the first token is ready, so the response begins
                progress = Progress(decision.usage, ready_at := self.clock(), self._diagnose(call))
                rules.record(decision, self.ledger, call.began, ready_at)
                tell(progress)
            if ask.stream:
                tell(event)

        request.on_admit, request.is_streamed, request.keeps_logits = decide, ask.stream, False
        return request, hear

    def _decide(
        self, call: Call, request: Request, resume_point: Callable[[int], int]
    ) -> rules.Decision:
        """And hold the request to it. `resume_point` says how much of a prefix the store has."""
        total = len(call.tokens)
        if call.prompt.rules.regime == "local":  # the store alone decides, and keeps the reply too
            read = resume_point(total - 1)
            return rules.Decision(Usage(read, plain=total - read), self.engine.capacity, {})
        positions = rules.positions_of(call.prompt, call.layout, call.owner)
        places = dict(zip(positions.names, positions.tokens, strict=True))
        self.ledger.prune(call.began, MOST_ENTRIES)
        while True:
            decision = rules.decide(positions, self.ledger, call.began)
            read = decision.usage.read
            if (held := resume_point(read)) == read:
                break
            # The store has evicted that entry. Or the model is a hybrid, with no state saved there.
            request.save_at.add(read)
            for name, tokens in places.items():
                if held < min(tokens, total - 1) <= read:
                    self.ledger.forget(name)
        lifetimes = decision.lifetimes  # of the entries with one lifetime, the longest is enough
        ends = {lifetimes[name]: end for name, end in places.items() if name in lifetimes}
        request.lifetimes = [(end, seconds) for seconds, end in ends.items()]
        request.options = replace(
            request.options, max_reused=read, max_stored=decision.stored_tokens
        )
        if positions.has_write_fee:  # each marker's entry needs a state
            request.save_at.update(places[name] for name in lifetimes)
        return decision

    def _diagnose(self, call: Call) -> Json | None:
        if call.ask.compare is None:
            return None
        this, reason = diagnostics.fingerprint(call.prompt, call.layout), None
        if call.ask.previous_id is not None:
            earlier = self.recent.find(call.owner, call.ask.previous_id, call.began)
            reason = call.ask.compare(earlier, this)
        self.recent.add(call.owner, call.id, this, call.began)
        return reason


def _ending(request: Request, progress: Progress | None, outcome: Reply | BaseException) -> Ending:
    reply, read = outcome if isinstance(outcome, Reply) else None, request.cached_tokens
    if progress is not None:
        usage = replace(progress.usage, output=request.num_new_tokens)
        progress = replace(progress, usage=usage, reply=reply)
    elif request.admitted_at is not None:  # it ended in its prefill, so it made no entry
        progress = Progress(Usage(read, plain=request.prompt_length - read))
    return Ending(progress, request.error)
