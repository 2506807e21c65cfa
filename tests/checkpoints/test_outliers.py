"""int8 KV on a model whose keys have a large bias, as Qwen2.5's do."""

import numpy as np
import pytest

import minitransformer as mt
from tests.checkpoint_files import tensors_of, write_checkpoint
from tests.helpers import assert_close, random_tokens, small_model

TOKENS = random_tokens(40)


def with_key_bias(folder, size):
    """In one RoPE pair of each key head. The queries ignore that pair, so it changes no score."""
    tensors, pair = tensors_of(small_model()), np.arange(64) % 8 == 7
    for layer in range(2):
        name = f"model.layers.{layer}.self_attn"
        tensors[f"{name}.q_proj.weight"] = tensors[f"{name}.q_proj.weight"] * ~pair[:, None]
        biases = {"q": np.zeros(64), "k": size * pair[:32], "v": np.zeros(32)}
        tensors |= {f"{name}.{each}_proj.bias": np.float32(biases[each]) for each in biases}
    return write_checkpoint(folder, tensors, model_type="qwen2")


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 530])
def test_a_large_bias_costs_no_precision_and_the_model_is_the_same(tmp_path, size):
    folder = with_key_bias(tmp_path, size)
    exact, narrow = mt.load(folder), mt.load(folder, kv_dtype="int8")
    assert_close(narrow(TOKENS), exact(TOKENS))
    logits, _ = mt.prefill(narrow, TOKENS, mt.KVCache.empty(narrow.config, 64), all_logits=True)
    assert abs(logits - exact(TOKENS)).max() < 0.2
    is_unchanged = (narrow.blocks[0].key.weight[...] == exact.blocks[0].key.weight[...]).all()
    assert is_unchanged == (size == 0)
