"""A log replayed under its providers' rules: as it was, and then as a fix would leave it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from minitransformer.providers import rules
from minitransformer.providers.ledger import Entry, Ledger
from minitransformer.providers.prompt import Layout
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.sizes import Sizes

FEW = 64  # tokens: a smaller loss is not worth a finding, and may be an error of estimate
ASSUMED_WAIT = 1.0  # seconds until a response begins, where the log does not say
LONGEST_WAIT = 30.0  # but if the usage shows a miss, it may have been as long as this


@dataclass(frozen=True)
class Step:
    """A request about to be served. The ledger is as it stands before that, and never pruned."""

    number: int
    layout: Layout
    positions: rules.Positions
    ledger: Ledger
    predicted: Usage
    fell_short: bool  # the provider reported less read than that
    is_too_soon: bool  # and the entry was so new that its response may not have begun


class Replay:
    """Where the usage and the rules disagree, the ledger is put right, in later replays too."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, self.sizes = requests, Sizes(requests)
        self.placed = [self.sizes.placed(number) for number in range(len(requests))]
        self.replayed: list[Usage] = []
        self._found: dict[int, bytes] = {}  # by request: an entry that it read, against the rules
        self._lost: dict[int, list[bytes]] = {}  # and those that it should have read, and did not

    def steps(self) -> Iterator[Step]:
        """The log as it was. Run this once, before any `after`."""
        ledger, unread_since = Ledger(), dict[bytes, float]()
        for number, request in enumerate(self.requests):
            (layout, positions), now = self.placed[number], request.time
            predicted = rules.decide(positions, ledger, now).usage
            read = (request.reported or predicted).read
            looks = sorted(positions.looks, key=lambda at: abs(positions.tokens[at] - read))
            least = 0.8 if positions.has_write_fee else 0.5  # no usage pins a place inside a block
            if fell_short := read < least * predicted.read - FEW:
                self._lost[number] = [
                    positions.names[at] for at in looks if positions.tokens[at] > read + FEW
                ]
            elif read > predicted.read + FEW and looks:
                self._found[number] = positions.names[looks[0]]
            is_new = any(
                now - unread_since[name] < LONGEST_WAIT and now - ledger.entries[name].last_used < 5
                for name in self._lost.get(number, [])
                if name in unread_since and name in ledger.entries
            )
            is_guessed = request.envelope.time is not None and request.envelope.wait is None
            yield Step(
                number, layout, positions, ledger, predicted, fell_short, is_new and is_guessed
            )
            for at in positions.writes:
                entry = ledger.entries.get(name := positions.names[at])
                if positions.tokens[at] <= read + FEW:
                    unread_since.pop(name, None)
                elif entry is None or entry.has_expired(now):
                    unread_since[name] = now
            self.replayed.append(self._serve(number, request, positions, ledger))

    def usage(self, number: int) -> Usage:
        return self.requests[number].reported or self.replayed[number]

    def after(self, changed: Mapping[int, Request]) -> list[Usage]:
        """Each request's usage. What a fix does not affect stays as reported."""
        ledger, usages = Ledger(), []
        for number, original in enumerate(self.requests):
            request, positions = changed.get(number, original), self.placed[number][1]
            if request.prompt is not original.prompt:
                positions = self.sizes.placed(number, request)[1]
            usage = self._serve(number, request, positions, ledger)
            paid, before = self.usage(number), self.replayed[number]
            is_beyond_us = (
                paid.read > max(before.read, usage.read) + FEW and usage.read >= before.read
            )
            is_same = usage == before or is_beyond_us or self.why_undiagnosed(number)
            usages.append(paid if is_same else replace(usage, output=paid.output))
        return usages

    def why_undiagnosed(self, number: int) -> str:
        if self.sizes.ran_tools(number):
            return "the provider's own tools added to the prompt, out of sight"
        return self.requests[number].why_undiagnosed

    def _serve(
        self, number: int, request: Request, positions: rules.Positions, ledger: Ledger
    ) -> Usage:
        now, wait = request.time, request.envelope.wait
        if now == self.requests[number].time:  # a request that is sent later gets another chance
            for name in self._lost.get(number, []):
                ledger.forget(name)
        if number in self._found:
            lifetime = max(positions.writes.values(), default=request.prompt.rules.lifetimes[0])
            ledger.record(self._found[number], Entry(lifetime, now, now))
        decision = rules.decide(positions, ledger, now)
        wait = 0 if request.envelope.time is None else ASSUMED_WAIT if wait is None else wait
        rules.record(decision, ledger, now, now + wait)
        return decision.usage
