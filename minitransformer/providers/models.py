"""What each model's cache does, from the providers' guides. Prices are not here: see `prices`."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, replace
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

    @property
    def provider(self) -> str:
        return {"anthropic": "anthropic", "local": "local"}.get(self.regime, "openai")

    def cacheable(self, tokens: int) -> int:
        tokens -= tokens % self.step
        return tokens if tokens >= self.minimum else 0


def _claude(minimum: int) -> Rules:
    return Rules("anthropic", minimum, (MINUTES_5, HOUR))


LOCAL = Rules("local", 0, (MINUTES_5,))
_GPT_5 = Rules("automatic", 1024, (MINUTES_5, DAY), step=128)
_TABLE = {
    _claude(512): """
        claude-fable-5-2 claude-opus-5-6 claude-opus-5-5 claude-opus-5 claude-sonnet-5-6
        claude-sonnet-5-5 claude-haiku-5-5""",
    _claude(1024): """
        claude-opus-4-8 claude-sonnet-5 claude-sonnet-4-6 claude-sonnet-4-5
        claude-sonnet-4-5-20250929 claude-sonnet-4-0 claude-sonnet-4-20250514""",
    _claude(2048): "claude-opus-4-7",
    _claude(4096): """
        claude-opus-4-6 claude-opus-4-5 claude-opus-4-5-20251101 claude-haiku-4-5
        claude-haiku-4-5-20251001""",
    replace(_GPT_5, lifetimes=(MINUTES_5,), batch_stacks=False): """
        gpt-4o gpt-4o-2024-08-06 gpt-4o-2024-11-20 gpt-4o-mini gpt-4o-mini-2024-07-18""",
    replace(_GPT_5, batch_stacks=False): """
        gpt-4.1 gpt-4.1-2025-04-14 gpt-4.1-mini gpt-4.1-mini-2025-04-14 gpt-4.1-nano""",
    _GPT_5: """
        gpt-5 gpt-5-2025-08-07 gpt-5-mini gpt-5-mini-2025-08-07 gpt-5-nano gpt-5.1
        gpt-5.1-2025-11-13 gpt-5.2 gpt-5.2-2025-12-11 gpt-5.4 gpt-5.4-mini gpt-5.4-nano""",
    Rules("automatic", 2048, (DAY,), step=2048): "gpt-5.5 gpt-5.5-2026-04-23",
    Rules("marked", 1024, (MINUTES_30, HOURS_12)): """
        gpt-5.6 gpt-5.6-sol gpt-5.6-terra gpt-5.6-luna gpt-6-astra gpt-6-sol gpt-6-luna
        gpt-6.1-sol gpt-6.1-terra gpt-6.2-sol gpt-6.2-astra gpt-6.3-astra""",
}
MODELS = {name: rules for rules, names in _TABLE.items() for name in names.split()}
HOURS_12_WRITE_FEE = "2.5"  # times the input price; the price list lacks it


class UnknownModel(ValueError):
    def __init__(self, name: str, known: Iterable[str] = MODELS) -> None:
        name = name[:80]
        near = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
        hint = f"Near matches: {', '.join(near)}" if near else "Try claude-sonnet-4-6 or gpt-4o"
        super().__init__(f"no caching rules are known for the model {name!r}. {hint}")


def rules_for(name: str) -> Rules:
    """Names must be exact: a near miss may be another model, with other rules and prices."""
    if name not in MODELS:
        raise UnknownModel(name)
    return MODELS[name]
