"""Reading a file of records, with the line that each came from."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from minitransformer.providers.raw import Json, checked_object, parse_object

MAX_BYTES = 2**30


def read_text(path: str | Path) -> str:
    """The text of a UTF-8 file, or of standard input for "-"."""
    try:
        if path != "-" and Path(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is over the limit of 1 GiB: split it")
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError("the input is over the limit of 1 GiB: split it")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8") from error


def numbered_records(text: str) -> tuple[str, list[tuple[int, Callable[[], Json]]]]:
    """Of one JSON array, or of JSON Lines: what a record is called, and a way to read each.

    Reading one raises ValueError if it is broken, which need not stop the others from being read.
    """
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip()[:1] == "[" and error.msg != "Extra data":
            raise ValueError(f"the array is broken at line {error.lineno}: {error.msg}") from error
    except (RecursionError, ValueError):
        pass  # reading it by lines will say where
    else:
        items = whole if isinstance(whole, list) else [whole]
        return "item", [(n, partial(checked_object, item)) for n, item in enumerate(items, start=1)]
    # `splitlines` would also split at characters that JSON allows.
    lines = enumerate(text.split("\n"), start=1)
    return "line", [(n, partial(parse_object, line)) for n, line in lines if line.strip()]
