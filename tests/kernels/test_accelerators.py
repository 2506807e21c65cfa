"""What can be shown about accelerators without one: lowering, their sizes, and bfloat16."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.kernels import products
from minitransformer.kernels.tuning import ACCELERATOR
from minitransformer.model.flat import FlatModel
from tests import oracle
from tests.helpers import (
    SMALL_ACCELERATOR,
    assert_close,
    assert_equals_cold,
    random_tokens,
    small_engine,
    small_model,
)
from tests.steps import padding_for

pytestmark = pytest.mark.slow
# bfloat16 keeps 8 bits. This allows 8 of its steps at the largest logits, which are near 2.
BFLOAT16_TOLERANCE = 8 * 2**-7


def paged_step(model, step, cache):
    flat, layers = FlatModel(model), cache.layers
    x, _ = flat.run(np.zeros(len(step.positions), np.int32), step, layers, ACCELERATOR, donate=True)
    return flat.logits(x, np.arange(8)), layers


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steps_lower_for_accelerators_and_ask_for_full_precision(platform, family, dtype):
    model = small_model(family, dtype=dtype, context_length=4096)
    cache = mt.KVCache.empty(model.config, 4096)
    for step, arguments, shape in [
        (partial(mt.prefill, tuning=ACCELERATOR), [np.zeros(2100, np.int32)], (258,)),
        (partial(mt.decode, tuning=ACCELERATOR), [np.int32(0)], (258,)),
        (paged_step, [padding_for(model, ACCELERATOR, count=64)], (8, 258)),
        (paged_step, [padding_for(model, ACCELERATOR, rows=8, num_keys=2000)], (8, 258)),
    ]:
        exported = jax.export.export(jax.jit(step), platforms=[platform])(model, *arguments, cache)
        (logits, keys, *_), program = exported.out_avals, exported.mlir_module()
        assert (logits.shape, logits.dtype, keys.dtype.name) == (shape, np.float32, dtype)
        assert "custom_call" not in program  # nothing that needs a CPU library
        dots = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
        assert dots
        assert all("[HIGHEST, HIGHEST]" in line for line in dots)


def test_the_accelerators_sizes_give_the_same_answers():
    engine = small_engine(small_model(context_length=4096), tuning=ACCELERATOR)
    tokens = random_tokens(2200)
    engine.warm(tokens[:2100])
    reply = assert_equals_cold(engine, tokens, 2100)
    assert_close(reply.logits, oracle.run(engine.model, tokens)[0][-1])


@pytest.mark.parametrize("capacity", [70, 512])
def test_a_dense_decode_across_spans_and_under_jit_equals_the_oracle(model, capacity):
    tokens, empty = random_tokens(68), mt.KVCache.empty(model.config, capacity)
    cache = replace(empty, values=jax.tree.map(lambda buffer: buffer * np.nan, empty.values))
    _, cache = mt.prefill(model, tokens[:62], cache, tuning=SMALL_ACCELERATOR)
    decode = partial(mt.decode, model, tuning=SMALL_ACCELERATOR)
    for token, expected in zip(tokens[62:], oracle.run(model, tokens)[0][62:], strict=True):
        logits, cache = (jax.jit(decode) if cache.length == 67 else decode)(token, cache)
        assert_close(logits, expected)


def test_a_decode_pads_its_context_and_not_its_buffer(monkeypatch):
    model, spans = small_model(), []

    def watched(model, tokens, step, *others):
        spans.append(step.attend.keywords["tiling"].span)
        return np.zeros((1, 64), np.float32), []

    monkeypatch.setattr(FlatModel, "run", watched)
    for length in (0, 63, 64, 500):
        cache = replace(mt.KVCache.empty(model.config, 1024), length=np.int32(length))
        mt.decode(model, 0, cache, tuning=SMALL_ACCELERATOR)
    assert spans == [64, 64, 128, 512]


@pytest.mark.parametrize(
    "name", ["project", "row_mean", "computed_once", "match_scores", "piece_scores", "weighted_sum"]
)
def test_each_plain_product_is_what_a_cpu_computes(name):
    shapes = {
        "project": [(3, 8), (5, 8)],
        "row_mean": [(17, 11)],
        "computed_once": [(3, 8)],
        "match_scores": [(2, 3, 1, 8), (2, 5, 8)],
        "piece_scores": [(2, 4, 1, 3, 8), (2, 4, 5, 8)],
        "weighted_sum": [(2, 3, 17, 5), (2, 5, 8)],
    }
    random, chosen = np.random.default_rng(0), getattr(products, name)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes[name]]
    assert_close(chosen(*arrays), chosen.__wrapped__(*arrays))


def test_adding_to_rows_in_a_fixed_order_is_what_a_cpu_computes():
    totals, parts = np.random.default_rng(0).standard_normal((2, 2, 4, 3, 8), np.float32)
    parts[:, 2] = np.nan  # padding, which names no real row
    arrays = jax.device_put((totals, np.array([1, 3, 4, 1]), parts))
    assert_close(products.add_to_rows(*arrays), products.add_to_rows.__wrapped__(*arrays))


def test_weights_activations_and_kv_each_have_a_dtype_of_their_own():
    tokens = random_tokens(40)
    model = small_model(dtype="bfloat16", activation_dtype="float32", kv_dtype="float32")
    expected = oracle.run(model, tokens)[0][-1]  # it has the same rounded weights
    assert_close(small_engine(model).generate(tokens, 1).logits, expected)
    model = mt.load("tiny", activation_dtype="bfloat16")
    logits, cache = mt.prefill(model, tokens, mt.KVCache.empty(model.config, 64))
    assert model.embed(np.array(tokens), np.arange(40)).dtype == "bfloat16"
    assert cache.keys[0].dtype == model.token_embedding.dtype == "float32"
    assert_close(logits, oracle.run(model, tokens)[0][-1], BFLOAT16_TOLERANCE)


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_bfloat16_halves_the_memory_and_stays_near_the_oracle(family):
    engine = small_engine(small_model(family, dtype="bfloat16"))
    tokens = random_tokens(600)
    engine.warm(tokens[:550])
    reply = engine.generate(tokens, 1)
    assert reply.cached_tokens == 550
    assert {weight.dtype.name for weight in jax.tree.leaves(engine.model)} == {"bfloat16"}
    assert engine.store.stats().bytes == 600 * small_model(family).config.kv_bytes_per_token // 2
    assert_close(reply.logits, oracle.run(engine.model, tokens)[0][-1], BFLOAT16_TOLERANCE)


def test_softmax_and_norms_are_float32_in_a_bfloat16_model():
    model = small_model(dtype="bfloat16")
    lowered = mt.forward.lower(
        model, np.zeros(16, np.int32), 16, mt.KVCache.empty(model.config, 64)
    )
    lines = lowered.as_text().splitlines()
    for operation in ("stablehlo.reduce", "stablehlo.sqrt", "stablehlo.cosine"):
        found = [line for line in lines if operation in line]
        assert found
        assert not any("bf16" in line for line in found)
