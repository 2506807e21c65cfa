"""A model with a windowed layer, and with scaled RoPE, on every path."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

import minitransformer as mt
from minitransformer.kernels import dense
from minitransformer.kernels.batched import batch_tables, plan_batch
from minitransformer.kernels.tuning import CPU, Tiling
from minitransformer.model.attention import causal_attention
from tests import oracle
from tests.helpers import (
    SMALL_ACCELERATOR,
    assert_close,
    assert_identical,
    first_is_quick,
    random_tokens,
    small_engine,
    small_model,
)

SMALL_CPU = replace(CPU, key_tile=64, chunk_sizes=(32, 128), batch_sizes=(4,))
TUNINGS = pytest.mark.parametrize(
    "tuning", first_is_quick([SMALL_CPU, SMALL_ACCELERATOR]), ids=["cpu", "gpu"]
)
TOKENS = random_tokens(300)


@pytest.fixture(scope="module")
def gemma():
    return small_model("gemma")


@TUNINGS
def test_plain_pass_prefill_and_decode_equal_the_oracle(gemma, tuning):
    expected = oracle.run(gemma, TOKENS)[0]
    assert_close(gemma(TOKENS), expected)
    empty = mt.KVCache.empty(gemma.config, 300)
    logits, cache = mt.prefill(gemma, TOKENS, empty, all_logits=True, tuning=tuning)
    assert_close(logits, expected)
    for position in (5, 36, 37, 63, 64, 100, 101, 299):
        logits, _ = mt.decode(gemma, TOKENS[position], cache.truncated(position), tuning=tuning)
        assert_close(logits, expected[position])


@TUNINGS
def test_a_hit_can_end_at_any_token_and_batches_decode_rightly(gemma, tuning):
    engine = small_engine(gemma, capacity=512, tuning=tuning)
    engine.generate(TOKENS, 0)
    ends = [9, 101, 165, 290]
    prompts = [[*TOKENS[:end], 257, *range(20)] for end in ends]
    replies = engine.generate_many(prompts, 30)
    assert [reply.cached_tokens for reply in replies] == ends
    for prompt, reply in zip(prompts, replies, strict=True):
        cold, _ = mt.prefill(gemma, prompt, mt.KVCache.empty(gemma.config, 512), tuning=tuning)
        assert_identical(reply.logits, cold)
        expected = oracle.run(gemma, prompt + reply.tokens)[0][len(prompt) - 1 : -1]
        assert reply.tokens == expected.argmax(axis=1).tolist()


@pytest.mark.parametrize("tiling", [Tiling(64), Tiling(512, 512)])
def test_keys_behind_the_window_are_not_even_read(tiling):
    """A mask alone would multiply these NaNs by 0, which gives NaN."""
    queries, keys = jnp.ones((1, 1, 1, 16)), jnp.ones((1, 512, 16)).at[:, :320].set(jnp.nan)
    attended = dense.dense_attention(queries, keys, keys, jnp.array([400]), 401, tiling, 37)
    assert_close(attended, queries)
    tuning = replace(SMALL_CPU, spans=(512,) if tiling.span else ())
    shape, pieces = plan_batch([range(100, 113)], [401], tuning)
    tables = batch_tables(shape, pieces, [401], [37], 16, tuning)[37]
    assert {page for table in tables for page in table.pages.flat} == {0, 110, 111, 112}


@pytest.mark.slow
def test_your_own_attention_is_told_of_the_window(gemma):
    told = []

    def mine(*arguments, window=None):
        told.append(window)
        return causal_attention(*arguments, window=window)

    logits, _ = mt.prefill(gemma, TOKENS[:60], mt.KVCache.empty(gemma.config, 64), attention=mine)
    assert told == [37, None]
    assert_close(logits, oracle.run(gemma, TOKENS[:60])[0][-1])
    with pytest.raises(ValueError, match="attention must take `window=None`"):
        gemma([1, 2], attention=lambda queries, keys, values, now, then: queries)
