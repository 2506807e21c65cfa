"""Small models and engines, and the comparisons that the tests share."""

import os
import platform
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import minitransformer as mt
from minitransformer.bench.plans import Plan
from minitransformer.course.notebook import Clock as Clock
from minitransformer.kernels.tuning import ACCELERATOR
from minitransformer.model.config import LayerKind
from minitransformer.model.kinds import ConvolutionKind, DeltaKind, GatedKind, Gemma4Kind

TOLERANCE = 1e-4
TOKEN_BYTES = mt.Config().kv_bytes_per_token
BIASES = {"qkv_bias": True, "output_bias": True, "mlp_bias": True}
FAMILIES = {
    "llama": {},
    "gpt2": {"family": "gpt2", "num_kv_heads": 4, "tied_embeddings": True, **BIASES},
    "gemma": {
        "family": "gemma",
        "qk_norm": True,
        "layer_kinds": (
            LayerKind(rope_base=100, window=37),
            LayerKind(rope_base=1e4, rope_speeds=(1,) * 4 + (0.25,) * 4, query_scale=0.8),
        ),
    },
}
ROPE = {"rope_base": 100.0}
DELTA = DeltaKind(kernel=4, key_heads=2, value_heads=4, key_width=12, value_width=10)
WINDOWED = {"head_width": 16, "num_kv_heads": 2, "mlp_width": 96, "window": 37, **ROPE}
FULL = {"head_width": 24, "num_kv_heads": 1, "mlp_width": 80, "values_from_keys": True, **ROPE}
NEWER_KINDS = {
    "lfm2": (ConvolutionKind(kernel=3), LayerKind(**ROPE), ConvolutionKind(kernel=3)),
    "qwen3_5": (DELTA, GatedKind(rope_width=8, **ROPE), DELTA),
    "gemma4": (Gemma4Kind(**WINDOWED), Gemma4Kind(**FULL), Gemma4Kind(**WINDOWED, reads=0)),
}
NEWER_FAMILIES = {
    name: {"family": name, "num_layers": 3, "qk_norm": True, "layer_kinds": kinds}
    | ({"layer_input_width": 6, "logit_cap": 3.0} if name == "gemma4" else {})
    for name, kinds in NEWER_KINDS.items()
}
# The accelerators' path, at sizes that a small model's context goes past.
SMALL_ACCELERATOR = replace(
    ACCELERATOR, page_size=8, key_tile=64, chunk_sizes=(128,), batch_sizes=(4,), spans=(64,)
)
SMALL_PLAN = Plan(
    shape="tiny",
    rounds=1,
    model_lengths=(16, 32, 64),
    attention_lengths=(16, 32),
    kv_head_counts=(1, 2),
    head_widths=(8, 16),
    width_sweep_length=16,
    prefixes=(20, 40),
    suffixes=(5, 9),
    contexts=(10, 30),
    cases=((0, 16), (30, 5), (30, 1)),
    queue=(3, 30, 5, 3),
    arrivals=4,
    loads=(1, 2),
    long_prompt=40,
    matrix_size=64,
    stream_bytes=2**16,
    capacity=64,
)


def first_is_quick(cases):
    """Each case compiles programs of its own, so all but the first wait for `make test-slow`."""
    first, *others = cases
    return [first, *(pytest.param(case, marks=pytest.mark.slow) for case in others)]


def small_model(family="llama", seed=0, **changes):
    """Norms and biases are random too: at their initial 1 and 0, leaving one out would not show."""
    config = mt.Config(**{"context_length": 1024, **(FAMILIES | NEWER_FAMILIES)[family], **changes})
    random = np.random.default_rng(seed)

    def draw(weight):
        numbers = random.standard_normal(weight.shape, np.float32)
        numbers = numbers / weight.shape[1] ** 0.5 if weight.ndim == 2 else 0.7 + 0.3 * numbers
        return jnp.asarray(numbers.astype(weight.dtype))

    return jax.tree.map(draw, nnx.eval_shape(lambda: mt.Transformer(config, rngs=nnx.Rngs(0))))


def small_engine(model=None, capacity=None, end_tokens=(), **store_options):
    tokenizer = mt.load_tokenizer("tiny")
    tokenizer.end_tokens = frozenset(end_tokens)
    store = mt.PrefixStore(**{"max_bytes": 2**21, **store_options})
    model = small_model() if model is None else model
    return mt.Engine(model, tokenizer, store=store, capacity=capacity)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def live_kv(cache):
    """[keys or values, layer, head, position, H] for the slots in use."""
    return np.array([cache.keys, cache.values])[..., : int(cache.length), :]


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_identical(actual, expected):
    """Bit for bit on an x86-64 CPU, where that has been shown. Elsewhere, to the tolerance."""
    exact = jax.default_backend() == "cpu" and platform.machine() in ("x86_64", "AMD64")
    assert_close(actual, expected, 0 if exact else TOLERANCE)


def assert_equals_cold(engine, prompt, cached_tokens, max_new_tokens=4, **options):
    """Run a request, check the size of its hit, and compare it with a run that uses no store."""
    reply = engine.generate(prompt, max_new_tokens, **options)
    cold = engine.generate(prompt, max_new_tokens, **options, use_cache=False)
    assert (reply.cached_tokens, cold.cached_tokens) == (cached_tokens, 0)
    assert_close(reply.logits, cold.logits)
    assert (reply.tokens, reply.text) == (cold.tokens, cold.text)
    return reply


def python(*arguments, stdin=b"", timeout=None, **environment):
    if jax.default_backend() == "tpu":  # it admits one process, which is this one
        environment["JAX_PLATFORMS"] = "cpu"
    result = subprocess.run(
        [sys.executable, *arguments],
        input=stdin,
        timeout=timeout,
        capture_output=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "COLUMNS": "100", "PYTHONUTF8": "1"} | environment,
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def run(*arguments, **options):
    return python("-m", "minitransformer", *arguments, **options)
