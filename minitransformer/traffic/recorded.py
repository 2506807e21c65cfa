"""A line of `recording_client`'s log: what is kept of an HTTP call, and what is left out."""

import json
from contextlib import suppress
from typing import Any

from minitransformer.providers.raw import Json

FORMAT_VERSION = 1
_KEPT = ("id", "model", "usage", "service_tier", "tool_usage")
_SECRETS = ("authorization_token", "authorization", "headers", "api_key")


def without_keys(body: Json) -> Json:
    """A body can hold keys too: for a gateway, or for the MCP servers that the model may call."""

    def cleaned(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        item = {name: "(not recorded)" if name in _SECRETS else item[name] for name in item}
        urls = (name for name in ("url", "server_url") if isinstance(item.get(name), str))
        return item | {name: item[name].partition("?")[0] for name in urls}

    lists = (name for name in ("tools", "mcp_servers") if isinstance(body.get(name), list))
    return cleaned(body) | {name: list(map(cleaned, body[name])) for name in lists}


def summary_of(text: str) -> Json:
    """Of a response, whole or streamed: its id and what it used, and none of the reply."""
    is_whole = text.lstrip()[:1] == "{"
    events = [text] if is_whole else [line[5:] for line in text.split("\n") if line[:5] == "data:"]
    summary: Json = {}
    for data in events:
        with suppress(ValueError, AttributeError, TypeError):  # the last may be cut short
            event = json.loads(data)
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
    return summary
