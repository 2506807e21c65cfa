"""What a request gives back."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Float

StopReason = Literal["end_token", "stop_string", "length"]


@dataclass(frozen=True, eq=False)
class Reply:
    text: str  # without the end token or stop string
    tokens: list[int]  # all that were sampled, those of the end token or stop string too
    stop_reason: StopReason  # "length": max_new_tokens was reached, or the context is full
    stop_string: str | None  # the one that was found
    prompt_tokens: int
    cached_tokens: int  # those of the prompt whose prefill was skipped
    time_to_first_token: float  # seconds for look-up, prefill and one sample; not for queueing
    logits: Float[np.ndarray, "V"] = field(repr=False)  # behind the first new token

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


class Stream(Iterator[str]):
    """A reply's text, one piece per token. A piece is empty while text is held back.

    Work goes on only while someone waits for a token, and a stream may be dropped at any point.
    """

    def __init__(self, pieces: Generator[str, None, Reply]) -> None:
        self._pieces = pieces
        self._reply: Reply | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._reply = self._reply or end.value
            raise

    @property
    def reply(self) -> Reply:
        """The whole reply. Runs the stream to its end if need be."""
        for _ in self:
            pass
        if self._reply is None:
            raise ValueError("the stream was closed or interrupted, so it has no reply")
        return self._reply

    def close(self) -> None:
        self._pieces.close()
