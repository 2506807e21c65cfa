"""Changes to a request's own JSON, of which the fixes are made.

Each gives a new request, parsed afresh. So what is replayed is just what the user would send.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from minitransformer.providers import anthropic, openai
from minitransformer.providers.prompt import Block
from minitransformer.providers.raw import Json
from minitransformer.traffic.explain.log import Request, prompt_in

_TTLS = {seconds: name for name, seconds in (anthropic.LIFETIMES | openai.LIFETIMES).items()}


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
    envelope = request.envelope._replace(body=body)
    if body is not request.body:
        with suppress(ValueError):
            prompt = prompt_in(
                envelope, request.format, model or request.prompt.model, request.line
            )
            return replace(request, envelope=envelope, prompt=prompt)
    return request


def with_values(request: Request, values: Mapping[str, Any]) -> Request:
    body = request.body
    for path, value in values.items():
        body = body if get(body, path) is value else put(body, path, value)
    return edited(request, body)


def turns_of(request: Request) -> list[Json]:
    turns = request.body.get(request.format.turns) or []
    return [{"role": "user", "content": turns}] if isinstance(turns, str) else turns


def marked(request: Request, places: Iterable[int], *, and_none_after: bool = False) -> Request:
    """With a marker on each of these blocks, or on the nearest before it that can take one."""
    blocks, rules = request.prompt.blocks, request.prompt.rules
    ends = (range(min(place, len(blocks) - 1), -1, -1) for place in places)
    places = [
        at for end in ends if (at := next((n for n in end if _takes_one(request, n)), -1)) >= 0
    ]
    if rules.regime == "automatic" or not places:
        return request
    markers = markers_of(request)
    for at in places:  # a longer lifetime may not follow a shorter, so take the next marker's
        following = (block.marker for block in blocks[at:] if block.marker)
        markers[at] = next(following, min(markers.values(), default=rules.lifetimes[0]))
    automatic = None if and_none_after else request.prompt.automatic
    kept = [at for at in sorted(markers) if not and_none_after or at <= max(places)]
    kept = kept[-(anthropic.MOST_MARKERS - bool(automatic)) :]
    return with_markers(request, {at: markers[at] for at in kept}, automatic)


def with_lifetime(request: Request, lifetime: int) -> Request:
    markers = dict.fromkeys(markers_of(request), lifetime)
    return with_markers(request, markers, request.prompt.automatic and lifetime)


def markers_of(request: Request) -> dict[int, int]:
    """Those that are on blocks: the block's number, and the lifetime."""
    markers = {at: block.marker for at, block in enumerate(request.prompt.blocks) if block.marker}
    if markers and request.prompt.automatic and request.prompt.rules.regime == "anthropic":
        part = get(request.body, _part_path(request.prompt.blocks[max(markers)]))
        if not (isinstance(part, dict) and part.get(anthropic.MARKER)):
            del markers[max(markers)]  # the top-level one put it there
    return markers


def with_markers(request: Request, markers: Mapping[int, int], automatic: int | None) -> Request:
    """With just these markers on blocks, and this lifetime for the one that goes at the end."""
    if any(request.prompt.blocks[at].path == "instructions" for at in markers):  # a mere string
        first = {"role": "developer", "content": request.body["instructions"]}
        request = with_values(request, {"input": [first, *turns_of(request)], "instructions": None})
    if isinstance(request.body.get("input"), str) and markers:
        request = with_values(request, {"input": turns_of(request)})
    body, had, rules = request.body, markers_of(request), request.prompt.rules
    is_claude = rules.regime == "anthropic"
    name, kind = (
        (anthropic.MARKER, {"type": "ephemeral"})
        if is_claude
        else (openai.MARKER, {"mode": "explicit"})
    )

    def spelt(lifetime: int | None) -> Json | None:
        return (
            lifetime and kind | ({} if lifetime == rules.lifetimes[0] else {"ttl": _TTLS[lifetime]})
        ) or None

    for at in {*had, *markers}:
        if had.get(at) != markers.get(at):
            path = _part_path(block := request.prompt.blocks[at])
            if at in had and (message := re.match(r"messages\[\d+\]", path)):
                body = put(body, f"{message[0]}.{name}", None)  # where LiteLLM also takes one
            part = unmarked(get(body, path))
            if not isinstance(part, str):
                part = put(part, name, spelt(markers.get(at)))
            elif at in markers:  # a string cannot carry a marker, so it becomes a list of one part
                marker = spelt(markers[at])
                part = [{"type": request.format.text_type, "text": block.text, name: marker}]
            body = put(body, path, part)
    if automatic != request.prompt.automatic and is_claude:
        body = put(body, name, spelt(automatic))
    elif automatic != request.prompt.automatic:
        body = put(body, "prompt_cache_options.mode", None if automatic else "explicit")
        body = put(body, "prompt_cache_options.ttl", (spelt(automatic) or {}).get("ttl"))
    return edited(request, body)


def unmarked(value: Any) -> Any:
    """A message or a part, without its own marker or those of its parts."""
    if not isinstance(value, dict):
        return value
    value = {name: value[name] for name in value if name not in (anthropic.MARKER, openai.MARKER)}
    if isinstance(value.get("content"), list):
        value["content"] = list(map(unmarked, value["content"]))
    return value


def _takes_one(request: Request, at: int) -> bool:
    block = request.prompt.blocks[at]
    if request.prompt.rules.regime == "anthropic":
        is_deferred = block.kind == "tool" and block.section != "tools"
        return anthropic.can_be_marked(block) and not is_deferred
    return block.role != "assistant" and (block.kind == "text" or ".content[" in block.path)


def _part_path(block: Block) -> str:
    return block.path.removesuffix(".text")


def _keys(path: str) -> list[Any]:
    return [int(key) if key.isdigit() else key for key in re.findall(r"[^.\[\]]+", path)]
