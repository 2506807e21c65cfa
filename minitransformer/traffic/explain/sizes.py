"""Where each block falls among a request's tokens.

Reported usage pins some places exactly: the prompt's end, the last marker, and the end of the hit.
Estimates only share out the tokens between two such pins.
"""

from bisect import bisect_right
from collections import ChainMap, Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from itertools import accumulate, pairwise
from math import ceil

from minitransformer.providers.estimates import (
    BYTES_PER_TOKEN,
    TO_OPEN_THE_REPLY,
    block_sizes,
    layout_of,
    runs_at_the_provider,
)
from minitransformer.providers.prompt import Block, Layout
from minitransformer.providers.rules import Positions, block_names, positions_of
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.history import Content
from minitransformer.traffic.explain.log import Request

GUESS = 4096  # tokens, for a block whose size cannot be known: enough for any model to cache
MOST_IN_SERVER_TOOLS = 4500  # tokens of their definitions. More is from running them
Placed = tuple[Layout, Positions]


class Sizes:
    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.estimates = [block_sizes(request.prompt) for request in requests]
        reported, estimated = Counter[str](), Counter[str]()
        for request, sizes in zip(requests, self.estimates, strict=True):
            if request.reported and None not in sizes and not request.why_undiagnosed:
                reported[request.prompt.model] += request.reported.prompt
                estimated[request.prompt.model] += layout_of(_guessed(sizes)).total
        # Tokens for each estimated one, within limits that an absurd count cannot move.
        self._ratio = {
            name: min(max(reported[name] / estimated[name], 0.25), 8) for name in reported
        }
        self._exact: dict[bytes, int] = {}  # the tokens of a prefix, by its name
        rough = [self._rough(number) for number in range(len(requests))]
        seen: set[bytes] = set()
        for number, positions in enumerate(rough):
            if positions is None or (usage := requests[number].reported) is None:
                continue
            self._exact[positions.names[-1]] = usage.prompt - TO_OPEN_THE_REPLY
            if positions.has_write_fee:
                self._note_what_was_cached(number, positions)
            else:
                self._note_what_was_read(number, positions, seen)
        self.sizes = [self._fitted(number, positions) for number, positions in enumerate(rough)]

    def ran_tools(self, number: int) -> bool:
        """Then its usage is the sum of several runs, and says nothing of the prompt's size."""
        request, known = self.requests[number], sum(filter(None, self.estimates[number]))
        if not request.reported or request.reported.prompt < 1.5 * known + MOST_IN_SERVER_TOOLS:
            return False
        return any(map(runs_at_the_provider, request.prompt.blocks))

    def placed(self, number: int, changed: Request | None = None) -> Placed:
        """A `changed` request's blocks are as dense as they were in it, or else in another."""
        request, (*sizes, tail) = changed or self.requests[number], self.sizes[number]
        estimates = _guessed(block_sizes(request.prompt) if changed else self.estimates[number])
        if changed:
            own, blocks = self._scales(number), request.prompt.blocks
            scales = ChainMap(own, self._all_scales[request.prompt.model])
            kept = {block.content for block in blocks}
            gone = [
                (len(content[2]), scale) for content, scale in own.items() if content not in kept
            ]
            usual = max(gone, default=(0, self.ratio(number)))[1]
            sizes = [
                n * scales.get(b.content, usual) for n, b in zip(estimates, blocks, strict=True)
            ]
        layout = layout_of(sizes, tail)
        if request.prompt.rules.regime == "automatic":
            return layout, self._in_steps(request, estimates, layout, self.ratio(number))
        return layout, positions_of(request.prompt, layout, request.envelope.owner)

    def ratio(self, number: int) -> float:
        return self._ratio.get(self.requests[number].prompt.model, 1)

    @cached_property
    def _all_scales(self) -> dict[str, dict[Content, float]]:
        by_model: dict[str, dict[Content, float]] = defaultdict(dict)
        for number, request in enumerate(self.requests):
            by_model[request.prompt.model] |= self._scales(number) if request.reported else {}
        return by_model

    def _scales(self, number: int) -> dict[Content, float]:
        rows = (
            self.requests[number].prompt.blocks,
            self.sizes[number],
            _guessed(self.estimates[number]),
        )
        return {
            block.content: size / estimate for block, size, estimate in zip(*rows, strict=False)
        }

    def _rough(self, number: int) -> Positions | None:
        """Its positions with no minimum, if its usage can pin any."""
        request = self.requests[number]
        if not request.reported or request.why_undiagnosed or self.ran_tools(number):
            return None
        sizes = _shared_out(
            [*self.estimates[number], TO_OPEN_THE_REPLY],
            request.reported.prompt,
            self.ratio(number),
        )
        prompt = replace(request.prompt, rules=replace(request.prompt.rules, minimum=0))
        layout = layout_of(sizes[:-1])
        if prompt.rules.regime == "automatic":
            names = block_names(prompt, prompt.model.encode())
            return Positions(names, list(layout.block_ends), {}, set(), layout.total, False)
        return positions_of(prompt, layout, request.envelope.owner)

    def _note_what_was_read(self, number: int, positions: Positions, seen: set[bytes]) -> None:
        """With no markers, a hit ends within a step of the last block that was sent before."""
        usage = self.requests[number].reported or Usage()
        step = self.requests[number].prompt.rules.step
        shared = sum(name in seen for name in positions.names)
        if shared and usage.read:
            name, size = positions.names[shared - 1], positions.tokens[shared - 1]
            if 0.4 * size < usage.read < size - step:  # any less would be a miss in part
                self._exact[name] = max(self._exact.get(name, 0), usage.read + step // 2)
        seen.update(positions.names)

    def _note_what_was_cached(self, number: int, positions: Positions) -> None:
        usage, minimum = self.requests[number].reported, self.requests[number].prompt.rules.minimum
        if not (usage and positions.writes):
            return
        *earlier, last = positions.writes
        if cached := usage.read + usage.written:
            if cached > 0.5 * positions.tokens[last]:  # or a gateway has not reported the writes
                self._exact[positions.names[last]] = cached
        elif minimum <= positions.tokens[last] < 1.25 * minimum:  # so it fell just short
            self._exact[positions.names[last]] = minimum - 1
        if usage.read and usage.written and usage.read not in map(self._exact.get, positions.names):
            near = min(earlier, key=lambda at: abs(positions.tokens[at] - usage.read), default=last)
            if near != last and 0.5 < usage.read / max(positions.tokens[near], 1) < 2:
                self._exact.setdefault(positions.names[near], usage.read)

    def _fitted(self, number: int, positions: Positions | None) -> list[float]:
        """Each block's size, and then that of what opens the reply."""
        estimates = [*self.estimates[number], TO_OPEN_THE_REPLY]
        usage = self.requests[number].reported
        if positions is None or usage is None:
            return [size * self.ratio(number) for size in _guessed(estimates)]
        pins = [(0, 0)]  # so many blocks have so many tokens
        for count, name in enumerate(positions.names, start=1):
            if pins[-1][1] < self._exact.get(name, 0) <= usage.prompt:
                pins.append((count, self._exact[name]))
        return [
            size
            for (start, before), (end, after) in pairwise([*pins, (len(estimates), usage.prompt)])
            for size in _shared_out(estimates[start:end], after - before, self.ratio(number))
        ]

    def _in_steps(
        self, request: Request, estimates: list[float], layout: Layout, ratio: float
    ) -> Positions:
        """Steps must fall on the same bytes in every request. Only their counts are its own."""
        content = b"".join(map(_spelt, request.prompt.blocks, estimates))
        rules = request.prompt.rules
        length = round((sum(estimates) + TO_OPEN_THE_REPLY) * ratio)
        alike = Layout([], length, content, BYTES_PER_TOKEN / ratio)
        positions = positions_of(request.prompt, alike, request.envelope.owner)
        starts = [0, *accumulate(size * ratio for size in estimates), length + 1]
        ends, tokens = [0, *layout.block_ends, layout.total], []
        for count in positions.tokens:  # as far into its block in the one count as in the other
            at = bisect_right(starts, count)
            share = (count - starts[at - 1]) / (starts[at] - starts[at - 1])
            # The 1 allows for the rounding of the ends.
            own = ends[at - 1] + ceil(share * (ends[at] - ends[at - 1])) + 1
            tokens.append(rules.cacheable(min(own, layout.total - 1)))
        writes = {at: lifetime for at, lifetime in positions.writes.items() if tokens[at]}
        return replace(
            positions, tokens=tokens, writes=writes, looks=set(writes), total=layout.total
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


def _spelt(block: Block, tokens: float) -> bytes:
    """Bytes that stand for the block, as many as its tokens would have."""
    text = block.text.encode(errors="surrogatepass")
    text = text if block.kind == "text" else sha256(text).digest()
    return (block.role.encode()[:8] + b":" + text).ljust(round(tokens * BYTES_PER_TOKEN))
