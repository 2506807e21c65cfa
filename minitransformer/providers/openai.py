"""OpenAI's Chat Completions API: its request as a Prompt, and its way of writing usage."""

from collections.abc import Iterator

from minitransformer.providers.fields import REQUIRED, Json, as_text, choice, count, field, objects
from minitransformer.providers.models import DAY, MINUTES_5, MINUTES_30, Rules
from minitransformer.providers.prompt import Block, Prompt
from minitransformer.providers.usage import Usage

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_LIFETIMES = {"30m": MINUTES_30}  # 12h is for the Responses API only
_MARKER = "prompt_cache_breakpoint"


def parse(body: Json, rules: Rules) -> Prompt:
    """Raises ValueError for what the API would answer with a 400."""
    blocks = [
        Block(path, "tools", "system", "tool", as_text(tool))
        for path, tool in objects(body, "tools")
    ]
    wanted = field(body, "response_format", dict, default={})
    if "json_schema" in wanted:
        blocks.append(Block("response_format", "tools", "system", "schema", as_text(wanted)))
    if not field(body, "messages", list):
        raise ValueError("messages: at least one is required")
    section = "system"
    for path, message in objects(body, "messages"):
        role = choice(message, "role", _ROLES, path, REQUIRED)
        section = section if role in ("system", "developer") else "messages"
        if not (content := list(_message(message, path, section, role))):
            raise ValueError(f"{path}.content: required: give a string or an array")
        blocks += [*content[:-1], content[-1]._replace(ends_message=True)]

    model, key = field(body, "model", str), field(body, "prompt_cache_key", str, default="")
    options = field(body, "prompt_cache_options", dict, default={})
    if rules.regime == "automatic":
        if options or any(block.marker for block in blocks):
            raise ValueError(f"{_MARKER} and prompt_cache_options need GPT-5.6 or later")
        # Here the key only steers routing, and we have one machine.
        return Prompt(model, rules, blocks, _retention(body, rules))
    lifetime = choice(options, "ttl", _LIFETIMES, "prompt_cache_options", "30m")
    modes = {"implicit": lifetime, "explicit": None}
    automatic = choice(options, "mode", modes, "prompt_cache_options", "implicit")
    return Prompt(model, rules, blocks, automatic, cache_key=key)


def _message(message: Json, at: str, section: str, role: str) -> Iterator[Block]:
    if labels := {name: message[name] for name in ("name", "tool_call_id") if message.get(name)}:
        yield Block(at, section, role, "label", as_text(labels))
    content = field(message, "content", str, list, at=at, default=[])
    if isinstance(content, str):
        yield Block(f"{at}.content", section, role, "text", content)
    else:
        for path, part in objects(message, "content", at):
            kind, marker = field(part, "type", str, at=path), _marker(part, path)
            if kind == "text":
                text = field(part, "text", str, at=path)
                yield Block(f"{path}.text", section, role, kind, text, marker)
            else:
                yield Block(path, section, role, kind, as_text(part, _MARKER), marker)
    for path, call in objects(message, "tool_calls", at):
        yield Block(path, section, role, "tool_use", as_text(call))


def _marker(part: Json, at: str) -> int | None:
    if (marker := field(part, _MARKER, dict, at=at, default=None)) is None:
        return None
    choice(marker, "mode", {"explicit": None}, f"{at}.{_MARKER}", REQUIRED)
    return choice(marker, "ttl", _LIFETIMES, f"{at}.{_MARKER}", "30m")


def _retention(body: Json, rules: Rules) -> int:
    names = {MINUTES_5: "in_memory", DAY: "24h"}
    allowed = {names[lifetime]: lifetime for lifetime in rules.lifetimes}
    return choice(body, "prompt_cache_retention", allowed, "", names[rules.lifetimes[0]])


def usage_json(usage: Usage) -> Json:
    """Here `prompt_tokens` is the whole prompt, reads and writes included."""
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.read, "cache_write_tokens": usage.written},
    }


def read_usage(usage: Json, prompt: Prompt) -> Usage:
    details = field(usage, "prompt_tokens_details", dict, at="usage", default={})
    read, written = count(details, "cached_tokens"), count(details, "cache_write_tokens")
    plain = count(usage, "prompt_tokens", REQUIRED) - read - written
    if plain < 0:
        raise ValueError("usage: more tokens were read and written than the prompt has")
    return Usage(
        read, {prompt.rules.lifetimes[0]: written}, plain, count(usage, "completion_tokens")
    )
