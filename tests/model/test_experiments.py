"""`all_logits=True` and `attention=`. docs/experiments.md has four uses, which are tested too."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.model.attention import causal_attention
from tests import oracle
from tests.helpers import assert_close, live_kv, random_tokens


@pytest.mark.slow
def test_all_logits_across_chunks(model):
    tokens = random_tokens(300)
    expected, _ = oracle.run(model, tokens)
    first, cache = mt.prefill(
        model, tokens[:1], mt.KVCache.empty(model.config, 1000), all_logits=True
    )
    rest, cache = mt.prefill(model, tokens[1:], cache, all_logits=True, donate=True)
    assert_close(np.concatenate([first, rest]), expected)


def only_itself(queries, keys, values, query_positions, key_positions):
    is_own = query_positions[:, None] == key_positions
    return jnp.broadcast_to((is_own @ values)[:, None], queries.shape)


@pytest.mark.parametrize("attention", [causal_attention, only_itself])
def test_your_own_attention_gives_the_same_with_and_without_a_cache(model, attention):
    tokens, empty = random_tokens(9), mt.KVCache.empty(model.config, 16)
    junk = jax.tree.map(lambda x: x * np.nan if x.ndim else x, empty)
    plain = model(tokens, attention=attention)
    first, cache = mt.prefill(model, tokens[:8], junk, all_logits=True, attention=attention)
    last, cache = mt.decode(model, tokens[8], cache, attention=attention)
    assert_close([*first, last], plain)
    assert np.isfinite(live_kv(cache)).all()
    is_the_usual = np.allclose(plain, oracle.run(model, tokens)[0], atol=1e-3)
    assert is_the_usual == (attention is causal_attention)


def test_your_own_attention_is_called_afresh_for_each_layer_and_call(model):
    seen, cache = [], mt.KVCache.empty(model.config, 16)

    def spy(*arguments):
        seen.append(arguments[3].tolist())
        return causal_attention(*arguments)

    for _ in range(2):
        _, cache = mt.decode(model, 1, cache, attention=spy)
    assert seen == [[0], [0], [1], [1]]


def test_your_own_attention_is_told_its_layer_only_if_it_asks(model):
    told, cache = [], mt.KVCache.empty(model.config, 16)

    def asks(*arguments, layer):
        told.append(layer)
        return causal_attention(*arguments)

    def passes_all_on(*arguments, **options):
        return causal_attention(*arguments, **options)

    for attention in (asks, passes_all_on, partial(asks, layer="mine")):
        assert_close(model([1], attention=attention)[0], model([1])[0])
        mt.prefill(model, [1], cache, attention=attention)
        mt.decode(model, 1, cache, attention=attention)
    assert told == [0, 1] * 3 + ["mine"] * 6


def test_your_own_attention_works_inside_jit(model):
    tokens, empty = np.array(random_tokens(8)), mt.KVCache.empty(model.config, 16)
    prefill = jax.jit(mt.prefill, static_argnames="attention")
    assert_close(
        prefill(model, tokens, empty, attention=only_itself)[0],
        model(tokens, attention=only_itself)[-1],
    )


@pytest.mark.parametrize("wrong", ["flash", lambda queries, *rest: queries.swapaxes(1, 2)])
def test_a_wrong_attention_is_named(model, wrong):
    with pytest.raises(ValueError, match="attention must"):
        model([1, 2, 3], attention=wrong)
    with pytest.raises(ValueError, match="attention must"):
        mt.prefill(model, [1, 2, 3], mt.KVCache.empty(model.config, 16), attention=wrong)


@pytest.mark.slow
def test_the_plain_pass_has_gradients_at_any_length(model):
    for length in (3, 20):
        gradients = jax.jit(jax.grad(lambda m, n=length: m(np.arange(n)).sum()))(model)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
        assert np.abs(gradients.blocks[0].query.weight[...]).max() > 0
