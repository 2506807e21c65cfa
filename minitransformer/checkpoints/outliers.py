"""Making a model's keys fit for int8, without changing what the model computes.

In int8, all of a key's numbers share one scale. Qwen2's keys have a bias that is huge in a few of
them, which leaves the others only a step or two. But a score is a sum of products, so a key's
number can be made smaller if the query's is made larger to match. Powers of two add no rounding.
"""

import numpy as np

from minitransformer.model.block import Block
from minitransformer.model.transformer import Transformer

LARGE = 8  # times the usual size of a key's number


def shrink_key_biases(model: Transformer) -> None:
    """Changes the model's weights. A norm on the keys would undo it, and leaves no such outlier."""
    config = model.config
    if config.family == "llama" and config.qkv_bias and not config.qk_norm:
        for block in model.blocks:
            _shrink(block)


def _shrink(block: Block) -> None:
    heads, width = block.config.num_kv_heads, block.config.head_width
    key, query = block.key, block.query
    assert key.bias is not None
    # The norm gives each input a size of about its weight.
    input_sizes = np.asarray(block.attention_norm.weight[...], np.float32)
    weight = np.asarray(key.weight[...], np.float32) * input_sizes
    usual = np.median(np.linalg.norm(weight, axis=1).reshape(heads, width), axis=1, keepdims=True)
    # RoPE mixes the two numbers of a pair, so they must get the same factor.
    pairs = np.linalg.norm(np.asarray(key.bias[...], np.float32).reshape(heads, 2, -1), axis=1)
    excess = np.tile(pairs, 2) / np.maximum(usual, 1e-6)
    factors = np.where(excess > LARGE, 2 ** np.floor(np.log2(np.maximum(excess, 2) / 2)), 1)
    if (factors == 1).all():
        return
    for_queries = np.repeat(factors, block.config.num_heads // heads, axis=0)
    for linear, by in ((key, 1 / factors.ravel()), (query, for_queries.ravel())):
        assert linear.bias is not None
        for parameter, own in ((linear.weight, by[:, None]), (linear.bias, by)):
            parameter.set_value(parameter[...] * own.astype(parameter.dtype))
