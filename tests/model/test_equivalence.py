"""Cached equals uncached, and both equal an independent oracle. Planted bugs show it can fail."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minitransformer as mt
from minitransformer.kernels.tuning import CPU
from minitransformer.model.attention import causal_attention
from minitransformer.model.block import Block
from tests import oracle
from tests.helpers import (
    BIASES,
    assert_close,
    assert_identical,
    first_is_quick,
    live_kv,
    random_tokens,
    small_engine,
    small_model,
)

plain_pass = jax.jit(mt.Transformer.__call__)


def check_in_pieces(model, sizes, *, seed=0, decoded=0, capacity=64, prefix_model=None, **options):
    """Prefill pieces of these sizes, then decode; compare every step and all KV with the oracle."""
    tokens = random_tokens(sum(sizes) + decoded, seed)
    expected_logits, expected_kv = oracle.run(model, tokens)
    # The buffers start full of another prompt's KV.
    _, cache = mt.prefill(model, random_tokens(40, 99), mt.KVCache.empty(model.config, capacity))
    cache, end = cache.truncated(0), 0
    if prefix_model is not None:
        end, *sizes = sizes
        _, cache = mt.prefill(prefix_model, tokens[:end], cache)
    for size in sizes:
        logits, cache = mt.prefill(model, tokens[end : end + size], cache, **options)
        end += size
        assert_close(logits, expected_logits[end - 1])
    for position in range(end, len(tokens)):
        logits, cache = mt.decode(model, tokens[position], cache, **options)
        assert_close(logits, expected_logits[position])
    assert_close(live_kv(cache), expected_kv)


def test_plain_pass_equals_oracle(model):
    tokens = random_tokens(300)
    assert_close(plain_pass(model, np.array(tokens)), oracle.run(model, tokens)[0])


def test_every_split_equals_the_plain_pass(model):
    tokens = random_tokens(12)
    plain = model(tokens)
    for split in range(1, 12):
        first, cache = mt.prefill(model, tokens[:split], mt.KVCache.empty(model.config, 64))
        last, cache = mt.prefill(model, tokens[split:], cache)
        assert_close([first, last], [plain[split - 1], plain[-1]])
        check_in_pieces(model, [split, 12 - split])


def test_prefill_then_decode(model):
    check_in_pieces(model, [5], decoded=3)


def test_long_decode_crosses_a_tile(model):
    check_in_pieces(model, [450], decoded=120, capacity=1000)


@given(
    sizes=st.lists(st.integers(1, 300), min_size=1, max_size=3),
    decoded=st.integers(0, 5),
    seed=st.integers(0, 2**16),
)
def test_any_pieces_equal_the_oracle(model, sizes, decoded, seed):
    check_in_pieces(model, sizes, seed=seed, decoded=decoded, capacity=1000)


@pytest.mark.slow
def test_qk_norm_biases_and_wide_heads():
    model = small_model(qk_norm=True, head_width=24, num_kv_heads=1, rope_base=1e6, **BIASES)
    check_in_pieces(model, [33, 7], decoded=2)


WIDTHS = {
    "tiny": {"head_width": 16},
    "narrow heads": {"head_width": 8},
    "wide heads, not grouped": {"head_width": 80, "num_kv_heads": 4},
    "one wide head": {"head_width": 128, "num_heads": 1, "num_kv_heads": 1},
    "SmolLM2": {"width": 576, "mlp_width": 1536, "num_heads": 9, "num_kv_heads": 3},
    "GPT-2": {
        "family": "gpt2",
        "width": 768,
        "mlp_width": 3072,
        "num_heads": 12,
        "num_kv_heads": 12,
    },
    "Qwen3": {
        "width": 1024,
        "num_heads": 16,
        "num_kv_heads": 8,
        "head_width": 128,
        "qk_norm": True,
    },
}


@pytest.mark.parametrize("name", first_is_quick(WIDTHS))
def test_bit_identical_at_every_chunk_size(name):
    model = small_model(**{"head_width": 64, **WIDTHS[name]})
    tokens = random_tokens(700)
    empty = mt.KVCache.empty(model.config, 1000)
    # Nor does the capacity matter, though 1,024 is a whole number of tiles and 1,000 is not.
    cold_logits, cold_cache = mt.prefill(model, tokens, mt.KVCache.empty(model.config, 1024))
    suffixes = [1, 2, *CPU.chunk_sizes, *(size + 1 for size in CPU.chunk_sizes), 650, 699]
    for suffix in suffixes:
        _, cache = mt.prefill(model, tokens[:-suffix], empty)
        logits, cache = mt.prefill(model, tokens[-suffix:], cache)
        assert_identical(logits, cold_logits)
        assert_identical(live_kv(cache), live_kv(cold_cache))
    # Pages give those same bits, wherever in a page or a chunk the hit ends.
    engine = small_engine(model, max_bytes=700 * model.config.kv_bytes_per_token)
    for suffix in [700, 1, 129, 257]:
        reply = engine.generate(tokens, 1, max_reused=700 - suffix)
        assert reply.computed_tokens == suffix
        assert_identical(reply.logits, cold_logits)


def shift_mask(queries, keys, values, query_positions, key_positions):
    """Let each token see one token ahead."""
    return causal_attention(queries, keys, values, query_positions + 1, key_positions)


def read_unused_slots(queries, keys, values, query_positions, key_positions):
    """A decode step needs no causal mask, so let it attend to the whole buffer."""
    seen_from = key_positions * (len(query_positions) > 1)
    return causal_attention(queries, keys, values, query_positions, seen_from)


@pytest.mark.parametrize("bug", [shift_mask, read_unused_slots])
def test_a_planted_bug_in_attention_is_caught(bug):
    check_in_pieces(small_model(), [5, 4], decoded=3, attention=causal_attention)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_in_pieces(small_model(), [5, 4], decoded=3, attention=bug)


def test_positions_that_restart_are_caught(monkeypatch):
    real = Block.before_attention
    monkeypatch.setattr(Block, "before_attention", lambda b, x, at: real(b, x, at - at[0]))
    # A config of its own keeps the bug's compiled code away from every other test.
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_in_pieces(small_model(context_length=900), [5, 4], decoded=3)


def test_kv_of_another_model_is_caught():
    model = small_model()
    check_in_pieces(model, [5, 4], prefix_model=small_model())
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_in_pieces(model, [5, 4], prefix_model=small_model(seed=1))
