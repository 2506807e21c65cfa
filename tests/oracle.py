"""The model again in float64 NumPy, a head at a time. It shares the weights, and no code."""

import numpy as np


def numbers(parameter):
    return np.asarray(parameter[...]).astype(np.float64)


def linear(layer, x):
    return x @ numbers(layer.weight).T + (0 if layer.bias is None else numbers(layer.bias))


def norm(layer, x, config):
    if config.family == "gpt2":
        spread = np.sqrt(x.var(-1, keepdims=True) + config.norm_epsilon)
        return (x - x.mean(-1, keepdims=True)) / spread * numbers(layer.weight) + numbers(
            layer.bias
        )
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_epsilon) * numbers(layer.weight)


def rope(x, base):
    length, half = len(x), x.shape[1] // 2
    angles = np.outer(np.arange(length), base ** (-np.arange(half) / half))
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
    return np.hstack([turned.real, turned.imag])


def attend(queries, keys, values):
    scores = queries @ keys.T / np.sqrt(keys.shape[1])
    weights = np.tril(np.exp(scores - scores.max()))
    return weights / weights.sum(1, keepdims=True) @ values


def feed_forward(mlp, x, config):
    up = linear(mlp.up, x)
    if config.family == "gpt2":
        return linear(
            mlp.down, up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        )
    gate = linear(mlp.gate, x)
    return linear(mlp.down, gate / (1 + np.exp(-gate)) * up)


def run(model, tokens):
    """Logits [position, vocabulary] and KV [keys or values, layer, head, position, H]."""
    config = model.config
    x = numbers(model.token_embedding)[tokens]
    if config.family == "gpt2":
        x = x + numbers(model.position_embedding)[: len(tokens)]
    all_keys, all_values = [], []
    for block in model.blocks:
        normed = norm(block.attention_norm, x, config)
        queries = np.hsplit(linear(block.query, normed), config.num_heads)
        keys = np.hsplit(linear(block.key, normed), config.num_kv_heads)
        values = np.hsplit(linear(block.value, normed), config.num_kv_heads)
        if config.qk_norm:
            queries = [norm(block.query_norm, head, config) for head in queries]
            keys = [norm(block.key_norm, head, config) for head in keys]
        if config.family == "llama":
            queries = [rope(head, config.rope_base) for head in queries]
            keys = [rope(head, config.rope_base) for head in keys]
        group = config.num_heads // config.num_kv_heads
        heads = [attend(q, keys[i // group], values[i // group]) for i, q in enumerate(queries)]
        x = x + linear(block.output, np.hstack(heads))
        x = x + feed_forward(block.mlp, norm(block.mlp_norm, x, config), config)
        all_keys.append(keys)
        all_values.append(values)
    table = model.token_embedding if config.tied_embeddings else model.unembedding
    return norm(model.final_norm, x, config) @ numbers(table).T, np.array([all_keys, all_values])
