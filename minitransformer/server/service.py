"""Where the rules meet the engine. The ledger decides the hit, and the engine is held to it.

So usage is true: the tokens reported as read are the tokens whose prefill was skipped.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from minitransformer.engine.engine import Engine
from minitransformer.engine.reply import Reply
from minitransformer.engine.request import Request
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

    def stop(self) -> None:
        store = self.engine.store
        store.worker.call(lambda: save_ledger(store.disk, self.ledger, self.clock()))

    def request(self, call: Call, tell: Callable[[Event], None]) -> Request:
        """A request to submit. It tells a Progress, any streamed pieces, and an Ending."""
        namespace, ask = call.prompt.cache_name(call.owner), call.ask
        request = self.engine.request(
            call.tokens, ask.max_tokens, namespace=namespace, **ask.options
        )
        decision: rules.Decision
        progress: Progress | None = None

        def decide(held: int) -> None:
            nonlocal decision
            decision = self._decide(call, held)
            request.max_reused, request.max_stored = decision.usage.read, decision.stored_tokens

        def begin_response() -> None:
            nonlocal progress
            progress = Progress(decision.usage, ready_at := self.clock(), self._diagnose(call))
            rules.record(decision, self.ledger, call.began, ready_at)
            tell(progress)

        def end() -> None:
            last, read = progress, request.cached_tokens
            if last is not None:
                usage = replace(last.usage, output=request.num_new_tokens)
                last = replace(last, usage=usage, reply=None if request.error else request.reply())
            elif request.has_started:  # it ended in its prefill, so it made no entry
                last = Progress(Usage(read, plain=len(call.tokens) - read))
            tell(Ending(last, request.error))

        request.on_offer, request.on_prefilled, request.on_end = decide, begin_response, end
        if ask.stream:
            request.stream_to(tell)
        return request

    def _decide(self, call: Call, held: int) -> rules.Decision:
        total = len(call.tokens)
        if call.prompt.rules.regime == "local":
            read = min(held, total - 1)
            everything = self.engine.capacity  # the reply is stored too
            return rules.Decision(Usage(read, plain=total - read), everything, {})
        positions = rules.positions_of(call.prompt, call.layout, call.owner)
        self.ledger.prune(call.began, MOST_ENTRIES)
        for name, tokens in zip(positions.names, positions.tokens, strict=True):
            if min(tokens, total - 1) > held:  # if there was an entry, the store has evicted it
                self.ledger.forget(name)
        return rules.decide(positions, self.ledger, call.began)

    def _diagnose(self, call: Call) -> Json | None:
        if call.ask.compare is None:
            return None
        this, reason = diagnostics.fingerprint(call.prompt, call.layout), None
        if call.ask.previous_id is not None:
            earlier = self.recent.find(call.owner, call.ask.previous_id, call.began)
            reason = call.ask.compare(earlier, this)
        self.recent.add(call.owner, call.id, this, call.began)
        return reason
