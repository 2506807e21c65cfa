"""For each cause, the log as it would be after the fix. Where there are several, each is tried."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import mode

from minitransformer.providers.models import DAY, HOUR, MINUTES_5
from minitransformer.providers.prompt import Prompt
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.billing import Replayer
from minitransformer.traffic.explain.causes import FEW, Kin, Miss
from minitransformer.traffic.explain.history import Node
from minitransformer.traffic.explain.segments import Segmenter

MOST_GROWTH = 4  # history that is kept whole is still cut, once it is this many times as long
_ADVICE = {
    "changed_prefix": "Move all text that changes to the end of the prompt, past the markers.",
    "stranded_static_text": "Put all of the fixed text first, and the values after it.",
    "reordered": "Send these in the same order every time.",
    "no_marker": "Put a marker on the last block that requests share.",
    "shifted": "Only append: keep the tools and the earlier messages as they were.",
}
Marks = dict[int, set[int]]  # by request: the blocks that should have a marker


@dataclass(frozen=True)
class Fix:
    advice: str
    prompts: Sequence[Prompt]
    in_turn: bool = False
    must_add_reads: bool = False  # else it could "save" just by turning a useless marker off


class Fixer:
    def __init__(self, replayer: Replayer, kin: list[Kin], segments: Segmenter) -> None:
        self.replayer, self.kin, self.segments = replayer, kin, segments
        self.prompts = [request.prompt for request in replayer.requests]

    def fixes(self, misses: list[Miss]) -> Iterator[Fix]:
        """The misses have one cause, and one kind of place."""
        cause, place = misses[0].cause, misses[0].place
        models = {self.prompts[miss.number].model for miss in misses}
        if cause == "parallel":
            advice = "Send one request first, and the others once its response has begun."
            yield Fix(advice, self.prompts, in_turn=True)
        elif cause == "expired":
            yield from self._lifetimes(models)
        elif cause == "model_changed":
            yield self._same_model(misses)
        elif cause == "below_minimum":
            yield from self._past_the_minimum(misses)
        elif cause == "lookback":
            marks = {miss.number: {miss.block} for miss in misses}
            advice = "Add a marker where the previous request's last one was."
            yield Fix(advice, self._marked(self.prompts, marks, move=False))
        elif place is not None and place.offset is None and place.was is not None:
            yield self._same_setting(place.path, models)
        elif cause != "unexplained":
            yield from self._restructured(misses)

    def _each(self, models: set[str], edit: Callable[[Prompt], Prompt]) -> list[Prompt]:
        return [edit(prompt) if prompt.model in models else prompt for prompt in self.prompts]

    def _lifetimes(self, models: set[str]) -> Iterator[Fix]:
        def longest(prompt: Prompt) -> Prompt:
            allowed = [each for each in prompt.rules.lifetimes if each in (HOUR, DAY)]
            return edits.with_lifetime(prompt, allowed[0]) if allowed else prompt

        rules = next(prompt.rules for prompt in self.prompts if prompt.model in models)
        yield Fix(
            "No lifetime on offer would cost less: send requests closer together.", self.prompts
        )
        if HOUR in rules.lifetimes:
            yield Fix('Give the markers "ttl": "1h".', self._each(models, longest))
        if DAY in rules.lifetimes:
            yield Fix('Set "prompt_cache_retention": "24h".', self._each(models, longest))
        if rules.regime != "automatic":
            advice = "Stop caching: at these gaps, the writes cost more than the reads save."
            yield Fix(advice, self._each(models, lambda prompt: edits.with_lifetime(prompt, None)))

    def _same_model(self, misses: list[Miss]) -> Fix:
        place = misses[0].place
        assert place is not None
        kept = next(prompt for prompt in self.prompts if prompt.model == place.was)

        def stay(prompt: Prompt) -> Prompt:
            automatic = prompt.automatic if prompt.rules.provider == "anthropic" else kept.automatic
            return replace(prompt, model=kept.model, rules=kept.rules, automatic=automatic)

        advice = f"Stay on {kept.model}: each model has a cache of its own."
        return Fix(advice, self._each({str(place.now)}, stay))

    def _same_setting(self, name: str, models: set[str]) -> Fix:
        def steady(prompt: Prompt) -> Prompt:
            if name == "prompt_cache_key":
                return replace(prompt, cache_key="")
            return replace(prompt, settings=prompt.settings | {name: ""})

        return Fix(
            f"Keep {name} the same from one request to the next.", self._each(models, steady)
        )

    def _past_the_minimum(self, misses: list[Miss]) -> Iterator[Fix]:
        yield Fix(
            "Make the fixed text longer if that is of use; padding would not pay.", self.prompts
        )
        prompts, marks, shortfall = list(self.prompts), self._marks(misses), 0
        for miss in misses:
            tokens = prompts[miss.number].rules.minimum - miss.tokens + 2
            shortfall = max(shortfall, round(tokens * self.replayer.bytes_per_token[miss.number]))
        for number in marks:
            prompts[number] = edits.padded(prompts[number], shortfall)
        advice = f"Add about {shortfall:,} characters of fixed text, to pass the minimum."
        yield Fix(advice, self._marked(prompts, marks, move=False))

    def _marks(self, misses: list[Miss]) -> Marks:
        """An entry must be written by the earlier request, and looked for by the later."""
        marks: Marks = defaultdict(set)
        for miss in misses:
            marks[miss.number].add(miss.block)
            own = self.kin[miss.number]
            if own.earlier is not None and miss.block < own.difference.block:
                marks[own.earlier].add(miss.block)
        return marks

    def _marked(self, prompts: Sequence[Prompt], marks: Marks, move: bool) -> list[Prompt]:
        return [edits.marked(each, marks.get(n, ()), move=move) for n, each in enumerate(prompts)]

    def _restructured(self, misses: list[Miss]) -> Iterator[Fix]:
        """The text is put right, and then the markers: added or moved, for 5 minutes or an hour."""
        difference, example = self.kin[misses[0].number].difference, self.prompts[misses[0].number]
        within = [miss for miss in misses if self._is_within_a_block(miss)]
        if difference.kind == "shifted" and misses[0].block >= difference.block:
            advice, (prompts, marks) = _ADVICE["shifted"], self._appended_only(misses)
        elif within:
            advice, (prompts, marks) = _ADVICE[misses[0].cause], self._fixed_first(within)
        else:
            advice, prompts, marks = _ADVICE["no_marker"], self.prompts, self._marks(misses)
        if misses[0].cause == "reordered" and prompts[misses[0].number].blocks[-1].path == "":
            advice += " Put the text that changes after them."
        if misses[0].cause == "reordered" and any(
            block.marker for block in example.blocks[difference.block :]
        ):
            marks = {number: set() for number in marks}  # the markers are where they should be
        if example.rules.regime == "automatic":
            yield Fix(advice, prompts)
            return
        if within and misses[0].cause == "no_marker":
            advice = (
                "Split the block where its fixed text ends, and put a marker on the first part."
            )
        elif within and any(not prompts[n].blocks[at].marker for n in marks for at in marks[n]):
            advice += " End the fixed text with a marker."

        options = [Fix(advice, self._marked(prompts, marks, move=False))]
        moved = self._marked(prompts, marks, move=True)
        if moved != options[0].prompts:
            explicit = example.rules.regime == "marked"
            extra = (
                ' Set prompt_cache_options.mode to "explicit".'
                if explicit
                else " Mark nothing after it."
            )
            options.append(Fix(advice + extra, moved, must_add_reads=True))
        yield from options
        if HOUR in example.rules.lifetimes and self._has_long_gaps(misses):
            for fix in options:
                longer = [
                    edits.with_lifetime(p, HOUR) if n in marks else p
                    for n, p in enumerate(fix.prompts)
                ]
                yield Fix(fix.advice + ' Use "ttl": "1h".', longer, must_add_reads=True)

    def _is_within_a_block(self, miss: Miss) -> bool:
        """If not, a marker on a block that is already there is all that it takes."""
        difference = self.kin[miss.number].difference
        lead = difference.offset / self.replayer.bytes_per_token[miss.number]
        return difference.kind != "none" and (miss.block >= difference.block or lead >= FEW)

    def _has_long_gaps(self, misses: list[Miss]) -> bool:
        times = [self.replayer.requests[miss.number].time or 0 for miss in misses]
        times.append(self.replayer.requests[self.kin[misses[0].number].earlier or 0].time or 0)
        times.sort()
        return self.replayer.has_times and any(b - a > MINUTES_5 for a, b in pairwise(times))

    def _family_of(self, number: int, families: dict[Node, int]) -> int | None:
        return next((families[node] for node in self.kin[number].path if node in families), None)

    def _fixed_first(self, misses: list[Miss]) -> tuple[list[Prompt], Marks]:
        """Requests linked by their misses are a family, made from one template."""
        families: dict[Node, int] = {}  # a family is known by its founder's number
        members: dict[int, list[Miss]] = defaultdict(list)
        for miss in misses:
            own = self.kin[miss.number]
            assert own.earlier is not None
            family = self._family_of(own.earlier, families)
            family = own.earlier if family is None else family
            members[family].append(miss)
            for path in (own.path, self.kin[own.earlier].path):
                families.setdefault(path[own.difference.block], family)

        parts = {}
        for founder, family_misses in members.items():
            found = [self.kin[miss.number].difference for miss in family_misses]
            start = min(each.block for each in found)
            lead = min(each.offset for each in found if each.block == start)
            ends = [each.last_changed for each in found]
            end = max(ends) if found[0].kind == "reordered" else mode(ends)
            family_prompts = [
                self.prompts[n] for n in (founder, *(m.number for m in family_misses))
            ]
            part = edits.FixedPart.of(family_prompts, start, end, lead, self.segments)
            parts[founder] = part, max(end, min(each.last_fixed for each in found))

        prompts, marks = list(self.prompts), {}
        for number, prompt in enumerate(self.prompts):
            if (family := self._family_of(number, families)) is not None:
                part, last_fixed = parts[family]
                prompts[number] = part.first(prompt, self.segments)
                marks[number] = {min(last_fixed, len(prompt.blocks) - 1)}
        return prompts, marks

    def _appended_only(self, misses: list[Miss]) -> tuple[list[Prompt], Marks]:
        """Each request begins as the earlier one did, up to where the two agree again."""
        prompts, by_number = list(self.prompts), {miss.number: miss for miss in misses}
        beginnings: dict[Node, list] = {}
        marks: Marks = {}
        for number, (prompt, own) in enumerate(zip(self.prompts, self.kin, strict=True)):
            if number in by_number and own.earlier is not None and own.difference.kind == "shifted":
                at_old, at_new = own.difference.rejoin
                grown = len(prompts[own.earlier].blocks) - len(self.prompts[own.earlier].blocks)
                if at_old + grown <= MOST_GROWTH * len(prompt.blocks):
                    beginnings[own.path[at_new]] = list(
                        prompts[own.earlier].blocks[: at_old + grown]
                    )
            if places := [at for at, node in enumerate(own.path) if node in beginnings]:
                blocks = [*beginnings[own.path[places[-1]]], *prompt.blocks[places[-1] :]]
                prompts[number] = replace(prompt, blocks=blocks)
        return prompts, marks
