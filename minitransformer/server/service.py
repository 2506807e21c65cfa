"""Where the rules meet the engine. The ledger decides the hit, and the engine is held to it.

So usage is true: the tokens reported as read are the tokens whose prefill was skipped.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from minitransformer.engine.engine import Engine
from minitransformer.engine.reply import Reply
from minitransformer.providers import diagnostics, rules
from minitransformer.providers.fields import Json
from minitransformer.providers.ledger import Ledger
from minitransformer.providers.prompt import Layout, Prompt
from minitransformer.providers.usage import Usage

MOST_ENTRIES = 100_000  # of each lifetime; far more than a store here has room for


@dataclass(frozen=True)
class Ask:
    """What a request wants done with its prompt."""

    max_tokens: int
    options: dict[str, Any]  # for the engine: sampling and stop strings
    stream: bool
    previous_id: str | None = None  # to be compared with, for diagnostics
    stream_usage: bool = True


@dataclass(frozen=True)
class Call:
    id: str
    owner: str  # stands for the organisation and the workspace
    began: float
    prompt: Prompt
    tokens: list[int]
    layout: Layout
    ask: Ask


@dataclass(frozen=True)
class Progress:
    """Sent when the first token is ready, and again, with the reply, at the end."""

    usage: Usage
    ready_at: float
    miss_reason: Json | None
    reply: Reply | None = None


class Service:
    """Serves one call at a time. Not thread-safe."""

    def __init__(self, engine: Engine, clock: Callable[[], float]) -> None:
        if engine.store.ttl is not None or engine.store.index.block_size != 1:
            raise ValueError("the rules decide every hit: give the engine PrefixStore(ttl=None)")
        self.engine, self.clock = engine, clock
        self.ledger, self.recent = Ledger(), diagnostics.RecentRequests()

    def run(self, call: Call) -> Iterator[Progress | str]:
        """Yields a Progress, the reply's text in pieces, and a last Progress. May be dropped."""
        namespace = call.prompt.cache_name(call.owner)
        held = self.engine.store.peek(self.engine.model, call.tokens, namespace=namespace)
        decision = self._decide(call, held)
        stream = self.engine.stream(
            call.tokens,
            call.ask.max_tokens,
            namespace=namespace,
            max_reused=decision.usage.read,
            max_stored=decision.stored_tokens,
            **call.ask.options,
        )
        first_piece = next(stream, "")  # the prefill
        progress = Progress(decision.usage, self.clock(), self._diagnose(call))
        rules.record(decision, self.ledger, call.began, progress.ready_at)
        yield progress
        yield first_piece
        yield from stream
        usage = replace(decision.usage, output=len(stream.reply.tokens))
        yield replace(progress, usage=usage, reply=stream.reply)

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
        if call.prompt.rules.provider == "openai":
            return None
        this, reason = diagnostics.fingerprint(call.prompt, call.layout), None
        if call.ask.previous_id is not None:
            earlier = self.recent.find(call.owner, call.ask.previous_id, call.began)
            reason = diagnostics.miss_reason(earlier, this)
        self.recent.add(call.owner, call.id, this, call.began)
        return reason
