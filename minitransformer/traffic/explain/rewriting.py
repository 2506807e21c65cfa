"""Rewriting many requests alike, so that those which missed each other come to share a prefix."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import mode

from minitransformer.providers.prompt import Block, Prompt
from minitransformer.traffic.explain.history import Kin, Node
from minitransformer.traffic.explain.segments import Segmenter

MOST_GROWTH = 4  # history that is kept whole is still cut, once it is this many times as long
Marks = dict[int, set[int]]  # by request: the blocks that should have a marker


def fixed_first(
    prompts: Sequence[Prompt], kin: Sequence[Kin], missed: Sequence[int], segments: Segmenter
) -> tuple[list[Prompt], Marks]:
    """Requests linked by misses are a family, from one template. Its fixed text goes first."""
    families: dict[Node, int] = {}  # a family is known by its first member's number

    def family_of(number: int) -> int | None:
        return next((families[node] for node in kin[number].path if node in families), None)

    members = defaultdict(list)
    for number in missed:
        earlier = kin[number].earlier or 0
        founder = earlier if (family := family_of(earlier)) is None else family
        members[founder].append(number)
        for path in (kin[number].path, kin[earlier].path):
            families.setdefault(path[kin[number].difference.block], founder)

    parts = {}
    for founder, numbers in members.items():
        found = [kin[number].difference for number in numbers]
        start = min(each.block for each in found)
        lead = min(each.offset for each in found if each.block == start)
        ends = [each.last_changed for each in found]
        end = max(ends) if found[0].kind == "reordered" else mode(ends)
        part = FixedPart.of([prompts[n] for n in (founder, *numbers)], start, end, lead, segments)
        parts[founder] = part, max(end, min(each.last_fixed for each in found))

    rewritten, marks = list(prompts), {}
    for number, prompt in enumerate(prompts):
        if (family := family_of(number)) is not None:
            part, last_fixed = parts[family]
            rewritten[number] = part.first(prompt, segments)
            marks[number] = {min(last_fixed, len(prompt.blocks) - 1)}
    return rewritten, marks


def only_appended(prompts: Sequence[Prompt], kin: Sequence[Kin], missed: set[int]) -> list[Prompt]:
    """Each request begins as the earlier one did, up to where the two agree again."""
    rewritten = list(prompts)
    beginnings: dict[Node, Sequence[Block]] = {}  # what is to come before a node
    for number, (prompt, own) in enumerate(zip(prompts, kin, strict=True)):
        if number in missed and own.earlier is not None:
            at_old, at_new = own.difference.rejoin
            at_old += len(rewritten[own.earlier].blocks) - len(prompts[own.earlier].blocks)
            if at_old <= MOST_GROWTH * len(prompt.blocks):
                beginnings[own.path[at_new]] = rewritten[own.earlier].blocks[:at_old]
        if places := [at for at, node in enumerate(own.path) if node in beginnings]:
            blocks = [*beginnings[own.path[places[-1]]], *prompt.blocks[places[-1] :]]
            rewritten[number] = replace(prompt, blocks=blocks)
    return rewritten


@dataclass(frozen=True)
class FixedPart:
    """What a family of prompts has in common, over a run of blocks in which they differ."""

    start: int
    lead: int  # the characters of the first block that all begin with
    common: frozenset[str]
    blocks: list[Block]  # the run as one member has it, less all that the others lack

    @classmethod
    def of(
        cls, family: Sequence[Prompt], start: int, end: int, lead: int, segments: Segmenter
    ) -> "FixedPart":
        def parts(prompt: Prompt) -> set[str]:
            return set(chain.from_iterable(map(segments, prompt.blocks[start : end + 1])))

        common = parts(family[0])
        for prompt in family[1:]:
            common &= parts(prompt)
        blocks = []
        for number, block in enumerate(family[0].blocks[start : end + 1]):
            rest = segments(block, 0 if number else lead)
            head = block.text[: len(block.text) - sum(map(len, rest))]
            text = head + "".join(filter(common.__contains__, rest))
            is_fixed_json = block.kind != "text" and common.issuperset(rest)
            blocks.append(block if is_fixed_json else block._replace(kind="text", text=text))
        return cls(start, lead, frozenset(common), blocks)

    def first(self, prompt: Prompt, segments: Segmenter) -> Prompt:
        """The prompt with this part in place, and its own text from that run moved to the end."""
        end = self.start + len(self.blocks)
        run = prompt.blocks[self.start : end]
        if len(run) < len(self.blocks):
            return prompt
        parts = chain(segments(run[0], self.lead), *map(segments, run[1:]))
        own = "".join(part for part in parts if part not in self.common)
        fixed = [new._replace(marker=old.marker) for new, old in zip(self.blocks, run, strict=True)]
        blocks = [*prompt.blocks[: self.start], *fixed, *prompt.blocks[end:]]
        if own:
            blocks.append(Block("", "messages", "user", "text", own, ends_message=True))
        return replace(prompt, blocks=blocks)
