"""The engine: a model, its tokenizer and a prefix store, put to work on prompts."""

import secrets
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from jax.sharding import Mesh

from minitransformer import DEFAULT_MODEL
from minitransformer.checkpoints.chat_template import Message
from minitransformer.checkpoints.loading import load, load_tokenizer
from minitransformer.checkpoints.openings import MOST_DROPPED, reply_opening
from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.engine.drawing import StoreDrawing
from minitransformer.engine.fingerprint import fingerprint
from minitransformer.engine.prefix_store import PrefixStore
from minitransformer.engine.queues import ORDERS, run_queue
from minitransformer.engine.reply import Reply, ReplyWriter, Stream
from minitransformer.engine.request import Cancelled, Options, Request
from minitransformer.engine.thread import Event, Listener
from minitransformer.engine.warm_up import warm_up
from minitransformer.model.checks import (
    check_choice,
    check_fits_context,
    check_integer,
    check_type,
    checked_token_ids,
)
from minitransformer.model.flat import FlatModel
from minitransformer.model.transformer import Tokens, Transformer

DEFAULT_CAPACITY_BYTES = 2**30
MOST_LOGITS = 2**26  # that the replies to one queue may have between them: 256 MiB
Prompt = str | Tokens


class Engine:
    """Generates text, and reuses the KV of earlier prompts. Calls from many threads are batched.

    `capacity` is the most tokens that a prompt and its reply may have together. By default that is
    the model's context, or what fits in 1 GiB if that is less.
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
            capacity = DEFAULT_CAPACITY_BYTES // model.config.kv_bytes_per_token
        check_integer("capacity", capacity, minimum=1)
        self.model, self.tokenizer, self.store = model, tokenizer, store
        self.capacity = min(capacity, model.config.context_length)

    @classmethod
    def load(
        cls,
        name: str | Path = DEFAULT_MODEL,
        *,
        store: PrefixStore | None = None,
        capacity: int | None = None,
        dtype: str = "float32",
        activation_dtype: str | None = None,
        kv_dtype: str | None = None,
        mesh: Mesh | None = None,
    ) -> "Engine":
        model = load(
            name, dtype=dtype, activation_dtype=activation_dtype, kv_dtype=kv_dtype, mesh=mesh
        )
        return cls(model, load_tokenizer(name), store=store, capacity=capacity)

    def generate(self, prompt: Prompt, max_new_tokens: int = 64, **options: Any) -> Reply:
        """Continue a text or a list of token ids. docs/usage.md lists the options."""
        request = self.request(prompt, max_new_tokens, **options)
        with closing(Stream(self._pieces(request))) as stream:  # Ctrl-C closes it too
            return stream.reply

    def chat(self, messages: Sequence[Message], max_new_tokens: int = 64, **options: Any) -> Reply:
        """Answer a conversation. The options may include its template's, as `enable_thinking`."""
        template = self.tokenizer.chat_template
        names = (template.options - {each.name for each in fields(Options)}) if template else set()
        for_template = {name: options.pop(name) for name in names & set(options)}
        prompt = self.tokenizer.encode_chat(messages, **for_template)
        return self.generate(prompt, max_new_tokens, **options)

    def stream(self, prompt: Prompt, max_new_tokens: int = 64, **options: Any) -> Stream:
        """Check a request now, and return the iterator that will run it."""
        request = self.request(prompt, max_new_tokens, **options)
        request.is_streamed, request.tokens_wanted = True, 1
        return Stream(self._pieces(request))

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        order: str = "longest_prefix",
        batch_size: int | None = None,
        namespace: str | Sequence[str] = "",
        seed: int | Sequence[int | None] | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Serve a queue in that `order`, `batch_size` at once. Replies are in the prompts' order.

        `namespace` and `seed` are one for all, or a list with one for each. Every prompt is checked
        before any runs.
        """
        batch_size = self.store.tuning.batch_sizes[-1] if batch_size is None else batch_size
        check_integer("batch_size", batch_size, minimum=1)
        check_choice("order", order, ORDERS)
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ValueError("prompts must be a list of prompts; for just one, use `generate`")
        prompts, model, shared = list(prompts), self._flat_model(), Options.named(**options)
        check_integer("max_new_tokens", max_new_tokens, minimum=0)
        namespaces, seeds = _each("namespaces", namespace, prompts), _each("seeds", seed, prompts)
        name, writers = fingerprint(model) if shared.use_cache else None, []
        for number, prompt in enumerate(prompts):
            try:
                own = replace(shared, namespace=namespaces[number], seed=seeds[number])
                request = self._request(model, name, prompt, max_new_tokens, own)
            except ValueError as error:
                raise ValueError(f"prompt {number}: {error}") from error
            request.batch_size, request.is_queued = batch_size, len(prompts) > 1
            request.keeps_logits = len(prompts) * model.config.vocab_size <= MOST_LOGITS
            writers.append(ReplyWriter(request, self.tokenizer))
        return run_queue(self.store.thread, writers, order, at_once=batch_size)

    def warm(self, prefix: Prompt, *, namespace: str = "") -> int:
        """Store a prefix ahead of the traffic that needs it. Returns how many tokens are stored."""
        ids = self._ids(prefix)
        self.generate(ids, 0, namespace=namespace)
        return self.store.peek(self.model, ids, namespace=namespace)

    def warm_up(self, *, batches: bool = True) -> None:
        """Compile every shape of step now, so that no request has to.

        `batches=False` is for a program that runs one request at a time. A `batch_size` above the
        default still compiles, when first used.
        """
        model, thread = self._flat_model(), self.store.thread
        fingerprint(model)  # the first takes a while
        batch_sizes = self.store.tuning.batch_sizes if batches else (1,)
        thread.call(partial(warm_up, thread.core, model, self.capacity, batch_sizes))

    def show_store(self) -> StoreDrawing:
        """The store's counters and its tree, with the text. Print it, or show it in a notebook."""
        return StoreDrawing(self.store.runs(), self.tokenizer.spell, self.store.stats())

    # `request`, `submit` and `cancel` are for callers that cannot wait, such as the server.

    def request(self, prompt: Prompt, max_new_tokens: int, **options: Any) -> Request:
        """A checked request, which has not been submitted."""
        check_integer("max_new_tokens", max_new_tokens, minimum=0)
        model, checked = self._flat_model(), Options.named(**options)
        name = fingerprint(model) if checked.use_cache else None
        return self._request(model, name, prompt, max_new_tokens, checked)

    def submit(self, request: Request, listener: Listener) -> None:
        """Put a request in line, and return at once. The engine's thread will call `listener`."""
        if not request.model.placement().is_fully_addressable:
            # Each process would meet the caller's next call at a different step.
            raise ValueError("a model that is spread over processes cannot run in the background")
        self._submit(request, listener)

    def cancel(self, request: Request, reason: str = "the request was cancelled") -> None:
        """End a request before the next step, and free its pages. One that is over is left so."""
        self.store.thread.post(lambda: self.store.thread.end(request, Cancelled(reason)))

    def _submit(self, request: Request, listener: Listener) -> None:
        thread = self.store.thread
        thread.check_is_alive()
        thread.post(partial(thread.start, ReplyWriter(request, self.tokenizer), listener))

    def _pieces(self, request: Request) -> Generator[str, None, Reply]:
        """Hand a request to the engine's thread, and wait for what it sends back."""
        events: SimpleQueue[Event] = SimpleQueue()

        def want_another() -> None:
            request.tokens_wanted += 1

        try:
            self._submit(request, events.put)
            while isinstance(event := events.get(), str):
                if request.max_new_tokens > 0:
                    yield event
                self.store.thread.check_is_alive()
                self.store.thread.post(want_another)
        finally:
            self.cancel(request)
        if isinstance(event, BaseException):
            raise event
        return event

    def _kept_in_a_chat(self, ids: list[int]) -> set[int]:
        """Where the next turn will part from this prompt, if that is before its end."""
        opening = reply_opening(self.tokenizer)
        ends = range(max(len(ids) - MOST_DROPPED, len(opening)), len(ids)) if opening else ()
        return {end for end in ends if ids[end - len(opening) : end] == opening}

    def _flat_model(self) -> FlatModel:
        check_type("model", self.model, Transformer)
        return FlatModel(self.model)

    def _ids(self, prompt: Prompt) -> list[int]:
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        ids = checked_token_ids(ids, self.model.config.vocab_size).tolist()
        check_fits_context(len(ids), self.model.config.context_length)
        if len(ids) > self.capacity:
            raise ValueError(
                f"{len(ids):,} tokens do not fit the engine's capacity of "
                f"{self.capacity:,}: shorten the prompt or raise `capacity`"
            )
        return ids

    def _request(
        self, model: FlatModel, name: str | None, prompt: Prompt, most_new: int, options: Options
    ) -> Request:
        """`name` is the model's in the store, or None if the store is not to be used."""
        ids = self._ids(prompt)
        return Request(
            tokens=ids,
            max_new_tokens=min(most_new, self.capacity - len(ids) + 1),  # the last needs no slot
            options=options,
            model=model,
            scope=None if name is None else (name, options.namespace),
            end_tokens=self.tokenizer.end_tokens,
            capacity=self.capacity,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            save_at=self._kept_in_a_chat(ids) if model.state_bytes else set(),
        )


def _each(name: str, given: Any, prompts: Sequence[Prompt]) -> Sequence[Any]:
    """One for each prompt, whether there is `given` one for all or a list."""
    if not isinstance(given, list | tuple | range | np.ndarray):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise ValueError(f"{len(prompts)} prompts came with {len(given)} {name}")
    return list(given)
