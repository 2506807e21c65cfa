"""Paying for compilation early, in parallel, and only once."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from minitransformer.engine.batch import Batch
from minitransformer.engine.sampling import Sampler
from minitransformer.engine.scheduler import Job
from minitransformer.model.cache import KVCache
from minitransformer.model.inference import forward_in_place
from minitransformer.model.transformer import Transformer
from minitransformer.model.tuning import tuning

MOST_BYTES_ON_DISK = 2**30
_GREEDY = Sampler(temperature=0, top_k=None, top_p=1, seed=0)


def compile_steps(model: Transformer, cache: KVCache) -> KVCache:
    """Compile what requests run: each chunk size, decode, sampling. Consumes the cache."""
    chunks = [np.zeros(size, np.int32) for size in tuning().chunk_sizes]
    programs = [forward_in_place.lower(model, chunk, 0, cache) for chunk in chunks]
    with ThreadPoolExecutor(os.cpu_count()) as threads:  # one program keeps few cores busy
        list(threads.map(lambda program: program.compile(), programs))
    for chunk in chunks:
        logits, cache = forward_in_place(model, chunk, 0, cache)  # a count of 0 appends nothing
    logits, cache = forward_in_place(model, _GREEDY(logits), 0, cache)
    _GREEDY(logits)
    return jax.block_until_ready(cache)


def compile_batches(model: Transformer, cache: KVCache, batch_cache: KVCache) -> None:
    """Compile what `generate_many` adds to that. Consumes `batch_cache`."""
    for rows in tuning().batch_sizes:
        batch = Batch(model, batch_cache, rows)
        batch.add(Job(0, [0]), cache)
        _GREEDY(batch.step({})[0])
        batch_cache = batch.cache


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
