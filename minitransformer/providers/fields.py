"""Taking values from a JSON body, with errors that name the place."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

Json = dict[str, Any]
REQUIRED: Any = object()
_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


def path_of(name: str, at: str) -> str:
    """`at` is the parent's path, which is empty for the body itself."""
    return f"{at}.{name}" if at else name


def field(parent: Json, name: str, *types: type, at: str = "", default: Any = REQUIRED) -> Any:
    """`parent[name]`, of one of these types. A null is an absence."""
    value = parent.get(name)
    if type(value) in types:
        return value
    if value is None and default is not REQUIRED:
        return default
    expected = " or ".join(_NAMES[kind] for kind in types)
    problem = f"required: give {expected}" if value is None else f"must be {expected}"
    raise ValueError(f"{path_of(name, at)}: {problem}")


def choice(parent: Json, name: str, meanings: Mapping[str, Any], at: str, default: Any) -> Any:
    """What a string field means, if it is one of those allowed."""
    value = field(parent, name, str, at=at, default=default)
    if value not in meanings:
        raise ValueError(f"{path_of(name, at)}: must be one of {', '.join(meanings)}")
    return meanings[value]


def objects(parent: Json, name: str, at: str = "") -> Iterator[tuple[str, Json]]:
    """The items of an array that may be absent, each with its path."""
    prefix = path_of(name, at)
    for number, item in enumerate(field(parent, name, list, at=at, default=())):
        if type(item) is not dict:
            raise ValueError(f"{prefix}[{number}]: must be an object")
        yield f"{prefix}[{number}]", item


def as_text(item: Json, without: str = "") -> str:
    """An object as it goes into the prompt.

    Its own fields have a fixed order, since the API reads them by name. What they hold, such as a
    tool's schema, is the user's, and keeps its order: there, swapping two keys is a miss.
    """
    names = sorted(item, key=lambda name: (name not in ("type", "name"), name))
    kept = {name: item[name] for name in names if name != without and item[name] is not None}
    return json.dumps(kept, ensure_ascii=False)


def count(parent: Json, name: str, default: Any = 0) -> int:
    """A number of tokens."""
    value = field(parent, name, int, default=default)
    if not 0 <= value < 10**12:
        raise ValueError(f"{name}: must be a count of tokens, from 0 up")
    return value


def parse_object(line: str | bytes) -> Json:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg} (character {error.pos + 1})") from error
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, not {type(record).__name__}")
    return record
