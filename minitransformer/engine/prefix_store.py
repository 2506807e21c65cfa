"""The public prefix store: the door to `store/`, for any model and from any thread."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from minitransformer.engine.machine import Machine
from minitransformer.engine.snapshot import Snapshot
from minitransformer.engine.worker import Result, Worker
from minitransformer.kernels.tuning import Tuning, default_tuning
from minitransformer.model.array_checks import check_cache
from minitransformer.model.cache import KVCache
from minitransformer.model.checks import (
    check_function,
    check_integer,
    check_number,
    check_type,
    checked_token_ids,
)
from minitransformer.model.transformer import Tokens, Transformer
from minitransformer.store.index import Match, PrefixIndex, Run, Scope
from minitransformer.store.radix import RadixIndex


@dataclass(frozen=True)
class StoreStats:
    tokens: int = 0  # held now
    bytes: int = 0  # what those tokens take; at most max_bytes
    used_bytes: int = 0  # the pages that the store or a running request holds, each counted once
    allocated_bytes: int = 0  # the whole pool, free pages included
    hits: int = 0  # reads that found at least one token
    misses: int = 0
    read_tokens: int = 0
    written_tokens: int = 0
    evicted_tokens: int = 0  # dropped to make room
    expired_tokens: int = 0  # dropped for going unused longer than the TTL


class PrefixStore:
    """Keeps the KV of token prefixes, each shared prefix once. Safe to use from many threads.

    A token's KV depends on the weights and on every token before it. So only a prefix can be
    reused, and only by the model that computed it. Namespaces keep users apart as well, since
    a fast answer would tell one of them what another has sent.

    Running requests use the store's pages, so engines that share a store share one loop as well.
    """

    def __init__(
        self,
        max_bytes: int = 2**30,
        ttl: float | None = 300,
        clock: Callable[[], float] = time.monotonic,
        index: PrefixIndex | None = None,
        *,
        tuning: Tuning | None = None,
    ) -> None:
        check_integer("max_bytes", max_bytes, minimum=1)
        if ttl is not None:
            check_number("ttl", ttl)
        check_function("clock", clock)
        index, tuning = RadixIndex() if index is None else index, tuning or default_tuning()
        check_type("index", index, PrefixIndex)
        check_type("tuning", tuning, Tuning)
        if index.num_tokens or index.has_store:
            raise ValueError("a store needs an empty index of its own")
        self.max_bytes, self.ttl, self.clock, self.tuning = max_bytes, ttl, clock, tuning
        self.index = index
        self.index.has_store = True
        self.worker = Worker(
            partial(Machine, index=index, max_bytes=max_bytes, ttl=ttl, clock=clock, tuning=tuning)
        )

    def read(
        self,
        model: Transformer,
        tokens: Tokens,
        cache: KVCache,
        *,
        namespace: str = "",
        donate: bool = False,
    ) -> KVCache:
        """Return `cache` holding the longest stored prefix of `tokens`, and renew that prefix.

        The result's `length` is the size of the hit. `donate` is as for `prefill`.
        """
        snapshot, ids, scope = _key(model, tokens, namespace)
        _check_cache(cache, snapshot)
        cache = cache if donate else jax.tree.map(jnp.copy, cache)

        def read() -> KVCache:
            machine = self.worker.machine_for(snapshot)
            machine.store.expire()
            slots = machine.store.look_up(ids[: cache.capacity], scope)
            keys, values = machine.pool.copy_out(slots, (cache.keys, cache.values))
            return KVCache(keys, values, jnp.full_like(cache.length, np.int32(len(slots))))

        return self.worker.call(read)

    def write(
        self, model: Transformer, tokens: Tokens, cache: KVCache, *, namespace: str = ""
    ) -> None:
        """Store the KV of `tokens`, as far as the budget allows.

        `cache` must start with this model's KV for these tokens. There is no way to check.
        """
        snapshot, ids, scope = _key(model, tokens, namespace)
        _check_cache(cache, snapshot)
        if not len(ids) <= int(cache.length) <= cache.capacity:
            raise ValueError(
                f"cannot store {len(ids):,} tokens from a cache of length {int(cache.length):,} "
                f"and capacity {cache.capacity:,}"
            )
        dense = tuple(cache.keys), tuple(cache.values)
        self.worker.call(lambda: self.worker.machine_for(snapshot).write(ids, scope, dense))

    def peek(self, model: Transformer, tokens: Tokens, *, namespace: str = "") -> int:
        """How many of `tokens` a read would find. Renews nothing, and counts as no read."""
        _, ids, scope = _key(model, tokens, namespace)
        return self.ask(lambda: self.index.peek(ids, scope))

    @contextmanager
    def hold(self, model: Transformer, tokens: Tokens, *, namespace: str = "") -> Iterator[int]:
        """Keep the longest stored prefix of `tokens` from eviction and expiry; yield its length."""
        _, ids, scope = _key(model, tokens, namespace)
        pinned: list[Match] = []  # filled by the worker, so Ctrl-C cannot lose track of a pin

        def pin() -> int:
            clock = self.clock
            if (machine := self.worker.machine) is not None:
                machine.agree_on_the_time()
                machine.store.expire()
                clock = machine.store.clock
            pinned.append(self.index.match(ids, clock(), scope))
            self.index.pin(pinned[0])
            return len(pinned[0].handles)

        try:
            yield self.worker.call(pin)
        finally:
            self.worker.post(lambda: [self.index.unpin(match) for match in pinned])

    def stats(self) -> StoreStats:
        def count() -> StoreStats:
            if (machine := self.worker.machine) is None:
                return StoreStats()
            return StoreStats(
                tokens=self.index.num_tokens,
                bytes=self.index.num_tokens * machine.pool.config.kv_bytes_per_token,
                used_bytes=len(machine.pages.holders) * machine.pool.page_bytes,
                allocated_bytes=machine.pool.num_pages * machine.pool.page_bytes,
                **machine.store.counts,
            )

        return self.ask(count)

    def runs(self) -> list[Run]:
        """What is stored now, as a tree. `engine.show_store()` draws it with its text."""
        return self.ask(lambda: list(self.index.runs()))

    def clear(self) -> None:
        """Forget every prefix, held or not. Running requests go on, and counters keep totals."""
        self.worker.call(lambda: self.worker.machine.store.clear() if self.worker.machine else None)

    def ask(self, question: Callable[[], Result]) -> Result:
        """Look at the store between two steps, once what has expired is gone."""

        def answer() -> Result:
            if self.worker.machine is not None:
                self.worker.machine.store.expire()
            return question()

        return self.worker.call(answer)


def _key(model: Transformer, tokens: Tokens, namespace: str) -> tuple[Snapshot, list[int], Scope]:
    """What the index files KV under: the token ids, within a model and a namespace."""
    snapshot = Snapshot(model)
    check_type("namespace", namespace, str)
    ids = checked_token_ids(tokens, model.config.vocab_size).tolist() if np.size(tokens) else []
    return snapshot, ids, (snapshot.fingerprint, namespace)


def _check_cache(cache: KVCache, model: Snapshot) -> None:
    check_type("cache", cache, KVCache)
    check_cache(cache, model.config)
    for buffer in (*cache.keys, *cache.values):
        if getattr(buffer, "committed", False) and buffer.devices() != model.weights[0].devices():
            raise ValueError("this cache is on other devices than the model")
