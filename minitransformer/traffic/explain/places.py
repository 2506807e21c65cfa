"""Where two blocks differ, as a JSON path and an offset, with the text around it."""

import json
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from minitransformer.providers.prompt import Block
from minitransformer.store.comparing import shared_length

_BEFORE, _AFTER = 24, 40  # characters shown around a difference


@dataclass(frozen=True)
class Place:
    path: str
    offset: int | None = None
    was: str | None = None
    now: str | None = None


def place_of(old: Block, new: Block) -> Place:
    """Within JSON, the path goes on down to the value that differs."""
    path, was, now = new.path, old.text, new.text
    if old.section != new.section and "tools" in (old.section, new.section):  # one more or fewer
        path, was, now = (old.path, was, "") if old.section == "tools" else (path, "", now)
    elif old.kind == new.kind and new.kind not in ("text", "tool_result"):  # a result was reshaped
        first, second = json.loads(was), json.loads(now)
        if first.get("name") == second.get("name"):
            path, was, now = _inner_difference(path, first, second)
    offset = shared_length(was, now)
    shown = slice(max(offset - _BEFORE, 0), offset + _AFTER)
    return Place(path, offset, was[shown], now[shown])


def _inner_difference(path: str, old: Any, new: Any) -> tuple[str, str, str]:
    while True:
        if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
            parts = [(f".{name}", old[name], new[name]) for name in new]
        elif isinstance(old, list) and isinstance(new, list):
            parts = [(f"[{n}]", *pair) for n, pair in enumerate(zip_longest(old, new))]
        else:
            parts = []
        differing = next((part for part in parts if _spelt(part[1]) != _spelt(part[2])), None)
        if differing is None:
            return path, _spelt(old), _spelt(new)
        path, old, new = path + differing[0], differing[1], differing[2]


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
