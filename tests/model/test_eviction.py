"""`evict` against a plain pass in which later tokens cannot see the dropped ones."""

import numpy as np
import pytest

import minitransformer as mt
from minitransformer.kernels.packing import unpacked
from tests import oracle
from tests.helpers import assert_close, first_is_quick, live_kv, random_tokens, small_model


def masked_plain_pass(model, tokens, views):
    """`views[t]` lists the tokens that were in the cache when token t ran, itself last."""
    distances = np.full((len(tokens), len(tokens)), -1)
    for row, view in zip(distances, views, strict=True):
        row[view] = np.arange(len(view))[::-1]
    closer = np.subtract.outer(range(len(tokens)), range(len(tokens))) - distances
    kinds = map(model.config.kind_of, range(model.config.num_layers))

    def attention(queries, keys, values, *positions, window=None):
        half = queries.shape[-1] // 2
        turns = np.exp(-1j * closer[..., None] * oracle.frequencies(next(kinds), half))
        queries, keys = (
            np.array(x[..., :half]) + 1j * np.array(x[..., half:]) for x in (queries, keys)
        )
        scores = np.einsum("kgth,ksh,tsh->kgts", queries, keys.conj(), turns).real
        weights = np.exp(scores / np.sqrt(2 * half)) * (distances >= 0)
        weights *= distances < (window or len(tokens))
        return weights / weights.sum(axis=-1, keepdims=True) @ np.array(values)[:, None]

    return model(tokens, attention=attention)


@pytest.mark.parametrize("family", first_is_quick(["llama", "gemma"]))
def test_sinks_and_a_window_run_on_past_the_capacity(family):
    model, tokens = small_model(family), random_tokens(150)
    cache, view, views, found = mt.KVCache.empty(model.config, 48), [], [], []
    for position, token in enumerate(tokens):
        if len(view) == cache.capacity:
            keep = [0, 1, 2, 3, *range(17, 48)]
            cache, view = mt.evict(model, cache, keep=keep), [view[slot] for slot in keep]
        logits, cache = mt.decode(model, token, cache)
        views.append(view := [*view, position])
        found.append(logits)
    assert_close(found, masked_plain_pass(model, tokens, views))
    assert abs(found[-1] - model([tokens[at] for at in view])[-1]).max() > 1e-2


@pytest.mark.parametrize("kv_dtype", first_is_quick([None, "bfloat16", "int8"]))
def test_what_does_not_move_keeps_its_bits_and_the_first_layer_is_a_prefills(kv_dtype):
    model, tokens, keep = small_model(kv_dtype=kv_dtype), random_tokens(30), [0, 1, 7, 20, 29]
    _, cache = mt.prefill(model, tokens, empty := mt.KVCache.empty(model.config, 32))
    after = mt.evict(model, cache, keep=keep)
    assert (live_kv(after)[..., :2, :] == live_kv(cache)[..., :2, :]).all()
    _, fresh = mt.prefill(model, [tokens[slot] for slot in keep], empty)
    moved, expected = (unpacked(each.keys[0][:, :5], "float32") for each in (after, fresh))
    assert_close(moved, expected, 0.05 if kv_dtype else 1e-5)
    assert (cache.length, mt.evict(model, cache, keep=[]).length) == (30, 0)


@pytest.mark.parametrize("keep", [[1, 0], [1, 1], [-1], [3], [0.5], [[0]], 2, None, [True], "01"])
def test_slots_that_make_no_sense_are_refused(keep):
    _, cache = mt.prefill(model := small_model(), [1, 2, 3], mt.KVCache.empty(model.config, 32))
    with pytest.raises(ValueError, match="keep must be"):
        mt.evict(model, cache, keep=keep)


def test_learned_positions_are_refused():
    with pytest.raises(ValueError, match="learned positions"):
        mt.evict(model := small_model("gpt2"), mt.KVCache.empty(model.config, 8), keep=[])


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "int8"])
def test_keys_that_are_moved_at_every_step_do_not_drift(kv_dtype):
    """The first layer's keys depend on no other token, so a fresh prefill has the right ones."""
    model, tokens, size = small_model(kv_dtype=kv_dtype), random_tokens(250), 128
    _, cache = mt.prefill(model, tokens[:size], mt.KVCache.empty(model.config, size))
    for token in tokens[size:]:
        cache = mt.evict(model, cache, keep=[0, 1, *range(3, size)])
        _, cache = mt.decode(model, token + 1, cache, donate=True)
        _, cache = mt.decode(model, token, cache.truncated(size - 1), donate=True)
    exact, kept = small_model(), tokens[:2] + tokens[2 - size :]
    (_, once), (_, right) = (
        mt.prefill(m, kept, mt.KVCache.empty(m.config, size)) for m in (model, exact)
    )
    moved, rounded = (
        np.linalg.norm(unpacked(c.keys[0], "float32") - right.keys[0]) for c in (cache, once)
    )
    assert moved < 2 * rounded
