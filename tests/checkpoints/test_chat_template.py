import pytest

import minitransformer as mt
from minitransformer.checkpoints.chat_template import ChatTemplate
from minitransformer.server.running import LocalServer
from tests.helpers import Clock, small_engine
from tests.serving import Sdks, claude

HELLO = [{"role": "user", "content": "Hello"}]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def engine_with(source):
    engine = small_engine(capacity=128)
    engine.tokenizer.chat_template = ChatTemplate(source)
    return engine


def test_the_generation_tag_changes_no_text():
    source = "a{% generation %}{{ messages[0].content }}{% endgeneration %}b"
    assert ChatTemplate(source).render(HELLO) == "aHellob"


def test_a_templates_own_options_are_passed_to_it():
    engine = engine_with(TURNS + "{% if enable_thinking is false %}</think>{% endif %}")
    plain = engine.tokenizer.encode_chat(HELLO)
    assert engine.tokenizer.encode_chat(HELLO, enable_thinking=False) == [*plain, *b"</think>"]
    assert engine.chat(HELLO, 1, enable_thinking=False, seed=1).prompt_tokens == len(plain) + 8
    with pytest.raises(ValueError, match="no option 'think'; it has enable_thinking"):
        engine.tokenizer.encode_chat(HELLO, think=False)
    with pytest.raises(ValueError, match="think"):
        engine.chat(HELLO, think=False)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3,
        "{% set n = range(9999) | list %}" + "{% for a in n %}" * 3 + "{% endfor %}" * 3,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 9 ** (9 ** 9) }}",
    ],
)
def test_a_template_that_would_never_end_is_stopped(source):
    with pytest.raises(ValueError, match=r"more than .* steps|too large"):
        ChatTemplate(source).render(HELLO)


def test_a_server_starts_on_a_template_that_refuses_system_turns():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    engine = engine_with(refusal + TURNS)
    engine = mt.Engine(engine.model, engine.tokenizer, store=mt.PrefixStore(2**21, ttl=None))
    server = LocalServer(engine, "tiny")
    server.clock = Clock()
    assert Sdks(server).send(claude()).plain == len("<user>Hi<assistant>")
    with pytest.raises(Sdks.errors, match=r"takes no system text.*No system"):
        Sdks(server).send(claude(system="Be brief."))
    server.stop()
