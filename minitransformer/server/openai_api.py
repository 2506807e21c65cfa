"""The Chat Completions API on the wire: options, responses, stream chunks and errors."""

import json

from minitransformer.providers import openai
from minitransformer.providers.fields import Json, count, field
from minitransformer.server.limits import cannot, engine_options
from minitransformer.server.service import Ask, Call, Progress

PROVIDER, PATH, ID_PREFIX, OVERLOADED = "openai", "/v1/chat/completions", "chatcmpl-", 503
CONTINUES_A_REPLY = False
DEFAULT_MAX_TOKENS = 256  # a small model may never stop by itself
TEXT_KINDS = {"text", "tool", "tool_use", "label", "refusal"}
parse = openai.parse
_CODES = {404: "model_not_found", 413: "request_too_large", OVERLOADED: "server_is_overloaded"}


def ask(body: Json) -> Ask:
    if field(body, "tool_choice", str, dict, default="auto") not in ("auto", "none"):
        cannot("tool_choice", "be forced to call a tool")
    if field(body, "response_format", dict, default={}).get("type", "text") != "text":
        cannot("response_format", "be held to a format")
    if field(body, "n", int, default=1) != 1:
        cannot("n", "give several replies at once")
    for name in ("logprobs", "logit_bias", "frequency_penalty", "presence_penalty", "functions"):
        if body.get(name):
            cannot(name, "apply this option")
    max_tokens = count(body, "max_completion_tokens", count(body, "max_tokens", DEFAULT_MAX_TOKENS))
    streaming = field(body, "stream_options", dict, default={})
    return Ask(
        max_tokens,
        engine_options(body, field(body, "stop", str, list, default=[])),
        field(body, "stream", bool, default=False),
        stream_usage=field(streaming, "include_usage", bool, at="stream_options", default=False),
    )


def response(call: Call, progress: Progress) -> Json:
    message = {"role": "assistant", "content": progress.reply.text if progress.reply else ""}
    return _heading(call, "chat.completion") | {
        "choices": [{"index": 0, "message": message, "finish_reason": _finish_reason(progress)}],
        "usage": openai.usage_json(progress.usage),
    }


def events(call: Call, event: Progress | str) -> str:
    if isinstance(event, str):
        return _delta(call, {"content": event})
    if event.reply is None:
        return _delta(call, {"role": "assistant", "content": ""})
    usage = _chunk(call, choices=[], usage=openai.usage_json(event.usage))
    last = _delta(call, {}, _finish_reason(event)) + (usage if call.ask.stream_usage else "")
    return last + "data: [DONE]\n\n"


def error(status: int, message: str, request_id: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": _CODES.get(status)}}


def error_event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _finish_reason(progress: Progress) -> str:
    return "length" if progress.reply is None or progress.reply.stop_reason == "length" else "stop"


def _heading(call: Call, kind: str) -> Json:
    return {"id": call.id, "object": kind, "created": int(call.began), "model": call.prompt.model}


def _delta(call: Call, delta: Json, finish_reason: str | None = None) -> str:
    return _chunk(call, choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def _chunk(call: Call, **content: object) -> str:
    return f"data: {json.dumps(_heading(call, 'chat.completion.chunk') | content)}\n\n"
