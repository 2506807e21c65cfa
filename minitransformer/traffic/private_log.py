"""The file that `serve --log` and `recording_client` append to."""

import os
import stat
from pathlib import Path

_OWNER_ONLY = 0o600


def check_private(path: str | Path) -> None:
    """Make the file now, so that a bad path fails at once and not at the first request."""
    try:
        append_line(path, "")
    except OSError as error:
        raise ValueError(f"cannot keep a private log in {path}: {error.strerror}") from error


def append_line(path: str | Path, line: str) -> None:
    """It holds prompts, so it is made private first. With an empty line, only that is done."""
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY)) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):  # and not a pipe or a terminal
            if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                os.chmod(path, _OWNER_ONLY)
            if line and status.st_size and _last_byte(path) != b"\n":
                file.write(b"\n")  # a full disk tore the last record; do not let it spoil this one
        if line:
            file.write(line.encode() + b"\n")


def _last_byte(path: str | Path) -> bytes:
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read()
