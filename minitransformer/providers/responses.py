"""OpenAI's Responses API: its request as a Prompt, and its way of writing usage."""

import json
from typing import Literal

from minitransformer.providers import openai
from minitransformer.providers.models import Rules
from minitransformer.providers.prompt import Block, Prompt
from minitransformer.providers.raw import Json, as_text
from minitransformer.providers.usage import Usage
from minitransformer.providers.validation import Wire, validated

# With one of these, the provider holds a part of the prompt, and the body has only the rest.
HELD_BY_THE_PROVIDER = ("prompt", "conversation", "previous_response_id")
MARKABLE_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class _Output(Wire):
    output: str | list[openai.Part] | None = None


class _Item(Wire):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[openai.Part] | None = None
    id: str | None = None  # neither this nor the status is a part of the prompt
    status: str | None = None


class _Request(openai.Options):
    instructions: str | None = None
    input: str | list[_Item] | None = None
    text: Json | None = None


def parse(body: Json, rules: Rules) -> Prompt:
    """Raises ValueError for what the API would answer with a 400."""
    request, section = validated(_Request, body), "system"
    blocks = []
    if request.instructions:
        blocks.append(
            Block("instructions", section, "system", "text", request.instructions, None, True)
        )
    for name in filter(body.get, HELD_BY_THE_PROVIDER):
        section = "messages"
        blocks.append(Block(name, section, "assistant", "hidden", as_text({name: body[name]})))
    if isinstance(request.input, str):
        blocks.append(Block("input", "messages", "user", "text", request.input, None, True))
    for number, item in enumerate(request.input if isinstance(request.input, list) else []):
        section = section if item.role in ("system", "developer") else "messages"
        own = _item(item, f"input[{number}]", section, request, rules)
        blocks += [*own[:-1], *(block._replace(ends_message=True) for block in own[-1:])]
    if not blocks:
        raise ValueError("input: required")
    text = request.text or {}
    wanted = text.get("format") if isinstance(text.get("format"), dict) else None
    settings = {"text.verbosity": str(text.get("verbosity") or "medium")}
    return openai.prompt_of(request, rules, blocks, settings, ("text.format", wanted))


def _item(item: _Item, path: str, section: str, request: _Request, rules: Rules) -> list[Block]:
    if item.type in (None, "message") and item.role:
        if item.content is None:
            raise ValueError(f"{path}.content: required")
        at = f"{path}.content"
        return list(openai.content_blocks(item.content, at, section, item.role, request, rules))
    if item.type in (None, "item_reference"):
        if item.id is None:
            raise ValueError(f"{path}.role: required")
        return [Block(path, section, "assistant", "item_reference", as_text({"id": item.id}))]
    role = item.role or ("tool" if str(item.type).endswith("_output") else "assistant")
    fields = {"type": item.type, **item.rest}
    if isinstance(item.content, list):  # as a reasoning item may have
        fields["content"] = [part.fields for part in item.content]
    marker = None
    if item.type in MARKABLE_OUTPUTS:
        # It may be a string or a list. A marker anywhere in it marks the whole output.
        parts = validated(_Output, fields, path).output or ""
        parts = [openai.Part(type="input_text", text=parts)] if isinstance(parts, str) else parts
        marker = next(filter(None, (openai.marker_of(part, request) for part in parts)), None)
        fields["output"] = [json.loads(as_text(part.fields)) for part in parts]
    return [Block(path, section, role, str(item.type), as_text(fields), marker)]


def usage_json(usage: Usage) -> Json:
    """Here `input_tokens` is the whole prompt, unlike Anthropic's field of that name."""
    by_lifetime = {
        f"ttl_{name}_tokens": usage.written_by_lifetime.get(seconds, 0)
        for name, seconds in openai.LIFETIMES.items()
    }
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {
            "cached_tokens": usage.read,
            "cache_write_tokens": usage.written,
            "cache_write_tokens_details": by_lifetime,
        },
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt + usage.output,
    }
