"""Stage 3: several tokens at once, on top of a cache."""

from typing import Any

import numpy as np
from jaxtyping import Float

Cache = list[tuple[Float[np.ndarray, "K S H"], Float[np.ndarray, "K S H"]]]  # as in stage 2


def prefill(model: Any, tokens: list[int], cache: Cache) -> tuple[Float[np.ndarray, "V"], Cache]:
    """Run `tokens` after those in `cache`. Return the last one's logits, and a new cache.

    The tokens go through each layer together, in one call. Leave the old cache as it was.
    """
    start, x, longer = cache[0][0].shape[1], model.embed(tokens), []
    positions = start + np.arange(len(tokens))
    visible = np.arange(start + len(tokens)) <= positions[:, None]
    for layer, (old_keys, old_values) in enumerate(cache):
        queries, keys, values = model.before_attention(layer, x, positions)
        keys = np.concatenate([old_keys, keys], axis=1)
        values = np.concatenate([old_values, values], axis=1)
        x = model.after_attention(layer, x, model.attend(queries, keys, values, visible))
        longer.append((keys, values))
    return model.unembed(x[-1:])[0], longer
