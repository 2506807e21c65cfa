"""A radix tree from token prefixes to handles, one handle per token. It never sees an array.

A handle stands for one token's KV: for the store, it is a slot in the pool. A scope keeps prompts
apart: for the store, it is a model and a namespace.

Two prompts in one scope, with the handles h0 to h5:

    [5 6 7] h0 h1 h2 ─┬─ [8 9] h3 h4
                      └─ [4]   h5
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A run of tokens with no branch in it."""

    scope: Hashable
    tokens: tuple[int, ...]
    handles: list[int]
    parent: "Node | None"
    children: "dict[tuple[Hashable, int], Node]" = field(default_factory=dict)
    last_used: float = 0.0
    pins: int = 0  # how many users need this node, or one below it, to stay

    @property
    def key(self) -> tuple[Hashable, int]:
        """Its name among its siblings. The scope is part of it, so scopes never meet."""
        return self.scope, self.tokens[0]

    def path_upwards(self) -> Iterator["Node"]:
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


@dataclass(frozen=True)
class Match:
    """The longest stored prefix of some tokens: its handles, and the node where it ends."""

    handles: list[int]
    node: Node


class RadixIndex:
    """Finds the longest stored prefix, and forgets the least recently used. Not thread-safe."""

    def __init__(self) -> None:
        self.has_store = False  # handles mean something to one store only
        self.clear()

    def clear(self) -> None:
        self.root = Node(scope=None, tokens=(), handles=[], parent=None)
        self.num_tokens = 0
        # Least recently used first. Using a node also uses its parent, just after. So children
        # come before their parents, and the first node that is not pinned is always a leaf.
        self._by_last_use: OrderedDict[Node, None] = OrderedDict()

    def match(self, tokens: Sequence[int], now: float, scope: Hashable = None) -> Match:
        """Find the longest stored prefix of `tokens`, and mark just that much as used."""
        tokens = tuple(tokens)
        node = self.root
        handles: list[int] = []
        while len(handles) < len(tokens):
            start = len(handles)
            child = node.children.get((scope, tokens[start]))
            if child is None:
                break
            shared = shared_length(child.tokens, tokens[start : start + len(child.tokens)])
            node = child if shared == len(child.tokens) else self._split(node, child, shared)
            handles += node.handles
        self._use(node, now)
        return Match(handles, node)

    def insert(
        self, tokens: Sequence[int], new_handles: Sequence[int], now: float, scope: Hashable = None
    ) -> None:
        """Store `tokens`, given a handle for each one that lies past the longest match."""
        match = self.match(tokens, now, scope)
        new_tokens = tuple(tokens[len(match.handles) :])
        if len(new_handles) != len(new_tokens):
            raise ValueError(f"{len(new_tokens)} new tokens came with {len(new_handles)} handles")
        if new_tokens:
            leaf = Node(scope, new_tokens, list(new_handles), parent=match.node)
            match.node.children[leaf.key] = leaf
            self.num_tokens += len(new_tokens)
            self._use(leaf, now)

    def pin(self, match: Match) -> None:
        """Keep a match from eviction and expiry until `unpin`."""
        for node in match.node.path_upwards():
            node.pins += 1

    def unpin(self, match: Match) -> None:
        for node in match.node.path_upwards():
            node.pins -= 1

    def evict(self, count: int) -> list[int]:
        """Forget up to `count` of the least recently used tokens; return their handles."""
        freed: list[int] = []
        while len(freed) < count and (leaf := self._oldest_leaf()):
            freed += self._trim(leaf, count - len(freed))
        return freed

    def expire(self, used_before: float) -> list[int]:
        """Forget the tokens last used before that time; return their handles."""
        freed: list[int] = []
        while (leaf := self._oldest_leaf()) and leaf.last_used < used_before:
            freed += self._trim(leaf, len(leaf.tokens))
        return freed

    def _use(self, end: Node, now: float) -> None:
        for node in end.path_upwards():
            node.last_used = now
            self._by_last_use[node] = None
            self._by_last_use.move_to_end(node)

    def _oldest_leaf(self) -> Node | None:
        return next((node for node in self._by_last_use if node.pins == 0), None)

    def _split(self, parent: Node, node: Node, length: int) -> Node:
        """Move a node's first tokens to a new node above it, and return that one."""
        head = Node(node.scope, node.tokens[:length], node.handles[:length], parent, pins=node.pins)
        node.tokens, node.handles, node.parent = node.tokens[length:], node.handles[length:], head
        parent.children[head.key] = head
        head.children[node.key] = node
        return head

    def _trim(self, leaf: Node, count: int) -> list[int]:
        """Cut tokens from a leaf's end: a head is of use without its tail, not the reverse."""
        keep = max(len(leaf.tokens) - count, 0)
        if keep == 0 and leaf.parent is not None:
            del leaf.parent.children[leaf.key], self._by_last_use[leaf]
        freed = leaf.handles[keep:]
        leaf.tokens, leaf.handles = leaf.tokens[:keep], leaf.handles[:keep]
        self.num_tokens -= len(freed)
        return freed


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    if first == second:  # the usual case, and much faster than the loop
        return len(first)
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
