"""A real model's KV in fewer bytes, and on disk: `python -m benchmarks.smaller_caches --help`."""

import os
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import typer

import minitransformer as mt
from minitransformer.bench.timing import Seconds, Timer
from minitransformer.bench.workloads import random_tokens
from minitransformer.cli.terminal import run_command

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)


@app.command()
def dtypes(model: str = mt.DEFAULT_MODEL, text: Path | None = None, tokens: int = 1000) -> None:
    """Each KV dtype's size, and its mean KL from float32 over a text's first tokens.

    The default text comes with Python: it is what `help("EXECUTION")` shows.
    """
    prose = topics["execmodel"] if text is None else text.read_text("utf-8-sig")
    ids = mt.load_tokenizer(model).encode(" ".join(prose.split()))[:tokens]
    models = {each: mt.load(model, kv_dtype=each) for each in ("float32", "bfloat16", "int8")}
    for name, each in models.items():
        cache = mt.KVCache.empty(each.config, len(ids))
        found = jax.nn.log_softmax(mt.prefill(each, ids, cache, all_logits=True)[0])
        if name == "float32":
            exact, most_bytes = found, cache.nbytes
        divergence = (jnp.exp(exact) * (exact - found)).sum(axis=-1).mean()
        print(f"{name}: {most_bytes / cache.nbytes:.2f} times smaller, mean KL {divergence:.1e}")


@app.command()
def disk(model: str = mt.DEFAULT_MODEL, tokens: int = 4000, under: Path = Path()) -> None:
    """A whole request that finds its prompt on disk, against a cold one with and without a disk."""
    loaded, tokenizer, seeds = mt.load(model), mt.load_tokenizer(model), count(1)

    def request(directory: str | None, is_hit: bool, from_the_drive: bool = False) -> Seconds:
        store = mt.PrefixStore(directory=directory)  # so nothing is in its memory
        engine = mt.Engine(loaded, tokenizer, store=store, capacity=tokens + 1)
        engine.generate([0], 1, use_cache=False)  # takes the pool
        if directory and from_the_drive:
            _drop_from_the_file_cache(Path(directory))
        started = time.perf_counter()
        reply = engine.generate(random_tokens(tokens, 0 if is_hit else next(seeds)), 1)
        store.stats()  # which waits until all is stored
        if (reply.cached_tokens == tokens - 1) != is_hit:
            raise ValueError(f"did not expect a hit of {reply.cached_tokens:,} tokens")
        return Seconds(time.perf_counter() - started)

    with tempfile.TemporaryDirectory(dir=under) as folder:
        first = mt.Engine(loaded, tokenizer, store=mt.PrefixStore(directory=folder))
        first.generate(random_tokens(tokens), 0)
        del first
        cases = {
            "cold": partial(request, None, False),
            "cold, and written to disk": partial(request, folder, False),
            "from the drive": partial(request, folder, True, from_the_drive=True),
            "from the system's file cache": partial(request, folder, True),
        }
        timings = Timer(rounds=5).compare(cases)
    for name, timing in timings.items():
        share = timing.median / timings["cold"].median
        spread = f"{1000 * timing.fastest:,.0f} to {1000 * timing.slowest:,.0f}"
        print(f"{name}: {1000 * timing.median:,.0f} ms ({spread}), {share:.3f} of cold")


def _drop_from_the_file_cache(folder: Path) -> None:
    """Linux keeps a copy of recent files in memory, which would flatter the drive."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    run_command(app, "python -m benchmarks.smaller_caches")
