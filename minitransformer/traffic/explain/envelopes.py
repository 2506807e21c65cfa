"""Finding the request, the response and the time in a record, whichever tool logged it."""

import math
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

from minitransformer.providers.formats import CHAT, RESPONSES
from minitransformer.providers.raw import Json, parse_object
from minitransformer.traffic.recorded import FORMAT_VERSION, summary_of

# By a field that only they have. Read as one of ours, they would give wrong figures.
_REFUSED = {
    "inferenceConfig": "Bedrock's Converse API",
    "modelId": "Bedrock's Converse API or its invocation log",
    "contents": "Gemini's API",
    "resourceSpans": "OpenTelemetry",
    "span_id": "OpenTelemetry",
    "traceId": "a tracing tool, such as Langfuse or OpenTelemetry",
    "run_type": "LangSmith",
    "sessionId": "a coding agent's transcript",
    "log": "a HAR file",
}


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
        raise ValueError("a later minitransformer recorded it: upgrade")
    request, response = _object(record, "request") or record, _object(record, "response")
    if "startTime" in record and ("model_parameters" in record or "call_type" in record):
        return _litellm(record, response)
    status = response.get("status_code", 200)
    response = _object(response, "body") if "body" in response else response
    if response.get("error") or (isinstance(status, int) and status >= 400):
        return None
    body = _object(request, "body") or _object(request, "params") or request
    for field, name in _REFUSED.items():
        if field in body:
            raise ValueError(f"it is in the format of {name}, which cannot be read")
    if not body.keys() & {"messages", "input", "instructions", "previous_response_id"}:
        raise ValueError("it has no messages or input: see docs/bill.md for the logs that are read")
    url, local = str(record.get("url") or request.get("url") or ""), _object(response, "local")
    if found := re.search(r"/(?:models?|deployments)/([^/?]+?)(?:/|:\w*[pP]redict)", url):
        body = {"model": unquote(found[1])} | body  # the clouds have it there
    time = _seconds(record.get("timestamp", request.get("timestamp")))
    began = _seconds(record.get("response_began"))
    wait = _seconds(local.get("seconds_to_first_token"))
    return Envelope(
        body,
        response or {"usage": record.get("usage")},
        time,
        url,
        began - time if began and time else wait,
        str(local.get("cache") or record.get("cache") or ""),
        is_batch="custom_id" in request,
    )


def _litellm(record: Json, response: Json) -> Envelope | None:
    if record.get("status") == "failure" or record.get("cache_hit") is True:
        return None  # its `cache_hit` means that it answered by itself, and no provider was asked
    kind, model = str(record.get("call_type", "completion")), str(record.get("model"))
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
    """A capture may hold a body as its text, or as the text of a stream."""
    value = parent.get(name) or {}
    if isinstance(value, str):
        value = parse_object(value) if value.lstrip()[:1] == "{" else summary_of(value) or value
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
