"""What the rules say that each request should read, given the ones before it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import NamedTuple

from minitransformer.providers import rules
from minitransformer.providers.ledger import Entry, Ledger
from minitransformer.providers.models import dependable
from minitransformer.providers.prompt import Layout
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.prefixes import Match, Node, longest_match, path_of
from minitransformer.traffic.explain.sizes import tokens_at

ASSUMED_WAIT = 1.0  # seconds until a response begins, where the log does not say


@dataclass(frozen=True)
class Sent:
    """A request, with all that a cache needs to know of it."""

    request: Request
    layout: Layout
    names: list[bytes]  # of its prefixes, if entries end at markers

    @staticmethod
    def of(request: Request, layout: Layout) -> "Sent":
        prompt = request.prompt
        root = prompt.cache_name(request.envelope.owner).encode()
        return Sent(
            request, layout, rules.block_names(prompt, root) if prompt.rules.has_markers else []
        )

    @cached_property
    def positions(self) -> rules.Positions:
        return rules.marked_positions(self.request.prompt, self.layout, self.names)

    @property
    def ready_at(self) -> float:
        time, wait = self.request.envelope.time, self.request.envelope.wait
        return self.request.time + (0 if time is None else ASSUMED_WAIT if wait is None else wait)

    @property
    def asked(self) -> int:
        """How many of its tokens it asks to have cached."""
        if self.request.prompt.rules.has_markers:
            return max((self.layout.block_ends[at] for at in self.positions.writes), default=0)
        return 0 if is_switched_off(self.request) else self.layout.total


class Written(NamedTuple):
    """The longest entry that was ever made for a prefix of a request, readable or not."""

    tokens: int
    block: int  # where it ends
    entry: Entry


def is_switched_off(request: Request) -> bool:
    return request.body.get("cache_prompt") is False  # llama.cpp's option


def replayed(traffic: Iterable[Sent]) -> Iterator[tuple[Request, Usage]]:
    caches = Caches()
    return ((sent.request, caches.of(sent).serve(sent)) for sent in traffic)


class Caches:
    def __init__(self) -> None:
        self._marked, self._plain = MarkedCache(), PlainCache()

    def of(self, sent: Sent) -> "MarkedCache | PlainCache":
        return self._marked if sent.request.prompt.rules.has_markers else self._plain


class MarkedCache:
    """Entries end at markers, under the rules that `serve` runs. None is ever forgotten."""

    def __init__(self) -> None:
        self.ledger = Ledger()

    def written(self, sent: Sent) -> Written | None:
        for at in reversed(range(len(sent.names))):
            if entry := self.ledger.entries.get(sent.names[at]):
                return Written(sent.layout.block_ends[at], at, entry)
        return None

    def serve(self, sent: Sent) -> Usage:
        decision = rules.decide(sent.positions, self.ledger, sent.request.time)
        rules.record(decision, self.ledger, sent.request.time, sent.ready_at)
        return decision.usage


class PlainCache:
    """Any prefix is reused: OpenAI's before GPT-5.6, or a server's that never runs out of room."""

    def __init__(self) -> None:
        self.roots = defaultdict[str, Node](Node)
        self.served: list[tuple[float, float, int]] = []  # each one's lifetime, time and output

    def written(self, sent: Sent) -> Written | None:
        match = longest_match(self._root(sent), sent.request.prompt.blocks)
        tokens = self._tokens(sent, match)
        return Written(tokens, match.blocks, self._entry(match.node)) if tokens else None

    def serve(self, sent: Sent) -> Usage:
        request, root, now = sent.request, self._root(sent), sent.request.time
        blocks, is_local = request.prompt.blocks, request.prompt.rules.regime == "local"
        if is_local:  # where a request that comes too soon may well wait in line
            match = longest_match(root, blocks)
        else:
            match = longest_match(root, blocks, lambda node: self._entry(node).is_readable(now))
        read = self._tokens(sent, match) + (self._reply(sent, match) if is_local else 0)
        read = 0 if is_switched_off(request) else min(read, sent.layout.total - 1)
        for node in path_of(root, blocks):
            if node.latest < 0 or (not is_local and self._entry(node).has_expired(now)):
                node.ready_at = sent.ready_at
            node.latest = len(self.served)
        lifetime = dependable(request.prompt.automatic or inf)
        self.served.append((lifetime, now, (request.reported or Usage()).output))
        return Usage(read, plain=sent.layout.total - read)

    def _root(self, sent: Sent) -> Node:
        return self.roots[sent.request.prompt.cache_name(sent.request.envelope.owner)]

    def _entry(self, node: Node) -> Entry:
        return Entry(*self.served[node.latest][:2], node.ready_at)

    def _tokens(self, sent: Sent, match: Match) -> int:
        prompt = sent.request.prompt
        return prompt.rules.cacheable(tokens_at(prompt, sent.layout, match.blocks, match.offset))

    def _reply(self, sent: Sent, match: Match) -> int:
        """A server also keeps the KV of what it generated, which the next turn sends back."""
        blocks, at = sent.request.prompt.blocks, match.blocks
        if not 0 < at < len(blocks) or blocks[at].role != "assistant" or match.node.children:
            return 0
        (*_, output), ends = self.served[match.node.latest], sent.layout.block_ends
        return min(output, ends[at] - ends[at - 1])
