"""How a prompt differs from an earlier one, and how much they still share after that."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby, takewhile, zip_longest
from typing import Any, Literal

from minitransformer.providers.prompt import Block
from minitransformer.traffic.explain.segments import Segmenter

FIXED_SHARE = 0.25  # a block with less in common than this has it by chance
_BEFORE, _AFTER = 24, 40  # characters shown around a difference


@dataclass(frozen=True)
class Difference:
    # none       One prompt is a prefix of the other.
    # variable   Some text is other than it was.
    # reordered  The same things, in another order.
    # shifted    Whole blocks were added or dropped.
    kind: Literal["none", "variable", "reordered", "shifted"]
    block: int  # the first that differs
    offset: int = 0  # the characters of it that do not
    fixed_after: int = 0  # characters past the difference that both prompts have
    last_fixed: int = -1  # the last block with some of those
    last_changed: int = -1  # the last up to there that differs
    blanks: int = 0  # the separate stretches of changing text up to there
    rejoin: tuple[int, int] = (0, 0)  # if shifted: where the earlier and the later agree again


def compare(
    earlier: Sequence[Block], later: Sequence[Block], shared: int, segments: Segmenter
) -> Difference:
    """The two begin with `shared` equal blocks, and no more."""
    if shared in (len(earlier), len(later)):
        return Difference("none", shared)
    old, new = earlier[shared:], later[shared:]
    offset = common_length(old[0].text, new[0].text) if old[0][2:4] == new[0][2:4] else 0
    old_parts = [segments(old[0], offset), *map(segments, old[1:])]
    new_parts = [segments(new[0], offset), *map(segments, new[1:])]
    known = set(chain.from_iterable(old_parts))

    fixed = []
    for parts in new_parts:
        common = sum(map(len, filter(known.__contains__, parts)))
        fixed.append(common if common >= FIXED_SHARE * sum(map(len, parts)) else 0)
    if not any(fixed):
        return Difference("variable", shared, offset, last_fixed=shared, last_changed=shared)
    last = max(number for number, size in enumerate(fixed) if size)
    if is_reordered := _is_reordered(old_parts, new_parts, known):
        # Its fix only puts things in order, so it reaches no further than the next new text.
        last = len(list(takewhile(known.issuperset, new_parts[1:])))
    changed = max(n for n in range(last + 1) if n >= len(old) or old[n].content != new[n].content)
    is_known = map(known.__contains__, chain.from_iterable(new_parts[: last + 1]))
    blanks = sum(not found for found, _ in groupby(is_known))

    kind: Any = "variable"
    rejoin = (0, 0)
    if is_reordered:
        kind = "reordered"
    elif found := _rejoin(old, new):
        kind, rejoin = "shifted", (shared + found[0], shared + found[1])
    return Difference(
        kind, shared, offset, sum(fixed), shared + last, shared + changed, blanks, rejoin
    )


def common_length(first: str, second: str) -> int:
    """By halving, since comparing slices is far faster than a loop over characters."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _is_reordered(old: list[list[str]], new: list[list[str]], known: set[str]) -> bool:
    """What now comes first came later before, and the other way round."""
    if not (old[0] and new[0]) or new[0][0] not in known:
        return False
    if Counter(old[0]) == Counter(new[0]):
        return True
    # Short segments, such as "Yes", change places by chance.
    return len(old[0][0]) >= 16 and any(old[0][0] in parts for parts in new)


def _rejoin(old: Sequence[Block], new: Sequence[Block]) -> tuple[int, int] | None:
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


@dataclass(frozen=True)
class Place:
    path: str
    offset: int | None = None
    was: str | None = None
    now: str | None = None


def place_of(old: Block, new: Block, kind: str) -> Place:
    """Within JSON, the path goes on down to the value that differs."""
    path, was, now = new.path, old.text, new.text
    if old.kind == new.kind != "text" and kind != "shifted":
        first, second = json.loads(was), json.loads(now)
        if first.get("name") == second.get("name"):
            path, was, now = _inner_difference(path, first, second)
    offset = common_length(was, now)
    shown = slice(max(offset - _BEFORE, 0), offset + _AFTER)
    return Place(path, offset, was[shown], now[shown])


def _inner_difference(path: str, old: Any, new: Any) -> tuple[str, str, str]:
    while True:
        if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
            parts = [(f".{name}", old[name], new[name]) for name in new]
        elif isinstance(old, list) and isinstance(new, list):
            parts = [(f"[{n}]", *pair) for n, pair in enumerate(zip_longest(old, new))]
        else:
            parts = []
        differing = next((part for part in parts if _spelt(part[1]) != _spelt(part[2])), None)
        if differing is None:
            return path, _spelt(old), _spelt(new)
        path, old, new = path + differing[0], differing[1], differing[2]


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
