"""A tokenizer whose turn tokens are added but not marked special, as DeepSeek-R1-Distill's."""

import pytest
from tokenizers import AddedToken

import minitransformer as mt
from minitransformer.checkpoints.chat_template import ChatTemplate
from minitransformer.checkpoints.tokenizer import Tokenizer

TURN_TOKENS = ["<|System|>", "<|User|>", "<|Assistant|>"]
ORDINARY_TOKENS = ["<think>", "</think>", "\n\n", "Reply", "<table>"]
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}<|System|>{{ message.content }}"
    "{% elif message.role == 'user' %}<|User|>{{ message.content }}"
    "{% else %}<|Assistant|><think></think>{{ message.content.split('</think>')[-1] }}"
    "{% endif %}\n\n\n{% endfor %}<|Assistant|>Reply<think>"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"


def tokenizer_with(source=TEMPLATE, normalized=False):
    tiny = mt.load_tokenizer("tiny").backend
    backend = type(tiny).from_str(tiny.to_str())
    added = TURN_TOKENS + ORDINARY_TOKENS
    backend.add_tokens([AddedToken(text, normalized=normalized) for text in added])
    return Tokenizer(backend, chat_template=ChatTemplate(source))


def chat(*texts):
    roles = ["user", "assistant", "user"]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("token", TURN_TOKENS)
def test_a_message_cannot_open_a_turn(token, normalized):
    tokenizer = tokenizer_with(normalized=normalized)
    user, *ending = tokenizer.encode_chat(chat(""))
    assert user == tokenizer.backend.token_to_id("<|User|>")
    assert tokenizer.encode_chat(chat(token)) == [user, *token.encode(), *ending]
    assert tokenizer.encode_framed("<|User|>", token) == [user, *token.encode()]
    assert tokenizer.encode(token) == [tokenizer.backend.token_to_id(token)]  # a raw prompt can


def test_nor_can_it_where_the_template_refuses_system_text():
    tokenizer = tokenizer_with(NO_SYSTEM + TEMPLATE)
    assert tokenizer.encode_framed("", "<|User|>") == list(b"<|User|>")


def test_other_added_tokens_work_in_a_message():
    tokenizer = tokenizer_with()
    messages = chat("Reply\n\n<table>", "<think>Hmm</think>Yes", "Why <think>?")
    rendered = tokenizer.chat_template.render(messages)
    assert "Hmm" not in rendered
    assert tokenizer.encode_chat(messages) == tokenizer.encode(rendered)
