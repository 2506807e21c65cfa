"""The engine: a model, its tokenizer and a prefix store, put to work on prompts."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from minitransformer import DEFAULT_MODEL
from minitransformer.checkpoints.chat_template import Message
from minitransformer.checkpoints.loading import load, load_tokenizer
from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.engine import scheduler
from minitransformer.engine.batch import Batch
from minitransformer.engine.compiling import compile_batches, compile_steps
from minitransformer.engine.reply import Reply, Stream
from minitransformer.engine.request import Options, Request, fetch
from minitransformer.engine.scheduler import Job
from minitransformer.model.cache import KVCache
from minitransformer.model.checks import check_integer, check_type
from minitransformer.model.inference import forward_in_place, prefill
from minitransformer.model.sharding import empty_cache, mesh_of
from minitransformer.model.transformer import Tokens, Transformer, checked_tokens
from minitransformer.model.tuning import tuning
from minitransformer.store.drawing import StoreDrawing
from minitransformer.store.prefix_store import PrefixStore

DEFAULT_CACHE_BYTES = 2**30
Prompt = str | Tokens


class Engine:
    """Generates text, and reuses the KV of earlier prompts. Safe to use from many threads.

    Each running request has a cache of `capacity` tokens, for its prompt and its reply. By default
    that is the model's context, or what fits in 1 GiB if that is less.
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        *,
        store: PrefixStore | None = None,
        capacity: int | None = None,
    ) -> None:
        store = PrefixStore() if store is None else store
        check_type("model", model, Transformer)
        check_type("tokenizer", tokenizer, Tokenizer)
        check_type("store", store, PrefixStore)
        if capacity is None:
            capacity = DEFAULT_CACHE_BYTES // model.config.kv_bytes_per_token
        check_integer("capacity", capacity, minimum=1)
        self.model, self.tokenizer, self.store = model, tokenizer, store
        self.capacity = min(capacity, model.config.context_length)
        self._spare_cache: deque[KVCache] = deque(maxlen=1)  # saves allocating one per request

    @classmethod
    def load(
        cls,
        name: str | Path = DEFAULT_MODEL,
        *,
        store: PrefixStore | None = None,
        capacity: int | None = None,
        dtype: str = "float32",
        mesh: Mesh | None = None,
    ) -> "Engine":
        model = load(name, dtype=dtype, mesh=mesh)
        return cls(model, load_tokenizer(name), store=store, capacity=capacity)

    def generate(self, prompt: Prompt, max_new_tokens: int = 64, **options: Any) -> Reply:
        """Continue a text or a list of token ids. For the options, see `Options`."""
        return self.stream(prompt, max_new_tokens, **options).reply

    def chat(self, messages: Sequence[Message], max_new_tokens: int = 64, **options: Any) -> Reply:
        """Answer a conversation."""
        return self.generate(self.tokenizer.encode_chat(messages), max_new_tokens, **options)

    def stream(self, prompt: Prompt, max_new_tokens: int = 64, **options: Any) -> Stream:
        """Check a request now, and return the iterator that will run it."""
        return Stream(self._run(self._request(prompt, max_new_tokens, **options)))

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        order: str = "longest_prefix",
        batch_size: int | None = None,
        namespace: str | Sequence[str] = "",
        **options: Any,
    ) -> list[Reply]:
        """Serve a queue in that `order`, decoding in batches. Replies are in the prompts' order.

        `namespace` is one for all, or a list with one for each. All are checked before any runs.
        """
        batch_size = tuning().batch_sizes[-1] if batch_size is None else batch_size
        check_integer("batch_size", batch_size, minimum=1)
        if order not in scheduler.ORDERS:
            raise ValueError(f"order must be one of {scheduler.ORDERS}, not {order!r}")
        requests = self._requests(prompts, namespace, max_new_tokens, options)
        jobs = [self._job(number, request, order) for number, request in enumerate(requests)]
        if order == "longest_prefix":
            jobs = scheduler.longest_prefix_first(jobs)
        batch_cache = None
        for members in scheduler.batches(jobs, batch_size, self.capacity):
            if len(members) == 1 or max_new_tokens < 2:  # nothing to decode together
                for job in members:
                    list(self._run(requests[job.number]))
            else:
                rows = min(
                    size for size in (*tuning().batch_sizes, batch_size) if size >= len(members)
                )
                batch = Batch(_snapshot(self.model), batch_cache or self._new_cache(), rows)
                self._run_together(batch, members, [requests[job.number] for job in members])
                batch_cache = batch.cache
        return [request.reply() for request in requests]

    def warm(self, prefix: Prompt, *, namespace: str = "") -> int:
        """Store a prefix ahead of the traffic that needs it. Returns how many tokens are stored."""
        request = self._request(prefix, 0, namespace=namespace)
        list(self._run(request))
        return self.store.peek(self.model, request.prompt, namespace=namespace)

    def warm_up(self, *, batches: bool = True) -> None:
        """Compile every shape now, so that no request has to. Stores nothing.

        `batches=False` leaves out what only `generate_many` needs. A `batch_size` above the default
        still compiles, when first used.
        """
        cache = self.store.warm_up(self.model, self._take_cache())
        cache = compile_steps(self.model, cache.with_length(0))
        if batches:
            compile_batches(self.model, cache, self._new_cache())
        self._spare_cache.append(cache)

    def show_store(self) -> StoreDrawing:
        """The store's counters and its tree, with the text. Print it, or show it in a notebook."""
        return StoreDrawing(self.store.runs(), self.tokenizer.spell, self.store.stats())

    def _run(self, request: Request) -> Generator[str, None, Reply]:
        """One request. It holds no lock between pieces, so dropping it harms nothing."""
        started, model = time.perf_counter(), _snapshot(self.model)
        next_token, cache = self._prefill(model, request, self._take_cache(), started)
        while request.stop_reason is None:
            token = next_token  # still on the device, and perhaps still being computed
            may_have_a_successor = len(request.tokens) + 1 < request.limit
            if may_have_a_successor:
                # JAX returns at once, so the device runs the next step while Python deals with
                # this token. If this one ends the reply, that step is wasted.
                logits, cache = forward_in_place(model, token, 1, cache)
                next_token = request.sample(logits)
            yield request.add(fetch(token))
        if len(request.tokens) > 1:
            self._store(model, request, cache)
        self._spare_cache.append(cache)
        return request.reply()

    def _prefill(
        self, model: Transformer, request: Request, cache: KVCache, started: float
    ) -> tuple[Int[Array, "1"], KVCache]:
        """Look the prompt up, compute the rest, sample the first token, and store what is new."""
        options = request.options
        if options.use_cache:
            # The store holds KV, not logits. To get those, the last token is always run.
            wanted = request.prompt[:-1][: options.max_reused]
            cache = self.store.read(model, wanted, cache, namespace=options.namespace, donate=True)
            request.cached_tokens = int(cache.length)
        logits, cache = prefill(model, request.prompt[request.cached_tokens :], cache, donate=True)
        token = request.sample(logits)
        fetch(token)
        request.time_to_first_token = time.perf_counter() - started
        request.first_logits = np.array(logits)
        self._store(model, request, cache)
        return token, cache

    def _run_together(self, batch: Batch, jobs: list[Job], requests: list[Request]) -> None:
        """Prefill one by one, so that each finds what the last stored. Then decode all at once."""
        cache = self._take_cache()
        for job, request in zip(jobs, requests, strict=True):
            started = time.perf_counter()
            token, cache = self._prefill(batch.model, request, cache.with_length(0), started)
            request.add(fetch(token))
            batch.add(job, cache)
        self._spare_cache.append(cache)
        while running := {row: r for row, r in enumerate(requests) if r.stop_reason is None}:
            logits = batch.step({row: request.tokens[-1] for row, request in running.items()})
            for row, request in running.items():
                request.add(fetch(request.sample(logits[row])))
        for row, request in enumerate(requests):
            self._store(batch.model, request, batch.cache, at=batch.slots(row))

    def _store(
        self, model: Transformer, request: Request, cache: KVCache, at: list[int] | None = None
    ) -> None:
        if request.options.use_cache:
            namespace = request.options.namespace
            self.store.write(model, request.tokens_to_store, cache, namespace=namespace, at=at)

    def _request(self, prompt: Prompt, max_new_tokens: int, **options: Any) -> Request:
        check_integer("max_new_tokens", max_new_tokens, minimum=0)
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        prompt_ids = checked_tokens(ids, self.model.config).tolist()
        if len(prompt_ids) > self.capacity:
            raise ValueError(
                f"{len(prompt_ids):,} tokens do not fit the engine's capacity of "
                f"{self.capacity:,}: shorten the prompt or raise `capacity`"
            )
        # The last new token needs no slot.
        limit = min(max_new_tokens, self.capacity - len(prompt_ids) + 1)
        return Request(prompt_ids, limit, Options.named(**options), self.tokenizer)

    def _requests(
        self, prompts: Any, namespace: Any, max_new_tokens: int, options: dict[str, Any]
    ) -> list[Request]:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ValueError("prompts must be a list of prompts; for just one, use `generate`")
        self._request([0], max_new_tokens, **options)  # a bad option is no one prompt's fault
        prompts = list(prompts)
        namespaces = (
            namespace if isinstance(namespace, list | tuple) else [namespace] * len(prompts)
        )
        if len(namespaces) != len(prompts):
            raise ValueError(f"{len(prompts)} prompts came with {len(namespaces)} namespaces")
        requests = []
        for number, (prompt, name) in enumerate(zip(prompts, namespaces, strict=True)):
            try:
                requests.append(self._request(prompt, max_new_tokens, namespace=name, **options))
            except ValueError as error:
                raise ValueError(f"prompt {number}: {error}") from error
        return requests

    def _job(self, number: int, request: Request, order: str) -> Job:
        namespace, stored = request.options.namespace, 0
        if request.options.use_cache and order == "longest_prefix":  # only that order asks
            stored = self.store.peek(self.model, request.prompt, namespace=namespace)
        return Job(number, request.prompt, namespace, max(request.limit - 1, 0), stored)

    def _take_cache(self) -> KVCache:
        try:
            return self._spare_cache.pop().with_length(0)
        except IndexError:
            return self._new_cache()

    def _new_cache(self) -> KVCache:
        tile = tuning().key_tile  # whole tiles are read faster
        return empty_cache(self.model.config, -(-self.capacity // tile) * tile, mesh_of(self.model))


def _snapshot(model: Transformer) -> Transformer:
    """The same arrays in a new model, so that editing a weight cannot change a running request."""
    return jax.tree.map(
        lambda weight: weight if isinstance(weight, jax.Array) else jax.device_put(weight.copy()),
        model,
    )
