"""Format version 1, written out by hand. Every later release must still read this."""

import zlib
from hashlib import sha256

import numpy as np
from safetensors.numpy import save_file

from minitransformer.store.disk import Disk


def test_version_1_opens(tmp_path):
    kv, tokens = np.arange(24, dtype=np.uint8).reshape(2, 1, 1, 3, 4), np.int32([5, 6, 7])
    folder = sha256(b"('weights', 'namespace')").hexdigest()
    name = sha256(f"{folder} [5, 6, 7]".encode()).hexdigest() + ".safetensors"
    sealed = f"{folder} {name} [5, 6, 7] (2, 1, 1, 3, 4) uint8".encode() + kv.tobytes()
    (path := tmp_path / "minitransformer-kv-1" / folder / name).parent.mkdir(parents=True)
    save_file(
        {"tokens": tokens, "kv": kv}, path, {"version": "1", "crc32": str(zlib.crc32(sealed))}
    )

    disk = Disk(tmp_path, max_bytes=None, ttl=None)
    (chunk,) = disk.find([5, 6, 9], ("weights", "namespace"))
    assert chunk.shared == 2
    assert (disk.read(chunk) == kv).all()
