"""Finding, among all earlier requests, the one most like the next."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from minitransformer.providers.prompt import Block
from minitransformer.traffic.explain.differences import Difference, compare
from minitransformer.traffic.explain.segments import Segmenter

MOST_VISITORS = 32
Content = tuple[str, str, str]


@dataclass(eq=False, slots=True)
class Node:
    """One block, after one particular run of blocks. Models and settings play no part."""

    latest: int  # the last request to come this way
    visitors: list[int] = field(default_factory=list)  # a sample: the first few that did
    children: dict[Content, "Node"] = field(default_factory=dict)
    in_order: list[Content] = field(default_factory=list)  # neighbours have the most in common


@dataclass(frozen=True)
class Kin:
    """A request's place among the others."""

    root: Node  # before any block
    path: list[Node]  # a node for each of its blocks
    fork: Node  # the last that it shared with any earlier request
    earlier: int | None  # the most similar request before it
    difference: Difference
    appends: int  # how many turns in a row, up to this one, only added to the one before


class History:
    """Requests are numbered as they are added. Those of different owners are never compared."""

    def __init__(self, segments: Segmenter) -> None:
        self.segments = segments
        self._roots: dict[str, Node] = {}
        self._requests: list[tuple[Sequence[Block], list[Node]]] = []
        self.kin: list[Kin] = []
        self._latest_with: dict[tuple[str, str], int] = {}  # by owner, and a longest segment

    def add(self, owner: str, blocks: Sequence[Block]) -> None:
        number = len(self._requests)
        path: list[Node] = []
        fork = root = self._roots.setdefault(owner, Node(latest=-1))
        while len(path) < len(blocks) and (child := fork.children.get(blocks[len(path)].content)):
            path.append(fork := child)
        new = blocks[len(path) :]
        landmarks = [(owner, self.segments.longest(block)) for block in new]
        differences = {
            other: compare(self._requests[other][0], blocks, len(path), self.segments)
            for other in self._candidates(path, fork, new, landmarks)
        }
        best = max(differences, key=lambda other: differences[other].in_common, default=None)

        node = fork
        for block in new:
            node.in_order.insert(bisect_left(node.in_order, block.content), block.content)
            node.children[block.content] = Node(number)
            path.append(node := node.children[block.content])
        for node in (root, *path):
            node.latest = number
            if len(node.visitors) < MOST_VISITORS:
                node.visitors.append(number)
        self._latest_with.update(dict.fromkeys(landmarks, number))
        self._requests.append((blocks, path))
        difference = Difference("none", 0) if best is None else differences[best]
        is_append = best is not None and difference.kind == "none"
        appends = self.kin[best or 0].appends + bool(new) if is_append else 0
        self.kin.append(Kin(root, path, fork, best, difference, appends))

    def _candidates(
        self, path: list[Node], fork: Node, new: Sequence[Block], landmarks: list[tuple[str, str]]
    ) -> list[int]:
        """Of the requests that share this path: the latest, and those that go on most alike."""
        found = [fork.latest]
        if new:
            place = bisect_left(fork.in_order, new[0].content)
            beside = fork.in_order[max(place - 1, 0) : place + 1]
            found += [fork.children[content].latest for content in beside]
        # A prompt may start with something random, so look for similar ones by later text too.
        for landmark in sorted(landmarks, key=lambda landmark: len(landmark[1]))[-2:]:
            other = self._latest_with.get(landmark)
            if other is not None and self._requests[other][1][: len(path)] == path:
                found.append(other)
        return [number for number in dict.fromkeys(found) if number >= 0]
