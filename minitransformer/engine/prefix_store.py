"""The public prefix store: the door to `store/`, for any model and from any thread."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from minitransformer.engine.core import EngineCore
from minitransformer.engine.fingerprint import fingerprint
from minitransformer.engine.lockstep import LockstepCore
from minitransformer.engine.thread import EngineThread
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
from minitransformer.model.flat import FlatModel
from minitransformer.model.states import zeros_like
from minitransformer.model.transformer import Tokens, Transformer
from minitransformer.store.disk import Disk
from minitransformer.store.disk_store import DiskStore
from minitransformer.store.index import Match, PrefixIndex, Run, Scope
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pages import Pages, PageTable
from minitransformer.store.pool import Pool, copy_slots
from minitransformer.store.radix import RadixIndex


@dataclass(frozen=True)
class StoreStats:
    tokens: int = 0  # held now
    bytes: int = 0  # what those tokens and the states take; at most max_bytes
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
    states: int = 0  # of a hybrid model, in memory now


class PrefixStore:
    """Keeps the KV of token prefixes, each shared prefix once. Safe to use from many threads.

    A token's KV depends on the weights and on every token before it. So only a prefix can be
    reused, and only by the model that computed it. Namespaces keep users apart as well, since
    a fast answer would tell one of them what another has sent.

    Running requests use the store's pages, so engines that share a store share one core as well.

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
        parts = index, Pages(tuning.page_size), Pool(tuning.page_size), max_bytes, ttl, clock
        store = PagedStore(*parts) if self.disk is None else DiskStore(*parts, disk=self.disk)
        core_type = EngineCore if jax.process_count() == 1 else LockstepCore
        self.thread = EngineThread(core_type(store, tuning))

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
        flat, ids, scope = _key(model, tokens, namespace)
        _check_cache(cache, model, flat)
        cache = cache if donate else jax.tree.map(jnp.copy, cache)
        ids, layers = ids[: cache.capacity], cache.layers

        def read() -> PageTable:
            store = self._with_room(flat, cache, ids, scope, reused=len(ids))
            table = store.borrow(ids[: store.find(ids, scope)], scope)
            with _released(store, table):
                slots = store.pages.slots(table, 0, table.length)
                copy_slots(store.pool.layers, slots, layers, range(table.length))
            return table

        table = self.thread.call(read)
        # The caller may donate the states, so they are copies.
        states = jax.tree.map(jnp.copy, table.states or zeros_like(flat.state_shapes))
        return KVCache.of(layers, jnp.full_like(cache.length, np.int32(table.length)), states)

    def write(
        self, model: Transformer, tokens: Tokens, cache: KVCache, *, namespace: str = ""
    ) -> None:
        """Store the KV of `tokens`, as far as the budget allows.

        `cache` must start with this model's KV for these tokens. There is no way to check.
        """
        flat, ids, scope = _key(model, tokens, namespace)
        _check_cache(cache, model, flat)
        if not len(ids) <= int(cache.length) <= cache.capacity:
            raise ValueError(
                f"cannot store {len(ids):,} tokens from a cache of length {int(cache.length):,} "
                f"and capacity {cache.capacity:,}"
            )
        if cache.states and len(ids) != int(cache.length):
            raise ValueError(
                f"this cache's states are after {int(cache.length):,} tokens, and cannot be cut "
                f"back to {len(ids):,}: store all of its tokens"
            )
        states = jax.device_put(jax.tree.map(jnp.copy, cache.states), flat.placement())

        def write() -> None:
            store = self._with_room(flat, cache, ids, scope, reused=0)
            with _released(store, table := PageTable(length=len(ids), states=states)):
                store.pages.grow(table, len(ids))
                slots = store.pages.slots(table, 0, len(ids))
                copy_slots(cache.layers, range(len(ids)), store.pool.layers, slots)
                store.keep(table, ids, scope)

        self.thread.call(write)

    def peek(self, model: Transformer, tokens: Tokens, *, namespace: str = "") -> int:
        """How many of `tokens` a read would find. Renews nothing, and counts as no read."""
        _, ids, scope = _key(model, tokens, namespace)
        return self.thread.ask(lambda store: store.peek(ids, scope))

    @contextmanager
    def hold(self, model: Transformer, tokens: Tokens, *, namespace: str = "") -> Iterator[int]:
        """Keep the longest stored prefix of `tokens` from eviction and expiry; yield its length."""
        _, ids, scope = _key(model, tokens, namespace)
        pinned: list[Match] = []  # filled by the thread, so Ctrl-C cannot lose track of a pin
        try:
            self.thread.call(lambda: pinned.append(self.thread.core.pin(ids, scope)))
            yield len(pinned[0].handles)
        finally:
            self.thread.post(lambda: [self.index.unpin(match) for match in pinned])

    def stats(self) -> StoreStats:
        def count(store: PagedStore) -> StoreStats:
            return StoreStats(
                tokens=store.index.num_tokens,
                bytes=store.index.num_tokens * store.token_bytes + store.saved.nbytes,
                states=len(store.saved),
                used_bytes=len(store.pages.holders) * store.pages.size * store.token_bytes,
                allocated_bytes=store.pool.nbytes,
                disk_bytes=self.disk.bytes if self.disk else 0,
                **store.counts,
            )

        return self.thread.ask(count)

    def runs(self) -> list[Run]:
        """What is stored now, as a tree. `engine.show_store()` draws it with its text."""
        return self.thread.ask(lambda store: list(store.index.runs()))

    def clear(self) -> None:
        """Forget every prefix, held or on disk. Running requests go on, and totals are kept."""
        self.thread.call(self.thread.core.store.clear)

    def _with_room(
        self, model: FlatModel, cache: KVCache, tokens: list[int], scope: Scope, reused: int
    ) -> PagedStore:
        """The store, with pages free for `tokens`. If need be, running requests give up theirs."""
        core = self.thread.core
        room = max(min(cache.capacity, model.config.context_length), len(tokens))
        core.reserve(model, room)
        core.store.expire()
        while not core.store.can_lend(tokens, scope, reused):
            core.scheduler.preempt(core.scheduler.running[-1])
            core.store.reserve(core.store.pool.layout, room)
        return core.store


@contextmanager
def _released(store: PagedStore, table: PageTable) -> Iterator[None]:
    try:
        yield
    finally:
        store.pages.release(table.pages)


def _key(model: Transformer, tokens: Tokens, namespace: str) -> tuple[FlatModel, list[int], Scope]:
    """What the index files KV under: the token ids, within a model and a namespace."""
    check_type("model", model, Transformer)
    check_type("namespace", namespace, str)
    ids = checked_token_ids(tokens, model.config.vocab_size).tolist() if np.size(tokens) else []
    return (flat := FlatModel(model)), ids, (fingerprint(flat), namespace)


def _check_cache(cache: KVCache, model: Transformer, flat: FlatModel) -> None:
    check_type("cache", cache, KVCache)
    check_cache(cache, model)
    for buffer in jax.tree.leaves(cache.layers):
        if getattr(buffer, "committed", False) and buffer.devices() != flat.placement().device_set:
            raise ValueError("this cache is on other devices than the model")
