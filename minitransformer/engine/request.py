"""One request: what was asked, and the reply so far. It never touches a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from jaxtyping import Array, Int

from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.engine.reply import Reply, StopReason
from minitransformer.engine.sampling import NOT_FINITE, Sampler
from minitransformer.engine.text import Detokenizer, StopStrings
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


class Request:
    def __init__(
        self, prompt: list[int], limit: int, options: Options, tokenizer: Tokenizer
    ) -> None:
        self.prompt, self.limit, self.options = prompt, limit, options
        self.sample = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
        self.tokens: list[int] = []
        # The engine fills these in when it prefills the prompt.
        self.cached_tokens, self.time_to_first_token, self.first_logits = 0, 0.0, np.empty(0)
        self._stop_strings = StopStrings(options.stop)
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._end_tokens = tokenizer.end_tokens
        self._text = ""

    @property
    def stop_reason(self) -> StopReason | None:
        if self._stop_strings.found:
            return "stop_string"
        if self.tokens and self.tokens[-1] in self._end_tokens:
            return "end_token"
        return "length" if len(self.tokens) == self.limit else None

    @property
    def tokens_to_store(self) -> list[int]:
        """The newest token has been sampled but not run, so it has no KV."""
        return (self.prompt + self.tokens[:-1])[: self.options.max_stored]

    def add(self, token: int) -> str:
        """Append a token to the reply, and return the text that is now safe to show."""
        self.tokens.append(token)
        last = self.stop_reason is not None
        piece = self._detokenizer.add([] if token in self._end_tokens else [token], last=last)
        piece = self._stop_strings.add(piece, last=last)
        self._text += piece
        return piece

    def reply(self) -> Reply:
        assert self.stop_reason is not None
        return Reply(
            self._text,
            self.tokens,
            self.stop_reason,
            self._stop_strings.found,
            len(self.prompt),
            self.cached_tokens,
            self.time_to_first_token,
            self.first_logits,
        )


def fetch(token: Int[Array, "1"]) -> int:
    """Wait for a sampled token to come from the device."""
    if (token_id := token.item()) == NOT_FINITE:
        raise ValueError("the model gave NaN or infinite logits: check its weights")
    return token_id
