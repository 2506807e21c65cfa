"""Where two JSON values differ."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from minitransformer.providers.prompt import Block
from minitransformer.providers.raw import Json
from minitransformer.store.index import shared_length

_BEFORE, _AFTER = 24, 40  # characters shown around a difference


class Change(NamedTuple):
    path: str
    before: Any  # None if it is added
    after: Any  # None if it is taken out


@dataclass(frozen=True)
class Place:
    path: str
    offset: int | None = None
    was: str | None = None
    now: str | None = None


def changes(old: Any, new: Any, path: str = "") -> Iterator[Change]:
    """Each as deep as it goes. Keys in another order are a change to their object."""
    if old is new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and _keeps_order(old, new):
        for name in old | new:
            yield from changes(old.get(name), new.get(name), f"{path}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and _lines_up(old, new, path):
        for number, pair in enumerate(zip_longest(old, new)):
            yield from changes(*pair, f"{path}[{number}]")
    elif _as_text(old) != _as_text(new):
        yield Change(path, old, new)


def place_of(old: Block, new: Block) -> Place:
    """Within JSON, the path goes on down to the value that differs."""
    path, was, now = new.path, old.text, new.text
    if old.section != new.section and "tools" in (old.section, new.section):  # one more or fewer
        path, was, now = (old.path, was, "") if old.section == "tools" else (path, "", now)
    elif new.role == "assistant" != old.role:  # the end of a turn has gone
        path, now = old.path, ""
    elif old.kind == new.kind and new.kind not in ("text", "tool_result"):  # a result was reshaped
        first, second = json.loads(was), json.loads(now)
        if first.get("name") == second.get("name") and (
            found := next(changes(first, second, path), None)
        ):
            path, was, now = found.path, _as_text(found.before), _as_text(found.after)
    offset = shared_length(was, now)
    shown = slice(max(offset - _BEFORE, 0), offset + _AFTER)
    return Place(path, offset, was[shown], now[shown])


def tool_name(tool: Json) -> str:
    inner = tool.get("function")
    return str((inner if isinstance(inner, dict) else tool).get("name", tool.get("type")))


def tool_names(body: Json) -> list[str]:
    return [*map(tool_name, body.get("tools") or [])]


def _lines_up(old: list[Any], new: list[Any], path: str) -> bool:
    """If not, the lists are shown whole, since item by item everything would seem to differ."""
    if path == "tools":
        return [*map(tool_name, old)] == [*map(tool_name, new)]
    return path not in ("messages", "input") or abs(len(old) - len(new)) < 2


def _keeps_order(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return [name for name in old if name in new] == [name for name in new if name in old]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
