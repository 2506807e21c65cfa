"""What each model's cache does, from the providers' guides. Prices are not here: see `prices`."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

AS_OF = "2026-12-31"
MINUTES_5, MINUTES_30, HOUR, HOURS_12, DAY = 300, 1800, 3600, 43_200, 86_400


@dataclass(frozen=True)
class Rules:
    # anthropic  Only what is marked is cached, and writing costs extra.
    # automatic  OpenAI before GPT-5.6: every prompt is cached in steps, for nothing.
    # marked     OpenAI from GPT-5.6: writing costs extra, and the last message is marked for you.
    # local      As vLLM: any prefix, while there is room. The store alone decides.
    regime: Literal["anthropic", "automatic", "marked", "local"]
    minimum: int  # a shorter prefix is not cached, and no error says so
    lifetimes: tuple[int, ...]  # seconds; the first is the default
    step: int = 1  # a hit is a multiple of this many tokens
    batch_stacks: bool = True  # whether a batched request also gets the discount for reads
    drops_thinking: bool = False  # that of earlier turns is taken out of the prompt
    thinking: str = "disabled"  # Claude's setting in a request that names none, as is the effort
    effort: str = "high"
    keeps_billing_header: bool = False  # in the prompt, as if it were any other text

    @property
    def provider(self) -> str:
        return {"anthropic": "anthropic", "local": "local"}.get(self.regime, "openai")

    @property
    def has_markers(self) -> bool:
        return self.regime in ("anthropic", "marked")

    def cacheable(self, tokens: int) -> int:
        tokens -= tokens % self.step
        return tokens if tokens >= self.minimum else 0


def dependable(lifetime: float) -> float:
    """How long an entry can be counted on. OpenAI's 24h is an upper limit: 30 minutes is usual."""
    return MINUTES_30 if lifetime == DAY else lifetime


def _claude(minimum: int, drops_thinking: bool = False) -> Rules:
    return Rules("anthropic", minimum, (MINUTES_5, HOUR), drops_thinking=drops_thinking)


LOCAL = Rules("local", 0, (MINUTES_5,))
_FOR_MINUTES = Rules("automatic", 1024, (MINUTES_5,), step=128)
_FOR_A_DAY = replace(_FOR_MINUTES, lifetimes=(DAY, MINUTES_5))
_TABLE = {
    replace(_claude(512), thinking="adaptive"): """
        claude-fable-5-2 claude-fable-5-1 claude-fable-5 claude-mythos-5-2 claude-mythos-5-1
        claude-mythos-5 claude-opus-5 claude-sonnet-5-6 claude-sonnet-5-5""",
    replace(_claude(512), thinking="adaptive", effort="medium"): """
        claude-opus-5-6 claude-opus-5-5 claude-haiku-5-5""",
    replace(_claude(1024), thinking="adaptive"): "claude-sonnet-5",
    _claude(1024): "claude-opus-4-8 claude-sonnet-4-6",
    _claude(1024, drops_thinking=True): """
        claude-sonnet-4-5 claude-sonnet-4-5-20250929 claude-sonnet-4-0 claude-sonnet-4-20250514""",
    _claude(2048): "claude-opus-4-7",
    _claude(4096): "claude-opus-4-6 claude-opus-4-5 claude-opus-4-5-20251101",
    _claude(4096, drops_thinking=True): "claude-haiku-4-5 claude-haiku-4-5-20251001",
    replace(_FOR_MINUTES, batch_stacks=False): """
        gpt-4o gpt-4o-2024-08-06 gpt-4o-2024-11-20 gpt-4o-mini gpt-4o-mini-2024-07-18
        gpt-4.1-mini gpt-4.1-mini-2025-04-14 gpt-4.1-nano gpt-4.1-nano-2025-04-14
        o1 o1-2024-12-17 o1-preview o1-preview-2024-09-12 o1-mini o1-mini-2024-09-12
        o3 o3-2025-04-16 o3-mini o3-mini-2025-01-31 o4-mini o4-mini-2025-04-16 codex-mini-latest""",
    replace(_FOR_A_DAY, batch_stacks=False): "gpt-4.1 gpt-4.1-2025-04-14",
    _FOR_MINUTES: """
        gpt-5-mini gpt-5-mini-2025-08-07 gpt-5-nano gpt-5-nano-2025-08-07 gpt-5-chat-latest
        gpt-5.1-mini gpt-5.2-chat-latest gpt-5.3-chat-latest gpt-5.4-mini gpt-5.4-mini-2026-03-17
        gpt-5.4-nano gpt-5.4-nano-2026-03-17""",
    _FOR_A_DAY: """
        gpt-5 gpt-5-2025-08-07 gpt-5-codex gpt-5.1 gpt-5.1-2025-11-13 gpt-5.1-chat-latest
        gpt-5.1-codex gpt-5.1-codex-max gpt-5.2 gpt-5.2-2025-12-11 gpt-5.4 gpt-5.4-2026-03-05""",
    Rules("automatic", 2048, (DAY,), step=2048): "gpt-5.5 gpt-5.5-2026-04-23",
    Rules("marked", 1024, (MINUTES_30, HOURS_12)): """
        gpt-5.6 gpt-5.6-sol gpt-5.6-terra gpt-5.6-luna gpt-5.6-cyber gpt-6-astra gpt-6-sol
        gpt-6-luna gpt-6-cyber gpt-6-rosalind gpt-6.1-sol gpt-6.1-terra gpt-6.2-sol gpt-6.2-astra
        gpt-6.2-cyber gpt-6.3-astra gpt-6.2-astra-law gpt-6.3-astra-law gpt-6-astra-healthcare
        gpt-6-luna-healthcare gpt-6.1-sol-healthcare gpt-6.1-terra-healthcare
        gpt-6.2-astra-healthcare gpt-6.2-sol-healthcare gpt-6.3-astra-healthcare""",
}
MODELS = {name: rules for rules, names in _TABLE.items() for name in names.split()}
# The other models that the SDKs list, by a pattern of their names.
WITHOUT_RULES = {
    r"gpt-3\.5-turbo.*|gpt-4(-.*)?|gpt-4o-2024-05-13": "it is older than prompt caching",
    r"(gpt-|o\d).*-pro(-[\d-]+)?|chatgpt-4o-latest|computer-use.*": "its reads have no discount",
    r"gpt-.*audio.*": "audio is counted and priced apart from text",
    r"(gpt-|o\d).*-(search-preview|deep-research).*": "its own searches make up most of its prompt",
    r"gpt-daybreak-.*|gpt-rosalind-research": "the guides do not say which generation it follows",
}


class UnknownModel(ValueError):
    def __init__(self, name: str, known: Iterable[str] = MODELS) -> None:
        name = name[:80]
        if reason := why_no_rules(name):
            super().__init__(f"the model {name!r} has no caching rules here, since {reason}")
            return
        near = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
        hint = f"Near matches: {', '.join(near)}" if near else "Try claude-sonnet-4-6 or gpt-4o"
        super().__init__(f"no caching rules are known for the model {name!r}. {hint}")


@lru_cache
def why_no_rules(name: str) -> str | None:
    return next((why for names, why in WITHOUT_RULES.items() if re.fullmatch(names, name)), None)


def rules_for(name: str) -> Rules:
    """Names must be exact: a near miss may be another model, with other rules and prices."""
    if name not in MODELS:
        raise UnknownModel(name)
    return MODELS[name]


def makers_name(name: str) -> tuple[str, str]:
    """A gateway's or a cloud's name for a model as its maker's, and the cloud if it is one.

    anthropic/claude-sonnet-4.6                     OpenRouter; LiteLLM has 4-6
    us.anthropic.claude-sonnet-4-5-20250929-v1:0    Bedrock
    claude-sonnet-4-5@20250929                      Vertex
    """
    prefix, _, name = name.rpartition("/")
    cloud = {"bedrock": "aws", "vertex_ai": "google", "azure": "azure"}.get(
        prefix.split("/")[0], ""
    )
    if found := re.fullmatch(r"(?:[a-z-]+\.)?anthropic\.(claude-.+?)(?:-v\d+(?::\d+)?)?", name):
        name, cloud = found[1], "aws"
    if "@" in name:
        name, cloud = name.removesuffix("@default").replace("@", "-"), "google"
    if name.startswith("claude-"):
        name = name.replace(".", "-")
        name = "claude-sonnet-4-0" if name == "claude-sonnet-4" else name
    return name, cloud
