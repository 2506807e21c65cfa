"""A log replayed under its providers' rules, as it is or after a fix."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

from minitransformer.providers import rules
from minitransformer.providers.ledger import Ledger
from minitransformer.providers.prices import dollars
from minitransformer.providers.prompt import BYTES_PER_TOKEN, Layout, Prompt, estimated_layout
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.log import ASSUMED_WAIT, Log, Logged


@dataclass(frozen=True)
class Step:
    """A request about to be served. The ledger is as it stands before that, and never pruned."""

    number: int
    layout: Layout
    positions: rules.Positions
    ledger: Ledger
    now: float
    usage: Usage


class Replayer:
    def __init__(self, log: Log) -> None:
        self.requests, self.has_times = log.requests, log.has_times
        self.bytes_per_token = _calibrated(log.requests)
        self._unchanged = [self._placed(n, each.prompt) for n, each in enumerate(log.requests)]

    def steps(self, prompts: Sequence[Prompt], *, in_turn: bool = False) -> Iterator[Step]:
        """`in_turn` has each request wait until the responses before it have begun."""
        ledger = Ledger()
        for number, (request, prompt) in enumerate(zip(self.requests, prompts, strict=True)):
            same = prompt is request.prompt
            layout, positions = self._unchanged[number] if same else self._placed(number, prompt)
            now = (request.time or 0.0) if self.has_times else 0.0
            if request.reported and request.reported.read:
                _make_ready(ledger, positions, now)  # it did hit, so the wait was less than we took
            decision = rules.decide(positions, ledger, now)
            output = request.reported.output if request.reported else 0
            usage = decision.usage
            usage = Usage(usage.read, usage.written_by_lifetime, usage.plain, output)
            yield Step(number, layout, positions, ledger, now, usage)
            wait = ASSUMED_WAIT if request.wait is None else request.wait
            rules.record(
                decision, ledger, now, now + (wait if self.has_times and not in_turn else 0)
            )

    def cached_tokens(self, number: int) -> int:
        """How much of itself that request asks to have cached."""
        positions = self._unchanged[number][1]
        return positions.tokens[max(positions.writes)] if positions.writes else 0

    def dollars(self, prompts: Sequence[Prompt], usages: Sequence[Usage]) -> Decimal:
        rows = zip(self.requests, prompts, usages, strict=True)
        each = (dollars(prompt.model, usage, batch=logged.batch) for logged, prompt, usage in rows)
        return sum(each, Decimal(0))

    def _placed(self, number: int, prompt: Prompt) -> tuple[Layout, rules.Positions]:
        layout = estimated_layout(prompt, self.bytes_per_token[number])
        return layout, rules.positions_of(prompt, layout, self.requests[number].owner)


def _make_ready(ledger: Ledger, positions: rules.Positions, now: float) -> None:
    for position in positions.looks:
        name = positions.names[position]
        if (entry := ledger.entries.get(name)) and entry.ready_at > now:
            ledger.record(name, entry._replace(ready_at=now))


def _calibrated(requests: Sequence[Logged]) -> list[float]:
    """Bytes per token for each request: from its own usage, else its model's, else a guess."""
    sizes: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    own = {}
    for number, request in enumerate(requests):
        if request.reported and request.reported.prompt:
            size = estimated_layout(request.prompt, bytes_per_token=1).total
            sizes[request.prompt.model] += size
            tokens[request.prompt.model] += request.reported.prompt
            # Steps must fall on the same bytes in every request, so they go by the model's figure.
            if request.prompt.rules.regime != "automatic":
                own[number] = size / request.reported.prompt
    # A floor, lest one absurd count make millions of steps out of a short prompt.
    by_model = {model: max(sizes[model] / tokens[model], 0.1) for model in sizes}
    return [
        own.get(number) or by_model.get(request.prompt.model, BYTES_PER_TOKEN)
        for number, request in enumerate(requests)
    ]
