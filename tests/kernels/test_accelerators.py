"""What can be shown about accelerators without one: lowering, their sizes, and bfloat16."""

from functools import partial

import jax
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.kernels.paged import page_table, paged_attention
from minitransformer.kernels.tuning import ACCELERATOR
from minitransformer.model.cache import Step, run_step
from tests import oracle
from tests.helpers import (
    assert_close,
    assert_equals_cold,
    random_tokens,
    small_engine,
    small_model,
)


def paged_step(model, step, table, cache):
    size = ACCELERATOR.page_size
    read = partial(paged_attention, query_positions=step.positions, table=table, page_size=size)
    x, keys, values = run_step(model, step, cache.keys, cache.values, read)
    return model.unembed(x), keys, values


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steps_lower_for_accelerators_and_ask_for_full_precision(platform, family, dtype):
    model = small_model(family, dtype=dtype, context_length=4096)
    cache, rows = mt.KVCache.empty(model.config, 4096), np.zeros(8, np.int32)
    table = page_table([], 1, 8, 64, ACCELERATOR.page_size, ACCELERATOR.key_tile)
    for step, arguments, shape in [
        (partial(mt.prefill, tuning=ACCELERATOR), [np.zeros(2100, np.int32)], (258,)),
        (partial(mt.decode, tuning=ACCELERATOR), [np.int32(0)], (258,)),
        (paged_step, [Step(rows, rows, rows), table], (8, 258)),
    ]:
        exported = jax.export.export(jax.jit(step), platforms=[platform])(model, *arguments, cache)
        (logits, keys, *_), program = exported.out_avals, exported.mlir_module()
        assert (logits.shape, logits.dtype, keys.dtype.name) == (shape, np.float32, dtype)
        assert "custom_call" not in program  # nothing that needs a CPU library
        products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
        assert products
        assert all("[HIGHEST, HIGHEST]" in line for line in products)


def test_the_accelerators_sizes_give_the_same_answers():
    engine = small_engine(small_model(context_length=4096), tuning=ACCELERATOR)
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
