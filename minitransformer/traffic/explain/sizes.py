"""Where each block falls among a request's tokens.

Reported usage pins some places exactly: the prompt's end, the last marker, and the end of the hit.
Estimates only share out the tokens between two such pins.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from minitransformer.providers.estimates import (
    TO_OPEN_THE_REPLY,
    block_sizes,
    layout_of,
    runs_at_the_provider,
)
from minitransformer.providers.prompt import Layout, Prompt
from minitransformer.providers.rules import marked_positions
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.prefixes import Content, Node

GUESS = 4096  # tokens, for a block whose size cannot be known: enough for any model to cache


class Sizes:
    """`paths` has each request's nodes, which stand for its prefixes."""

    def __init__(self, requests: Sequence[Request], paths: Sequence[list[Node]]) -> None:
        self.requests = requests
        self._usages = [None if each.why_undiagnosed else each.reported for each in requests]
        reported, estimated = Counter[str](), Counter[str]()
        for request, usage in zip(requests, self._usages, strict=True):
            if usage and None not in (sizes := block_sizes(request.prompt)):
                reported[request.prompt.model] += usage.prompt
                estimated[request.prompt.model] += layout_of(_guessed(sizes)).total
        # Tokens for each estimated one, but never under a quarter.
        self._ratios = {name: max(reported[name] / estimated[name], 0.25) for name in reported}
        self._exact: dict[tuple[str, Node], int] = {}  # the tokens of a prefix, on some model
        self._unknowable: dict[Content, float] = {}  # the tokens that were left for such a block
        for request, usage, path in zip(requests, self._usages, paths, strict=True):
            if usage:
                self._learn_exact_sizes(request.prompt, usage, path)
        self.pins = [*map(self._pins, requests, self._usages, paths)]
        self.layouts = [*map(self._fitted, requests, self.pins)]

    def error(self, number: int, tokens: float) -> float:
        """How far out a place in a prompt may be: half its distance from the nearest pin."""
        pins = self.pins[number]
        if any(map(runs_at_the_provider, self.requests[number].prompt.blocks)):
            pins = pins[:1]  # such a tool's work is in the usage too
        return min(abs(tokens - pinned) for _, pinned in pins) / 2 if pins else 0

    def changed(self, number: int, prompt: Prompt) -> Layout:
        """Blocks keep their sizes after a fix. New ones are scaled as the largest removed was."""
        old, layout = self.requests[number].prompt, self.layouts[number]
        usual, scales = self._ratios.get(old.model, 1), {}
        tail = TO_OPEN_THE_REPLY * usual
        if self.pins[number]:
            rows = old.blocks, pairwise([0, *layout.block_ends]), _guessed(block_sizes(old))
            scales = {
                b.content: (end - start) / n for b, (start, end), n in zip(*rows, strict=True)
            }
            tail = layout.total - layout.block_ends[-1]
            if gone := scales.keys() - {block.content for block in prompt.blocks}:
                largest = max(gone, key=lambda content: (len(content[2]), content))
                usual = usual if largest in self._unknowable else scales[largest]
        sizes = [
            self._unknowable.get(block.content, GUESS)
            if size is None
            else size * scales.get(block.content, usual)
            for block, size in zip(prompt.blocks, block_sizes(prompt), strict=True)
        ]
        return layout_of(sizes, tail)

    def _learn_exact_sizes(self, prompt: Prompt, usage: Usage, path: list[Node]) -> None:
        model, minimum = prompt.model, prompt.rules.minimum
        self._exact[model, path[-1]] = usage.prompt - TO_OPEN_THE_REPLY
        if not prompt.rules.has_markers:
            return
        sizes = _shared_out(block_sizes(prompt), usage.prompt, self._ratios.get(model, 1))
        unlimited = replace(prompt, rules=replace(prompt.rules, minimum=0))
        positions = marked_positions(unlimited, layout_of(sizes), [])
        if not positions.writes:
            return
        (*earlier, last), tokens = positions.writes, positions.tokens
        if cached := usage.read + usage.written:
            if cached > 0.5 * tokens[last]:  # or a gateway has not reported the writes
                self._exact[model, path[last]] = cached
        elif minimum <= tokens[last] < 1.25 * minimum:  # so it fell just short
            self._exact[model, path[last]] = minimum - 1
        known = (self._exact.get((model, path[at])) for at in positions.looks)
        if usage.read and usage.written and earlier and usage.read not in known:
            near = min(earlier, key=lambda at: abs(tokens[at] - usage.read))
            if 0.5 < usage.read / max(tokens[near], 1) < 2:
                self._exact.setdefault((model, path[near]), usage.read)

    def _pins(
        self, request: Request, usage: Usage | None, path: list[Node]
    ) -> list[tuple[int, int]]:
        """Pairs of a number of blocks and their tokens. The reply's opening is a last block."""
        if usage is None:
            return []
        pins, model = [(0, 0)], request.prompt.model
        for count, node in enumerate(path, start=1):
            if pins[-1][1] < (tokens := self._exact.get((model, node), 0)) <= usage.prompt:
                pins.append((count, tokens))
        return [*pins, (len(path) + 1, usage.prompt)]

    def _fitted(self, request: Request, pins: list[tuple[int, int]]) -> Layout:
        estimates = [*block_sizes(request.prompt), TO_OPEN_THE_REPLY]
        ratio = self._ratios.get(request.prompt.model, 1)
        sizes = [size * ratio for size in _guessed(estimates)]
        for (start, before), (end, after) in pairwise(pins):
            sizes[start:end] = _shared_out(estimates[start:end], after - before, ratio)
        if pins and None in estimates:
            rows = zip(request.prompt.blocks, estimates, sizes, strict=False)
            self._unknowable |= {b.content: size for b, estimate, size in rows if estimate is None}
        return layout_of(sizes[:-1], sizes[-1])


def tokens_at(prompt: Prompt, layout: Layout, blocks: int, characters: int) -> int:
    """The tokens in so many whole blocks, and so many characters of the next."""
    start = layout.block_ends[blocks - 1] if blocks else 0
    if not characters:
        return start
    return start + (layout.block_ends[blocks] - start) * characters // len(
        prompt.blocks[blocks].text
    )


def _guessed(estimates: Sequence[float | None]) -> list[float]:
    return [GUESS if size is None else size for size in estimates]


def _shared_out(estimates: Sequence[float | None], tokens: int, ratio: float) -> list[float]:
    """Blocks of unknown size take what the others leave. Otherwise all are scaled alike."""
    left, unknown = tokens - ratio * sum(filter(None, estimates)), estimates.count(None)
    if unknown and left > 0:
        return [left / unknown if size is None else size * ratio for size in estimates]
    scale = tokens / sum(size or 1 for size in estimates)
    return [(size or 1) * scale for size in estimates]
