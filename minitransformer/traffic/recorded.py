"""A line of the log that the recorders and `serve --log` write, and what is left out of it."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from minitransformer.providers.raw import Json, parse_object
from minitransformer.traffic.keys import without_keys
from minitransformer.traffic.private_log import append_line

FORMAT_VERSION = 1
_KEPT = (
    "id",
    "model",
    "usage",
    "service_tier",
    "tool_usage",
    "timings",
    "context_management",
    "local",
)
_BEDROCK_EVENT = re.compile(r'"bytes": ?"([A-Za-z0-9+/=]+)"')  # each is inside a binary frame


def log_call(path: str | Path, request: Json, response: Json, **details: object) -> None:
    """The only way into a log, so that no key gets there. A response may repeat its request's."""
    line = {
        "recorder": "minitransformer",
        "version": FORMAT_VERSION,
        **details,
        "request": without_keys(request),
        "response": without_keys(response),
    }
    append_line(path, json.dumps(line))


def events_in(text: str) -> Iterator[Json]:
    """A whole response is one event, and a stream is many."""
    if text.lstrip()[:1] == "{":
        found = [text]
    else:
        found = [line[5:] for line in text.split("\n") if line[:5] == "data:"]
    for data in found or map(base64.b64decode, _BEDROCK_EVENT.findall(text)):
        with suppress(ValueError):  # the last may be cut short
            yield parse_object(data)


def summary_of(events: Iterable[Json]) -> Json:
    """Of a response, whole or streamed: its id and what it used, and none of the reply."""
    summary: Json = {}
    for event in events:
        with suppress(AttributeError, TypeError):  # an event of another shape
            event = event.get("message") or event.get("response") or event
            # Anthropic reports the prompt at the start of a stream, and the output at its end.
            counts = {name: n for name, n in (event.get("usage") or {}).items() if n is not None}
            usage = summary.get("usage", {}) | counts
            summary |= {name: event[name] for name in _KEPT if event.get(name)}
            summary |= {"usage": usage} if usage else {}
            if output := event.get("output"):  # some tools are paid for by the call
                summary["output"] = [{"type": item.get("type")} for item in output]
            if event.get("error") and not usage:  # its message may quote the key
                summary["error"] = True
            if (event.get("delta") or event).get("stop_reason") == "refusal":  # which may be free
                summary["stop_reason"] = "refusal"
    return summary
