"""Anthropic's Messages API: its request as a Prompt, and its way of writing usage."""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from minitransformer.providers.models import HOUR, MINUTES_5, Rules
from minitransformer.providers.prompt import Block, Prompt, Setting
from minitransformer.providers.raw import Json, as_text, objects_in
from minitransformer.providers.usage import Usage
from minitransformer.providers.validation import Wire, validated

MARKER, MOST_MARKERS = "cache_control", 4
LIFETIMES = {"5m": MINUTES_5, "1h": HOUR}
THINKING = ("thinking", "redacted_thinking")
_BILLING_HEADER = "x-anthropic-billing-header:"


class Marker(Wire):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None


class Markable(Wire):
    cache_control: Marker | None = None
    cacheControl: Any = None

    @field_validator("cacheControl")
    @classmethod
    def _is_misspelt(cls, value: Any) -> None:
        raise ValueError("the API's name for it is cache_control")

    @property
    def marker(self) -> int | None:
        return None if self.cache_control is None else LIFETIMES[self.cache_control.ttl or "5m"]


class Part(Markable):
    type: str
    text: str | None = None

    @property
    def fields(self) -> Json:
        return {"type": self.type, "text": self.text, **self.rest}


class _Result(Wire):
    content: str | list[Part] | None = None


class _Message(Markable):
    role: Literal["user", "assistant", "system"]
    content: str | list[Part]
    output_config: Json | None = None


class Options(Markable):
    """What stands beside Claude's prompt, in whichever format it is sent."""

    model: str
    tools: list[Markable] | None = None
    tool_choice: Json | str | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    speed: str | None = None
    mcp_servers: list[Json] | None = None


class _Request(Options):
    tool_choice: Json | None = None
    thread: Json | None = None
    system: str | list[Part] | None = None
    messages: Annotated[list[_Message], Field(min_length=1)]


def parse(body: Json, rules: Rules) -> Prompt:
    """Raises ValueError for what the API would answer with a 400."""
    request = validated(_Request, body)
    blocks = list(_content(request.system or [], "system", "system", "system"))
    if odd := [block for block in blocks if block.kind != "text"]:
        raise ValueError(f"{odd[0].path}.type: must be text")
    for number, message in enumerate(request.messages):
        path = f"messages[{number}]"
        if message.cache_control:
            raise ValueError(f"{path}.cache_control: it goes on a content block, not on a message")
        if message.role == "system" and message.output_config:  # it applies from here on
            blocks.append(
                Block(path, "messages", "system", "label", as_text(message.output_config))
            )
            if not message.content:
                continue
        if message.content == []:
            raise ValueError(f"{path}.content: must not be empty")
        blocks += _content(message.content, f"{path}.content", "messages", message.role)
    blocks = _from_the_last_summary(blocks)
    if (request.thread or {}).get("type", "create") != "create":  # the body has only the new turn
        held = Block("thread", "messages", "assistant", "hidden", as_text(request.thread or {}))
        blocks.insert(sum(block.section != "messages" for block in blocks), held)
    return prompt_of(request, rules, blocks)


def _from_the_last_summary(blocks: list[Block]) -> list[Block]:
    """A compaction block stands for the messages before it, unless it failed and is empty."""
    summaries = (n for n, block in enumerate(blocks) if block.kind == "compaction")
    last = max((n for n in summaries if json.loads(blocks[n].text).get("content")), default=0)
    return [block for block in blocks[:last] if block.section != "messages"] + blocks[last:]


def _content(content: str | list[Part], path: str, section: str, role: str) -> Iterator[Block]:
    """A string is the same as one text block."""
    if isinstance(content, str):
        yield Block(path, section, role, "text", content)
    else:
        for number, part in enumerate(content):
            yield block_of(part, f"{path}[{number}]", section, role)


def block_of(part: Part, path: str, section: str, role: str) -> Block:
    if part.type == "text":
        if part.text is None:
            raise ValueError(f"{path}.text: required")
        return Block(f"{path}.text", section, role, "text", part.text, part.marker)
    fields, marker = part.fields, part.marker
    if part.type == "tool_result":
        # Its content may be a string or a list. A marker anywhere in it marks the whole result.
        parts = validated(_Result, fields, path).content
        parts = [Part(type="text", text=parts)] if isinstance(parts, str) else parts or []
        marker = marker or next(filter(None, (each.marker for each in parts)), None)
        fields["content"] = [json.loads(as_text(each.fields)) for each in parts]
    return Block(path, section, role, part.type, as_text(fields), marker)


def prompt_of(request: Options, rules: Rules, blocks: list[Block]) -> Prompt:
    """From the blocks of the system text and the messages, as they were sent."""
    for block in blocks:
        if block.marker and not can_be_marked(block):
            path = block.path.removesuffix(".text")
            raise ValueError(f"{path}: cache_control cannot be set on thinking or on empty text")
    has_header = len(blocks) > 1 and blocks[0].text.startswith(_BILLING_HEADER)
    if has_header and blocks[0].section == "system" and not rules.keeps_billing_header:
        blocks = blocks[1:]
    if rules.drops_thinking:  # a turn begins with the user's words, and not with a tool's result
        turn = max((n for n, block in enumerate(blocks) if _is_said(block)), default=0)
        blocks = [b for n, b in enumerate(blocks) if n > turn or b.kind not in THINKING]
    servers = [  # each stands for its tools, which the provider fetches
        Block(
            f"mcp_servers[{n}]",
            "tools",
            "system",
            "tool",
            as_text({"type": "mcp", "name": each.get("name")}),
        )
        for n, each in enumerate(request.mcp_servers or [])
    ]
    blocks = _with_tools(request.tools or [], servers + blocks)
    if request.marker:
        _mark_the_last(blocks, request.marker)
    _check_markers(blocks)
    return Prompt(request.model, rules, blocks, request.marker, _settings(request, rules, blocks))


def _is_said(block: Block) -> bool:
    return block.role == "user" and block.kind != "tool_result"


def _with_tools(tools: list[Markable], blocks: list[Block]) -> list[Block]:
    """Tools come first. But a deferred one is put in only where a `tool_reference` loads it."""
    laid_out, deferred = [], {}
    for number, tool in enumerate(tools):
        block = Block(
            f"tools[{number}]", "tools", "system", "tool", as_text(tool.rest), tool.marker
        )
        if not tool.rest.get("defer_loading"):
            laid_out.append(block)
        elif tool.marker:
            raise ValueError(f"{block.path}: cache_control cannot be set on a deferred tool")
        else:
            deferred[str(tool.rest.get("name"))] = block
    for block in blocks:
        for each in _inner(block, "tool_reference") if deferred else ():
            if loaded := deferred.pop(str(each.get("tool_name", each.get("name"))), None):
                laid_out.append(loaded._replace(section=block.section, role=block.role))
        laid_out.append(block)
    return laid_out


def _inner(block: Block, *kinds: str) -> list[Json]:
    """The block itself or any of its parts, if they are of these kinds."""
    if block.kind in ("text", "tool", "tool_use") or not any(k in block.text for k in kinds):
        return []
    return [each for each in objects_in(json.loads(block.text)) if each.get("type") in kinds]


def _settings(request: Options, rules: Rules, blocks: list[Block]) -> dict[str, Setting]:
    sources = (each for block in blocks for each in _inner(block, "document", "search_result"))
    cites = any(each.get("citations") == {"enabled": True} for each in sources)
    choice, output = request.tool_choice or "auto", request.output_config or {}
    return {
        "speed": Setting("system", request.speed or "standard"),
        "citations": Setting("system", str(cites)),
        "output_config.format": Setting("system", json.dumps(output.get("format"))),
        "tool_choice": Setting(
            "messages", as_text({"type": choice} if isinstance(choice, str) else choice)
        ),
        "thinking": Setting("messages", as_text(request.thinking or {"type": rules.thinking})),
        "output_config.effort": Setting("messages", str(output.get("effort") or rules.effort)),
        "images": Setting("messages", str(any(_inner(b, "image", "image_url") for b in blocks))),
    }


def can_be_marked(block: Block) -> bool:
    return block.kind not in (*THINKING, "label") and block.text != ""


def _mark_the_last(blocks: list[Block], lifetime: int) -> None:
    """What a top-level cache_control does."""
    for number in reversed(range(len(blocks))):
        if can_be_marked(block := blocks[number]):
            if block.marker not in (None, lifetime):
                raise ValueError(
                    f"{block.path}: its ttl differs from the top-level cache_control's"
                )
            blocks[number] = block._replace(marker=lifetime)
            return


def _check_markers(blocks: list[Block]) -> None:
    marked = [block for block in blocks if block.marker is not None]
    if len(marked) > MOST_MARKERS:
        raise ValueError(
            f"at most {MOST_MARKERS} blocks may have cache_control, a top-level one included; "
            f"found {len(marked)}"
        )
    for earlier, later in pairwise(marked):
        if (earlier.marker, later.marker) == (MINUTES_5, HOUR):
            raise ValueError(f"{later.path}: a 1h cache_control cannot follow a 5m one")


def usage_json(usage: Usage) -> Json:
    """Here `input_tokens` is only the plain part of the prompt."""
    return {
        "input_tokens": usage.plain,
        "cache_creation_input_tokens": usage.written,
        "cache_read_input_tokens": usage.read,
        "cache_creation": {
            f"ephemeral_{name}_input_tokens": usage.written_by_lifetime.get(seconds, 0)
            for name, seconds in LIFETIMES.items()
        },
        "output_tokens": usage.output,
    }
