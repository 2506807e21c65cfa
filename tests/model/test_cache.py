"""The edges of prefill, decode and the KV cache: overflow, bad input, donation, JAX transforms."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.model.layers import rotate
from tests import oracle
from tests.helpers import assert_close, live_kv, random_tokens, small_model


def filled(model, tokens, capacity=64):
    return mt.prefill(model, tokens, mt.KVCache.empty(model.config, capacity))[1]


@pytest.mark.slow
def test_padding_past_the_end_leaves_earlier_slots_alone(model):
    tokens = random_tokens(64)
    expected, _ = oracle.run(model, tokens)
    for cached in range(1, 64):
        before, end = filled(model, tokens[:cached]), min(cached + 10, 64)
        logits, after = mt.prefill(model, tokens[cached:end], before)
        np.testing.assert_array_equal(live_kv(after)[..., :cached, :], live_kv(before))
        assert_close(logits, expected[end - 1])


def test_overflow_raises(model):
    cache = filled(model, random_tokens(60))
    with pytest.raises(ValueError, match="60 cached and 5 new tokens do not fit"):
        mt.prefill(model, [1] * 5, cache, donate=True)
    _, full = mt.prefill(model, [1] * 4, cache)  # the refusal did not consume the cache
    with pytest.raises(ValueError, match="capacity is 64"):
        mt.decode(model, 1, full)


@pytest.mark.slow
def test_context_bounds_a_larger_cache():
    model = small_model("gpt2", context_length=32)
    cache = filled(model, random_tokens(32))
    with pytest.raises(ValueError, match="context 32"):
        mt.decode(model, 1, cache)
    assert np.isnan(mt.forward(model, np.array([1]), 1, cache)[0]).all()


def test_traced_overflow_gives_nan_from_then_on(model):
    cache = filled(model, random_tokens(60))
    logits, after = jax.jit(mt.prefill)(model, np.arange(5), cache)
    assert np.isnan(logits).all()
    np.testing.assert_array_equal([after.keys, after.values], [cache.keys, cache.values])
    assert np.isnan(mt.forward(model, np.array([1]), 1, after)[0]).all()  # though one would fit


@pytest.mark.parametrize(("tokens", "count"), [([-1], 1), ([258], 1), ([1], -1), ([1], 2)])
def test_traced_bad_input_gives_nan_from_then_on(model, tokens, count):
    logits, cache = mt.forward(model, np.array(tokens), count, filled(model, [1, 2]))
    assert np.isnan(logits).all()
    assert np.isnan(mt.forward(model, np.array([1]), 1, cache)[0]).all()


def test_a_count_of_zero_leaves_the_cache_as_it_was(model):
    before = filled(model, [1, 2])
    logits, after = mt.forward(model, [3], 0, before)
    assert np.isnan(logits).all()
    np.testing.assert_array_equal(live_kv(after), live_kv(before))


def test_a_cache_can_be_cut_back_but_not_grown(model):
    cache = filled(model, [1, 2, 3])
    logits, _ = mt.decode(model, 9, cache.truncated(cache.length - 1))
    assert_close(logits, oracle.run(model, [1, 2, 9])[0][-1])
    with pytest.raises(ValueError, match="3 tokens cannot be cut to 4"):
        cache.truncated(4)


def test_a_cache_can_be_cut_inside_jit(model):
    redo = jax.jit(lambda cache, length: mt.decode(model, 9, cache.truncated(length))[0])
    cache = filled(model, [1, 2, 3])
    assert_close(redo(cache, 2), oracle.run(model, [1, 2, 9])[0][-1])
    assert np.isnan([redo(cache, 4), redo(cache, -1)]).all()


@pytest.mark.parametrize("name", ["keys", "values"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda buffers: (buffers[0], buffers[1][:, :2]),
        lambda buffers: (buffers[0], buffers[1][:1]),
        lambda buffers: (buffers[0], buffers[1].astype("int8")),
        lambda buffers: buffers[:1],
    ],
)
def test_any_wrong_buffer_is_refused(name, spoil):
    model, store = small_model(), mt.PrefixStore()
    good = filled(model, [1, 2, 3])
    bad = replace(good, **{name: spoil(getattr(good, name))})
    for call in (mt.prefill, store.read, store.write, lambda m, t, c: mt.forward(m, t, 1, c)):
        with pytest.raises(ValueError, match=f"{name}.*the model needs"):
            call(model, np.array([1]), bad)


def test_slips_with_the_cache_are_named(model):
    cache = filled(model, [1])
    with pytest.raises(ValueError, match="must be a KVCache, not tuple"):
        mt.decode(model, 1, mt.decode(model, 1, cache, donate=True))
    with pytest.raises(ValueError, match="consumed by donate=True"):
        mt.decode(model, 1, cache)
    with pytest.raises(ValueError, match="must be a Config, not Transformer"):
        mt.KVCache.empty(model, 64)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([3, -1], "id -1 at position 1"),
        ([258], "outside the vocabulary"),
        ([2**32 + 1], "outside the vocabulary"),
        ([1.5], "must be integers"),
        ([True], "must be integers"),
        ([], "empty"),
        ("hello", "not text"),
        ([[1, 2]], "flat sequence"),
        (None, "a list of token ids"),
        ([1] * 1025, "context of 1,024"),
    ],
)
def test_bad_tokens_are_refused(model, tokens, message):
    with pytest.raises(ValueError, match=message):
        mt.prefill(model, tokens, mt.KVCache.empty(model.config, 2048))
    with pytest.raises(ValueError, match=message):
        model(tokens)


def test_decode_takes_one_token(model):
    with pytest.raises(ValueError, match="one token id"):
        mt.decode(model, [1, 2], filled(model, [1]))


def test_cache_of_another_shape_is_refused(model):
    with pytest.raises(ValueError, match="the model needs"):
        mt.prefill(model, [1], mt.KVCache.empty(mt.Config(num_layers=3), 64))


@pytest.mark.parametrize(
    "change",
    [
        {"num_layers": 0},
        {"width": 1.5},
        {"num_kv_heads": 3},
        {"head_width": 7},
        {"family": "bert"},
        {"dtype": "int8"},
        {"rope_base": float("nan")},
    ],
)
def test_bad_config_names_the_field(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        mt.Config(**change)


def test_byte_count_matches_the_arrays():
    for config in (mt.Config(), mt.Config(dtype="bfloat16", num_layers=3)):
        assert mt.KVCache.empty(config, 10).nbytes == 10 * config.kv_bytes_per_token


def test_a_cell_can_be_run_twice(model):
    cache = filled(model, [1, 2, 3])
    np.testing.assert_array_equal(mt.decode(model, 4, cache)[0], mt.decode(model, 4, cache)[0])


def test_donation_reuses_the_buffers(model):
    cache = filled(model, [1, 2, 3])
    expected, address = mt.decode(model, 4, cache)[0], cache.keys[0].unsafe_buffer_pointer()
    logits, after = mt.decode(model, 4, cache, donate=True)
    assert_close(logits, expected)
    assert cache.keys[0].is_deleted()
    assert after.keys[0].unsafe_buffer_pointer() == address


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_step_that_asks_for_donation_works_inside_a_transform(transform):
    cache = filled(model := small_model(), [1, 2, 3])
    expected = mt.decode(model, 4, cache)[0]
    step = transform(lambda tokens: mt.decode(model, tokens.sum(), cache, donate=True)[0])
    assert_close(step(np.array([4])).ravel(), expected)


@pytest.mark.parametrize("junk", [1e4, np.nan, np.inf])
def test_unused_slots_may_hold_anything(model, junk):
    tokens = random_tokens(10)
    empty = mt.KVCache.empty(model.config, 64)
    cache = jax.tree.map(lambda x: jnp.full_like(x, junk) if x.ndim else x, empty)
    prefilled, cache = mt.prefill(model, tokens[:9], cache)
    decoded, cache = mt.decode(model, tokens[9], cache)
    assert_close([prefilled, decoded], oracle.run(model, tokens)[0][-2:])


@pytest.mark.slow
def test_vmap_batches_rows_of_different_lengths(model):
    rows, counts = np.array([random_tokens(10, 1), random_tokens(10, 2)]), np.array([1, 9])
    empty = mt.KVCache.empty(model.config, 64)
    first, caches = jax.vmap(mt.forward, (None, 0, 0, None))(model, rows, counts, empty)
    second, caches = jax.vmap(mt.decode, (None, 0, 0))(model, np.array([7, 8]), caches)
    third, caches = jax.vmap(mt.prefill, (None, 0, 0))(model, rows[:, :3], caches)
    for i, count in enumerate(counts):
        solo, _ = oracle.run(model, [*rows[i, :count], 7 + i, *rows[i, :3]])
        assert_close([first[i], second[i], third[i]], solo[[count - 1, count, -1]])


def test_generation_inside_jit_and_scan(model):
    def step(carry, _):
        logits, cache = carry
        return mt.decode(model, logits.argmax(), cache), logits.argmax()

    @jax.jit
    def generate(prompt):
        start = mt.prefill(model, prompt, mt.KVCache.empty(model.config, 300))
        return jax.lax.scan(step, start, length=6)

    prompt = random_tokens(260)
    (logits, _), new = generate(np.array(prompt))
    expected, _ = oracle.run(model, prompt + new.tolist())
    assert new.tolist() == expected[259:-1].argmax(-1).tolist()
    assert_close(logits, expected[-1])


def test_no_array_spans_both_the_new_tokens_and_the_buffer():
    model = small_model(context_length=8192)
    cache = mt.KVCache.empty(model.config, 5000)
    program = mt.forward.lower(model, np.zeros(128, np.int32), 128, cache).as_text()
    shapes = [set(shape.split("x")) for shape in re.findall(r"tensor<([\dx]+)x\w+>", program)]
    assert any("5000" in shape for shape in shapes)
    assert not any({"5000", "128"} <= shape for shape in shapes)


def test_rope_angles_stay_float32_for_bfloat16():
    ones = np.ones((4004, 16))
    turned = rotate(jnp.ones((4, 16), jnp.bfloat16), jnp.arange(4000, 4004), 10_000.0)
    assert turned.dtype == jnp.bfloat16
    # Half of bfloat16's step between 1 and 2, and float32's error in an angle of 4,000.
    assert_close(
        turned.astype(jnp.float32), oracle.rope(ones, mt.Config().kind_of(0))[4000:], 2**-8 + 1e-3
    )
