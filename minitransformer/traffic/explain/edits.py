"""Changes to a request's own JSON, of which the fixes are made.

Each gives a new request, parsed afresh. So what is replayed is just what the user would send.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from minitransformer.providers import anthropic, openai
from minitransformer.providers.raw import Json
from minitransformer.traffic.explain.log import Request, prompt_in

MARKERS = anthropic.MARKER, openai.MARKER


def get(value: Any, path: str) -> Any:
    for key in _keys(path):
        value = value.get(key) if isinstance(value, dict) else value and value[key]
    return value


def put(value: Any, path: str, new: Any) -> Any:
    """A copy with `new` at that path. None takes a field out."""

    def at(value: Any, keys: list[Any]) -> Any:
        if not keys:
            return new
        copy = list(value) if isinstance(value, list) else dict(value or {})
        copy[keys[0]] = at(copy[keys[0]] if isinstance(copy, list) else copy.get(keys[0]), keys[1:])
        return copy if copy[keys[0]] is not None else {k: copy[k] for k in copy if k != keys[0]}

    return at(value, _keys(path))


def edited(request: Request, body: Json, model: str | None = None) -> Request:
    """The request is left as it was if the API would refuse the change."""
    envelope, model = request.envelope._replace(body=body), model or request.prompt.model
    if body is not request.body:
        with suppress(ValueError):
            prompt = prompt_in(envelope, request.format, model, request.line)
            return replace(request, envelope=envelope, prompt=prompt)
    return request


def with_values(request: Request, values: Mapping[str, Any]) -> Request:
    body = request.body
    for path, value in values.items():
        body = body if repr(get(body, path)) == repr(value) else put(body, path, value)
    return edited(request, body)


def turns_of(request: Request) -> list[Json]:
    return as_turns(request.body.get(request.format.turns))


def as_turns(turns: Any) -> list[Json]:
    return [{"role": "user", "content": turns}] if isinstance(turns, str) else turns or []


def with_only_turns(request: Request) -> Request:
    """The Responses API takes plain strings, which can have neither parts nor markers."""
    instructions = request.body.get("instructions")
    if not instructions and not isinstance(request.body.get("input"), str):
        return request
    opening = [{"role": "developer", "content": instructions}] if instructions else []
    return with_values(request, {"input": opening + turns_of(request), "instructions": None})


def unmarked(value: Any) -> Any:
    """A message or a part, without its own marker or those of its parts."""
    if not isinstance(value, dict):
        return value
    lists = {
        n: [*map(unmarked, value[n])]
        for n in ("content", "output")
        if isinstance(value.get(n), list)
    }
    return {name: value[name] for name in value if name not in MARKERS} | lists


@lru_cache
def _keys(path: str) -> list[Any]:
    return [int(key) if key.isdigit() else key for key in re.findall(r"[^.\[\]]+", path)]
