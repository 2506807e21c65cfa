"""Stage 4: a store of prefixes, which has to forget."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

Cache = list[tuple[Float[np.ndarray, "K S H"], Float[np.ndarray, "K S H"]]]  # as in stage 2
Prefill = Callable[[list[int], Cache], tuple[Float[np.ndarray, "V"], Cache]]


class PrefixStore:
    def __init__(self, max_tokens: int, empty: Cache) -> None:
        """A store with room for the KV of `max_tokens` tokens. `empty` is a cache of none."""
        self.max_tokens, self.empty = max_tokens, empty
        # By the prefix that each token ends, and with the least recently used first.
        self.kv: dict[tuple[int, ...], Float[np.ndarray, "layers 2 K H"]] = {}

    def longest_prefix(self, tokens: list[int]) -> Cache:
        """A cache of as many of the first `tokens` as are stored. That may be none of them."""
        found = []
        for end in range(1, len(tokens) + 1):
            if (name := tuple(tokens[:end])) not in self.kv:
                break
            found.append(self.kv[name])
        return [(keys, values) for keys, values in np.stack(found, axis=3)] if found else self.empty

    def save(self, tokens: list[int], cache: Cache) -> None:
        """Store the KV of `tokens`, which `cache` holds. Then forget until the rest fits.

        All of these tokens become the most recently used, even those that were stored already.
        The least recently used are forgotten first, and among one prompt's, the last token first.
        """
        stacked: np.ndarray = np.array(cache)
        for end in range(len(tokens), 0, -1):
            self.kv.pop(tuple(tokens[:end]), None)
            self.kv[tuple(tokens[:end])] = stacked[:, :, :, end - 1].copy()
        while len(self.kv) > self.max_tokens:
            del self.kv[next(iter(self.kv))]


def read_prompt(store: PrefixStore, prefill: Prefill, tokens: list[int]) -> Float[np.ndarray, "V"]:
    """The last token's logits, for as little work as possible. Afterwards, save the prompt.

    `prefill(tokens, cache)` is stage 3, with its model filled in.
    """
    cache = store.longest_prefix(tokens[:-1])  # the last is always run, to get its logits
    logits, cache = prefill(tokens[cache[0][0].shape[1] :], cache)
    store.save(tokens, cache)
    return logits
