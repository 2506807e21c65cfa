"""How a prompt differs from an earlier one, and how much they still share after that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, takewhile
from typing import Literal

from minitransformer.providers.prompt import Block
from minitransformer.store.comparing import shared_length
from minitransformer.traffic.explain.segments import Segmenter

FIXED_SHARE = 0.25  # a block with less in common than this has it by chance


@dataclass(frozen=True)
class Difference:
    # none       One prompt is a prefix of the other.
    # variable   Some text is other than it was.
    # reordered  The same things, in another order.
    # rewritten  The tools are others, or a conversation's history was edited or cut.
    kind: Literal["none", "variable", "reordered", "rewritten"]
    block: int  # the first that differs
    offset: int = 0  # the characters of it that do not
    fixed_after: int = 0  # characters past the difference that both prompts have
    last_fixed: int = -1  # the last block with some of those
    last_changed: int = -1  # the last up to there that differs
    blanks: int = 0  # the separate stretches of changing text up to there
    rejoin: tuple[int, int] = (0, 0)  # if rewritten: where the later is to follow the earlier

    @property
    def in_common(self) -> int:
        return self.offset + self.fixed_after


def compare(
    earlier: Sequence[Block], later: Sequence[Block], shared: int, segments: Segmenter
) -> Difference:
    """The two begin with `shared` equal blocks, and no more."""
    if shared in (len(earlier), len(later)):
        return Difference("none", shared)
    old, new = earlier[shared:], later[shared:]
    offset = (
        shared_length(old[0].text, new[0].text) if old[0].content[:2] == new[0].content[:2] else 0
    )
    old_parts = [segments(old[0], offset), *map(segments, old[1:])]
    new_parts = [segments(new[0], offset), *map(segments, new[1:])]
    known = set(chain.from_iterable(old_parts))

    fixed = []
    for parts in new_parts:
        common = sum(map(len, filter(known.__contains__, parts)))
        fixed.append(common if common >= FIXED_SHARE * sum(map(len, parts)) else 0)
    last = max((number for number, size in enumerate(fixed) if size), default=0)
    if is_reordered := _is_reordered(old_parts, new_parts, known):
        # Its fix only puts things in order, so it reaches no further than the next new text.
        last = len(list(takewhile(known.issuperset, new_parts[1:])))
    changed = max(n for n in range(last + 1) if n >= len(old) or old[n].content != new[n].content)
    is_known = map(known.__contains__, chain.from_iterable(new_parts[: last + 1]))
    blanks = sum(not found for found, _ in groupby(is_known))

    found = Difference(
        "variable", shared, offset, sum(fixed), shared + last, shared + changed, blanks
    )
    if is_reordered:
        return replace(found, kind="reordered")
    # It is the same conversation if a message is shared, or most of the one that differs.
    shares_a_message = shared > 0 and later[shared - 1].section == "messages"
    is_same_talk = shares_a_message or 2 * (offset + fixed[0]) > len(new[0].text)
    rejoin = (
        _after_tools(old, new) or _moved_run(old, new) or (is_same_talk and _after_edit(old, new))
    )
    if rejoin:
        return replace(found, kind="rewritten", rejoin=(shared + rejoin[0], shared + rejoin[1]))
    return found


def _is_reordered(old: list[list[str]], new: list[list[str]], known: set[str]) -> bool:
    """What now comes first came later before, and the other way round."""
    if not (old[0] and new[0]) or new[0][0] not in known:
        return False
    if Counter(old[0]) == Counter(new[0]):
        return True
    # Short segments, such as "Yes", change places by chance.
    return len(old[0][0]) >= 16 and any(old[0][0] in parts for parts in new)


def _moved_run(old: Sequence[Block], new: Sequence[Block]) -> tuple[int, int] | None:
    """Where the longest block that both have starts a common run, if it has moved."""
    places = {block.content: number for number, block in reversed(list(enumerate(old)))}
    common = [number for number, block in enumerate(new) if block.content in places]
    if not common:
        return None
    at_new = max(common, key=lambda number: len(new[number].text))
    at_old = places[new[at_new].content]
    if at_new < len(old) and old[at_new].content == new[at_new].content:
        return None
    while at_old and at_new and old[at_old - 1].content == new[at_new - 1].content:
        at_old, at_new = at_old - 1, at_new - 1
    return at_old, at_new


def _after_tools(old: Sequence[Block], new: Sequence[Block]) -> tuple[int, int] | None:
    at_old, at_new = (sum(block.section == "tools" for block in blocks) for blocks in (old, new))
    return (at_old, at_new) if at_old or at_new else None


def _after_edit(old: Sequence[Block], new: Sequence[Block]) -> tuple[int, int] | None:
    """If a turn was changed after it had been answered: where the new turns begin."""

    def replies(blocks: Sequence[Block]) -> list[int]:
        roles = [block.role for block in blocks]
        return [
            n for n, role in enumerate(roles) if role == "assistant" and roles[n - 1 : n] != [role]
        ]

    before, after = replies(old), replies(new)
    is_longer = new[0].section == "messages" and len(after) > len(before)
    return (len(old), after[len(before)]) if is_longer else None
