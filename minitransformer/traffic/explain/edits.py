"""Changes to one prompt, of which the fixes are made."""

from collections.abc import Iterable
from dataclasses import replace

from minitransformer.providers.anthropic import MOST_MARKERS
from minitransformer.providers.prompt import Prompt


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


def with_the_end_marked(prompt: Prompt) -> Prompt:
    """As by Anthropic's top-level marker, or OpenAI's implicit mode."""
    if prompt.rules.regime == "anthropic":
        return marked(prompt, [len(prompt.blocks) - 1])
    return replace(prompt, automatic=prompt.rules.lifetimes[0])


def with_lifetime(prompt: Prompt, lifetime: int | None) -> Prompt:
    """Every marker, and any automatic caching, with this lifetime. None caches nothing."""
    if lifetime is not None and lifetime not in prompt.rules.lifetimes:
        return prompt
    blocks = [block._replace(marker=lifetime) if block.marker else block for block in prompt.blocks]
    return replace(prompt, blocks=blocks, automatic=prompt.automatic and lifetime)


def padded(prompt: Prompt, characters: int) -> Prompt:
    first = prompt.blocks[0]
    return replace(
        prompt, blocks=[first._replace(text=" " * characters + first.text), *prompt.blocks[1:]]
    )


def on_model_of(prompt: Prompt, other: Prompt) -> Prompt:
    automatic = prompt.automatic if prompt.rules.provider == "anthropic" else other.automatic
    return replace(prompt, model=other.model, rules=other.rules, automatic=automatic)


def without_setting(prompt: Prompt, name: str) -> Prompt:
    if name == "prompt_cache_key":
        return replace(prompt, cache_key="")
    return replace(prompt, settings=prompt.settings | {name: ""})
