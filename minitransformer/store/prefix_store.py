"""The prefix store: KV kept between requests, within a byte budget and a lifetime."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from minitransformer.model.cache import KVCache, check_cache
from minitransformer.model.checks import check_integer, check_number, check_type, checked_token_ids
from minitransformer.model.sharding import mesh_of
from minitransformer.model.transformer import Tokens, Transformer
from minitransformer.store.identity import fingerprint
from minitransformer.store.index import PrefixIndex, Run
from minitransformer.store.pool import SlotPool
from minitransformer.store.radix import RadixIndex


@dataclass(frozen=True)
class StoreStats:
    tokens: int  # held now
    bytes: int  # what those tokens take
    allocated_bytes: int  # the arrays behind them, free slots included; at most max_bytes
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
    """

    def __init__(
        self,
        max_bytes: int = 2**30,
        ttl: float | None = 300,
        clock: Callable[[], float] = time.monotonic,
        index: PrefixIndex | None = None,
    ) -> None:
        check_integer("max_bytes", max_bytes, minimum=1)
        if ttl is not None:
            check_number("ttl", ttl)
        if not callable(clock):
            raise ValueError(f"clock must be a function that returns seconds, not {clock!r}")
        index = RadixIndex() if index is None else index
        check_type("index", index, PrefixIndex)
        if index.num_tokens or index.has_store:
            raise ValueError("a store needs an empty index of its own")
        self.max_bytes, self.ttl, self.clock = max_bytes, ttl, clock
        self.index = index
        self.index.has_store = True
        self._pool: SlotPool | None = None  # the first model to come sets the size of a slot
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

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
        ids, scope = _key(model, tokens, namespace)
        pool = self._pool_for(model, cache)
        cache = cache if donate else jax.tree.map(jnp.copy, cache)
        with self._changing() as now:
            slots = self.index.match(ids[: cache.capacity], now, scope).handles
            self._counts["hits" if slots else "misses"] += 1
            self._counts["read_tokens"] += len(slots)
            return pool.restore(slots, cache)

    def write(
        self,
        model: Transformer,
        tokens: Tokens,
        cache: KVCache,
        *,
        namespace: str = "",
        at: Sequence[int] | None = None,
    ) -> None:
        """Store the KV of `tokens`, as far as the budget allows.

        `cache` must start with this model's KV for these tokens, or have it `at` these slots.
        There is no way to check.
        """
        ids, scope = _key(model, tokens, namespace)
        pool = self._pool_for(model, cache)
        at = range(len(ids)) if at is None else at[: len(ids)]
        has_overflowed = int(cache.length) > cache.capacity
        are_in_use = min(at, default=0) >= 0 and max(at, default=-1) < int(cache.length)
        if has_overflowed or len(at) < len(ids) or not are_in_use:
            raise ValueError(
                f"cannot store {len(ids):,} tokens from a cache of length {int(cache.length):,} "
                f"and capacity {cache.capacity:,}"
            )
        with self._changing() as now:
            start, end, evicted = self.index.make_room(ids, pool.capacity, now, scope)
            pool.release(evicted)
            slots = pool.allocate(end - start)
            pool.save(cache, at[start:end], slots)
            self.index.insert(ids[:end], slots, now, scope)
            self._counts.update(evicted_tokens=len(evicted), written_tokens=len(slots))

    def peek(self, model: Transformer, tokens: Tokens, *, namespace: str = "") -> int:
        """How many of `tokens` a read would find. Renews nothing, and counts as no read."""
        ids, scope = _key(model, tokens, namespace)
        with self._changing():
            return self.index.peek(ids, scope)

    @contextmanager
    def hold(self, model: Transformer, tokens: Tokens, *, namespace: str = "") -> Iterator[int]:
        """Keep the longest stored prefix of `tokens` from eviction and expiry; yield its length."""
        ids, scope = _key(model, tokens, namespace)
        with self._changing() as now:
            match = self.index.match(ids, now, scope)
            self.index.pin(match)
        try:
            yield len(match.handles)
        finally:
            with self._changing():
                self.index.unpin(match)

    def stats(self) -> StoreStats:
        with self._changing():
            tokens, pool = self.index.num_tokens, self._pool
            return StoreStats(
                tokens=tokens,
                bytes=tokens * pool.config.kv_bytes_per_token if pool else 0,
                allocated_bytes=sum(slab.nbytes for slab in pool.slabs) if pool else 0,
                **self._counts,
            )

    def runs(self) -> list[Run]:
        """What is stored now, as a tree. `engine.show_store()` draws it with its text."""
        with self._changing():
            return list(self.index.runs())

    def clear(self) -> None:
        """Forget every prefix, held or not. The counters keep their totals."""
        with self._lock:
            self._forget_everything()

    def warm_up(self, model: Transformer, cache: KVCache) -> KVCache:
        """Hash the weights and compile the copies now. Consumes the cache passed in."""
        pool = self._pool_for(model, cache)
        fingerprint(model)
        with self._changing():
            return pool.warm_up(cache)

    def _pool_for(self, model: Transformer, cache: KVCache) -> SlotPool:
        check_type("model", model, Transformer)
        check_cache(cache, model.config)
        buffer, mesh = cache.keys[0], mesh_of(model)
        if mesh and getattr(buffer, "committed", False) and buffer.devices() != set(mesh.devices):
            raise ValueError("this cache is on other devices than the model")
        with self._lock:
            pool = self._pool = self._pool or SlotPool(model.config, self.max_bytes, mesh)
            if (pool.config.kv_layout, pool.mesh) != (model.config.kv_layout, mesh):
                raise ValueError(
                    "this store already serves a model whose KV has another shape or dtype, "
                    "or is on other devices; give each a PrefixStore of its own"
                )
            return pool

    @contextmanager
    def _changing(self) -> Iterator[float]:
        """Take the lock, drop what has expired, and yield the time."""
        with self._lock:
            now = self.clock()
            try:
                if self.ttl is not None and self._pool is not None:
                    expired = self.index.expire(used_before=now - self.ttl)
                    self._pool.release(expired)
                    self._counts["expired_tokens"] += len(expired)
                yield now
            except BaseException:
                # Ctrl-C may leave the index and the pool at odds. A cache may forget; never lie.
                self._forget_everything()
                raise

    def _forget_everything(self) -> None:
        self.index.clear()
        if self._pool is not None:
            self._pool.clear()


def _key(model: Transformer, tokens: Tokens, namespace: str) -> tuple[list[int], tuple[str, str]]:
    """What the index files KV under: the token ids, within a model and a namespace."""
    check_type("model", model, Transformer)
    check_type("namespace", namespace, str)
    ids = checked_token_ids(tokens, model.config.vocab_size).tolist() if np.size(tokens) else []
    return ids, (fingerprint(model), namespace)
