"""OpenAI's Chat Completions API: its request as a Prompt, and its way of writing usage.

Gateways also take this format for Claude, with `cache_control` where OpenAI has its own marker.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from minitransformer.providers import anthropic
from minitransformer.providers.models import DAY, HOURS_12, MINUTES_5, MINUTES_30, Rules
from minitransformer.providers.prompt import Block, Prompt, Setting
from minitransformer.providers.raw import Json, as_text
from minitransformer.providers.usage import Usage
from minitransformer.providers.validation import Wire, validated

MARKER = "prompt_cache_breakpoint"
LIFETIMES = {"30m": MINUTES_30, "12h": HOURS_12}
_RETENTIONS = {"in_memory": MINUTES_5, "24h": DAY}
_TEXT_TYPES = ("text", "input_text", "output_text")


class _Marker(Wire):
    mode: Literal["explicit"]
    ttl: Literal["30m", "12h"] | None = None


class Part(anthropic.Part):
    prompt_cache_breakpoint: _Marker | None = None


class CacheOptions(Wire):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: Literal["30m", "12h"] | None = None
    prewarm: bool | None = None
    comparison_response_id: str | None = None


class Options(anthropic.Options):
    """What this API and the Responses API have in common."""

    prompt_cache_key: str | None = None
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: str | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | None = None
    service_tier: str | None = None

    @property
    def lifetime(self) -> int:
        """Of a marker that names none."""
        return LIFETIMES[(self.prompt_cache_options or CacheOptions()).ttl or "30m"]


class _Message(anthropic.Markable):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    tool_calls: list[anthropic.Markable] | None = None


class _Request(Options):
    messages: Annotated[list[_Message], Field(min_length=1)]
    response_format: Json | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None


def parse(body: Json, rules: Rules) -> Prompt:
    """Raises ValueError for what the API would answer with a 400."""
    request, section = validated(_Request, body), "system"
    blocks: list[Block] = []
    for number, message in enumerate(request.messages):
        section = section if message.role in ("system", "developer") else "messages"
        if not (own := list(_message(message, f"messages[{number}]", section, request, rules))):
            raise ValueError(f"messages[{number}].content: required: give a string or an array")
        marker = message.marker if rules.provider == "anthropic" else None  # LiteLLM allows it
        blocks += [*own[:-1], own[-1]._replace(ends_message=True, marker=own[-1].marker or marker)]
    if HOURS_12 in (request.lifetime, *(block.marker for block in blocks)):
        raise ValueError("ttl: must be one of 30m, since 12h is for the Responses API only")
    settings = {
        "reasoning_effort": request.reasoning_effort or "",
        "verbosity": request.verbosity or "medium",
    }
    return prompt_of(request, rules, blocks, settings, ("response_format", request.response_format))


def _message(
    message: _Message, path: str, section: str, request: Options, rules: Rules
) -> Iterator[Block]:
    is_claude = rules.provider == "anthropic"
    labels = {n: message.rest[n] for n in ("name", "tool_call_id") if message.rest.get(n)}
    if labels and not is_claude:
        yield Block(path, section, message.role, "label", as_text(labels))
    if message.content is not None:
        at = f"{path}.content"
        yield from content_blocks(message.content, at, section, message.role, request, rules)
    for number, call in enumerate(message.tool_calls or []):
        at, marker = f"{path}.tool_calls[{number}]", call.marker if is_claude else None
        yield Block(at, section, message.role, "tool_use", as_text(call.rest), marker)


def content_blocks(
    content: str | list[Part], path: str, section: str, role: str, request: Options, rules: Rules
) -> Iterator[Block]:
    role = "system" if role == "developer" else role  # two names for one speaker
    if isinstance(content, str):
        yield Block(path, section, role, "text", content)
        return
    for number, part in enumerate(content):
        part.type = "text" if part.type in _TEXT_TYPES else part.type
        block = anthropic.block_of(part, f"{path}[{number}]", section, role)
        if rules.provider != "anthropic":
            block = block._replace(marker=marker_of(part, request))
        yield block


def marker_of(part: Part, request: Options) -> int | None:
    own = part.prompt_cache_breakpoint
    return LIFETIMES.get(own.ttl or "", request.lifetime) if own else None


def prompt_of(
    request: Options,
    rules: Rules,
    blocks: list[Block],
    settings: dict[str, str],
    output_format: tuple[str, Json | None],
) -> Prompt:
    """From the messages' blocks. `output_format` is that option's path, and its value."""
    settings = {"reasoning.effort": str((request.reasoning or {}).get("effort") or ""), **settings}
    if rules.provider == "anthropic":  # a gateway turns these into Claude's thinking
        prompt = anthropic.prompt_of(request, rules, blocks)
        more = {name: Setting("messages", value) for name, value in settings.items()}
        return replace(prompt, settings=prompt.settings | more)

    tools = [
        Block(f"tools[{number}]", "tools", "system", "tool", as_text(tool.rest))
        for number, tool in enumerate(request.tools or [])
        if not tool.rest.get("defer_loading")
    ]
    path, wanted = output_format[0], output_format[1] or {"type": "text"}
    if wanted.get("type") == "json_schema":
        tools.append(Block(path, "tools", "system", "schema", as_text(wanted)))
    settings |= {
        path: as_text(wanted),
        "parallel_tool_calls": str(request.parallel_tool_calls is not False),
    }
    if rules.regime == "automatic":  # here the key only steers routing, and we have one machine
        if request.prompt_cache_options or any(block.marker for block in blocks):
            raise ValueError(f"{MARKER} and prompt_cache_options need GPT-5.6 or later")
        automatic: int | None = _retention(request.prompt_cache_retention, rules)
    else:
        settings["prompt_cache_key"] = request.prompt_cache_key or ""
        is_explicit = (request.prompt_cache_options or CacheOptions()).mode == "explicit"
        automatic = None if is_explicit else request.lifetime
    everything = {name: Setting("tools", value) for name, value in settings.items()}
    return Prompt(request.model, rules, tools + blocks, automatic, everything)


def _retention(name: str | None, rules: Rules) -> int:
    allowed = [each for each, lifetime in _RETENTIONS.items() if lifetime in rules.lifetimes]
    if name is not None and name not in allowed:
        raise ValueError(f"prompt_cache_retention: must be one of {', '.join(allowed)}")
    return rules.lifetimes[0] if name is None else _RETENTIONS[name]


def usage_json(usage: Usage) -> Json:
    """Here `prompt_tokens` is the whole prompt, reads and writes included."""
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.read, "cache_write_tokens": usage.written},
    }
