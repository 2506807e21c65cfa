"""The engine: a model, its tokenizer and a prefix store, put to work on a prompt."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from minitransformer import DEFAULT_MODEL
from minitransformer.checkpoints.chat_template import Message
from minitransformer.checkpoints.loading import load, load_tokenizer
from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.engine.reply import Reply, StopReason, Stream
from minitransformer.engine.sampling import Sampler
from minitransformer.engine.text import Detokenizer, StopStrings
from minitransformer.model.cache import KVCache
from minitransformer.model.checks import check_integer, check_type
from minitransformer.model.inference import CHUNK_SIZES, decode, prefill
from minitransformer.model.transformer import Tokens, Transformer, checked_tokens
from minitransformer.store.prefix_store import PrefixStore

DEFAULT_CACHE_BYTES = 2**30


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
    ) -> "Engine":
        return cls(load(name, dtype=dtype), load_tokenizer(name), store=store, capacity=capacity)

    def generate(self, prompt: str | Tokens, max_new_tokens: int = 64, **options: Any) -> Reply:
        """Continue a text or a list of token ids. The options are those of `stream`."""
        return self.stream(prompt, max_new_tokens, **options).reply

    def chat(self, messages: Sequence[Message], max_new_tokens: int = 64, **options: Any) -> Reply:
        """Answer a conversation. The options are those of `stream`."""
        return self.generate(self.tokenizer.encode_chat(messages), max_new_tokens, **options)

    def stream(
        self,
        prompt: str | Tokens,
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        namespace: str = "",
        use_cache: bool = True,
    ) -> Stream:
        """Check a request now, and return the iterator that will run it.

        With `use_cache=False` the store is neither read nor written.
        """
        check_integer("max_new_tokens", max_new_tokens, minimum=0)
        check_type("namespace", namespace, str)
        sample, stop_strings = Sampler(temperature, top_k, top_p, seed), StopStrings(stop)
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        prompt_ids = checked_tokens(ids, self.model.config).tolist()
        if len(prompt_ids) > self.capacity:
            raise ValueError(
                f"{len(prompt_ids):,} tokens do not fit the engine's capacity of "
                f"{self.capacity:,}: shorten the prompt or raise `capacity`"
            )
        # The last new token is sampled but never run, so it needs no slot.
        limit = min(max_new_tokens, self.capacity - len(prompt_ids) + 1)
        return Stream(self._run(prompt_ids, limit, sample, stop_strings, namespace, use_cache))

    def warm_up(self) -> None:
        """Compile every shape now, so that no request has to. Stores nothing."""
        cache = self.store.warm_up(self.model, self._take_cache())
        for size in CHUNK_SIZES:
            filler = [0] * min(size, self.capacity)
            _, cache = prefill(self.model, filler, cache.truncated(0), donate=True)
        _, cache = decode(self.model, 0, cache.truncated(0), donate=True)
        self._spare_cache.append(jax.block_until_ready(cache))

    def _run(
        self,
        prompt: list[int],
        limit: int,
        sample: Sampler,
        stop_strings: StopStrings,
        namespace: str,
        use_cache: bool,
    ) -> Generator[str, None, Reply]:
        """One request. It holds no lock between pieces, so dropping it harms nothing."""
        started = time.perf_counter()
        # The same arrays in a new model, so that an edit to a weight cannot change this request.
        model = jax.tree.map(_frozen, self.model)
        store, cache = self.store, self._take_cache()
        if use_cache:
            # The store holds KV, not logits. To get those, the last token is always run.
            cache = store.read(model, prompt[:-1], cache, namespace=namespace, donate=True)
        cached_tokens = int(cache.length)
        logits, cache = prefill(model, prompt[cached_tokens:], cache, donate=True)
        first_logits = np.array(logits)
        token = sample(first_logits)
        time_to_first_token = time.perf_counter() - started
        if use_cache:
            store.write(model, prompt, cache, namespace=namespace)

        detokenizer = Detokenizer(self.tokenizer, prompt)
        tokens: list[int] = []
        text = ""
        ended = False
        while len(tokens) < limit and not ended and not stop_strings.found:
            if tokens:
                logits, cache = decode(model, token, cache, donate=True)
                token = sample(np.asarray(logits))
            tokens.append(token)
            ended = token in self.tokenizer.end_tokens
            last = ended or len(tokens) == limit
            piece = detokenizer.add([] if ended else [token], last=last)
            piece = stop_strings.add(piece, last=last)
            text += piece
            yield piece

        if use_cache and len(tokens) > 1:
            store.write(model, prompt + tokens[:-1], cache, namespace=namespace)
        self._spare_cache.append(cache)
        reason: StopReason
        reason = "stop_string" if stop_strings.found else "end_token" if ended else "length"
        return Reply(
            text, tokens, reason, len(prompt), cached_tokens, time_to_first_token, first_logits
        )

    def _take_cache(self) -> KVCache:
        try:
            return self._spare_cache.pop().truncated(0)
        except IndexError:
            return KVCache.empty(self.model.config, self.capacity)


def _frozen(weight: jax.Array | np.ndarray) -> jax.Array:
    return weight if isinstance(weight, jax.Array) else jax.device_put(weight.copy())
