"""Reading a log of requests, in any of the forms that people keep one."""

import json
import math
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from minitransformer.providers import anthropic, fields, openai
from minitransformer.providers.fields import Json, parse_object
from minitransformer.providers.models import rules_for
from minitransformer.providers.prices import rates_for
from minitransformer.providers.prompt import Prompt
from minitransformer.providers.usage import Usage
from minitransformer.traffic.records import numbered_lines

ASSUMED_WAIT = 1.0  # seconds until a response begins, where the log does not say


@dataclass(frozen=True)
class Logged:
    line: int  # or its place in a JSON array
    prompt: Prompt
    time: float | None = None
    reported: Usage | None = None
    batch: bool = False
    owner: str = ""
    wait: float | None = None  # seconds until its response began
    id: str = ""


@dataclass(frozen=True)
class Log:
    requests: list[Logged]  # in order of time, if all have one
    broken: list[tuple[int, str]] = field(default_factory=list)  # line, and what is wrong
    repeats: int = 0  # lines that only told more of a request already seen
    failed: int = 0  # requests that got an error, and so no bill
    unit: str = "line"

    @property
    def has_times(self) -> bool:
        return all(request.time is not None for request in self.requests)


def parse_log(text: str) -> Log:
    unit, records = _records(text)
    by_id: dict[str | int, Logged] = {}
    texts: dict[str, str] = {}
    broken, failed = [], 0
    for number, record in records:
        try:
            request = _logged(number, parse_object(record) if unit == "line" else record, texts)
        except (ValueError, RecursionError) as error:
            broken.append((number, str(error)))
            continue
        if request is None:
            failed += 1
            continue
        # Some tools log a streamed response several times, as its output grows.
        first = by_id.setdefault(request.id or number, request)
        if request.reported and request.reported.output > (first.reported or Usage()).output:
            by_id[request.id or number] = replace(first, reported=request.reported)
    repeats = len(records) - len(broken) - failed - len(by_id)
    log = Log(list(by_id.values()), broken, repeats, failed, unit)
    if not log.requests:
        why = f"; {unit} {broken[0][0]}: {broken[0][1]}" if broken else ""
        raise ValueError(f"the log has no usable requests{why}")
    if log.has_times:
        log.requests.sort(key=lambda request: request.time or 0)
    return log


def _records(text: str) -> tuple[str, list[tuple[int, Any]]]:
    """One JSON value, or else one to a line."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip()[:1] == "[" and error.msg != "Extra data":
            raise ValueError(f"the array is broken at line {error.lineno}: {error.msg}") from error
    except (RecursionError, ValueError):
        pass  # reading it by lines will say where
    else:
        return "item", list(enumerate(whole if isinstance(whole, list) else [whole], start=1))
    return "line", numbered_lines(text)


def _logged(number: int, record: Any, texts: dict[str, str]) -> Logged | None:
    if not isinstance(record, dict):
        raise ValueError("expected a JSON object")
    response = fields.field(record, "response", dict, default={})
    if response.get("error"):
        return None
    body = fields.field(record, "request", dict, default=record)
    batched = body.get("params", body.get("body")) if "custom_id" in body else None
    body = batched if isinstance(batched, dict) else body
    if "messages" not in body:
        raise ValueError("it has no messages: only Messages and Chat Completions requests are read")
    rules = rules_for(fields.field(body, "model", str))
    api = anthropic if rules.provider == "anthropic" else openai
    prompt = api.parse(body, rules)
    rates_for(prompt.model, 0, batch=batched is not None)  # raises if it cannot be priced
    # A log repeats itself a great deal, so equal texts are made one object.
    blocks = [each._replace(text=texts.setdefault(each.text, each.text)) for each in prompt.blocks]

    usage = fields.field(response, "usage", dict, at="response", default=None)
    local: Json = fields.field(response, "local", dict, at="response", default={})
    return Logged(
        number,
        replace(prompt, blocks=blocks),
        _seconds(record.get("timestamp")),
        None if usage is None else api.read_usage(usage, prompt),
        batch=batched is not None,
        owner=fields.field(local, "cache", str, default=""),
        wait=_seconds(local.get("seconds_to_first_token")),
        id=fields.field(response, "id", str, at="response", default=""),
    )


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
