"""A model's weights as plain NumPy, for lesson 2 and the capstone."""

from dataclasses import replace
from typing import Any

import numpy as np

from minitransformer.model.transformer import Transformer

_PLAIN = {"family": "llama", "layer_kinds": (), "qk_norm": False}
_PLAIN |= {"qkv_bias": False, "output_bias": False, "mlp_bias": False}


def numpy_weights(model: Transformer) -> dict[str, Any]:
    """Each matrix is [inputs, outputs], for `x @ matrix`. The package keeps them the other way."""
    if replace(model.config, **_PLAIN) != model.config:  # type: ignore[arg-type]
        raise ValueError("this takes a plain Llama, such as SmolLM2 or tiny, with no extra parts")

    def numbers(part: Any) -> np.ndarray:
        return np.asarray(part.weight[...]).T

    def layer(block: Any) -> dict[str, np.ndarray]:
        own = ("attention_norm", "query", "key", "value", "output", "mlp_norm")
        parts = {name: getattr(block, name) for name in own}
        parts |= {name: getattr(block.mlp, name) for name in ("gate", "up", "down")}
        return {name: numbers(part) for name, part in parts.items()}

    last_table = model.token_embedding if model.unembedding is None else model.unembedding
    return {
        "embedding": np.asarray(model.token_embedding[...]),
        "layers": list(map(layer, model.blocks)),
        "final_norm": numbers(model.final_norm),
        "unembedding": np.asarray(last_table[...]).T,
    }
