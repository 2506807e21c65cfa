"""The public prefix store: the door to `store/`, for any model and from any thread."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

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
from minitransformer.store.disk import Disk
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
    disk_bytes: int = 0  # in the files of `directory`
    disk_hits: int = 0  # reads that found more there than in memory
    disk_read_tokens: int = 0


class PrefixStore:
    """Keeps the KV of token prefixes, each shared prefix once. Safe to use from many threads.

    A token's KV depends on the weights and on every token before it. So only a prefix can be
    reused, and only by the model that computed it. Namespaces keep users apart as well, since
    a fast answer would tell one of them what another has sent.

    Running requests use the store's pages, so engines that share a store share one loop as well.

    With a `directory`, what it keeps is also kept there, within `disk_bytes` and for `disk_ttl`.
    """

    def __init__(
        self,
        max_bytes: int = 2**30,
        ttl: float | None = 300,
        clock: Callable[[], float] = time.monotonic,
        index: PrefixIndex | None = None,
        *,
        directory: str | Path | None = None,
        disk_bytes: int | None = None,
        disk_ttl: float | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        check_integer("max_bytes", max_bytes, minimum=1)
        if disk_bytes is not None:
            check_integer("disk_bytes", disk_bytes, minimum=1)
        for name, seconds in (("ttl", ttl), ("disk_ttl", disk_ttl)):
            if seconds is not None:
                check_number(name, seconds)
        if directory is not None and (not isinstance(directory, str | Path) or directory == ""):
            raise ValueError(f"directory must be a folder's path, not {directory!r}")
        check_function("clock", clock)
        index, tuning = RadixIndex() if index is None else index, tuning or default_tuning()
        check_type("index", index, PrefixIndex)
        check_type("tuning", tuning, Tuning)
        if index.num_tokens or index.has_store:
            raise ValueError("a store needs an empty index of its own")
        self.max_bytes, self.ttl, self.clock, self.tuning = max_bytes, ttl, clock, tuning
        self.index = index
        self.disk = None if directory is None else Disk(directory, disk_bytes, disk_ttl)
        self.index.has_store = True
        sizes: dict[str, Any] = {"max_bytes": max_bytes, "ttl": ttl, "tuning": tuning}
        self.worker = Worker(partial(Machine, index=index, clock=clock, disk=self.disk, **sizes))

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
            dense, length = machine.pool.copy_out(slots, (cache.keys, cache.values)), len(slots)
            if (fetch := machine.new_fetch()) is not None:
                length = fetch.look(ids[: cache.capacity], scope, len(slots))
                dense = fetch.into_dense(dense, len(slots), length)
            return KVCache(*dense, jnp.full_like(cache.length, np.int32(length)))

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

        def longest() -> int:
            chunks = self.disk.find(ids, scope) if self.disk else ()
            return max(self.index.peek(ids, scope), sum(chunk.shared for chunk in chunks))

        return self.ask(longest)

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
            disk_bytes = self.disk.bytes if self.disk else 0
            if (machine := self.worker.machine) is None:
                return StoreStats(disk_bytes=disk_bytes)
            return StoreStats(
                tokens=self.index.num_tokens,
                bytes=self.index.num_tokens * machine.pool.config.kv_bytes_per_token,
                used_bytes=len(machine.pages.holders) * machine.pool.page_bytes,
                allocated_bytes=machine.pool.num_pages * machine.pool.page_bytes,
                disk_bytes=disk_bytes,
                **machine.store.counts,
            )

        return self.ask(count)

    def runs(self) -> list[Run]:
        """What is stored now, as a tree. `engine.show_store()` draws it with its text."""
        return self.ask(lambda: list(self.index.runs()))

    def clear(self) -> None:
        """Forget every prefix, held or on disk. Running requests go on, and totals are kept."""
        self.worker.call(lambda: self.disk.tidy(most_bytes=0) if self.disk else None)
        self.worker.call(lambda: self.worker.machine.store.clear() if self.worker.machine else None)

    def wait_for_the_disk(self) -> None:
        """A reply is handed over in the middle of a step, and is written at its end."""
        if self.disk is not None:
            self.worker.call(lambda: None)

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
