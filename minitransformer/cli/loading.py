"""The engine, as the commands start it."""

import os
from pathlib import Path
from typing import Any

import jax

from minitransformer.engine.engine import Engine
from minitransformer.engine.prefix_store import PrefixStore

MOST_BYTES_ON_DISK = 2**30


def load_engine(
    name: str,
    store_dir: Path | None = None,
    disk_mb: int | None = None,
    memory: dict[str, Any] | None = None,
    **options: Any,
) -> Engine:
    """`memory` has the store's other options, and `options` the engine's."""
    keep_compiled_code()
    disk_bytes = disk_mb and disk_mb * 2**20
    store = PrefixStore(directory=store_dir, disk_bytes=disk_bytes, **(memory or {}))
    return Engine.load(name, store=store, **options)


def keep_compiled_code() -> None:
    """Have JAX keep what it compiles on disk, unless the user has chosen a folder for that.

    It changes JAX for the whole process, so the commands call it and the library does not.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "minitransformer"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it will hold code that we run
    except OSError:
        return  # a read-only home only means compiling every time
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_compilation_cache_max_size", MOST_BYTES_ON_DISK)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
