"""The engine: a model, its tokenizer and a prefix store, put to work on prompts."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from jax.sharding import Mesh

from minitransformer import DEFAULT_MODEL
from minitransformer.checkpoints.chat_template import Message
from minitransformer.checkpoints.loading import load, load_tokenizer
from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.engine.drawing import StoreDrawing
from minitransformer.engine.ordering import ORDERS, longest_prefix_first
from minitransformer.engine.prefix_store import PrefixStore
from minitransformer.engine.reply import Reply, Stream
from minitransformer.engine.request import Cancelled, Options, Request
from minitransformer.engine.snapshot import Snapshot
from minitransformer.model.array_checks import checked_tokens
from minitransformer.model.checks import check_integer, check_type
from minitransformer.model.transformer import Tokens, Transformer

DEFAULT_CAPACITY_BYTES = 2**30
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
        kv_dtype: str | None = None,
        mesh: Mesh | None = None,
    ) -> "Engine":
        model = load(name, dtype=dtype, kv_dtype=kv_dtype, mesh=mesh)
        return cls(model, load_tokenizer(name), store=store, capacity=capacity)

    def generate(self, prompt: Prompt, max_new_tokens: int = 64, **options: Any) -> Reply:
        """Continue a text or a list of token ids. docs/usage.md lists the options."""
        request = self.request(prompt, max_new_tokens, **options)
        self._run_all([request], at_once=1)
        return request.reply()

    def chat(self, messages: Sequence[Message], max_new_tokens: int = 64, **options: Any) -> Reply:
        """Answer a conversation. The options may include its template's, as `enable_thinking`."""
        template = self.tokenizer.chat_template
        names = (template.options - {each.name for each in fields(Options)}) if template else set()
        for_template = {name: options.pop(name) for name in names & set(options)}
        prompt = self.tokenizer.encode_chat(messages, **for_template)
        return self.generate(prompt, max_new_tokens, **options)

    def stream(self, prompt: Prompt, max_new_tokens: int = 64, **options: Any) -> Stream:
        """Check a request now, and return the iterator that will run it."""
        return Stream(self._pieces(self.request(prompt, max_new_tokens, **options)))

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
        """Serve a queue in that `order`, `batch_size` at once. Replies are in the prompts' order.

        `namespace` is one for all, or a list with one for each. All are checked before any runs.
        """
        batch_size = self.store.tuning.batch_sizes[-1] if batch_size is None else batch_size
        check_integer("batch_size", batch_size, minimum=1)
        if order not in ORDERS:
            raise ValueError(f"order must be one of {ORDERS}, not {order!r}")
        queue = requests = self._requests(prompts, namespace, max_new_tokens, options)
        for request in requests:
            request.batch_size = max(request.batch_size, batch_size)
        if order == "longest_prefix":
            tokens, scopes = [r.tokens for r in requests], [r.scope for r in requests]
            stored = self.store.ask(lambda: list(map(self.store.index.peek, tokens, scopes)))
            queue = [requests[number] for number in longest_prefix_first(tokens, scopes, stored)]
        self._run_all(queue, batch_size)
        return [request.reply() for request in requests]

    def warm(self, prefix: Prompt, *, namespace: str = "") -> int:
        """Store a prefix ahead of the traffic that needs it. Returns how many tokens are stored."""
        request = self.request(prefix, 0, namespace=namespace)
        self._run_all([request], at_once=1)
        return self.store.peek(self.model, request.tokens, namespace=namespace)

    def warm_up(self, *, batches: bool = True) -> None:
        """Take the pool's memory and compile every shape now, so that no request has to.

        `batches=False` is for a program that runs one request at a time. A `batch_size` above the
        default still compiles, when first used.
        """
        model, worker = self.request([0], 0).model, self.store.worker  # which hashes the weights
        batch_sizes = self.store.tuning.batch_sizes if batches else (1,)
        worker.call(lambda: worker.machine_for(model).reserve(self.capacity))
        worker.call(lambda: worker.machine_for(model).warm_up(model, batch_sizes))

    def show_store(self) -> StoreDrawing:
        """The store's counters and its tree, with the text. Print it, or show it in a notebook."""
        return StoreDrawing(self.store.runs(), self.tokenizer.spell, self.store.stats())

    # `request`, `submit` and `cancel` are what the calls above, and the server, are made of.

    def request(self, prompt: Prompt, max_new_tokens: int, **options: Any) -> Request:
        """A checked request, which has not been submitted."""
        return self._request(Snapshot(self.model), prompt, max_new_tokens, options)

    def submit(self, request: Request) -> None:
        """Put a request in line, and return at once."""
        if request.model.spans_processes:  # each would meet the caller's next call at another step
            raise ValueError("a model that is spread over processes cannot run in the background")
        self.store.worker.post(partial(self._enqueue, request))

    def cancel(self, request: Request, reason: str = "the request was cancelled") -> None:
        """End a request before the next step, and free its pages. One that is over is left so."""
        self.store.worker.post(lambda: self._end(request, reason))

    def _enqueue(self, request: Request) -> None:
        try:
            self.store.worker.machine_for(request.model).enqueue(request, self.capacity)
        except Exception as error:
            request.end(error)

    def _end(self, request: Request, reason: str) -> None:
        request.end(Cancelled(reason))
        if self.store.worker.machine is not None:
            self.store.worker.machine.remove_those_over()

    def _run_all(self, requests: Sequence[Request], at_once: int) -> None:
        """As each request ends the next is submitted, so other callers need not wait for all."""
        queue = deque(requests)
        ended: SimpleQueue[Request] = SimpleQueue()

        # These run on the loop's thread, so a queue is batched in the same way every time.
        def start(count: int) -> None:
            for _ in range(min(count, len(queue))):
                self._enqueue(queue.popleft())

        def cancel_all() -> None:
            for request in reversed(requests):
                self._end(request, "its queue was cancelled")

        def replace(request: Request) -> None:
            ended.put(request)
            stored = self.store.index.peek(request.tokens, request.scope)
            if len(requests) > 1 and request.num_new_tokens > 1 and stored < request.prompt_length:
                request.max_stored = 0  # later prompts have evicted it; do not evict them in turn
            if request.error is None:
                start(1)
            elif not isinstance(request.error, Cancelled):
                self.store.worker.post(cancel_all)  # from here, so that no further step is taken

        for request in requests:
            request.on_end = partial(replace, request)
        try:
            self.store.worker.call(partial(start, at_once))
            for _ in requests:
                if (error := ended.get().error) is not None:
                    raise error
        except BaseException:
            self.store.worker.post(cancel_all)
            raise
        self.store.wait_for_the_disk()

    def _pieces(self, request: Request) -> Generator[str, None, Reply]:
        pieces: SimpleQueue[str | None] = SimpleQueue()
        request.stream_to(pieces.put)
        request.wanted, request.on_end = 1, partial(pieces.put, None)
        try:
            self.store.worker.call(partial(self._enqueue, request))
            while (piece := pieces.get()) is not None:
                yield piece
                self.store.worker.post(request.want_another)
        finally:
            self.cancel(request)
        self.store.wait_for_the_disk()
        return request.reply()

    def _request(
        self, model: Snapshot, prompt: Prompt, max_new_tokens: int, options: dict[str, Any]
    ) -> Request:
        check_integer("max_new_tokens", max_new_tokens, minimum=0)
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        prompt_ids = checked_tokens(ids, model.config).tolist()
        if len(prompt_ids) > self.capacity:
            raise ValueError(
                f"{len(prompt_ids):,} tokens do not fit the engine's capacity of "
                f"{self.capacity:,}: shorten the prompt or raise `capacity`"
            )
        # The last new token needs no slot.
        limit = min(max_new_tokens, self.capacity - len(prompt_ids) + 1)
        checked = Options.named(**options)
        return Request(model, self.tokenizer, prompt_ids, limit, checked, self.store.tuning)

    def _requests(
        self, prompts: Any, namespace: Any, max_new_tokens: int, options: dict[str, Any]
    ) -> list[Request]:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ValueError("prompts must be a list of prompts; for just one, use `generate`")
        model, prompts = Snapshot(self.model), list(prompts)
        self._request(model, [0], max_new_tokens, options)  # a bad option is no one prompt's fault
        namespaces = (
            namespace if isinstance(namespace, list | tuple) else [namespace] * len(prompts)
        )
        if len(namespaces) != len(prompts):
            raise ValueError(f"{len(prompts)} prompts came with {len(namespaces)} namespaces")
        requests = []
        for number, (prompt, name) in enumerate(zip(prompts, namespaces, strict=True)):
            try:
                own_options = options | {"namespace": name}
                requests.append(self._request(model, prompt, max_new_tokens, own_options))
            except ValueError as error:
                raise ValueError(f"prompt {number}: {error}") from error
        return requests
