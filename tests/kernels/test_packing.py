"""KV in bfloat16 and int8."""

import jax.numpy as jnp
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.kernels.packing import packed, unpacked
from minitransformer.model.attention import causal_attention
from tests.helpers import (
    SMALL_ACCELERATOR,
    assert_close,
    assert_equals_cold,
    assert_identical,
    first_is_quick,
    random_tokens,
    small_engine,
    small_model,
)

KV_DTYPES = pytest.mark.parametrize("kv_dtype", first_is_quick(["int8", "bfloat16"]))
TOKENS = random_tokens(100)


def test_int8_is_within_half_a_step_at_any_magnitude():
    vectors = np.random.default_rng(0).normal(size=(5, 64)) * [[0], [1e-20], [1], [300], [1e30]]
    back = unpacked(packed(jnp.asarray(vectors), jnp.int8), jnp.float32)
    assert (abs(back - vectors) <= abs(vectors).max(axis=1, keepdims=True) / 253.9).all()
    assert np.isnan(unpacked(packed(jnp.array([1, jnp.nan]), jnp.int8), jnp.float32)).all()


@pytest.mark.parametrize(("kv_dtype", "vector_bytes"), [("bfloat16", 32), ("int8", 20)])
def test_the_bytes_are_saved_in_the_cache_the_pages_and_the_budget(kv_dtype, vector_bytes):
    model, token_bytes = small_model(kv_dtype=kv_dtype), 2 * 2 * 2 * vector_bytes
    assert mt.KVCache.empty(model.config, 10).nbytes == 10 * token_bytes
    engine = small_engine(model, capacity=128, max_bytes=90 * token_bytes)
    engine.generate(TOKENS, 0)
    stats, layers = engine.store.stats(), engine.store.thread.core.store.pool.layers
    assert (stats.tokens, stats.bytes) == (90, 90 * token_bytes)
    assert stats.allocated_bytes == sum(buffer.nbytes for layer in layers for buffer in layer)


@pytest.mark.slow
@KV_DTYPES
def test_it_is_the_plain_pass_with_its_kv_rounded(kv_dtype):
    def rounded(vectors):
        if kv_dtype == "bfloat16":
            return vectors.astype(jnp.bfloat16).astype(jnp.float32)
        step = abs(vectors).max(axis=-1, keepdims=True) / 127
        return jnp.round(vectors / step) * step

    def attention(queries, keys, values, *positions):
        return causal_attention(queries, rounded(keys), rounded(values), *positions)

    model = small_model(kv_dtype=kv_dtype)
    empty, expected = mt.KVCache.empty(model.config, 32), model(TOKENS[:12], attention=attention)
    assert abs(expected - model(TOKENS[:12])).max() > 1e-3
    for own in (None, causal_attention):
        assert_close(
            mt.prefill(model, TOKENS[:12], empty, all_logits=True, attention=own)[0], expected
        )


@KV_DTYPES
@pytest.mark.parametrize(
    "tuning", first_is_quick([None, SMALL_ACCELERATOR]), ids=["default", "gpu"]
)
def test_a_hit_equals_a_cold_run(kv_dtype, tuning):
    model = small_model(kv_dtype=kv_dtype)
    engine = small_engine(model, capacity=128, tuning=tuning)
    engine.generate(TOKENS[:45], 0)
    cold, _ = mt.prefill(model, TOKENS, mt.KVCache.empty(model.config, 128), tuning=tuning)
    assert_identical(assert_equals_cold(engine, TOKENS, 45).logits, cold)


@pytest.mark.slow
def test_two_dtypes_never_share_entries(tmp_path):
    engines = [
        mt.Engine.load("tiny", kv_dtype=each, capacity=64, store=mt.PrefixStore(directory=tmp_path))
        for each in (None, "int8", "bfloat16", "float32")
    ]
    assert [engine.generate(TOKENS[:9], 0).cached_tokens for engine in engines] == [0, 0, 0, 8]
    with pytest.raises(ValueError, match="store"):
        mt.Engine.load("tiny", kv_dtype="int8", store=engines[0].store).generate("a", 1)
    with pytest.raises(ValueError, match="int8"):
        mt.prefill(engines[1].model, [1], mt.KVCache.empty(engines[0].model.config, 4))
    with pytest.raises(ValueError, match="must be 'float32', 'bfloat16' or 'int8'"):
        mt.load("tiny", kv_dtype="int4")
