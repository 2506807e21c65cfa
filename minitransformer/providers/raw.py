"""JSON as it was sent, for where the order of its keys counts."""

import json
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]


def parse_object(text: str | bytes) -> Json:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg} (character {error.pos + 1})") from error
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    return checked_object(record)


def checked_object(record: Any) -> Json:
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, not {type(record).__name__}")
    return record


def as_text(item: Json) -> str:
    """An object as it goes into the prompt.

    Its own fields have a fixed order, since the API reads them by name. What they hold, such as a
    tool's schema, is the user's, and keeps its order: there, swapping two keys is a miss.
    """
    names = sorted(item, key=lambda name: (name not in ("type", "name"), name))
    return json.dumps({n: item[n] for n in names if item[n] is not None}, ensure_ascii=False)


def objects_in(value: Any) -> Iterator[Json]:
    """Every object at any depth, outer ones first."""
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), dict):
            yield each
            waiting += reversed(each.values())
        elif isinstance(each, list):
            waiting += reversed(each)
