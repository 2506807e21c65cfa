"""For each remedy: the advice, and the log as it would be after following it.

Where there are several ways, each is yielded, and the report keeps the cheapest.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from minitransformer.providers.models import DAY, HOUR, MINUTES_5
from minitransformer.providers.prompt import Prompt
from minitransformer.traffic.explain import edits, rewriting
from minitransformer.traffic.explain.billing import Replayer
from minitransformer.traffic.explain.causes import Miss
from minitransformer.traffic.explain.history import Kin
from minitransformer.traffic.explain.rewriting import Marks
from minitransformer.traffic.explain.segments import Segmenter


@dataclass(frozen=True)
class Fix:
    advice: str
    prompts: Sequence[Prompt]
    in_turn: bool = False  # each request waits until the responses before it have begun
    must_add_reads: bool = False  # else it could "save" just by turning a useless marker off


class Fixer:
    """For misses that have one remedy, under one regime."""

    def __init__(
        self, misses: list[Miss], replayer: Replayer, kin: list[Kin], segments: Segmenter
    ) -> None:
        self.misses, self.replayer, self.kin, self.segments = misses, replayer, kin, segments
        self.prompts = [request.prompt for request in replayer.requests]
        self.numbers = [miss.number for miss in misses]
        self.first, self.rules = misses[0], self.prompts[misses[0].number].rules
        self.models = {self.prompts[number].model for number in self.numbers}
        is_anthropic = self.rules.regime == "anthropic"
        self.marker = "cache_control" if is_anthropic else "prompt_cache_breakpoint"

    def fixes(self) -> Iterator[Fix]:
        return getattr(self, self.first.remedy)()

    def nothing(self) -> Iterator[Fix]:
        advice = (
            "None is known. It may be a gap or an overlap that the log's times do not show, "
            "another key or workspace, an early eviction, or routing to another machine."
        )
        yield Fix(advice, self.prompts)

    def wait(self) -> Iterator[Fix]:
        advice = "Send one request first, and the others once its response has begun."
        yield Fix(advice, self.prompts, in_turn=True)

    def lengthen(self) -> Iterator[Fix]:
        yield Fix("No lifetime on offer would cost less, at these gaps.", self.prompts)
        for lifetime, advice in [
            (HOUR, 'Give the markers "ttl": "1h".'),
            (DAY, 'Set "prompt_cache_retention": "24h".'),
        ]:
            if lifetime in self.rules.lifetimes:
                yield Fix(advice, self._each(edits.with_lifetime, lifetime))
        if self.rules.regime != "automatic" and 2 * len(self.misses) >= len(self.prompts) - 1:
            advice = "Stop caching: at these gaps, the writes cost more than the reads save."
            yield Fix(advice, self._each(edits.with_lifetime, None))

    def keep_model(self) -> Iterator[Fix]:
        kept = self.prompts[self.kin[self.first.number].earlier or 0]
        advice = f"Stay on {kept.model}: each model has a cache of its own."
        yield Fix(advice, self._each(edits.on_model_of, kept))

    def keep_setting(self) -> Iterator[Fix]:
        name = self.first.place.path if self.first.place else ""
        advice = f"Keep {name} the same from one request to the next."
        yield Fix(advice, self._each(edits.without_setting, name))

    def pad(self) -> Iterator[Fix]:
        yield Fix(
            "Add fixed text if it is of use: as mere padding, it would not pay.", self.prompts
        )
        shortfall = max(
            (self.prompts[miss.number].rules.minimum - miss.tokens + 2)
            * self.replayer.bytes_per_token[miss.number]
            for miss in self.misses
        )
        prompts, marks, characters = list(self.prompts), self._marks(), max(round(shortfall), 1)
        for number in marks:
            prompts[number] = edits.padded(prompts[number], characters)
        advice = f"Add about {characters:,} characters of fixed text, to pass the minimum."
        yield from self._with_markers(advice, prompts, marks)

    def look_further(self) -> Iterator[Fix]:
        marks = {miss.number: {miss.block} for miss in self.misses}
        advice = f"Add a {self.marker} where the previous request had its last."
        yield Fix(advice, _marked(self.prompts, marks))

    def mark(self) -> Iterator[Fix]:
        """A request that continues an earlier one is a conversation's next turn."""
        marks, turns = self._marks(), [n for n in self.numbers if self._continues_another(n)]
        advice = []
        if len(turns) < len(self.numbers):
            advice.append(f"Put a {self.marker} on the last block that requests share.")
        prompts = list(self.prompts)
        if turns:
            for number in turns:
                for each in (number, self.kin[number].earlier or 0):
                    marks[each].discard(self.kin[number].difference.block - 1)
                    prompts[each] = edits.with_the_end_marked(self.prompts[each])
            is_anthropic = self.rules.regime == "anthropic"
            how = "a top-level cache_control" if is_anthropic else "implicit mode"
            advice.append(f"Mark the end of each turn, with {how}.")
        yield from self._variants(" ".join(advice), prompts, marks)

    def unmark(self) -> Iterator[Fix]:
        missed = {*self.numbers, self.kin[self.first.number].earlier}
        how = "Remove its marker" if self.rules.regime == "anthropic" else "Use explicit mode"
        yield Fix(
            f"This text is new each time. {how}, unless the difference shown is a mistake.",
            [
                edits.with_lifetime(p, None) if n in missed else p
                for n, p in enumerate(self.prompts)
            ],
        )

    def fixed_first(self) -> Iterator[Fix]:
        prompts, marks = rewriting.fixed_first(self.prompts, self.kin, self.numbers, self.segments)
        advice = {
            "changed_prefix": "Move all text that changes into a block at the end of the prompt.",
            "stranded_static_text": "Put the fixed text first, and the values in a later block.",
            "no_marker": "Split the block where its fixed text ends.",
        }[self.first.cause]
        yield from self._with_markers(advice, prompts, marks)
        if self.rules.regime == "marked" and any(map(self._has_history, self.numbers)):
            # The implicit marker now lands on the moved text, which the next turn will not have.
            turns = {n: {*marks[n], len(self.prompts[n].blocks) - 1} for n in marks}
            advice += f" Put a {self.marker} on the fixed text, and on each turn's last message."
            yield Fix(advice, _marked(prompts, turns), must_add_reads=True)

    def keep_order(self) -> Iterator[Fix]:
        prompts, marks = rewriting.fixed_first(self.prompts, self.kin, self.numbers, self.segments)
        advice, example = (
            "Send these in the same order every time.",
            self.prompts[self.first.number],
        )
        if len(prompts[self.first.number].blocks) > len(example.blocks):
            advice += " Put the text that changes after them."
        if any(
            block.marker for block in example.blocks[self.kin[self.first.number].difference.block :]
        ):
            marks = {number: set() for number in marks}  # they are marked already
        yield from self._with_markers(advice, prompts, marks)

    def only_append(self) -> Iterator[Fix]:
        in_tools = self.first.place is not None and self.first.place.path.startswith("tools")
        yield Fix(
            "Send the same tools, with the same text, in every request."
            if in_tools
            else "Only append: send the earlier messages back exactly as they were.",
            rewriting.only_appended(self.prompts, self.kin, set(self.numbers)),
        )

    def _with_markers(self, advice: str, prompts: Sequence[Prompt], marks: Marks) -> Iterator[Fix]:
        is_new = any(not prompts[n].blocks[at].marker for n in marks for at in marks[n])
        if is_new and self.rules.regime != "automatic":
            advice += f" End the fixed text with a {self.marker}."
        yield from self._variants(advice, prompts, marks)

    def _variants(self, advice: str, prompts: Sequence[Prompt], marks: Marks) -> Iterator[Fix]:
        """Markers added, or moved there from later blocks; for the default lifetime or an hour."""
        options = [Fix(advice, _marked(prompts, marks))]
        if (moved := _marked(prompts, marks, move=True)) != options[0].prompts:
            explicit = self.rules.regime == "marked"
            extra = (
                'Set prompt_cache_options.mode to "explicit".'
                if explicit
                else "Mark nothing after it."
            )
            options.append(Fix(f"{advice} {extra}", moved, must_add_reads=True))
        yield from options
        if HOUR in self.rules.lifetimes and self._has_long_gaps():
            for fix in options:
                longer = [
                    edits.with_lifetime(p, HOUR) if n in marks else p
                    for n, p in enumerate(fix.prompts)
                ]
                yield Fix(f'{fix.advice} Use "ttl": "1h".', longer, must_add_reads=True)

    def _each(self, edit: Callable[..., Prompt], argument: object) -> list[Prompt]:
        return [
            edit(each, argument) if each.model in self.models else each for each in self.prompts
        ]

    def _marks(self) -> Marks:
        """An entry must be written by the earlier request, and looked for by the later."""
        marks: Marks = defaultdict(set)
        for miss in self.misses:
            marks[miss.number].add(miss.block)
            own = self.kin[miss.number]
            if own.earlier is not None and miss.block < own.difference.block:
                marks[own.earlier].add(miss.block)
        return marks

    def _continues_another(self, number: int) -> bool:
        difference = self.kin[number].difference
        return difference.kind == "none" and difference.block < len(self.prompts[number].blocks)

    def _has_history(self, number: int) -> bool:
        return any(block.role == "assistant" for block in self.prompts[number].blocks)

    def _has_long_gaps(self) -> bool:
        numbers = [self.kin[self.first.number].earlier or 0, *self.numbers]
        times = sorted(self.replayer.requests[number].time or 0 for number in numbers)
        return self.replayer.has_times and any(b - a > MINUTES_5 for a, b in pairwise(times))


def _marked(prompts: Sequence[Prompt], marks: Marks, *, move: bool = False) -> list[Prompt]:
    return [edits.marked(each, marks.get(n, ()), move=move) for n, each in enumerate(prompts)]
