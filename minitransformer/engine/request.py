"""One request: what was asked, and the reply so far. It never touches KV."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.engine.disk_tier import Fetch
from minitransformer.engine.reply import Reply, StopReason
from minitransformer.engine.sampling import NOT_FINITE, Sampler
from minitransformer.engine.scheduler import Job
from minitransformer.engine.snapshot import Snapshot
from minitransformer.engine.text import Detokenizer, StopStrings
from minitransformer.kernels.tuning import Tuning
from minitransformer.model.checks import check_integer, check_type


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `generate`, `stream`, `chat` and `generate_many` take besides a prompt."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    namespace: str = ""
    use_cache: bool = True  # False neither reads nor writes the store
    max_reused: int | None = None  # read at most this many tokens from the store
    max_stored: int | None = None  # and keep at most this many in it

    def __post_init__(self) -> None:
        check_type("namespace", self.namespace, str)
        check_type("use_cache", self.use_cache, bool)
        for name in ("max_reused", "max_stored"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), minimum=0)

    @classmethod
    def named(cls, **options: Any) -> "Options":
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise ValueError(f"there is no option {unknown[0]!r}; there are {', '.join(known)}")
        return cls(**options)


class Request(Job):
    """Once it has been submitted, only the loop's thread may call its methods.

    The submitter sets the `on_` functions first, to hear from it. That thread calls them, in the
    middle of a step, so they must be quick and must not wait for the store.
    """

    def __init__(
        self,
        model: Snapshot,
        tokenizer: Tokenizer,
        prompt: list[int],
        limit: int,
        options: Options,
        tuning: Tuning,
    ) -> None:
        super().__init__(
            tokens=list(prompt),
            scope=(model.fingerprint, options.namespace) if options.use_cache else None,
            max_stored=len(prompt) + limit if options.max_stored is None else options.max_stored,
            batch_size=tuning.batch_sizes[-1],
            longest_wait=tuning.chunk_sizes[-1],
        )
        self.model, self.prompt_length, self.limit = model, len(prompt), limit
        self.options, self.max_reused = options, options.max_reused
        self.sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
        self.wanted = math.inf  # the loop rests while no request has fewer new tokens than this
        self.on_offer: Callable[[int], None] = _ignore  # so many tokens are stored; may come again
        self.on_prefilled: Callable[[], None] = _ignore
        self.on_text: Callable[[str], None] = _ignore  # once per token
        self.on_end: Callable[[], None] = _ignore  # once, however it ends
        self.fetch: Fetch | None = None  # its way to the store's disk, if that has one
        self._reused = 0
        self.error: BaseException | None = None
        self.has_started, self._offered_at = False, 0.0
        self.cached_tokens, self.time_to_first_token = 0, 0.0
        self.first_logits: np.ndarray | None = None  # the runner sets them
        self._stop_strings = StopStrings(options.stop)
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._end_tokens = tokenizer.end_tokens
        self._text, self._chunk_beside_streams = "", tuning.chunk_beside_streams

    @property
    def num_new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    def stream_to(self, on_text: Callable[[str], None]) -> None:
        """Someone is watching its text arrive, so others' prompts should pause it only briefly."""
        self.on_text, self.longest_wait = on_text, self._chunk_beside_streams

    def want_another(self) -> None:
        self.wanted += 1

    def reuse(self, stored: int) -> int:
        if not self.has_started:
            self._offered_at = time.perf_counter()  # the last offer ends its wait in the queue
        found = stored
        if self.fetch is not None:
            found = self.fetch.look(self.tokens[: self.options.max_reused], self.scope, stored)
        if not self.has_started:
            self.on_offer(found)
        most = len(self.tokens) - 1  # the store holds KV, not logits
        self._reused = min(found, most, most if self.max_reused is None else self.max_reused)
        return min(stored, self._reused)

    def start(self) -> None:
        if self.fetch is not None:
            self.fetch.into_pages(self.lease, self._reused)
        if not self.has_started:  # otherwise it is being resumed after a preemption
            self.has_started, self.cached_tokens = True, self.lease.length

    def add_token(self, token: int) -> None:
        if token == NOT_FINITE:
            self.max_stored = 0
            self.end(ValueError("the model gave NaN or infinite logits: check its weights"))
            return
        if self.num_new_tokens == 0:
            self.time_to_first_token = time.perf_counter() - self._offered_at
            self.on_prefilled()
        if self.limit > 0:
            self.tokens.append(token)
            last = self._stop_reason() is not None
            piece = self._detokenizer.add([] if token in self._end_tokens else [token], last=last)
            piece = self._stop_strings.add(piece, last=last)
            self._text += piece
            self.on_text(piece)
        if self._stop_reason() is not None:
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        """With an error, it has failed or been cancelled: it has no reply, and none is stored."""
        if not self.is_over:
            self.is_over, self.error = True, error
            if error is not None:
                self.max_stored = min(self.max_stored, self.prompt_length)
            on_end, self.fetch = self.on_end, None
            # They refer back to the submitter, and such a cycle would keep the pool's memory.
            self.on_offer = self.on_prefilled = self.on_text = self.on_end = _ignore
            on_end()

    def reply(self) -> Reply:
        """Once it is over. Raises what went wrong, if anything did."""
        if self.error is not None:
            raise self.error
        stop_reason = self._stop_reason()
        assert stop_reason is not None
        assert self.first_logits is not None
        return Reply(
            self._text,
            self.tokens[self.prompt_length :],
            stop_reason,
            self._stop_strings.found,
            self.prompt_length,
            self.cached_tokens,
            self.time_to_first_token,
            self.first_logits,
        )

    def _stop_reason(self) -> StopReason | None:
        if self._stop_strings.found:
            return "stop_string"
        if self.num_new_tokens and self.tokens[-1] in self._end_tokens:
            return "end_token"
        return "length" if self.num_new_tokens == self.limit else None


class Cancelled(Exception):
    """Ends a request that nobody is waiting for any more."""


def _ignore(*news: object) -> None:
    pass
