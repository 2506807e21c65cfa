"""What a cause is given to look at, and what it gives back."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import chain, islice, pairwise

from minitransformer.providers.ledger import Entry
from minitransformer.traffic.explain.changes import Place, place_of
from minitransformer.traffic.explain.history import Kin, Node
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.replay import FEW, Replay, Step
from minitransformer.traffic.explain.segments import Segmenter

MOST_BY_DESIGN = 3  # so many variants may be meant. More suggest one template with a value in it


class Told(Enum):
    """When a miss is worth reporting. Small chances to save would bury the real faults."""

    ALWAYS = auto()  # the user asked for this to be cached, and it was lost
    IF_COMMON = auto()  # if half of the requests have it, or as below
    IF_IT_PAYS = auto()  # if it happens more than once, and its fix saves enough to matter


@dataclass(frozen=True)
class Fix:
    advice: str
    changed: dict[int, Request] = field(default_factory=dict)  # by number
    must_add_reads: bool = False  # else it could "save" just by turning a useless marker off


@dataclass(frozen=True)
class Miss:
    number: int
    cause: str
    fixes: Callable[["Traffic", list["Miss"]], Iterator[Fix]]  # the cheapest of them is shown
    tokens: int  # that could have been read
    detail: str = ""
    place: Place | None = None
    told: Told = Told.ALWAYS
    site: str = ""  # misses with the same fixes and the same site are one finding
    at: float = 0  # for its fixes: a block's number, or a time


@dataclass(frozen=True)
class Traffic:
    requests: Sequence[Request]
    kin: Sequence[Kin]
    segments: Segmenter

    def through(self, nodes: Iterable[Node]) -> list[int]:
        """The requests that begin with any of these prefixes."""
        wanted = set(nodes)
        return [n for n in range(len(self.requests)) if not wanted.isdisjoint(self.kin[n].path)]

    def families(self, misses: Sequence[Miss]) -> list[tuple[list[int], list[Miss]]]:
        """Requests that misses link are from one template: each such set, and its misses."""
        founders: dict[Node, int] = {}
        found, members = defaultdict(list), defaultdict(list)

        def founder_of(number: int) -> int | None:
            return next(
                (founders[node] for node in self.kin[number].path if node in founders), None
            )

        for miss in misses:
            kin = self.kin[miss.number]
            earlier = kin.earlier or 0
            founder = earlier if (known := founder_of(earlier)) is None else known
            found[founder].append(miss)
            for path in (kin.path, self.kin[earlier].path):
                founders.setdefault(path[kin.difference.block], founder)
        for number in range(len(self.requests)):
            members[founder_of(number)].append(number)
        return [(members[founder], found[founder]) for founder in found if members[founder]]


class Case:
    """One request, just before the replay serves it. Sizes are in tokens."""

    def __init__(self, step: Step, replay: Replay, traffic: Traffic) -> None:
        self.step, self.number, self.traffic = step, step.number, traffic
        self.request, self.kin = traffic.requests[step.number], traffic.kin[step.number]
        self.prompt, self.difference, self.replay = self.request.prompt, self.kin.difference, replay
        self.usage = self.request.reported or step.predicted
        self.earlier = None if self.kin.earlier is None else traffic.requests[self.kin.earlier]
        at, ends = self.difference.block, [0, *step.layout.block_ends]
        self._sizes = [end - start for start, end in pairwise(ends)]
        # Only text can be cut in two, so a part of any other block does not count as shared.
        is_text = self.difference.offset and self.prompt.blocks[at].kind == "text"
        self.shared = ends[at] + self._tokens(at, self.difference.offset if is_text else 0)
        self.is_drawn = self.difference.kind == "drawn"
        self.unread = self.prompt.rules.cacheable(self.shared) - self.usage.read

    @property
    def has_hit_in_full(self) -> bool:
        """Whatever the replay makes of it, the provider says that there is nothing to explain."""
        return self.request.reported is not None and self.usage.prompt - self.usage.read < FEW

    @cached_property
    def was_cached(self) -> int:
        """How much of itself the earlier request asked to have cached."""
        return 0 if self.kin.earlier is None else self.asked_by(self.kin.earlier)

    @property
    def was_cached_past_the_difference(self) -> bool:
        """Whether the earlier request asked to cache more than this one shares, and has read."""
        return self.was_cached > max(self.shared, self.usage.read + FEW)

    def asked_by(self, number: int) -> int:
        positions = self.replay.placed[number][1]
        return positions.tokens[max(positions.writes)] if positions.writes else 0

    @cached_property
    def entry(self) -> tuple[int, Entry] | None:
        """The longest that was written for this very prefix and not read, with its position."""
        positions = self.step.positions
        end = bisect_right(positions.tokens, self.shared) if self.is_drawn else len(positions.names)
        for at in reversed(range(end)):
            if positions.tokens[at] < self.usage.read + FEW:
                break
            if entry := self.step.ledger.entries.get(positions.names[at]):
                return at, entry
        return None

    @property
    def is_past_the_difference(self) -> bool:
        """A hit that went further shows that the provider does not count this difference."""
        return self.usage.read > self.shared + FEW + self.shared // 20

    @cached_property
    def stranded(self) -> int:
        """What the two requests share after their difference, unless by chance or by design."""
        at, fixed = self.difference.block, self.difference.fixed
        tokens = sum(self._tokens(at + number, size) for number, size in enumerate(fixed))
        if tokens < FEW or (
            not self.is_drawn and (self.is_past_the_difference or self._is_by_design())
        ):
            return 0
        is_most = tokens >= 0.75 * (self.step.layout.total - self.shared)
        return (
            tokens
            if is_most or self.difference.kind in ("tools", "drawn") or self._is_habit()
            else 0
        )

    def place(self) -> Place:
        blocks = (self.earlier or self.request).prompt.blocks, self.prompt.blocks
        return place_of(*(each[self.difference.block] for each in blocks))

    def has_marker_after(self) -> bool:
        """Whether the user has said that the part with the difference is to be cached."""
        later = self.prompt.blocks[self.difference.block :]
        return self.prompt.automatic is None and any(block.marker for block in later)

    def _tokens(self, at: int, characters: int) -> int:
        length = characters and len(self.prompt.blocks[at].text)
        return characters and self._sizes[at] * min(characters, length) // length

    def _is_by_design(self) -> bool:
        """A few prompts that are each sent again are separate prefixes, such as two agents'."""
        if self.difference.is_reordered or len(self.kin.fork.children) > MOST_BY_DESIGN:
            return False
        paths = self.kin.path, self.traffic.kin[self.kin.earlier or 0].path
        return min(path[self.difference.block].latest for path in paths) > self.number

    def _is_habit(self) -> bool:
        """Retrieved chunks recur by chance. Fixed text is also in others that part here."""

        def rest(number: int) -> set[str]:
            blocks = self.traffic.requests[number].prompt.blocks[self.difference.block :]
            return set(chain.from_iterable(map(self.traffic.segments, blocks)))

        pair = self.number, self.kin.earlier or 0
        others = [
            n
            for node in islice(self.kin.fork.children.values(), 8)
            if (n := node.latest) not in pair
        ]
        common = rest(pair[0]) & rest(pair[1])
        alike = sum(2 * sum(map(len, common & rest(n))) > sum(map(len, common)) for n in others)
        return 2 * alike >= len(others)
