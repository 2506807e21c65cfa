"""Checking JSON with Pydantic, with errors that name the place as the APIs do."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from minitransformer.providers.raw import Json

_KINDS = {
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}


class Wire(BaseModel):
    """Some fields of an object, checked. The others are kept as they came, in `rest`."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    @property
    def rest(self) -> Json:
        return self.__pydantic_extra__ or {}


Checked = TypeVar("Checked", bound=BaseModel)


def validated(kind: type[Checked], value: Any, at: str = "") -> Checked:
    """Raises ValueError. `at` is the value's own path, if it is a part of something larger."""
    try:
        return kind.model_validate(value)
    except ValidationError as failure:
        errors = [(_path(value, error, at), error) for error in failure.errors()]
    # A value gets an error for each type that it might be. The deepest is for the one it meant.
    path = max((path for path, _ in errors if path.startswith(errors[0][0])), key=len)
    problems = [error for place, error in errors if place == path]
    raise ValueError(f"{path or 'the body'}: {_problem(problems)}")


def _path(value: Any, error: Any, path: str) -> str:
    """Pydantic's location also has the names of types. Only what is in the value is kept."""
    for number, key in enumerate(error["loc"], start=1):
        is_missing = error["type"] == "missing" and number == len(error["loc"])
        if isinstance(value, list) and isinstance(key, int):
            value, path = value[key], f"{path}[{key}]"
        elif isinstance(value, dict) and (key in value or is_missing):
            value, path = value.get(key), f"{path}.{key}" if path else key
    return path


def _problem(errors: list[Any]) -> str:
    if all(error["type"] in _KINDS for error in errors):
        return "must be " + " or ".join(dict.fromkeys(_KINDS[error["type"]] for error in errors))
    error = next(error for error in errors if error["type"] not in _KINDS)
    if error["type"] == "literal_error":
        return "must be one of " + ", ".join(re.findall(r"'(.*?)'", error["ctx"]["expected"]))
    plainer = {"missing": "required", "too_short": "must not be empty"}
    return plainer.get(error["type"], error["msg"].removeprefix("Value error, "))
