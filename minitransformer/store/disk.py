"""KV in files, which outlive the process. There are no pages here, only NumPy's arrays.

A prefix is cut into chunks, and each is one safetensors file. A chunk's name is a hash of its
tokens and of the name before it. It lies in a folder named for the chunk before:

    minitransformer-kv-1/<hash of the model and namespace>/<first chunk>.safetensors
                        /<first chunk>/<second chunk>.safetensors

So a prompt finds its files with no index that could be lost or locked, and several processes can
share a folder. A file is written under another name and then renamed, so it is whole or absent.
Whatever goes wrong with one, the outcome is a miss.
"""

import glob
import os
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from minitransformer.store.comparing import shared_length
from minitransformer.store.index import Scope

FORMAT_VERSION, CHUNK, DEFAULT_BYTES = 1, 256, 2**33
FOLDER = f"minitransformer-kv-{FORMAT_VERSION}"
_ID_BYTES, _HEADER_BYTES = 4, 512  # what a file has besides KV: for each token, and at most in all
WRITERS = 4  # threads. Most of a write is copying, which several cores can share
ABANDONED_AFTER = 3600  # seconds, for a file whose writer never finished it
_OURS = re.compile(r"[0-9a-f]{64}/[0-9a-f]{64}\.(safetensors|\w+\.partial)")
_DAMAGE = (OSError, SafetensorError, ValueError, TypeError)

# Gives the KV of the tokens from one position up to another, as bytes.
Rows = Callable[[int, int], np.ndarray]


class Chunk(NamedTuple):
    start: int
    shared: int  # so many of its tokens are the prompt's
    path: Path


class Disk:
    """A file's time of modification is its time of last use."""

    def __init__(self, directory: str | Path, max_bytes: int | None, ttl: float | None) -> None:
        self.ttl = ttl
        self.bytes = self._uncounted = 0  # all the files'; what we have added since counting them
        self._tidied = 0.0
        self._tokens_in: dict[Path, list[int]] = {}  # a name fixes them, so they are read once
        try:
            self.folder = Path(directory).expanduser().absolute() / FOLDER
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.chmod(0o700)  # it holds prompts
        except (OSError, RuntimeError) as error:
            raise ValueError(f"cannot keep a private store in {directory}: {error}") from error
        self.max_bytes = _budget(self.folder / "max_bytes", max_bytes)
        self.tidy()

    def find(self, tokens: Sequence[int], scope: Scope) -> Iterator[Chunk]:
        """The chunks of the longest stored prefix. It may end anywhere within the last."""
        for start, own, path in self._chain(tokens, scope):
            if len(own) == CHUNK and self._is_live(path):
                yield Chunk(start, CHUNK, path)
                continue
            others = [Chunk(start, shared_length(own, held), at) for at, held in self._beside(path)]
            best_first = sorted((chunk for chunk in others if chunk.shared), reverse=True)
            yield from islice((chunk for chunk in best_first if self._is_live(chunk.path)), 1)
            return

    def read(self, chunk: Chunk) -> np.ndarray | None:
        """Its bytes as they were saved, or None if it is damaged or gone."""
        with suppress(*_DAMAGE), safe_open(chunk.path, "numpy") as file:
            kv = file.get_tensor("kv")
            if file.metadata() == _seal(chunk.path, file.get_tensor("tokens").tolist(), kv):
                return kv
        self.bytes -= _remove(chunk.path)  # so that it will be written again
        return None

    def renew(self, paths: Iterable[Path]) -> None:
        """A prefix's files, in order. Its tail is made older than its head, so as to go first."""
        now = time.time_ns()
        for number, path in enumerate(paths):
            with suppress(OSError):
                os.utime(path, ns=(now, now - 1000 * number))

    def save(self, tokens: Sequence[int], scope: Scope, rows: Rows, token_bytes: int) -> None:
        """Write whichever of this prefix's chunks are missing, as far as the budget allows."""
        room, chunks, paths = self.max_bytes, [], []
        for start, own, path in self._chain(tokens, scope):
            room -= len(own) * (token_bytes + _ID_BYTES) + _HEADER_BYTES
            if room >= 0:
                chunks.append((path, own, partial(rows, start, start + len(own))))
        # The disk may be full. And Python starts no threads once it has begun to exit.
        with suppress(OSError, RuntimeError), ThreadPoolExecutor(WRITERS) as threads:
            for path, added in threads.map(lambda chunk: self._keep(*chunk), chunks):
                paths.append(path)
                self.bytes, self._uncounted = self.bytes + added, self._uncounted + added
        self.renew(paths)
        if len(paths) < len(chunks):
            self._uncounted = self.max_bytes  # we do not know what was written
        is_stale = self.ttl is not None and time.time() > self._tidied + self.ttl
        # Other processes may be writing too, so count now and then even if there seems to be room.
        if self.bytes > self.max_bytes or self._uncounted > self.max_bytes / 16 or is_stale:
            self.tidy(spare=paths)

    def tidy(self, most_bytes: int | None = None, spare: Sequence[Path] = ()) -> None:
        """Count every process's files afresh. Drop what has expired, and then the least recent."""
        files, now, spared = sorted(self._files()), time.time(), set(spare)
        self.bytes, self._uncounted, self._tidied = sum(size for _, size, _ in files), 0, now
        if most_bytes is None:  # go some way under, so that not every write has to count again
            is_full = self.bytes > self.max_bytes
            most_bytes = self.max_bytes * 15 // 16 if is_full else self.max_bytes
        for used, size, path in files:
            lifetime = ABANDONED_AFTER if path.suffix == ".partial" else self.ttl
            is_wanted = self.bytes <= most_bytes or path in spared
            if not is_wanted or (lifetime and now - used > lifetime):
                _remove(path)
                self.bytes -= size
        known = self._tokens_in
        self._tokens_in = {path: known[path] for _, _, path in files if path in known}

    def _files(self) -> Iterator[tuple[float, int, Path]]:
        """Only those that a store wrote, each with its last use and its size."""
        for path in _listed(self.folder, "*/*"):
            if _OURS.fullmatch(f"{path.parent.name}/{path.name}") and not path.parent.is_symlink():
                with suppress(OSError):  # another process may be tidying too
                    status = path.lstat()
                    yield status.st_mtime, status.st_size, path

    def _chain(self, tokens: Sequence[int], scope: Scope) -> Iterator[tuple[int, list[int], Path]]:
        name = sha256(ascii(scope).encode()).hexdigest()
        for start in range(0, len(tokens), CHUNK):
            own = list(tokens[start : start + CHUNK])
            yield start, own, (path := _path(self.folder / name, own))
            name = path.stem

    def _beside(self, path: Path) -> Iterator[tuple[Path, list[int]]]:
        """Every chunk that follows the same prefix, with its tokens."""
        for other in _listed(path.parent, "*.safetensors"):
            if other not in self._tokens_in:
                with suppress(*_DAMAGE), safe_open(other, "numpy") as file:
                    held = file.get_tensor("tokens").tolist()
                    if _path(other.parent, held) == other:
                        self._tokens_in[other] = held
            if other in self._tokens_in:
                yield other, self._tokens_in[other]

    def _is_live(self, path: Path) -> bool:
        try:
            age = time.time() - path.stat().st_mtime
        except OSError:
            return False
        return self.ttl is None or age <= self.ttl

    def _keep(
        self, path: Path, tokens: list[int], rows: Callable[[], np.ndarray]
    ) -> tuple[Path, int]:
        """A file that has these tokens, and the bytes added. It replaces any shorter one."""
        if len(tokens) == CHUNK and self._is_live(path):
            return path, 0
        others = list(self._beside(path))
        for other, held in others:
            if held[: len(tokens)] == tokens and self._is_live(other):
                return other, 0
        kv = rows()
        content = save({"tokens": np.array(tokens, np.int32), "kv": kv}, _seal(path, tokens, kv))
        for folder in (self.folder, path.parent):  # a user may delete either at any time
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_privately(path, content)
        shorter = (at for at, held in others if at != path and tokens[: len(held)] == held)
        return path, len(content) - sum(map(_remove, shorter))


def write_privately(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    handle, draft = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _budget(file: Path, given: int | None) -> int:
    """The folder remembers it, so that a run which names none cannot shrink a larger store."""
    with suppress(OSError, ValueError):
        if given is None:
            return max(int(file.read_text()), 1)
        write_privately(file, str(given).encode())
    return given or DEFAULT_BYTES


def _listed(folder: Path, pattern: str) -> list[Path]:
    """`Path.glob` would raise if another process removed a folder meanwhile."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder)]


def _path(folder: Path, tokens: list[int]) -> Path:
    return folder / f"{sha256(f'{folder.name} {tokens}'.encode()).hexdigest()}.safetensors"


def _seal(path: Path, tokens: list[int], kv: np.ndarray) -> dict[str, str]:
    """It no longer fits if the file is altered, or is moved into another's place."""
    place = f"{path.parent.name} {path.name} {tokens} {kv.shape} {kv.dtype}".encode()
    return {"version": str(FORMAT_VERSION), "crc32": str(zlib.crc32(kv.data, zlib.crc32(place)))}


def _remove(path: Path) -> int:
    """Returns the bytes freed."""
    size = 0
    with suppress(OSError):
        size = path.lstat().st_size
        path.unlink()
        path.parent.rmdir()  # which does nothing unless it is now empty
    return size
