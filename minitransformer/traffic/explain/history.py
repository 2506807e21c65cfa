"""Finding, among all earlier requests, the ones most like the next."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from minitransformer.providers.prompt import Block
from minitransformer.traffic.explain.segments import Segmenter

Content = tuple[str, str, str]


@dataclass(eq=False, slots=True)
class Node:
    """One block, after one particular run of blocks. Models and settings play no part."""

    latest: int  # the last request to come this way
    children: dict[Content, "Node"] = field(default_factory=dict)
    in_order: list[Content] = field(default_factory=list)  # neighbours have the most in common


@dataclass(frozen=True)
class Likeness:
    path: list[Node]  # the request's own, a node for each block
    shared: int  # how many whole blocks an earlier request began with
    candidates: list[int]  # earlier requests that did; the first is the latest


class History:
    def __init__(self, segments: Segmenter) -> None:
        self.segments = segments
        self._roots: dict[str, Node] = {}
        self._paths: list[list[Node]] = []
        self._latest_with: dict[
            tuple[str, str], int
        ] = {}  # by owner, and a block's longest segment

    def add(self, owner: str, blocks: Sequence[Block]) -> Likeness:
        number = len(self._paths)
        path: list[Node] = []
        node = self._roots.setdefault(owner, Node(latest=-1))
        while len(path) < len(blocks) and (child := node.children.get(blocks[len(path)].content)):
            path.append(node := child)
        shared, candidates = len(path), [node.latest]

        new = blocks[shared:]
        if new:
            place = bisect_left(node.in_order, new[0].content)
            beside = node.in_order[max(place - 1, 0) : place + 1]
            candidates += [node.children[content].latest for content in beside]
        # Where a prompt starts with something random, only what comes later shows its kin.
        landmarks = [self.segments.longest(block) for block in new]
        for landmark in sorted(landmarks, key=len)[-2:]:
            other = self._latest_with.get((owner, landmark))
            if other is not None and self._paths[other][:shared] == path:
                candidates.append(other)
        self._latest_with.update({(owner, landmark): number for landmark in landmarks})

        for block in new:
            node.in_order.insert(bisect_left(node.in_order, block.content), block.content)
            node.children[block.content] = Node(number)
            path.append(node := node.children[block.content])
        for node in (self._roots[owner], *path):
            node.latest = number
        self._paths.append(path)
        return Likeness(path, shared, [each for each in dict.fromkeys(candidates) if each >= 0])
