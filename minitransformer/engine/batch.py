"""The books of a batch: which slots of its one cache belong to which sequence."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from minitransformer.engine.scheduler import Job, best_to_share_with
from minitransformer.model.batch import decode_batch
from minitransformer.model.cache import NOWHERE, KVCache
from minitransformer.model.transformer import Transformer
from minitransformer.store.pool import copy_slots


class Batch:
    """Sequences are added as rows, and then stepped together. Consumes the cache passed in."""

    def __init__(self, model: Transformer, cache: KVCache, rows: int) -> None:
        self.model, self.cache = model, cache.with_length(0)
        self.visible = np.zeros((rows, cache.capacity), bool)
        self.jobs: list[Job] = []
        self.used = 0

    def slots(self, row: int) -> list[int]:
        """Where that row's tokens are. Slots are handed out in order, so theirs are in order."""
        return np.flatnonzero(self.visible[row]).tolist()

    def add(self, job: Job, prefilled: KVCache) -> None:
        """Copy in a prompt's KV, except for a prefix that an earlier row has brought."""
        other, shared = best_to_share_with(job, self.jobs)
        own = np.arange(shared, len(job.prompt))
        slots = self.used + np.arange(len(own))
        self.visible[len(self.jobs), [*self.slots(other)[:shared], *slots]] = True
        self.jobs.append(job)
        self.used += len(own)
        self.cache = copy_slots(prefilled, own, self.cache, slots).with_length(self.used)

    def step(self, token_by_row: Mapping[int, int]) -> Float[np.ndarray, "rows V"]:
        """Append a token to each of these rows, and return every row's logits."""
        tokens = np.zeros(len(self.visible), np.int32)
        slots = np.full(len(self.visible), NOWHERE, np.int32)
        for row, token in token_by_row.items():
            tokens[row], slots[row] = token, self.used
            self.visible[row, self.used] = True
            self.used += 1
        logits, self.cache = decode_batch(self.model, tokens, slots, self.visible, self.cache)
        return np.asarray(logits)
