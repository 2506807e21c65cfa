"""LFM2, Qwen3.5 and Gemma 4 on every path, against their plain pass, which tests/peers checks."""

import jax
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.model.attention import causal_attention
from tests.helpers import (
    NEWER_FAMILIES,
    SMALL_ACCELERATOR,
    assert_close,
    assert_identical,
    first_is_quick,
    random_tokens,
    small_engine,
    small_model,
)

TOKENS, HYBRIDS = random_tokens(150), ["lfm2", "qwen3_5"]


@pytest.mark.slow
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_prefill_and_decode_equal_the_plain_pass_and_leave_the_cache_usable(family):
    model = small_model(family)
    expected, empty = model(TOKENS[:60]), mt.KVCache.empty(model.config, 64)
    assert empty.nbytes == 64 * model.config.kv_bytes_per_token + model.config.state_bytes
    first, cache = mt.prefill(model, TOKENS[:45], empty, all_logits=True)
    second, _ = mt.prefill(model, TOKENS[45:50], cache, attention=causal_attention)
    again, cache = mt.prefill(model, TOKENS[45:50], cache, donate=True)
    assert_close([*first, second, again], [*expected[:45], expected[49], expected[49]])

    def step(cache, token):
        return mt.decode(model, token, cache)[::-1]

    assert_close(jax.lax.scan(step, cache, np.array(TOKENS[50:60]))[1], expected[50:])


@pytest.mark.parametrize("family", first_is_quick(["qwen3_5", "lfm2", "gemma4"]))
def test_a_hit_on_a_prompts_end_is_bit_identical(family):
    engine = small_engine(small_model(family))
    engine.warm(TOKENS[:137])
    cold, hit = (engine.generate(TOKENS, 1, use_cache=each) for each in (False, True))
    assert (cold.cached_tokens, hit.cached_tokens) == (0, 137)
    assert_identical(hit.logits, cold.logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tuning"),
    [*((family, None) for family in NEWER_FAMILIES), ("qwen3_5", SMALL_ACCELERATOR)],
)
def test_a_batch_that_is_preempted_writes_what_the_plain_pass_would(family, tuning):
    model, prompts = small_model(family), [TOKENS[: 9 + n] for n in (0, 7, 21)]
    most = 8 * model.config.kv_bytes_per_token + model.config.state_bytes
    engine = small_engine(model, capacity=80, max_bytes=most, tuning=tuning)
    scheduler, preempted = engine.store.thread.core.scheduler, []
    preempt = scheduler.preempt
    scheduler.preempt = lambda request: (preempted.append(request), preempt(request))
    engine.store.thread.core.store.pool.resize = capped(engine.store.thread.core.store.pool, 128)
    for prompt, reply in zip(
        prompts, engine.generate_many(prompts, 50, logprobs=True), strict=True
    ):
        whole = prompt + reply.tokens
        expected = jax.nn.log_softmax(model(whole + [0] * (80 - len(whole))))[len(prompt) - 1 :]
        assert reply.tokens == expected[:50].argmax(axis=1).tolist()
        assert_close(reply.logprobs, expected[:50].max(axis=1))
    assert preempted


def capped(pool, slots):
    resize = pool.resize
    return lambda layout, least, _, in_use: resize(layout, least, slots // pool.page_size, in_use)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kv_dtype"), [("qwen3_5", "bfloat16"), ("gemma4", "int8")])
def test_narrow_kv_is_near_the_plain_pass(family, kv_dtype):
    model = small_model(family, kv_dtype=kv_dtype)
    error = abs(small_engine(model).generate(TOKENS[:20], 2).logits - model(TOKENS[:20])[-1]).max()
    assert 1e-5 < error < 0.1


@pytest.mark.parametrize("family", HYBRIDS)
def test_what_would_take_a_token_out_of_a_state_is_refused(family):
    model = small_model(family)
    cache = mt.KVCache.empty(model.config, 64)
    with pytest.raises(ValueError, match="cannot be cut back"):
        cache.truncated(0)
    with pytest.raises(ValueError, match="none can be taken out"):
        mt.evict(model, cache, keep=[])
    with pytest.raises(ValueError, match=r"states\[0\] is None"):
        mt.decode(model, 1, mt.KVCache(cache.keys, cache.values, cache.length))
