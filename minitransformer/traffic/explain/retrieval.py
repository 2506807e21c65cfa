"""Telling retrieved text from fixed text.

Two requests that draw chunks from one collection may start with the same chunk by chance, and a
marker cannot be placed by chance. The sign of a draw is that the chunk which comes first in one
request comes later in another, and is missing from others again.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from minitransformer.providers.prompt import Block
from minitransformer.traffic.explain.differences import Difference
from minitransformer.traffic.explain.history import History, Kin, Node

LONG = 24  # characters: a shorter segment, such as "Yes.", says nothing of where it is from


def without_chance(history: History, prompts: Sequence[Sequence[Block]]) -> Iterator[Kin]:
    """Each request's kin, with its difference moved back to where any drawn text begins."""
    fixed_after: dict[Node, set[str] | None] = {}
    for kin, blocks in zip(history.kin, prompts, strict=True):
        at = min(kin.difference.block, len(blocks) - 1)
        start = at - len(turn_at(blocks[at::-1])) + 1
        before = kin.path[start - 1] if start else kin.root
        if before not in fixed_after:
            turns = (turn_at(prompts[number][start:]) for number in before.visitors)
            fixed_after[before] = _fixed(
                [[s for b in turn for s in history.segments(b)] for turn in turns]
            )
        fixed, drawn = fixed_after[before], None
        if fixed is not None and kin.earlier is not None and kin.difference.kind != "tools":
            drawn = _first_drawn(blocks, start, fixed, history)
        is_earlier = drawn and (drawn.block, drawn.offset) <= (
            kin.difference.block,
            kin.difference.offset,
        )
        yield replace(kin, difference=drawn) if drawn and is_earlier else kin


def turn_at(blocks: Sequence[Block]) -> list[Block]:
    """The first blocks, for as long as they are one speaker's."""
    return list(
        takewhile(
            lambda each: (each.section, each.role) == (blocks[0].section, blocks[0].role), blocks
        )
    )


def _fixed(turns: list[list[str]]) -> set[str] | None:
    """The segments that nearly all of these turns have, if the rest is drawn."""
    counts = Counter(segment for turn in turns for segment in set(turn))
    fixed = {segment for segment, count in counts.items() if count >= 0.9 * len(turns)}
    own = [[each for each in turn if len(each) >= LONG and each not in fixed] for turn in turns]
    later = {segment for segments in own for segment in segments[1:] if segment != segments[0]}
    return fixed if len({segments[0] for segments in own if segments} & later) >= 2 else None


def _first_drawn(
    blocks: Sequence[Block], start: int, fixed: set[str], history: History
) -> Difference | None:
    turn = [history.segments(block) for block in turn_at(blocks[start:])]
    for number, segments in enumerate(turn):
        if len(head := list(takewhile(fixed.__contains__, segments))) < len(segments):
            rest = [segments[len(head) :], *turn[number + 1 :]]
            sizes = [
                sum(len(each) for each in part if each in fixed and len(each) >= LONG)
                for part in rest
            ]
            at, last = start + number, max((n for n, size in enumerate(sizes) if size), default=0)
            changed = max(n for n in range(last + 1) if not fixed.issuperset(rest[n]))
            return Difference(
                "drawn", at, sum(map(len, head)), sizes, at + last, at + changed, blanks=1
            )
    return None
