"""What can be shown about accelerators without one: lowering, their sizes, bfloat16, sharding."""

from pathlib import Path

import jax
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.model import tuning
from minitransformer.model.batch import decode_batch
from tests import oracle
from tests.helpers import (
    assert_close,
    assert_equals_cold,
    python,
    random_tokens,
    small_engine,
    small_model,
)


@pytest.fixture
def accelerator_sizes(monkeypatch):
    """Tests that use this have a context_length of their own, so they share no compiled code."""
    monkeypatch.setattr(tuning, "CPU", tuning.ACCELERATOR)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steps_lower_for_accelerators(accelerator_sizes, platform, family, dtype):
    model = small_model(family, dtype=dtype, context_length=4001)
    cache, rows = mt.KVCache.empty(model.config, 4096), np.zeros(4, np.int32)
    for step, arguments, shape in [
        (mt.prefill, [np.zeros(2100, np.int32)], (258,)),
        (mt.decode, [np.int32(0)], (258,)),
        (decode_batch, [rows, rows, np.ones((4, 4096), bool)], (4, 258)),
    ]:
        exported = jax.export.export(jax.jit(step), platforms=[platform])(model, *arguments, cache)
        logits, keys, *_ = exported.out_avals
        assert exported.platforms == (platform,)
        assert (logits.shape, logits.dtype, keys.dtype.name) == (shape, np.float32, dtype)
        assert "custom_call" not in exported.mlir_module()  # nothing that needs a CPU library


def test_the_accelerators_sizes_give_the_same_answers(accelerator_sizes):
    engine = small_engine(small_model(context_length=4002))
    tokens = random_tokens(2200)
    engine.warm(tokens[:2100])
    reply = assert_equals_cold(engine, tokens, 2100)
    assert_close(reply.logits, oracle.run(engine.model, tokens)[0][-1])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bfloat16_halves_the_memory_and_stays_near_the_oracle(family):
    engine = small_engine(small_model(family, dtype="bfloat16"))
    tokens = random_tokens(600)
    engine.warm(tokens[:550])
    reply = engine.generate(tokens, 1)
    assert reply.cached_tokens == 550
    assert {weight.dtype.name for weight in jax.tree.leaves(engine.model)} == {"bfloat16"}
    assert engine.store.stats().bytes == 600 * small_model(family).config.kv_bytes_per_token // 2
    # bfloat16 keeps 8 bits. This allows 8 of its steps at the largest logits, which are near 2.
    assert_close(reply.logits, oracle.run(engine.model, tokens)[0][-1], 8 * 2**-7)


def test_softmax_and_norms_are_float32_in_a_bfloat16_model():
    model = small_model(dtype="bfloat16")
    lowered = mt.forward.lower(
        model, np.zeros(16, np.int32), 16, mt.KVCache.empty(model.config, 64)
    )
    lines = lowered.as_text().splitlines()
    for operation in ("stablehlo.reduce", "stablehlo.rsqrt", "stablehlo.cosine"):
        found = [line for line in lines if operation in line]
        assert found
        assert not any("bf16" in line for line in found)


def test_sharded_on_four_virtual_devices():
    """JAX fixes its devices at start-up, so those tests get a process of their own."""
    file = str(Path(__file__).with_name("four_devices.py"))
    code, *output = python("-m", "pytest", file, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert code == 0, output
