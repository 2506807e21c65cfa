"""Hybrid models with random weights: `python -m benchmarks.hybrids --help`. Needs PyTorch."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
import typer

import minitransformer as mt
from benchmarks.versus_transformers import Peer, same_model
from minitransformer.bench.environment import usable_cores
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import Hits, engine_case, random_tokens
from minitransformer.checkpoints.tiny import tiny_tokenizer
from minitransformer.cli.terminal import run_command

SHAPES: dict[str, dict[str, Any]] = {
    "LFM2-350M": {
        **{"model_type": "lfm2", "vocab_size": 65_536, "hidden_size": 1024},
        **{"intermediate_size": 6656, "num_hidden_layers": 16, "num_attention_heads": 16},
        **{"num_key_value_heads": 8, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    },
    "Qwen3.5-0.8B": {
        **{"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 1024},
        **{"intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8},
        **{"num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True},
    },
}
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.command()
def speed(shape: str, rounds: int = 3) -> None:
    """LFM2-350M or Qwen3.5-0.8B, taking turns with transformers, in float32."""
    torch.set_num_threads(usable_cores())
    engine, peer = _both(shape)
    engine.warm_up(batches=False)
    timer = Timer(rounds)

    def show(title: str, first: Callable[[], Any], second: Callable[[], Any]) -> None:
        one, other = (each.median for each in timer.compare({0: first, 1: second}).values())
        print(
            f"{title}: {1000 * one:,.0f} and {1000 * other:,.0f} ms, {one / other:.3f}", flush=True
        )

    print(f"largest difference in logits: {same_model(engine, peer).difference:.1e}")
    hits = Hits(engine, 4000)
    for new in (256, 1024):
        theirs = partial(peer.next_token, random_tokens(new), None)
        show(f"cold {new}, ours and theirs", engine_case(hits, 0, new), theirs)
    for cached in (200, 4000):
        step = partial(peer.decode, peer.prefilled(cached))
        show(f"decode at {cached}, ours and theirs", engine_case(hits, cached, 1), step)
    cold = partial(engine.generate, random_tokens(4032, seed=1), 1, use_cache=False)
    show("cold 4,032 and a hit of 4,000 + 32", cold, engine_case(hits, 4000, 32))

    def stored(length: int) -> None:
        engine.store.clear()
        engine.generate(random_tokens(length), 1)

    for length in (1000, 2200):
        unstored = partial(engine.generate, random_tokens(length), 1, use_cache=False)
        show(f"cold {length}, saving states and not", partial(stored, length), unstored)


@app.command()
def groups(shape: str, store_mb: int = 1024) -> None:
    """64 requests in 8 groups that take turns, with 1,500 shared tokens and 700 of their own.

    The model has that shape's KV and states, but narrow matrices, which hits do not depend on.
    """
    narrow = {"intermediate_size": 64, "vocab_size": 258}
    if shape == "Qwen3.5-0.8B":  # LFM2's states are as wide as the model
        narrow["hidden_size"] = 64
    engine, _ = _both(shape, store_mb, **narrow)
    prompts = [
        [*random_tokens(1500, seed=n % 8), n, *random_tokens(699, seed=8 + n)] for n in range(64)
    ]
    cached = [engine.generate(prompt, 4).cached_tokens for prompt in prompts]
    for start in range(0, 64, 8):
        print(f"requests {start + 1} to {start + 8} reuse {cached[start : start + 8]}")
    print(f"{sum(map(bool, cached))} of 64 hit, and {cached.count(1500)} reuse all 1,500")


def _both(shape: str, store_mb: int = 1024, **changes: int) -> tuple[mt.Engine, Peer]:
    """Our engine, on the weights of a transformers model."""
    if shape not in SHAPES:
        raise ValueError(f"the shape must be {' or '.join(SHAPES)}, not {shape!r}")
    config = transformers.AutoConfig.for_model(**SHAPES[shape] | changes)
    theirs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        model = mt.load(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.end_tokens = frozenset()
    store = mt.PrefixStore(store_mb * 2**20, ttl=None)
    return mt.Engine(model, tokenizer, store=store, capacity=8192), Peer(theirs)


if __name__ == "__main__":
    run_command(app, "python -m benchmarks.hybrids")
