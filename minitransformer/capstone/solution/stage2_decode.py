"""Stage 2: a KV cache, and one token at a time."""

from typing import Any

import numpy as np
from jaxtyping import Float

# For each layer, the keys and the values of the S tokens so far.
Cache = list[tuple[Float[np.ndarray, "K S H"], Float[np.ndarray, "K S H"]]]


def empty_cache(config: Any) -> Cache:
    """A cache of no tokens, so S is 0. Its arrays are float32."""
    nothing = np.zeros((config.num_kv_heads, 0, config.head_width), np.float32)
    return [(nothing, nothing)] * config.num_layers


def decode(model: Any, token: int, cache: Cache) -> tuple[Float[np.ndarray, "V"], Cache]:
    """Run one token after those in `cache`. Return its logits, and a new cache that has it too.

    Leave the old cache as it was, since someone else may want to go on from there.
    """
    position, x, longer = cache[0][0].shape[1], model.embed([token]), []
    for layer, (old_keys, old_values) in enumerate(cache):
        query, key, value = model.before_attention(layer, x, np.array([position]))
        keys = np.concatenate([old_keys, key], axis=1)
        values = np.concatenate([old_values, value], axis=1)
        attended = model.attend(query, keys, values, np.ones((1, position + 1), bool))
        x = model.after_attention(layer, x, attended)
        longer.append((keys, values))
    return model.unembed(x)[0], longer
