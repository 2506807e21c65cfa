"""Finding the request and its time in a record, whichever tool logged it."""

import math
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

from minitransformer.providers.formats import CHAT, RESPONSES
from minitransformer.providers.raw import Json, parse_object
from minitransformer.traffic.explain.outcomes import billed_response
from minitransformer.traffic.recorded import FORMAT_VERSION

# By fields that only they have. Read as one of ours, they would give wrong figures.
_REFUSED = {
    "Bedrock's Converse API or its invocation log": {"inferenceConfig", "modelId"},
    "Gemini's API": {"contents"},
    "a Claude Code transcript": {"parentUuid", "leafUuid", "isSnapshotUpdate", "isSidechain"},
    "a Codex transcript": {"payload", "record_type"},
    "Helicone": {"helicone_user", "request_created_at", "request_body"},
    "LangSmith": {"run_type"},
    "OpenTelemetry": {"resourceSpans", "span_id", "spanId"},
    "Langfuse or another tracing tool": {"traceId", "trace_id", "observations", "htmlPath"},
    "a coding agent's transcript": {"sessionId"},
    "a HAR file": {"log"},
}
_PROMPT_FIELDS = {"messages", "input", "instructions", "previous_response_id"}
_COUNTING = re.compile(r"count[-_]tokens|/input_tokens")  # in a URL, or LiteLLM's type of call


class OtherFormat(ValueError):
    """A record of a tool that we know, and do not read."""

    def __init__(self, name: str) -> None:
        how = "Use `minitransformer record` to make a log"
        super().__init__(f"it is in the format of {name}, which cannot be read. {how}")


class Envelope(NamedTuple):
    body: Json
    response: Json  # empty if it was not logged
    time: float | None
    url: str = ""
    wait: float | None = None  # seconds until the response began
    owner: str = ""  # stands for the organisation and the workspace
    is_batch: bool = False
    cuts_data: bool = False  # pictures and long texts are logged only in part


def opened(record: Json) -> Envelope | None:
    """None for a request that was not billed."""
    if record.get("recorder") == "minitransformer" and record.get("version") != FORMAT_VERSION:
        raise ValueError(f"its format's version is not {FORMAT_VERSION}: upgrade minitransformer")
    if "startTime" in record and "call_type" in record:
        return _litellm(record)
    request = _object(record, "request") or record
    body = _object(request, "body") or _object(request, "params") or request
    page = record["data"] if isinstance(record.get("data"), list) else []  # of an API's export
    for fields in (body, *(each for each in page[:1] if isinstance(each, dict))):
        name = next((name for name in _REFUSED if _REFUSED[name] & fields.keys()), None)
        if name and record.get("recorder") != "minitransformer":
            raise OtherFormat(name)
    if "startTime" in record and "model_parameters" in record:
        return _litellm(record)
    if not body.keys() & _PROMPT_FIELDS:
        raise ValueError("it has no messages or input: see docs/bill.md for the logs that are read")
    url = str(record.get("url") or request.get("url") or "")
    names = (
        ("response", "usage") if body is record else record.keys() - {"request", "body", "params"}
    )
    beside = {name: record[name] for name in record if name in names}
    if _COUNTING.search(url) or (response := billed_response(beside)) is None:
        return None
    if url.partition("?")[0].endswith(("/embeddings", "/moderations")):
        raise ValueError("it is a call for embeddings or moderation, which has no cache")
    if found := re.search(r"/(?:models?|deployments)/([^/?]+?)(?:/|:\w*[pP]redict)", url):
        body = {"model": unquote(found[1])} | body  # the clouds have it there
    local = _object(response, "local")
    time = _seconds(record.get("timestamp", request.get("timestamp")))
    began = _seconds(record.get("response_began"))
    wait = _seconds(local.get("seconds_to_first_token"))
    return Envelope(
        body,
        response,
        time,
        url,
        began - time if began and time else wait,
        str(record.get("cache") or local.get("cache") or ""),
        is_batch="custom_id" in request,
    )


def _litellm(record: Json) -> Envelope | None:
    kind, model = str(record.get("call_type", "completion")), str(record.get("model"))
    if record.get("status") == "failure" or _COUNTING.search(kind):
        return None
    if record.get("cache_hit") is True:
        return None  # it answered by itself, and no provider was asked
    if (response := billed_response({"response": record.get("response")})) is None:
        return None
    if not kind.endswith(("completion", "messages", "responses")):
        raise ValueError(f"it is LiteLLM's log of a call of type {kind[:40]}, which has no cache")
    if "redacted-by-litellm" in str(record.get("messages"))[:200]:
        raise ValueError("LiteLLM logged it without its messages: see turn_off_message_logging")
    wire_format = RESPONSES if "responses" in kind else CHAT
    turns, url = wire_format.turns, wire_format.path
    model = (
        model if "/" in model else f"{record.get('custom_llm_provider') or ''}/{model}".lstrip("/")
    )
    body = _object(record, "model_parameters") | {"model": model, turns: record.get("messages")}
    time, began = _seconds(record["startTime"]), _seconds(record.get("completionStartTime"))
    return Envelope(
        body, response, time, url, began - time if began and time else None, cuts_data=True
    )


def _object(parent: Json, name: str) -> Json:
    """A capture may hold a body as its text."""
    value = parent.get(name) or {}
    if isinstance(value, str) and value.lstrip()[:1] == "{":
        value = parse_object(value)
    if not isinstance(value, dict):
        raise ValueError(f"{name}: must be an object")
    return value


def _seconds(timestamp: Any) -> float | None:
    """ISO 8601, taken for UTC unless it says otherwise, or a count from 1970."""
    if timestamp is None:
        return None
    try:
        seconds = float(timestamp)
    except (TypeError, ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(timestamp)
        except (TypeError, ValueError):
            raise ValueError("timestamp: must be ISO 8601, or seconds since 1970") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(timestamp, bool) or not math.isfinite(seconds):
        raise ValueError("timestamp: must be a finite number")
    while seconds > 1e11:  # the year 5138, so it counts milliseconds or less
        seconds /= 1000
    return seconds
