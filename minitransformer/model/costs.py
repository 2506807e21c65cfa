"""What a run must compute and read, counted from the config. Needs no JAX.

FLOPs are those of the matrix products, a multiply and an add counting as two. Softmax, norms and
activations are left out: they add a few percent to the count, though more than that to the time.
"""

from minitransformer.model.config import BYTES_PER_NUMBER, Config


def layer_weights(config: Config) -> int:
    """The numbers in one layer's matrices. Each meets each token in one multiply and one add."""
    if config.family not in ("llama", "gemma", "gpt2"):
        raise ValueError(f"costs are counted only for layers like Llama's, not {config.family}'s")
    projections = 2 * (config.num_heads + config.num_kv_heads) * config.head_width  # Q, O; K, V
    feed_forward = (2 if config.family == "gpt2" else 3) * config.mlp_width
    return config.width * (projections + feed_forward)


def weight_bytes(config: Config) -> int:
    """The size of the matrices and embedding tables. Norms and biases are too small to matter."""
    rows = config.vocab_size * (1 if config.tied_embeddings else 2)
    rows += config.context_length if config.family == "gpt2" else 0
    numbers = config.num_layers * layer_weights(config) + rows * config.width
    return numbers * BYTES_PER_NUMBER[config.dtype]


def causal_pairs(new: int, cached: int = 0) -> int:
    """Query-key pairs: each new token meets all cached ones, the new ones before it, and itself."""
    return new * cached + new * (new + 1) // 2


def attention_flops(config: Config, pairs: int) -> int:
    """For one layer. In each head a pair costs a dot product, and a share of the weighted sum."""
    return 4 * pairs * config.num_heads * config.head_width


def step_flops(config: Config, new: int, cached: int = 0) -> int:
    """A prefill, or with `new=1` a decode: causal pairs only, and the last token's logits."""
    return _flops(config, new, causal_pairs(new, cached), logit_rows=1)


def plain_pass_flops(config: Config, length: int) -> int:
    """`model(tokens)`, which scores every pair before it masks half, and gives all logits."""
    return _flops(config, length, length * length, logit_rows=length)


def step_bytes(config: Config, new: int, cached: int = 0) -> int:
    """The least that a step can move: each matrix once, and each token's KV once."""
    numbers = config.num_layers * layer_weights(config) + config.vocab_size * config.width
    return numbers * BYTES_PER_NUMBER[config.dtype] + (cached + new) * config.kv_bytes_per_token


def crossover(config: Config) -> float:
    """The prompt length at which attention takes as many FLOPs as a layer's matrices.

    With d = heads x head width and W weights, 4d · n(n + 1)/2 = 2Wn gives n = W/d - 1.
    """
    return layer_weights(config) / (config.num_heads * config.head_width) - 1


def _flops(config: Config, new: int, pairs: int, logit_rows: int) -> int:
    layer = 2 * new * layer_weights(config) + attention_flops(config, pairs)
    return config.num_layers * layer + 2 * logit_rows * config.width * config.vocab_size
