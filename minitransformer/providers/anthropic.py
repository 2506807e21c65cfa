"""Anthropic's Messages API: its request as a Prompt, and its way of writing usage."""

from collections.abc import Iterator
from itertools import pairwise

from minitransformer.providers.fields import (
    REQUIRED,
    Json,
    as_text,
    choice,
    count,
    field,
    objects,
    path_of,
)
from minitransformer.providers.models import HOUR, MINUTES_5, Rules
from minitransformer.providers.prompt import Block, Prompt
from minitransformer.providers.usage import Usage

MOST_MARKERS = 4
LIFETIMES = {"5m": MINUTES_5, "1h": HOUR}
_ROLES = {role: role for role in ("user", "assistant", "system")}
_UNMARKABLE = ("thinking", "redacted_thinking")


def parse(body: Json, rules: Rules) -> Prompt:
    """Raises ValueError for what the API would answer with a 400."""
    blocks = [
        Block(path, "tools", "system", "tool", as_text(tool, "cache_control"), _marker(tool, path))
        for path, tool in objects(body, "tools")
    ]
    if body.get("system"):
        blocks += _content(body, "system", "", "system", "system")
    field(body, "system", str, list, default=None)
    if not field(body, "messages", list):
        raise ValueError("messages: at least one is required")
    for path, message in objects(body, "messages"):
        role = choice(message, "role", _ROLES, path, REQUIRED)
        if message.get("cache_control"):
            raise ValueError(f"{path}.cache_control: it goes on a content block, not on a message")
        if not (content := list(_content(message, "content", path, "messages", role))):
            raise ValueError(f"{path}.content: must not be empty")
        blocks += content

    automatic = _marker(body, "")
    if automatic is not None:
        _mark_the_last(blocks, automatic)
    _check_markers(blocks)
    settings = {
        "tool_choice": as_text(field(body, "tool_choice", dict, default={"type": "auto"})),
        "thinking": as_text(field(body, "thinking", dict, default={"type": "disabled"})),
        "images": str(any(block.kind == "image" for block in blocks)),
    }
    return Prompt(field(body, "model", str), rules, blocks, automatic, settings)


def _content(parent: Json, name: str, at: str, section: str, role: str) -> Iterator[Block]:
    """A string is the same as one text block."""
    if isinstance(text := field(parent, name, str, list, at=at), str):
        yield Block(path_of(name, at), section, role, "text", text)
        return
    for path, item in objects(parent, name, at):
        kind, marker = field(item, "type", str, at=path), _marker(item, path)
        if kind == "text":
            block = Block(f"{path}.text", section, role, kind, field(item, "text", str, at=path))
        elif section == "system":
            raise ValueError(f"{path}.type: must be text")
        else:
            if kind == "tool_result":
                item, marker = _plain_result(item, path, marker)
            block = Block(path, section, role, kind, as_text(item, "cache_control"))
        if marker is not None and not can_be_marked(block):
            raise ValueError(f"{path}: cache_control cannot be set on thinking or on empty text")
        yield block if marker is None else block._replace(marker=marker)


def _plain_result(result: Json, at: str, marker: int | None) -> tuple[Json, int | None]:
    """One form for a tool's result. A marker on one of its parts is taken to mark the whole."""
    if isinstance(text := field(result, "content", str, list, at=at, default=[]), str):
        return result | {"content": [{"text": text, "type": "text"}]}, marker
    parts = []
    for path, part in objects(result, "content", at):
        marker = marker or _marker(part, path)
        parts.append({name: part[name] for name in sorted(part) if name != "cache_control"})
    return result | {"content": parts}, marker


def _marker(item: Json, at: str) -> int | None:
    if "cacheControl" in item:
        raise ValueError(f"{path_of('cacheControl', at)}: the API's name for it is cache_control")
    if item.get("cache_control") is None:
        return None
    control, at = field(item, "cache_control", dict, at=at), path_of("cache_control", at)
    choice(control, "type", {"ephemeral": None}, at, REQUIRED)
    return choice(control, "ttl", LIFETIMES, at, "5m")


def can_be_marked(block: Block) -> bool:
    return block.kind not in _UNMARKABLE and block.text != ""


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


def read_usage(usage: Json, prompt: Prompt) -> Usage:
    written = count(usage, "cache_creation_input_tokens")
    split = field(usage, "cache_creation", dict, at="usage", default=None)
    if split is not None:
        hour = count(split, "ephemeral_1h_input_tokens")
        written = written or hour + count(split, "ephemeral_5m_input_tokens")
    else:  # older responses do not say, but the request may
        hour = written if {block.marker for block in prompt.blocks} - {None} == {HOUR} else 0
    if hour > written:
        raise ValueError("usage.cache_creation: it is more than cache_creation_input_tokens")
    return Usage(
        count(usage, "cache_read_input_tokens"),
        {HOUR: hour, MINUTES_5: written - hour},
        count(usage, "input_tokens", REQUIRED),
        count(usage, "output_tokens"),
    )
