"""Changes to one prompt, of which the fixes are made."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from minitransformer.providers.anthropic import MOST_MARKERS
from minitransformer.providers.prompt import Block, Prompt
from minitransformer.traffic.explain.segments import Segmenter


def marked(prompt: Prompt, places: Iterable[int], *, move: bool = False) -> Prompt:
    """With a marker on each of these blocks. `move` takes away any that come after them."""
    places = [at for at in places if 0 <= at < len(prompt.blocks)]
    if prompt.rules.regime == "automatic" or not places:
        return prompt
    markers = {at: block.marker for at, block in enumerate(prompt.blocks) if block.marker}
    for at in places:  # a longer lifetime may not follow a shorter, so take the next marker's
        following = (markers[later] for later in sorted(markers) if later >= at)
        markers[at] = next(following, min(markers.values(), default=prompt.rules.lifetimes[0]))
    kept = [at for at in sorted(markers) if not move or at <= max(places)][-MOST_MARKERS:]
    blocks = [
        block._replace(marker=markers[at] if at in kept else None) if at in markers else block
        for at, block in enumerate(prompt.blocks)
    ]
    return replace(prompt, blocks=blocks, automatic=None if move else prompt.automatic)


def with_lifetime(prompt: Prompt, lifetime: int | None) -> Prompt:
    """Every marker, and any automatic caching, with this lifetime. None caches nothing."""
    blocks = [block._replace(marker=lifetime) if block.marker else block for block in prompt.blocks]
    return replace(prompt, blocks=blocks, automatic=prompt.automatic and lifetime)


def padded(prompt: Prompt, characters: int) -> Prompt:
    first = prompt.blocks[0]
    return replace(
        prompt, blocks=[first._replace(text=" " * characters + first.text), *prompt.blocks[1:]]
    )


@dataclass(frozen=True)
class FixedPart:
    """What a family of prompts has in common, over a run of blocks in which they differ."""

    start: int
    lead: int  # the characters of the first block that all begin with
    common: frozenset[str]
    blocks: list[Block]  # the run as one member has it, less all that the others lack

    @classmethod
    def of(
        cls, family: Sequence[Prompt], start: int, end: int, lead: int, segments: Segmenter
    ) -> "FixedPart":
        def parts(prompt: Prompt) -> set[str]:
            return set(chain.from_iterable(map(segments, prompt.blocks[start : end + 1])))

        common = parts(family[0])
        for prompt in family[1:]:
            common &= parts(prompt)
        blocks = []
        for number, block in enumerate(family[0].blocks[start : end + 1]):
            rest = segments(block, 0 if number else lead)
            head = block.text[: len(block.text) - sum(map(len, rest))]
            text = head + "".join(filter(common.__contains__, rest))
            is_fixed_json = block.kind != "text" and common.issuperset(rest)
            blocks.append(block if is_fixed_json else block._replace(kind="text", text=text))
        return cls(start, lead, frozenset(common), blocks)

    def first(self, prompt: Prompt, segments: Segmenter) -> Prompt:
        """The prompt with this part in place, and its own text from that run moved to the end."""
        end = self.start + len(self.blocks)
        run = prompt.blocks[self.start : end]
        if len(run) < len(self.blocks):
            return prompt
        parts = chain(segments(run[0], self.lead), *map(segments, run[1:]))
        own = "".join(part for part in parts if part not in self.common)
        fixed = [new._replace(marker=old.marker) for new, old in zip(self.blocks, run, strict=True)]
        blocks = [*prompt.blocks[: self.start], *fixed, *prompt.blocks[end:]]
        if own:
            blocks.append(Block("", "messages", "user", "text", own, ends_message=True))
        return replace(prompt, blocks=blocks)
