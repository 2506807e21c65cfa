"""The pieces of work that the suites time. Time does not depend on what the weights say."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from minitransformer.bench.results import Measurement
from minitransformer.bench.timing import Seconds, Timing
from minitransformer.checkpoints.tiny import tiny_tokenizer
from minitransformer.engine.engine import Engine
from minitransformer.engine.prefix_store import PrefixStore
from minitransformer.model.cache import KVCache
from minitransformer.model.config import Config
from minitransformer.model.costs import step_flops
from minitransformer.model.inference import decode, prefill
from minitransformer.model.transformer import Transformer

DECODE_STEPS = 16


def random_model(config: Config) -> Transformer:
    return Transformer(config, rngs=nnx.Rngs(0))


def random_tokens(length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def step_measurement(
    series: str, config: Config, cached: int, new: int, timing: Timing, floor: float | None = None
) -> Measurement:
    width = config.num_heads * config.head_width
    return Measurement(series, cached, new, width, step_flops(config, new, cached), timing, floor)


class Steps:
    """Prefill and decode on one donated cache, whose length is simply set for each step."""

    def __init__(self, model: Transformer, capacity: int) -> None:
        self.model, self.cache = model, KVCache.empty(model.config, capacity)
        self.tokens = np.array(random_tokens(capacity))

    def run(self, cached: int, new: int) -> Array:
        if cached + new > len(self.tokens):
            raise ValueError(f"{cached + new:,} tokens exceed a capacity of {len(self.tokens):,}")
        tokens = self.tokens[cached : cached + new]
        cache = replace(self.cache, length=jax.device_put(np.int32(cached)))
        if new == 1:
            logits, self.cache = decode(self.model, tokens[0], cache, donate=True)
        else:
            logits, self.cache = prefill(self.model, tokens, cache, donate=True)
        return logits


def bench_engine(model: Transformer, capacity: int) -> Engine:
    """An engine that never stops early, with a store as large as its cache."""
    tokenizer = tiny_tokenizer()
    tokenizer.end_tokens = frozenset()
    store = PrefixStore(max_bytes=capacity * model.config.kv_bytes_per_token, ttl=None)
    return Engine(model, tokenizer, store=store, capacity=capacity)


def cold_request(engine: Engine, length: int) -> Seconds:
    return Seconds(engine.generate(random_tokens(length), 1, use_cache=False).time_to_first_token)


def time_per_token(engine: Engine, context: int, *, use_cache: bool) -> Seconds:
    """The mean over some decode steps of one reply, with sampling and detokenizing."""
    stream = engine.stream(random_tokens(context), 1 + DECODE_STEPS, use_cache=use_cache)
    next(stream)  # the prefill
    started = time.perf_counter()
    for _ in range(DECODE_STEPS):
        next(stream)
    return Seconds((time.perf_counter() - started) / DECODE_STEPS)


class Hits:
    """Requests that find a known number of tokens in the store, and compute the rest."""

    def __init__(self, engine: Engine, longest_prefix: int) -> None:
        self.engine, self.prefix = engine, random_tokens(longest_prefix)
        engine.generate(self.prefix, 0)
        self.requests_made: Counter[int] = Counter()

    def run(self, cached: int, new: int) -> Seconds:
        # Suffixes are stored too, so each must start with a token not yet seen at that place.
        self.requests_made[cached] += 1
        taken = self.prefix[cached] if cached < len(self.prefix) else 0
        fresh = (taken + self.requests_made[cached]) % self.engine.model.config.vocab_size
        with self.engine.store.hold(self.engine.model, self.prefix):
            reply = self.engine.generate([*self.prefix[:cached], *[fresh] * new], 1)
        if reply.cached_tokens != cached:
            raise ValueError(f"expected a hit of {cached:,} tokens, not {reply.cached_tokens:,}")
        return Seconds(reply.time_to_first_token)


def engine_case(hits: Hits, cached: int, new: int) -> Callable[[], Seconds]:
    """A cold request, a hit or, with one new token, a decode step: each as a user would get it."""
    if cached == 0:
        return partial(cold_request, hits.engine, new)
    if new == 1:
        return partial(time_per_token, hits.engine, cached, use_cache=True)
    return partial(hits.run, cached, new)
