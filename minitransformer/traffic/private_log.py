"""The file that `serve --log`, `record` and `recording_client` append to."""

import os
import stat
import threading
from pathlib import Path

_OWNER_ONLY = 0o600
_one_at_a_time = threading.Lock()


def _renew_the_lock() -> None:
    """The thread that held it at a fork does not exist in the child, and would never let go."""
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_the_lock)


def check_private(path: str | Path) -> None:
    """Make the file now, so that a bad path fails at once and not at the first request."""
    try:
        append_line(path, "")
    except OSError as error:
        raise ValueError(f"cannot keep a private log in {path}: {error.strerror}") from error


def append_line(path: str | Path, line: str) -> None:
    """It holds prompts, so it is made private first. With an empty line, only that is done."""
    with (
        _one_at_a_time,
        open(path, "ab", opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY)) as file,
    ):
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
