"""Where a prompt parts from an earlier one, and what the two still share after that."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import mul
from typing import Literal

from minitransformer.providers.prompt import Block
from minitransformer.store.index import shared_length

BY_CHANCE = 0.25  # a block with no more than this in common is taken for new
MOST_REORDERED = 200  # blocks
ENDING = re.compile(r"\n+|[.?!] +")
# A line or a sentence, with its ending. A time or an address has no such ending inside it.
_PIECE = re.compile(r"(?:[^\n.?!\u3002\uff01\uff1f]++|[.?!](?! ))*+(?:[.?!] +|\n+|.|\Z)", re.DOTALL)
# none     One prompt is a prefix of the other.
# hidden   They part where the log does not show what was sent.
# tools    The tools are others, or in another order.
# history  It goes on with the same conversation, whose earlier turns were edited or dropped.
# text     Some other text is not what it was.
Kind = Literal["none", "hidden", "tools", "history", "text"]


@dataclass(frozen=True)
class Difference:
    kind: Kind
    block: int  # the first that differs
    offset: int = 0  # the characters of it that do not
    shares: Sequence[float] = ()  # of it and each later block: how much the earlier prompt had too
    is_small: bool = False  # most of what the earlier prompt had after it is still there
    reordered: int = 0  # how many blocks from there on have the same text in another order
    reply: int = 0  # in a history: the block at which the reply to the earlier prompt begins


def compare(old: Sequence[Block], new: Sequence[Block]) -> Difference:
    pairs = enumerate(zip(old, new, strict=False))
    at = next((n for n, (a, b) in pairs if a is not b and a.content != b.content), None)
    if at is None:
        return Difference("none", min(len(old), len(new)))
    if "hidden" in (old[at].kind, new[at].kind):
        return Difference("hidden", at)
    is_alike = old[at].content[:2] == new[at].content[:2]
    offset = shared_length(old[at].text, new[at].text) if is_alike else 0
    reordered = _reordered(old[at:], new[at:], offset)
    edited = _edited_in_place(old, new, at)
    shares = _shares(old[at:], new[at:], offset)
    shares[: len(edited)] = map(max, shares, edited)
    shares[:reordered] = [1.0] * reordered
    kept = sum(share * len(block.text) for share, block in zip(shares, new[at:], strict=True))
    is_small = kept - offset > 0.6 * (sum(len(block.text) for block in old[at:]) - offset)
    reply = 0
    if new[at].section == "messages":
        reply = len(old) if edited else _start_of_the_reply(old, new, at, shares[0])
    kind: Kind = "history" if reply else "text"
    if "tools" in (old[at].section, new[at].section):
        kind = "tools"
    return Difference(kind, at, offset, shares, is_small, reordered, reply)


@lru_cache(2**12)
def pieces(text: str) -> tuple[str, ...]:
    return tuple(filter(None, _PIECE.findall(text)))


def shared_ending(first: str, second: str) -> int:
    return shared_length(first[::-1], second[::-1])


def _shares(old: Sequence[Block], new: Sequence[Block], offset: int) -> list[float]:
    before, after = {block.text for block in old}, {block.text for block in new}
    known = {piece for text in before - after for piece in pieces(text)}
    shares = []
    for block in new:
        if block.text in before:
            shares.append(float(block.kind != "hidden"))
            continue
        text, start = block.text, 0 if shares else offset
        common = sum(len(piece) for piece in pieces(text[start:]) if piece in known)
        if not shares:  # even text with no sentences may differ in just one place
            common = max(common, shared_ending(old[0].text[start:], text[start:]))
        shares.append(
            (start + common * (common > BY_CHANCE * (len(text) - start))) / len(text or " ")
        )
    return shares


def _edited_in_place(old: Sequence[Block], new: Sequence[Block], at: int) -> list[float]:
    """How alike each block is, but only if `new` is `old` with small edits and then a reply."""
    if len(new) <= len(old) or new[len(old)].role != "assistant" or new[at].section != "messages":
        return []
    likeness, pairs = [], list(zip(old[at:], new[at:], strict=False))
    for before, after in pairs:
        if before.content[:2] != after.content[:2]:
            return []
        likeness.append(1.0 if before.text == after.text else _likeness(before.text, after.text))
    # The last turns must be alike. In another conversation, only shared examples would be.
    sizes = [len(after.text) for _, after in pairs[-2:]]
    return likeness if sum(map(mul, likeness[-2:], sizes)) > 0.7 * sum(sizes) else []


def _likeness(first: str, second: str) -> float:
    """The share of the longer that lies outside one changed stretch, spaces and marks aside."""
    first, second = re.sub(r"\\n|\W", "", first), re.sub(r"\\n|\W", "", second)
    start = shared_length(first, second)
    return (start + shared_ending(first[start:], second[start:])) / max(len(first), len(second), 1)


def _reordered(old: Sequence[Block], new: Sequence[Block], offset: int) -> int:
    """The fewest blocks that have the same words in both. Or 1, if two lines changed places."""
    first, second = old[0].text, new[0].text
    start = max(
        (found.end() for found in ENDING.finditer(first, max(offset - 999, 0), offset)), default=0
    )
    theirs, ours = ([piece.strip() for piece in pieces(text[start:])] for text in (first, second))
    # Short lines, such as "Yes", change places by chance.
    if ours and theirs and len(ours[0]) >= 16 and ours[0] in theirs[1:] and theirs[0] in ours[1:]:
        return 1
    if len(first) == len(second):
        moved = [text[start : len(text) - shared_ending(first, second)] for text in (first, second)]
        if not any(map(str.isalpha, moved[0][offset - start :])):
            return 0  # the digits of a clock may change places too
        if sorted(moved[0]) == sorted(moved[1]) and words(old[:1]) == words(new[:1]):
            return 1
    surplus = Counter[str]()
    for count, (before, after) in enumerate(zip(old[:MOST_REORDERED], new, strict=False), start=1):
        surplus[before.text] += 1
        surplus[after.text] -= 1
        if not any(surplus.values()):
            return count
    return 0


def words(blocks: Iterable[Block]) -> Counter[str]:
    return Counter(word for block in blocks for word in re.findall(r"\w+", block.text))


def _start_of_the_reply(old: Sequence[Block], new: Sequence[Block], at: int, share: float) -> int:
    """0, unless `new` has the end of `old` and then a reply."""
    starts = [n for n in range(at or 1, len(new)) if new[n].role == "assistant" != new[n - 1].role]
    if not starts:
        return 0
    last_reply = max((n for n, block in enumerate(old) if block.role == "assistant"), default=-1)
    for landmark in range(len(old) - 1, max(last_reply, at) - 1, -1):
        found = [n for n in range(at, starts[-1]) if new[n].content == old[landmark].content]
        if found:
            return next(start for start in starts if start > found[-1])
    # Its last turn was edited. If that was the first turn too, there is only its text to go by.
    is_the_same_turn = share > 0.5 or starts[0] == at or old[at].text in new[at].text
    return starts[0] if 0 <= last_reply < at or (last_reply < 0 and is_the_same_turn) else 0
