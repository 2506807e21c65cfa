"""Finding, among all earlier requests, the one that each shares most with."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minitransformer.providers.prompt import Block
from minitransformer.traffic.explain.differences import Difference, compare, pieces
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.prefixes import Match, Node, longest_match, path_of

CLEARLY_MORE = 200  # characters


@dataclass(frozen=True)
class Kin:
    """A request's place among the others, which are known by their numbers."""

    path: list[Node]  # a node for each of its blocks
    prefix: Match  # the longest that it shares with any earlier request
    prefix_of: int | None  # the latest that had this prefix
    earlier: int | None  # the one that it shares most with, in the prefix or after it
    difference: Difference  # from that one


def kin_of(requests: Sequence[Request]) -> Iterator[Kin]:
    """Models and settings play no part. Requests of different owners are never compared."""
    roots, latest_with = defaultdict[str, Node](Node), defaultdict[str, dict[str, int]](dict)
    for number, request in enumerate(requests):
        owner = f"{request.prompt.rules.provider} {request.envelope.owner}"
        blocks, seen = request.prompt.blocks, latest_with[owner]
        prefix = longest_match(roots[owner], blocks)
        path = path_of(roots[owner], blocks)
        fork = path[prefix.blocks - 1] if prefix.blocks else roots[owner]
        latest = (prefix.node if prefix.offset > CLEARLY_MORE else fork).latest
        prefix_of = None if latest < 0 else latest
        landmarks = [mark for block in blocks[prefix.blocks :] for mark in _landmarks(block, seen)]

        earlier, difference, most = None, Difference("none", 0), -CLEARLY_MORE - 1.0
        for other in _candidates(prefix_of, landmarks, seen):
            found = compare(requests[other].prompt.blocks, blocks)
            if (shared := _characters(found, blocks)) > most + CLEARLY_MORE:
                earlier, difference, most = other, found, shared

        seen.update(dict.fromkeys([*(block.text for block in blocks), *landmarks], number))
        for node in (roots[owner], *path):
            node.latest = number
        yield Kin(path, prefix, prefix_of, earlier, difference)


def _landmarks(block: Block, seen: dict[str, int]) -> list[str]:
    """Text by which the block can be recognised, even if a part of it changes."""
    if block.text in seen or len(block.text) < 64:
        return [block.text]
    return [block.text[:64], block.text[-64:], max(pieces(block.text), key=len)]


def _candidates(prefix_of: int | None, landmarks: list[str], seen: dict[str, int]) -> list[int]:
    """The request with the longest prefix, and those that last had much of what follows it."""
    votes = Counter[int]()
    for mark in filter(seen.__contains__, landmarks):
        votes[seen[mark]] += len(mark)
    numbers = [prefix_of, *(number for number, _ in votes.most_common(3))]
    return [number for number in dict.fromkeys(numbers) if number is not None]


def _characters(difference: Difference, blocks: Sequence[Block]) -> float:
    shares = [1.0] * difference.block + list(difference.shares)
    return sum(share * len(block.text) for share, block in zip(shares, blocks, strict=False))
