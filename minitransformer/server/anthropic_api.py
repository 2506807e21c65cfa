"""The Messages API on the wire: options, responses, stream events and errors."""

import json

from minitransformer.providers import anthropic
from minitransformer.providers.fields import REQUIRED, Json, count, field
from minitransformer.server.limits import cannot, engine_options
from minitransformer.server.service import Ask, Call, Progress

PROVIDER, PATH, ID_PREFIX, OVERLOADED = "anthropic", "/v1/messages", "msg_", 529
CONTINUES_A_REPLY = True
TEXT_KINDS = {
    *("text", "tool", "tool_use", "tool_result", "search_result", "document"),
    *("thinking", "redacted_thinking"),
}
parse = anthropic.parse
_ERRORS = {
    403: "permission_error",
    404: "not_found_error",
    500: "api_error",
    503: "api_error",
    OVERLOADED: "overloaded_error",
}


def ask(body: Json) -> Ask:
    if field(body, "tool_choice", dict, default={}).get("type", "auto") not in ("auto", "none"):
        cannot("tool_choice", "be forced to call a tool")
    if field(body, "output_config", dict, default={}).get("format"):
        cannot("output_config.format", "be held to a schema")
    max_tokens, stream = (
        count(body, "max_tokens", REQUIRED),
        field(body, "stream", bool, default=False),
    )
    if stream and max_tokens == 0:
        raise ValueError("max_tokens: 0 only warms the cache, and cannot be streamed")
    diagnostics = field(body, "diagnostics", dict, default={})
    previous_id = field(diagnostics, "previous_message_id", str, at="diagnostics", default=None)
    options = engine_options(body, field(body, "stop_sequences", list, default=[]))
    return Ask(max_tokens, options, stream, previous_id)


def response(call: Call, progress: Progress) -> Json:
    reply, reason = progress.reply, progress.miss_reason
    return {
        "id": call.id,
        "type": "message",
        "role": "assistant",
        "model": call.prompt.model,
        "content": [{"type": "text", "text": reply.text}] if reply and reply.tokens else [],
        **_ending(call, progress),
        "usage": anthropic.usage_json(progress.usage),
        "diagnostics": reason and {"cache_miss_reason": reason},
    }


def events(call: Call, event: Progress | str) -> str:
    if isinstance(event, str):
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": event})
    if event.reply is None:
        return _event("message_start", message=response(call, event)) + _event(
            "content_block_start", index=0, content_block={"type": "text", "text": ""}
        )
    return (
        _event("content_block_stop", index=0)
        + _event(
            "message_delta", delta=_ending(call, event), usage=anthropic.usage_json(event.usage)
        )
        + _event("message_stop")
    )


def error(status: int, message: str, request_id: str) -> Json:
    kind = _ERRORS.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id}


def error_event(body: Json) -> str:
    return _event("error", error=body["error"])


def _ending(call: Call, progress: Progress) -> Json:
    if (reply := progress.reply) is None:
        return {"stop_reason": None, "stop_sequence": None}
    out_of_room = len(reply.tokens) < call.ask.max_tokens
    reasons = {
        "end_token": "end_turn",
        "stop_string": "stop_sequence",
        "length": "model_context_window_exceeded" if out_of_room else "max_tokens",
    }
    return {"stop_reason": reasons[reply.stop_reason], "stop_sequence": reply.stop_string}


def _event(name: str, **content: object) -> str:
    return f"event: {name}\ndata: {json.dumps({'type': name, **content})}\n\n"
