"""What a response says that it used, in any of the providers' and gateways' spellings."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from minitransformer.providers.models import HOUR, HOURS_12, MINUTES_5, MINUTES_30
from minitransformer.providers.raw import Json, objects_in
from minitransformer.providers.usage import Usage

# A null is 0. Pydantic takes 1100.0, as pandas writes it, for a whole number.
Count = Annotated[int, BeforeValidator(lambda value: value or 0), Field(ge=0, le=10**9)]
Dollars = Annotated[Decimal, Field(ge=0, le=10**6)]
_LIFETIMES = {
    "ephemeral_5m_input_tokens": MINUTES_5,
    "ephemeral_1h_input_tokens": HOUR,
    "ttl_30m_tokens": MINUTES_30,
    "ttl_12h_tokens": HOURS_12,
}

# DeepSeek's, Mistral's and others' names for the part of `prompt_tokens` that was read.
_OTHER_READS = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")
_NO_CACHE_COUNT = re.compile("miss|uncached|cost|discount")
_READS = {"cache_read_input_tokens", *_OTHER_READS}


class _Lenient(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Details(_Lenient):
    cached_tokens: Count = 0
    cache_write_tokens: Count = 0
    cache_creation_tokens: Count = 0  # LiteLLM's name for them
    cache_write_tokens_details: dict[str, Count] | None = None
    cache_creation_token_details: dict[str, Count] | None = None
    audio_tokens: Count = 0


class _Upstream(_Lenient):
    upstream_inference_cost: Dollars | None = None


class Counts(_Lenient):
    """A response's `usage`, or one of its `iterations`."""

    input_tokens: Count | None = None
    prompt_tokens: Count | None = None
    output_tokens: Count = 0
    completion_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    cache_creation: dict[str, Count] | None = None
    other_read: Annotated[Count, Field(validation_alias=AliasChoices(*_OTHER_READS))] = 0
    input_tokens_details: _Details | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    # The provider may run the model several times for one request, and bills each.
    iterations: list["Counts"] | None = None
    type: str | None = None
    model: str | None = None
    server_tool_use: dict[str, Count] | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    # OpenRouter says what it charged. With the user's own key, the provider charges as well.
    cost: Dollars | None = None
    is_byok: bool | None = None
    cost_details: _Upstream | None = None

    def usage(self, lifetime: int) -> Usage:
        """`lifetime` is that of the tokens written, where the response does not say."""
        given = self.input_tokens_details or self.prompt_tokens_details
        details = given or _Details()
        splits = (
            self.cache_creation,
            details.cache_write_tokens_details,
            details.cache_creation_token_details,
        )
        split = next(filter(None, splits), {})
        written = {seconds: split[name] for name, seconds in _LIFETIMES.items() if split.get(name)}
        total = (
            self.cache_creation_input_tokens
            or details.cache_write_tokens
            or details.cache_creation_tokens
        )
        if (unsplit := total - sum(written.values())) > 0:
            written[lifetime] = written.get(lifetime, 0) + unsplit
        elif unsplit and total:
            raise ValueError("usage: its writes by lifetime are more than its writes in all")
        read = self.cache_read_input_tokens or details.cached_tokens
        read = read or (self.other_read if self.prompt_tokens else 0)
        plain = self.input_tokens if self.prompt_tokens is None else self.prompt_tokens
        if plain is None:
            raise ValueError("usage: it has neither input_tokens nor prompt_tokens")
        if given or self.prompt_tokens is not None:  # OpenAI's count is of the whole prompt
            plain -= read + sum(written.values())
        if plain < 0 and self.cost is not None and plain + total >= 0:
            # Gemini, on OpenRouter, reads what it has just written.
            plain, written = plain + total, {}
        if plain < 0:
            raise ValueError("usage: more tokens were read and written than the prompt has")
        return Usage(read, written, plain, self.output_tokens or self.completion_tokens)

    @property
    def billed_runs(self) -> list["Counts"]:
        """If a model declines before any output, and another takes over, its attempt is free."""
        runs = self.iterations or [self]
        fallbacks = {run.model for run in runs if run.type == "fallback_message"}
        return [run for run in runs if run.output_tokens or not fallbacks or run.model in fallbacks]

    @property
    def charged(self) -> Decimal | None:
        upstream = self.cost_details.upstream_inference_cost if self.cost_details else None
        return None if self.cost is None else self.cost + ((self.is_byok and upstream) or 0)

    @property
    def has_audio(self) -> bool:
        details = (
            self.input_tokens_details,
            self.prompt_tokens_details,
            self.completion_tokens_details,
        )
        return any(each.audio_tokens for each in details if each)


def has_a_read_count(usage: Json) -> bool:
    """A count of 0 says that nothing was read. With no count, that is not known."""
    return any(each.get(name) is not None for each in objects_in(usage) for name in _READS)


def unknown_cache_count(usage: Json, understood: Usage) -> str | None:
    """The name of a count that speaks of the cache, and is none of those that we took from it."""
    taken = {0, understood.read, understood.written, *understood.written_by_lifetime.values()}
    for each in objects_in(usage | {"iterations": None}):
        for name, count in each.items():
            if name.startswith(("ephemeral_", "ttl_")) and count and name not in _LIFETIMES:
                return name
            is_a_count = isinstance(count, int | float) and not _NO_CACHE_COUNT.search(name)
            if is_a_count and "cach" in name.lower() and count not in taken:
                return name
    return None


class _Output(_Lenient):
    type: str | None = None


class _ToolUsage(_Lenient):
    web_search: dict[str, Count] | None = None
    image_gen: dict[str, Any] | None = None


class Response(_Lenient):
    id: str | None = None
    model: str | None = None
    usage: Counts | None = None
    service_tier: str | None = None
    output: list[_Output] | None = None
    tool_usage: _ToolUsage | None = None
    context_management: Any = None

    def calls(self, kind: str) -> int:
        return sum(item.type == f"{kind}_call" for item in self.output or [])

    @property
    def web_searches(self) -> int:
        if self.tool_usage and self.tool_usage.web_search:
            return self.tool_usage.web_search.get("num_requests", 0)
        by_claude = self.usage.server_tool_use if self.usage else None
        return (by_claude or {}).get("web_search_requests", 0) or self.calls("web_search")

    @property
    def was_edited(self) -> bool:
        edits = self.context_management
        return isinstance(edits, dict) and bool(edits.get("applied_edits"))

    @property
    def made_pictures(self) -> bool:
        counts = self.tool_usage.image_gen if self.tool_usage else None
        return bool((counts or {}).get("total_tokens") or self.calls("image_generation"))
