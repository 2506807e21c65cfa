"""The three wire formats behind one interface, and telling which a request is in."""

from collections.abc import Callable
from dataclasses import dataclass

from minitransformer.providers import anthropic, openai, responses
from minitransformer.providers.models import Rules
from minitransformer.providers.prompt import Prompt
from minitransformer.providers.raw import Json


@dataclass(frozen=True)
class Format:
    name: str
    path: str  # how its URL ends
    parse: Callable[[Json, Rules], Prompt]
    turns: str = "messages"  # the field that holds the conversation
    text_type: str = "text"


MESSAGES = Format("Messages", "/messages", anthropic.parse)
CHAT = Format("Chat Completions", "/chat/completions", openai.parse)
RESPONSES = Format("Responses", "/responses", responses.parse, "input", "input_text")
FORMATS = MESSAGES, CHAT, RESPONSES
_ONLY_IN_CHAT = {"max_completion_tokens", "response_format", "reasoning_effort", "stream_options"}


def format_of(body: Json, url: str, usage: Json) -> Format | None:
    """By its URL, or by what only one format has. None if Messages and Chat read it alike."""
    if named := [each for each in FORMATS if url.partition("?")[0].endswith(each.path)]:
        return named[0]
    if "messages" not in body:
        return RESPONSES
    if body.get("system") or "anthropic_version" in body:
        return MESSAGES
    tools, messages = (
        [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        for listed in (body.get("tools"), body["messages"])
    )
    if (
        "prompt_tokens" in usage
        or _ONLY_IN_CHAT & body.keys()
        or any("function" in tool for tool in tools)
        or any(message.get("role") == "system" for message in messages[:1])
        or any(
            each.get("role") in ("developer", "tool") or "tool_calls" in each for each in messages
        )
    ):
        return CHAT
    return MESSAGES if usage or any("input_schema" in tool for tool in tools) else None
