"""Sharding. test_sharding.py runs this file with JAX_NUM_CPU_DEVICES=4."""

from collections import Counter

import jax
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.bench.timing import compilations
from tests import oracle
from tests.checkpoint_files import tensors_of, write_checkpoint
from tests.helpers import assert_close, live_kv, random_tokens, small_engine, small_model

MESH = jax.make_mesh((2, 2), ("any", "names"))


def four_heads(family="llama"):
    return small_model(family, num_heads=8 if family == "llama" else 4, num_kv_heads=4)


def assert_a_quarter_each(arrays):
    """Vectors aside: norms, and the biases that follow a sum over devices."""
    matrices, held = [array for array in jax.tree.leaves(arrays) if array.ndim > 1], Counter()
    for array in matrices:
        held.update({piece.device: piece.data.nbytes for piece in array.addressable_shards})
    assert list(held.values()) == [sum(array.nbytes for array in matrices) // 4] * 4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sharded_equals_unsharded_and_each_device_holds_its_share(family):
    model, tokens = four_heads(family), random_tokens(30)
    sharded, (expected, expected_kv) = mt.shard(model, MESH), oracle.run(model, tokens)
    first, cache = mt.prefill(sharded, tokens[:-1], mt.empty_cache(model.config, 64, MESH))
    last, cache = mt.decode(sharded, tokens[-1], cache)
    assert_close([first, last], expected[-2:])
    assert_close(live_kv(cache), expected_kv)
    assert_a_quarter_each(sharded)
    assert_a_quarter_each(cache)
    assert len(model.token_embedding[...].devices()) == 1  # the original is left where it was


def test_no_weight_or_kv_is_gathered_during_a_step():
    model = four_heads()
    cache = mt.empty_cache(model.config, 512, MESH)
    program = mt.forward.lower(mt.shard(model, MESH), np.zeros(16, np.int32), 16, cache).compile()
    gathers = [line for line in program.as_text().splitlines() if " all-gather(" in line]
    assert " all-reduce(" in program.as_text()
    assert all("= f32[16,64]" in line or "= f32[1,64]" in line for line in gathers), gathers


def test_store_hits_and_batches_with_nothing_compiled_after_warm_up():
    model, prefix = four_heads(), random_tokens(40)
    prompts = [prefix + random_tokens(9, seed) for seed in (1, 2, 3)]
    plain = small_engine(model)
    expected = [plain.generate(prompt, 5, use_cache=False) for prompt in prompts]
    engine = small_engine(mt.shard(model, MESH))
    engine.warm_up()
    with compilations() as compiled:
        replies = [engine.generate(prompts[0], 5), *engine.generate_many(prompts[1:], 5)]
    assert compiled == []
    assert [reply.cached_tokens for reply in replies] == [0, 40, 40]
    for reply, unsharded in zip(replies, expected, strict=True):
        assert reply.tokens == unsharded.tokens
        assert_close(reply.logits, unsharded.logits)
    assert_a_quarter_each(engine.store.thread.core.store.pool.layers)
    cache = engine.store.read(engine.model, prefix, mt.empty_cache(model.config, 64, MESH))
    assert_close(live_kv(cache), oracle.run(model, prefix)[1])
    engine.store.write(engine.model, prefix, cache, namespace="written")
    assert engine.generate(prompts[0], 5, namespace="written").tokens == expected[0].tokens
    with pytest.raises(ValueError, match="on other devices"):
        mt.Engine(model, engine.tokenizer, store=engine.store).generate(prefix)


def test_a_checkpoint_loads_straight_onto_the_mesh(tmp_path):
    model = four_heads()
    write_checkpoint(
        tmp_path, tensors_of(model), num_attention_heads=8, num_key_value_heads=4, head_dim=16
    )
    loaded = mt.load(tmp_path, mesh=MESH)
    assert_a_quarter_each(loaded)
    assert_close(loaded([1, 2, 3]), oracle.run(model, [1, 2, 3])[0])


def test_a_cache_on_other_devices_is_refused_and_nothing_is_lost():
    here, there = (jax.sharding.Mesh(row, ("heads",)) for row in MESH.devices)
    engine = small_engine(mt.shard(small_model(), here))
    engine.warm([1, 2, 3])
    with pytest.raises(ValueError, match="other devices"):
        engine.store.read(engine.model, [1, 2], mt.empty_cache(engine.model.config, 8, there))
    assert engine.store.stats().tokens == 3


def test_heads_must_divide():
    with pytest.raises(ValueError, match="4 devices cannot share num_kv_heads = 2"):
        mt.load("tiny", mesh=MESH)


def test_a_hybrid_resumes_on_several_devices():
    model, tokens = small_model("qwen3_5", num_kv_heads=4), random_tokens(40)
    engine = small_engine(mt.shard(model, MESH))
    engine.warm(tokens[:31])
    replies = engine.generate_many([tokens, tokens[:35]], 4)
    assert [reply.cached_tokens for reply in replies] == [31, 31]
    assert replies[0].tokens == small_engine(model).generate(tokens, 4).tokens
    assert_close(replies[0].logits, model(tokens)[-1])
