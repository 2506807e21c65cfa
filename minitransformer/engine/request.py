"""The plain data of the engine: a request, a batch of them, and what comes of it. Needs no JAX."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from minitransformer.model.checks import check_integer, check_number, check_type
from minitransformer.store.index import Lifetimes, Scope
from minitransformer.store.pages import PageTable

Status = Literal["waiting", "prefilling", "decoding", "over"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `generate`, `stream`, `chat` and `generate_many` take besides a prompt."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    logprobs: bool = False
    stop: str | Sequence[str] = ()
    namespace: str = ""
    use_cache: bool = True  # False neither reads nor writes the store
    max_reused: int | None = None  # read at most this many tokens from the store
    max_stored: int | None = None  # and keep at most this many in it

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, allow_zero=True)
        check_number("top_p", self.top_p)
        if self.top_p > 1:
            raise ValueError(f"top_p must be at most 1, not {self.top_p!r}")
        for name, minimum in {"top_k": 1, "seed": 0, "max_reused": 0, "max_stored": 0}.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), minimum)
        for name, kind in {"logprobs": bool, "namespace": str, "use_cache": bool}.items():
            check_type(name, getattr(self, name), kind)
        strings = self.stop_strings
        if not isinstance(strings, list | tuple) or not all(
            isinstance(string, str) and string for string in strings
        ):
            raise ValueError(
                f"stop must be a string or a list of them, none empty, not {strings!r}"
            )

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @classmethod
    def named(cls, **options: Any) -> "Options":
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise ValueError(f"there is no option {unknown[0]!r}; there are {', '.join(known)}")
        return cls(**options)


@dataclass(eq=False, repr=False)
class Request:
    # What was asked.
    tokens: list[int]  # the prompt, and then the reply so far
    max_new_tokens: int
    options: Options = field(default_factory=Options)
    model: Any = None  # the FlatModel that runs it; the scheduler has no need of one
    scope: Scope = None  # whom it may share KV with. With None, it does not use the store
    end_tokens: Collection[int] = ()
    capacity: int = 0  # its engine's longest sequence, which the pool makes room for
    seed: int = 0  # the options' own, or a random one

    # How its caller wants it served.
    batch_size: int = 0  # a queue may ask for larger batches than the usual
    is_queued: bool = False  # it is one of `generate_many`'s
    is_streamed: bool = False  # someone is watching its text arrive
    keeps_logits: bool = True
    tokens_wanted: float = math.inf  # a stream's reader asks for them one at a time
    # The server's one hook. It is told how many tokens are stored, and may then change `options`
    # and `lifetimes`.
    on_admit: Callable[[int], None] | None = None
    lifetimes: Lifetimes = ()
    # For a hybrid model: lengths at which to save its state, besides the usual ones.
    save_at: set[int] = field(default_factory=set)

    # How far it has come.
    status: Status = "waiting"
    table: PageTable = field(default_factory=PageTable)
    admitted_at: float | None = None  # when it first left the line
    cached_tokens: int = 0
    error: BaseException | None = None  # if it failed, or was cancelled

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def num_new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_wanted(self) -> bool:
        """Whether anyone is waiting for its next token."""
        return self.num_new_tokens < self.tokens_wanted


@dataclass(frozen=True)
class Row:
    """One request's part in a step: its `count` tokens from position `start` on."""

    request: Request
    start: int
    count: int

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def is_last(self) -> bool:
        """False for a chunk that more of the prompt follows, after which nothing is sampled."""
        return self.end == len(self.request.tokens)

    @property
    def tokens(self) -> list[int]:
        return self.request.tokens[self.start : self.end]


class Batch(NamedTuple):
    """A prefill has one row, of many tokens. A decode has many rows, of one token each."""

    rows: list[Row]
    is_prefill: bool


class Sample(NamedTuple):
    """The token that follows a row."""

    token: int
    logprob: float | None = None  # if the request asked for it
    logits: Float[np.ndarray, "V"] | None = None  # for a reply's first token only


# What came of a row: a sample, or why there is none. None if more of its prompt is still to come.
Result = Sample | Exception | None


class Cancelled(Exception):
    """Ends a request that nobody is waiting for any more."""
