"""A model is its structure as well as its weights, and an unedited one keeps its name."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import minitransformer as mt
from minitransformer.engine.fingerprint import fingerprint
from minitransformer.model.block import Block
from minitransformer.model.flat import FlatModel
from tests.checkpoint_files import tensors_of, write_checkpoint
from tests.helpers import (
    FAMILIES,
    assert_close,
    first_is_quick,
    random_tokens,
    small_engine,
    small_model,
)

P = random_tokens(20)
NAMES = {
    "llama": "3abff6eb35d6cef9",
    "gpt2": "1863e52eb9e6db9c",
    "gemma": "90b1840d77419110",
}  # at ab90d86


def name_of(model):
    return fingerprint(FlatModel(model))


class Louder(mt.Transformer):
    def embed(self, tokens, positions):
        return 3 * super().embed(tokens, positions)


def with_kind(**changes):
    return lambda model: setattr(block := model.blocks[0], "kind", replace(block.kind, **changes))


EDITS = {
    "a function": lambda model: setattr(model.blocks[0], "mlp", nnx.static(jnp.zeros_like)),
    "a setting": with_kind(rope_base=50),
    "a window": with_kind(window=5),
    "a subclass": lambda model: object.__setattr__(model, "__class__", Louder),
    "a layer fewer": lambda model: model.blocks.pop(),
}


@pytest.mark.parametrize("edit", first_is_quick(EDITS))
def test_an_edited_model_gives_its_own_plain_pass_and_reuses_only_its_own_kv(edit):
    model = small_model()
    engine, before = small_engine(model), model(P)[-1]
    if edit != "a layer fewer":  # whose KV would not fit the first one's pool
        engine.generate(P, 1)
    EDITS[edit](model)
    replies = [engine.generate(P, 2) for _ in range(2)]
    assert [reply.cached_tokens for reply in replies] == [0, 19]
    assert abs(model(P)[-1] - before).max() > 0.01
    assert_close(replies[1].logits, model(P)[-1])
    assert replies[1].tokens[1] == model(P + replies[1].tokens[:1])[-1].argmax()


def test_a_function_that_jax_would_take_for_a_weight_is_refused():
    (model := small_model()).blocks[0].mlp = jnp.zeros_like
    with pytest.raises(ValueError, match=r"zeros_like.*nnx.static"):
        small_engine(model).generate(P)


@pytest.mark.slow
def test_each_layer_can_keep_a_cache_of_its_own_shape(tmp_path):
    model = small_model()
    model.blocks[1] = Block(replace(model.config, num_kv_heads=1), 1, nnx.Rngs(0))
    (engine := small_engine(model)).generate(P, 1)
    reply = engine.generate(P, 1)
    assert (reply.cached_tokens, engine.store.stats().bytes) == (19, 20 * 384)
    assert_close(reply.logits, model(P)[-1])
    small_engine(model, directory=tmp_path).generate(P, 1)
    from_disk = small_engine(model, directory=tmp_path).generate(P, 1)
    assert from_disk.cached_tokens == 19
    assert_close(from_disk.logits, reply.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unedited_model_has_the_name_that_its_files_on_disk_were_stored_under(family):
    """The weights are whole numbers, so that no processor rounds them differently."""
    shapes, structure = jax.tree.flatten(small_model(family))
    model = structure.unflatten(jnp.full(w.shape, n, w.dtype) for n, w in enumerate(shapes))
    assert name_of(model)[:16] == NAMES[family]


def test_loading_cloning_and_setting_a_weight_are_not_edits_of_structure(tmp_path):
    model = small_model()
    copies = [mt.load(write_checkpoint(tmp_path, tensors_of(model))), nnx.clone(model)]
    copies.append(mt.shard(model, jax.make_mesh((1,), ("heads",))))
    copies[1].blocks[0].key.weight[...] *= 1
    built = mt.Transformer(model.config, rngs=nnx.Rngs(0))
    nnx.update(built, nnx.state(model))
    assert set(map(name_of, [*copies, built])) == {name_of(model)}
