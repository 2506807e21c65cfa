"""KV in files, which outlive the process: finding them, saving them, and dropping the oldest.

There are no pages here, only NumPy's arrays. If anything is wrong with a file, it is a miss.
"""

import errno
import glob
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minitransformer.store import chunk_files as files
from minitransformer.store.chunk_files import CHUNK
from minitransformer.store.expiry import Expiry
from minitransformer.store.index import Scope, shared_length
from minitransformer.store.siblings import Siblings

DEFAULT_BYTES = 2**33
WRITERS = 4  # threads. Most of a write is copying, which several cores can share
MOST_FOLDERS_KNOWN = 4096

# Gives the KV of the tokens from one position up to another, as bytes.
ReadKV = Callable[[int, int], np.ndarray]


class Chunk(NamedTuple):
    start: int
    shared: int  # so many of its tokens are the prompt's
    path: Path


class Disk:
    def __init__(self, directory: str | Path, max_bytes: int | None, ttl: float | None) -> None:
        self.ttl = ttl or math.inf
        self._expiry = Expiry(self.ttl)
        self.bytes = self._uncounted = 0  # all the files'; what we have added since counting them
        self._siblings = lru_cache(MOST_FOLDERS_KNOWN)(Siblings)
        try:
            self.folder = Path(directory).expanduser().absolute() / files.FOLDER
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.chmod(0o700)  # it holds prompts
        except (OSError, RuntimeError) as error:
            raise ValueError(f"cannot keep a private store in {directory}: {error}") from error
        # The folder remembers its budget, so that a run which names none does not change it.
        self.max_bytes = max_bytes or DEFAULT_BYTES
        with suppress(OSError, ValueError):
            if max_bytes is None:
                self.max_bytes = max(int((self.folder / "max_bytes").read_text()), 1)
            else:
                self._write_budget()
        self._tidy()

    def find(self, tokens: Sequence[int], scope: Scope) -> Iterator[Chunk]:
        """The chunks of the longest stored prefix. It may end anywhere within the last."""
        for start, own, path in files.chain(self.folder, tokens, scope):
            if self._expiry.is_live(path):
                yield Chunk(start, len(own), path)
                continue
            nearest = self._siblings(path.parent).around(own, self._expiry.is_live)
            chunks = [Chunk(start, shared_length(own, held), at) for held, at in nearest]
            if chunks and max(chunks).shared:
                yield max(chunks)
            return

    def read(self, chunk: Chunk) -> np.ndarray | None:
        if (kv := files.read_kv(chunk.path)) is None:
            self._remove(chunk.path)  # so that it will be written again
        return kv

    def save(
        self,
        tokens: Sequence[int],
        scope: Scope,
        read_kv: ReadKV,
        token_bytes: int,
        lifetime: float | None = None,
    ) -> None:
        """Write whichever of this prefix's chunks are missing, as far as the budget allows.

        A prefix with a `lifetime` of its own ends in a file that has no further tokens. So its use
        keeps no other prompt's ending on the disk.
        """
        room, paths, missing = self.max_bytes, [], []
        for start, own, path in files.chain(self.folder, tokens, scope):
            if (room := room - files.most_bytes(len(own), token_bytes)) >= 0:
                paths.append(path if lifetime else self._file_with(own, path))
                missing += [] if self._expiry.is_live(paths[-1]) else [(start, own, path)]
        if missing and self._write(missing, read_kv, lifetime):  # the disk is full
            needed = sum(files.most_bytes(len(own), token_bytes) for _, own, _ in missing)
            self._tidy(free=needed, spare=paths)
            self._write(
                [each for each in missing if not self._expiry.is_live(each[2])], read_kv, lifetime
            )
        self._renew(paths, lifetime)
        # Other processes may be writing too, so count now and then even if there seems to be room.
        if self.bytes > self.max_bytes or self._uncounted > self.max_bytes / 16:
            self._tidy(spare=paths)

    def find_states(self, tokens: Sequence[int], scope: Scope, longer_than: int) -> Iterator[Chunk]:
        """The states that were saved along these tokens, the latest first."""
        for start, own, path in reversed([*files.chain(self.folder, tokens, scope)]):
            if files.state_path(path.parent, own).parent.exists():
                for count in range(len(own), max(longer_than - start, 0), -1):
                    if self._expiry.is_live(state := files.state_path(path.parent, own[:count])):
                        yield Chunk(start, count, state)

    def save_state(
        self,
        tokens: Sequence[int],
        scope: Scope,
        read: Callable[[], np.ndarray] | None,
        lifetime: float | None = None,
    ) -> None:
        """The state after these tokens. With no way to `read` it, one that is there is renewed."""
        *_, (start, own, chunk) = files.chain(self.folder, tokens, scope)
        path = files.state_path(chunk.parent, own)
        if read is not None and not self._expiry.is_live(path):
            self._write([(start, own, path)], lambda *_: read(), lifetime, replaces=False)
        if self._expiry.is_live(path):
            self._renew([path], lifetime)
        if self.bytes > self.max_bytes:
            self._tidy()

    def note_a_read(self, paths: Sequence[Path]) -> None:
        """It may have used only the start of a file, so it renews none with its own lifetime."""
        self._renew([path for path in paths if self._has_the_usual_lifetime(path)])

    def use_clock(self, clock: Callable[[], float]) -> None:
        """Expire files by a server's clock from now on, which may run faster than real time."""
        self._expiry = Expiry(self.ttl, clock)
        self._tidy()

    def expire(self) -> None:
        """Delete the files whose time has come."""
        for path in self._expiry.take_expired():
            self._remove(path)

    def clear(self) -> None:
        self._tidy(free=math.inf)
        if left := [path for _, _, path in self._files() if path.suffix == ".safetensors"]:
            raise OSError(
                f"could not delete {len(left):,} of the store's files in {self.folder}. "
                f"They take {self.bytes:,} bytes, and their prompts are still hits"
            )

    def _renew(self, paths: Sequence[Path], lifetime: float | None = None) -> None:
        """A prefix's files, in order. Its tail is made older than its head, so as to go first."""
        now = time.time_ns()
        for number, path in enumerate(paths):
            with suppress(OSError):
                os.utime(path, ns=(now, now - 1000 * number))
                old, new = files.read_lifetime(path), min(lifetime or math.inf, self.ttl)
                if lifetime and new < old < math.inf:  # another prompt may rely on the longer
                    new = old
                self._expiry.expect(path, new)
                if new != old:
                    with self._siblings(path.parent).changing():
                        files.write_lifetime(path, new)

    def _has_the_usual_lifetime(self, path: Path) -> bool:
        return files.read_lifetime(path) in (math.inf, self.ttl)

    def _file_with(self, tokens: list[int], own_path: Path) -> Path:
        """A file that already has these tokens and more after them, or else their own."""
        if len(tokens) < CHUNK:
            for held, path in self._siblings(own_path.parent).around(tokens, self._expiry.is_live):
                if held[: len(tokens)] == tokens:
                    return path
        return own_path

    def _write(
        self,
        chunks: list[tuple[int, list[int], Path]],
        read_kv: ReadKV,
        lifetime: float | None,
        replaces: bool = True,
    ) -> bool:
        """Returns whether the disk was full. A chunk `replaces` one that is a prefix of it."""
        is_full = False

        def write(start: int, tokens: list[int], path: Path) -> int:
            content = files.encoded(path, tokens, read_kv(start, start + len(tokens)))
            # Each chunk is in a folder of its own, so no two threads meet.
            nearest = (siblings := self._siblings(path.parent)).around(tokens, self._expiry.is_live)
            with siblings.changing():
                freed = files.remove(path)  # it may have expired
                path.parent.mkdir(mode=0o700, exist_ok=True)
                # First, so that a failure cannot leave the chunk without it.
                files.write_lifetime(path, min(lifetime or math.inf, self.ttl))
                files.write_privately(path, content)
                siblings.add(tokens, path)
                for held, other in nearest if replaces else ():
                    is_replaced = len(held) < len(tokens) and held == tokens[: len(held)]
                    if is_replaced and self._has_the_usual_lifetime(other):
                        freed += files.remove(other)
            return len(content) - freed

        # Python starts no threads once it has begun to exit.
        with suppress(OSError, RuntimeError), ThreadPoolExecutor(WRITERS) as threads:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # a user may delete it
            if not (self.folder / "max_bytes").exists() and self.max_bytes != DEFAULT_BYTES:
                with suppress(OSError):
                    self._write_budget()
            for outcome in [threads.submit(write, *chunk) for chunk in chunks]:
                try:
                    self.bytes += outcome.result()
                    self._uncounted += outcome.result()
                except OSError as error:
                    is_full |= error.errno in (errno.ENOSPC, errno.EDQUOT)
        return is_full

    def _tidy(self, free: float = 0, spare: Sequence[Path] = ()) -> None:
        """Count every process's files afresh. Drop what has expired, and then the least recent.

        That goes on until the budget is kept, and `free` bytes have been freed.
        """
        found, spared = sorted(self._files()), set(spare)
        self.bytes, self._uncounted = sum(size for _, size, _ in found), 0
        most = min(self.max_bytes, self.bytes - free)
        if self.bytes > most:  # go some way further, so that not every write has to count again
            most = min(most, min(self.bytes, self.max_bytes) * 15 // 16)
        for _, _, path in found:
            if (self.bytes > most and path not in spared) or not self._expiry.is_live(path):
                self._remove(path)
            else:
                self._expiry.watch(path)

    def _files(self) -> Iterator[tuple[float, int, Path]]:
        """Only those that a store wrote, each with its last use and its size."""
        for name in glob.glob("*/*", root_dir=self.folder):  # `Path.glob` fails if a folder goes
            path = self.folder / name
            is_ours = files.OURS.fullmatch(f"{path.parent.name}/{path.name}")
            # A lifetime goes with its chunk, if it still has one.
            is_part = path.suffix == ".lifetime" and path.with_suffix(".safetensors").exists()
            if is_ours and not is_part and not path.parent.is_symlink():
                with suppress(OSError):  # another process may be tidying too
                    status = path.lstat()
                    yield status.st_mtime, status.st_size, path

    def _remove(self, path: Path) -> None:
        with self._siblings(path.parent).changing():
            self.bytes -= files.remove(path)

    def _write_budget(self) -> None:
        files.write_privately(self.folder / "max_bytes", str(self.max_bytes).encode())
