"""The format of a store on disk: how its files are named, written and checked.

A prefix is cut into chunks, and each is one safetensors file. A chunk's name is a hash of its
tokens and of the name before it. It lies in a folder named for the chunk before:

    minitransformer-kv-1/<hash of the model and namespace>/<first chunk>.safetensors
                        /<first chunk>/<second chunk>.safetensors

So a prompt finds its files with no index that could be lost or locked, and several processes can
share a folder. A file is written under another name and then renamed, so it is whole or absent.
Its time of modification is its time of last use. If it is to expire, a small file beside it,
`<chunk>.lifetime`, says how long after that.

A hybrid model's saved states are in files of the same kind, in folders of their own.
"""

import json
import math
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from minitransformer.store.index import Scope

FORMAT_VERSION, CHUNK = 1, 256
FOLDER = f"minitransformer-kv-{FORMAT_VERSION}"
OURS = re.compile(r"[0-9a-f]{64}/[0-9a-f]{64}\.(safetensors|lifetime|\w+\.partial)")
_ID_BYTES, _HEADER_BYTES = 4, 512  # what a file has besides KV: for each token, and at most in all
_DAMAGE = (OSError, SafetensorError, ValueError, TypeError)


def chain(root: Path, tokens: Sequence[int], scope: Scope) -> Iterator[tuple[int, list[int], Path]]:
    """Each chunk of a prompt: where it starts, its tokens, and its file."""
    name = sha256(ascii(scope).encode()).hexdigest()
    for start in range(0, len(tokens), CHUNK):
        own = list(tokens[start : start + CHUNK])
        yield start, own, (path := path_of(root / name, own))
        name = path.stem


def state_path(chunk_folder: Path, tokens: list[int]) -> Path:
    """Of the state after these first tokens of a chunk. Its file is like a chunk's."""
    name = sha256(f"states {chunk_folder.name}".encode()).hexdigest()
    return path_of(chunk_folder.with_name(name), tokens)


def path_of(folder: Path, tokens: list[int]) -> Path:
    return folder / f"{sha256(f'{folder.name} {tokens}'.encode()).hexdigest()}.safetensors"


def most_bytes(num_tokens: int, token_bytes: int) -> int:
    return num_tokens * (token_bytes + _ID_BYTES) + _HEADER_BYTES


def encoded(path: Path, tokens: list[int], kv: np.ndarray) -> bytes:
    return save({"tokens": np.array(tokens, np.int32), "kv": kv}, _seal(path, tokens, kv))


def read_tokens(path: Path) -> list[int] | None:
    """None if the file is damaged or gone."""
    with suppress(*_DAMAGE), safe_open(path, "numpy") as file:
        if path_of(path.parent, tokens := file.get_tensor("tokens").tolist()) == path:
            return tokens
    return None


def read_kv(path: Path) -> np.ndarray | None:
    """Its bytes as they were saved, or None if the file is damaged or gone."""
    with suppress(*_DAMAGE), safe_open(path, "numpy") as file:
        kv = file.get_tensor("kv")
        if file.metadata() == _seal(path, file.get_tensor("tokens").tolist(), kv):
            return kv
    return None


def write_lifetime(path: Path, seconds: float) -> None:
    if seconds == math.inf:
        path.with_suffix(".lifetime").unlink(missing_ok=True)
    else:
        content = json.dumps({"version": FORMAT_VERSION, "seconds": seconds})
        write_privately(path.with_suffix(".lifetime"), content.encode())


def read_lifetime(path: Path) -> float:
    """One that cannot be understood counts as over, since it was meant to end some time."""
    try:
        saved = json.loads(path.with_suffix(".lifetime").read_bytes())
        return float(saved["seconds"]) if saved["version"] == FORMAT_VERSION else -math.inf
    except FileNotFoundError:
        return math.inf
    except (OSError, ValueError, TypeError, KeyError):
        return -math.inf


def remove(path: Path) -> int:
    """Returns the bytes freed."""
    freed = 0
    with suppress(OSError):
        size = path.lstat().st_size
        path.unlink()
        freed = size
        path.with_suffix(".lifetime").unlink(missing_ok=True)
        path.parent.rmdir()  # which does nothing unless it is now empty
    return freed


def write_privately(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    handle, draft = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _seal(path: Path, tokens: list[int], kv: np.ndarray) -> dict[str, str]:
    """It no longer fits if the file is altered, or is moved into another's place."""
    place = f"{path.parent.name} {path.name} {tokens} {kv.shape} {kv.dtype}".encode()
    return {"version": str(FORMAT_VERSION), "crc32": str(zlib.crc32(kv.data, zlib.crc32(place)))}
