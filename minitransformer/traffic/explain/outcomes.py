"""Finding what came of a request. Each tool that logs has a place of its own for the usage."""

import re
from collections.abc import Iterator
from typing import Any

from minitransformer.providers.raw import Json
from minitransformer.traffic.recorded import events_in, summary_of

_A_BODY = re.compile(r"body|raw$|stream|chunks|base64", re.IGNORECASE)
_A_COUNT = re.compile(r"(input|prompt)_?token", re.IGNORECASE)
_THE_REPLY = {"content", "output", "choices", "headers", "request"}  # none of which has the usage
_A_COUNT_ALONE = {"input_tokens", "context_management", "object", "status_code"}


def billed_response(fields: Json) -> Json | None:
    """From the fields beside a request. Empty if they have no response, and None if it was free."""
    response = fields.get("response")
    status = response.get("status_code", 200) if isinstance(response, dict) else 200
    if isinstance(status, int) and status >= 400:
        return None
    if not (isinstance(response, dict) and response.get("usage")):
        parts = list(_parts(fields))
        if any("input_tokens" in part and part.keys() <= _A_COUNT_ALONE for part in parts[1:]):
            return None  # the tokens were only counted
        response = summary_of(parts)
        odd = [name for part in parts for name in part if _A_COUNT.search(name)]
        if odd and "usage" not in response:
            raise ValueError(f"its usage is in a form that cannot be read, with {odd[0][:60]}")
    usage = response.get("usage") or {}
    if not isinstance(usage, dict):
        raise ValueError("usage: must be an object")
    has_output = usage.get("output_tokens") or usage.get("iterations")
    if response.get("error") or (response.get("stop_reason") == "refusal" and not has_output):
        return None
    return response | {"usage": _with_timings(usage, response.get("timings")) or None}


def _parts(value: Any, name: str = "") -> Iterator[Json]:
    """Every object that may be a response or one of its events, also inside a text."""
    if isinstance(value, str) and value:
        is_a_body = _A_BODY.search(name) or '"usage"' in value
        events = list(events_in(value)) if is_a_body or name == "response" else []
        if is_a_body and not events:
            raise ValueError(f"{name[:60]}: neither JSON nor a stream, so its usage is not known")
        yield from events
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item, name)
    elif isinstance(value, dict):
        yield value
        for field in () if value.get("usage") else value:
            yield from () if field in _THE_REPLY else _parts(value[field], field)


def _with_timings(usage: Json, timings: Any) -> Json:
    """llama.cpp counts its reads in `timings`, which even a stream with no usage has."""
    timings = timings if isinstance(timings, dict) else {}
    read, computed = timings.get("cache_n"), timings.get("prompt_n")
    if "input_tokens" in usage or not (isinstance(read, int) and isinstance(computed, int)):
        return usage
    counts = {"prompt_tokens": read + computed, "completion_tokens": timings.get("predicted_n")}
    return counts | {"cached_tokens": read} | usage
