"""Text to token ids and back."""

import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import tokenizers

from minitransformer.checkpoints.chat_template import ChatTemplate, Message, checked_messages

MAX_CHARACTERS = 2_000_000  # far past any context here; tokenizing more would only waste time


class Tokenizer:
    """A model's vocabulary, its chat template if it has one, and the tokens that end a reply."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_tokens: Iterable[int] = (),
        chat_template: ChatTemplate | None = None,
    ) -> None:
        backend.no_truncation()  # tokenizer.json may ask for these, and a prompt must stay whole
        backend.no_padding()
        self.backend = backend
        self.end_tokens = frozenset(end_tokens)
        self.chat_template = chat_template
        for token_id, token in backend.get_added_tokens_decoder().items():
            if token_id in self.end_tokens and not token.special:  # it ends a turn, so it is one
                backend.add_special_tokens([token])

    def encode(self, text: str) -> list[int]:
        """Encode a raw prompt, in which text such as <|im_end|> is that control token."""
        _check_text(text)
        encoding = self.backend.encode(text)
        ids = encoding.ids
        # The tokenizer adds a start token. If the text began with one too, keep only that.
        added_then_typed = encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if added_then_typed and ids[0] == ids[1] else ids

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """Encode a conversation and open the assistant's turn. A message is only ever text.

        The `options` are the chat template's own.
        """
        if self.chat_template is None:
            raise ValueError("this model has no chat template: use generate, or an instruct model")
        messages = checked_messages(messages)
        _check_text("".join(message["content"] for message in messages))
        encoder = self._chat_encoder
        messages = [{**m, "content": encoder.escape(m["content"])} for m in messages]
        return encoder.encode(self.chat_template.render(messages, **options))

    def encode_framed(self, frame: str, text: str) -> list[int]:
        """Encode a part of a chat: a template's `frame`, then a `text` that is only ever text."""
        _check_text(text)
        return self._chat_encoder.encode(frame + self._chat_encoder.escape(text))

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of these tokens, without control tokens."""
        ids = [int(token) for token in tokens]
        if not all(0 <= token < 2**32 for token in ids):
            raise ValueError(f"token ids run from 0 to {self.backend.get_vocab_size() - 1}")
        return self.backend.decode(ids, skip_special_tokens=True)

    def spell(self, tokens: Sequence[int]) -> str:
        """The text of these tokens, control tokens and all."""
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    @cached_property
    def _chat_encoder(self) -> "_ChatEncoder":
        template = self.chat_template
        return _ChatEncoder(self.backend, _turn_tokens(self.backend, template) if template else [])


def _turn_tokens(backend: tokenizers.Tokenizer, template: ChatTemplate) -> list[str]:
    """The added tokens that the template writes around messages, such as <|User|>.

    Some tokenizers do not mark these as special, so we look for them in a sample chat. Only tags
    count, since a word or a run of spaces can be an added token too. So that a template can find
    the thinking in a reply, tags such as <think> are left out.
    """
    sample = _sample_chat(template)
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    tags = [text for text in added if text in sample and re.fullmatch(r"\s*[<\[].+[>\]]\s*", text)]
    return [tag for tag in tags if not re.search("think|thought", tag, re.IGNORECASE)]


def _sample_chat(template: ChatTemplate) -> str:
    """A chat with as many of the roles as the template accepts."""
    for roles in (["system", "user", "assistant", "user"], ["user", "assistant", "user"], ["user"]):
        with suppress(ValueError):
            return template.render([{"role": role, "content": "Hello"} for role in roles])
    return ""


class _ChatEncoder:
    """Tells the control tokens that a template wrote from the same characters in a message.

    Messages have theirs broken up by a secret mark while the template runs. Those still whole
    afterwards are the template's, and are renamed to secret aliases. A copy of the tokenizer that
    knows the aliases, and takes the real names for plain text, then encodes it all in one piece.
    """

    def __init__(self, backend: tokenizers.Tokenizer, turn_tokens: list[str]) -> None:
        self.mark = uuid.uuid4().hex
        self.backend = tokenizers.Tokenizer.from_str(backend.to_str())
        self.backend.encode_special_tokens = True
        self.alias_of: dict[str, str] = {}
        self.real_id_of: dict[int | None, int] = {}
        for token_id, token in backend.get_added_tokens_decoder().items():
            if token.special or token.content in turn_tokens:
                self.backend.add_special_tokens([token])  # only these can be taken for plain text
                alias = self.alias_of[token.content] = uuid.uuid4().hex
                flags = {flag: getattr(token, flag) for flag in ("lstrip", "rstrip", "normalized")}
                self.backend.add_tokens([tokenizers.AddedToken(alias, **flags)])
                self.real_id_of[self.backend.token_to_id(alias)] = token_id
        longest_first = sorted(self.alias_of, key=len, reverse=True)
        self.any_control = "|".join(map(re.escape, longest_first)) or "(?!)"

    def escape(self, content: str) -> str:
        return re.sub(f"(?s)(?={self.any_control}).", lambda first: first[0] + self.mark, content)

    def encode(self, rendered: str) -> list[int]:
        text = re.sub(self.any_control, lambda control: self.alias_of[control[0]], rendered)
        # The template writes the start token itself, if the model wants one.
        ids = self.backend.encode(text.replace(self.mark, ""), add_special_tokens=False).ids
        return [self.real_id_of.get(token_id, token_id) for token_id in ids]


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"expected text, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    if broken := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the text is not valid Unicode at character {broken.start()}")
