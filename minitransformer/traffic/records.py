"""Reading a file of records, with the line that each came from."""

import sys
from pathlib import Path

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


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank. `splitlines` would also split at characters that JSON allows."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
