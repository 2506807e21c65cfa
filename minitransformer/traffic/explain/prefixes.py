"""A tree of the prompts so far, with a node for each block, to find the longest shared prefix."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from minitransformer.providers.prompt import Block
from minitransformer.store.index import shared_length

Content = tuple[str, str, str]
MOST_TRIED = 32  # of a node's children, in each direction


@dataclass(eq=False, slots=True)
class Node:
    latest: int = -1  # the last request to come this way
    ready_at: float = 0  # for a cache: when the first response that had this block began
    children: dict[Content, "Node"] = field(default_factory=dict)
    in_order: list[Content] = field(default_factory=list)  # neighbours have the most in common


class Match(NamedTuple):
    blocks: int  # that are shared whole
    offset: int  # and the characters of the next
    node: Node  # of the last block of which anything is shared


def longest_match(
    root: Node, blocks: Sequence[Block], is_usable: Callable[[Node], bool] = lambda node: True
) -> Match:
    node, count = root, 0
    for block in blocks:
        child = node.children.get(block.content)
        if child is None or not is_usable(child):
            break
        node, count = child, count + 1
    matches = [Match(count, 0, node)]
    if count < len(blocks) and blocks[count].kind == "text":
        role, kind, text = content = blocks[count].content
        for side in _around(node.in_order, content):
            other = next((each for each in side if is_usable(node.children[each])), None)
            if other and other[:2] == (role, kind):
                matches.append(Match(count, shared_length(other[2], text), node.children[other]))
    return max(matches, key=lambda match: (match.offset, match.node.latest))


def path_of(root: Node, blocks: Sequence[Block]) -> list[Node]:
    """A node for each block. Those that are missing are added."""
    node, path = root, []
    for block in blocks:
        if (child := node.children.get(content := block.content)) is None:
            child = node.children[content] = Node()
            insort(node.in_order, content)
        path.append(node := child)
    return path


def _around(in_order: list[Content], content: Content) -> Iterator[Iterator[Content]]:
    place = bisect_left(in_order, content)
    for places in (range(place, len(in_order)), range(place - 1, -1, -1)):
        yield map(in_order.__getitem__, islice(places, MOST_TRIED))
