"""A real hybrid in the store, on disk and behind the server: its hits are the work it skipped."""

from dataclasses import replace

import pytest

import minitransformer as mt
from minitransformer.bench.timing import compilations
from minitransformer.checkpoints.chat_template import ChatTemplate
from minitransformer.kernels.tuning import CPU
from minitransformer.server.running import LocalServer
from tests.helpers import (
    Clock,
    assert_close,
    assert_equals_cold,
    assert_identical,
    random_tokens,
    small_engine,
    small_model,
)
from tests.serving import Sdks, claude, gpt, system_ending_at, user

TOKENS = random_tokens(700)
THINKING = ChatTemplate(
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '<think>\n' }}"
)


def hybrid(**options):
    return small_engine(
        small_model("qwen3_5", context_length=4096), **{"max_bytes": 2**24, **options}
    )


def test_prompts_that_part_anywhere_resume_at_an_interval_and_then_at_the_fork():
    engine = hybrid()
    for own, cached in enumerate([0, 512, 611]):
        assert_equals_cold(engine, [*TOKENS[:611], own, own], cached)
    stats, config = engine.store.stats(), engine.model.config
    assert (
        stats.bytes == stats.tokens * config.kv_bytes_per_token + stats.states * config.state_bytes
    )
    assert (stats.states, engine.store.peek(engine.model, TOKENS[:600])) == (8, 512)


@pytest.mark.slow
def test_a_template_that_drops_the_last_thinking_still_reuses_the_conversation():
    engine, turns = hybrid(), [{"role": "user", "content": "Hello"}]
    engine.tokenizer.chat_template = THINKING
    for _ in range(2):
        kept = len(engine.tokenizer.encode_chat(turns)) - len("<think>\n")
        engine.chat(turns, 3)
        turns += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "And?"}]
        assert_equals_cold(engine, engine.tokenizer.encode_chat(turns), kept)


@pytest.mark.slow
def test_an_explicit_cache_is_written_whole_and_read_at_its_state():
    engine = hybrid()
    model, store, empty = engine.model, engine.store, mt.KVCache.empty(engine.model.config, 64)
    _, cache = mt.prefill(model, TOKENS[:30], empty)
    with pytest.raises(ValueError, match="cannot be cut back to 20"):
        store.write(model, TOKENS[:20], cache)
    store.write(model, TOKENS[:30], cache)
    for tokens, length in [(TOKENS[:40], 30), (TOKENS[:29], 0)]:
        found = store.read(model, tokens, cache)
        assert found.length == length
        assert_close(mt.prefill(model, TOKENS[length:45], found)[0], model(TOKENS[:45])[-1])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "at_a_fork"), [("qwen3_5", 512), ("gemma4", 600)])
def test_a_later_run_resumes_from_the_disk(tmp_path, family, at_a_fork):
    def engine():
        return small_engine(small_model(family), max_bytes=2**24, directory=tmp_path)

    engine().warm(TOKENS[:650])
    assert engine().store.peek(small_model(family), TOKENS) == 650
    assert_equals_cold(engine(), TOKENS, 650)
    hit, cold = (engine().generate(TOKENS[:660], 1, use_cache=each) for each in (True, False))
    assert hit.cached_tokens >= 650
    assert_identical(hit.logits, cold.logits)
    assert_equals_cold(engine(), [*TOKENS[:600], 0, 0], at_a_fork)


@pytest.mark.slow
def test_a_damaged_state_is_a_miss_and_the_one_before_it_serves(tmp_path):
    hybrid(directory=tmp_path).warm(TOKENS[:512])
    earlier = set(tmp_path.rglob("*.safetensors"))
    hybrid(directory=tmp_path).warm(TOKENS[:520])
    state = max(set(tmp_path.rglob("*.safetensors")) - earlier, key=lambda p: p.stat().st_size)
    state.write_bytes(state.read_bytes()[:-1] + b"?")
    assert_equals_cold(hybrid(directory=tmp_path), TOKENS[:530], 512)


@pytest.mark.slow
def test_the_servers_usage_is_the_work_that_was_skipped_and_states_expire_on_disk(tmp_path):
    engine, clock = hybrid(ttl=None, directory=tmp_path), Clock()
    server = LocalServer(engine, "tiny", clock=clock)
    server.clock, store = clock, engine.store
    sdks = Sdks(server)

    def read(body):
        clock.now += 1
        before, usage = store.stats().read_tokens, sdks.send(body)
        assert usage.read == store.stats().read_tokens - before
        return usage.read

    first, second = system_ending_at((1100, "5m"), (1300, "5m"))
    bodies = [claude(system=system) for system in ([first, second], [first, second], [first])]
    assert [*map(read, bodies)] == [0, 1300, 1100]
    assert [read(gpt("gpt-4o", user("x" * 1200 + 300 * n))) for n in "abc"] == [0, 1024, 1152]
    clock.now += 400
    store.thread.call(store.thread.core.store.expire)
    assert not [*tmp_path.rglob("*.safetensors")]
    assert [read(gpt("tiny", user("x" * 600 + n))) for n in "abcc"][:3] == [0, 512, 606]
    server.stop()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_nothing_is_compiled_after_warm_up(family):
    few_shapes = replace(CPU, chunk_sizes=(32, 256), batch_sizes=(1, 4))
    engine = small_engine(small_model(family), tuning=few_shapes)
    engine.warm_up()
    with compilations() as compiled:
        engine.generate_many([[*TOKENS[: 90 * n], n] for n in range(1, 7)], 5)
    assert compiled == []
