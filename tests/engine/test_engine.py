"""Generation: limits, sampling, stopping, streaming and compilation."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minitransformer as mt
from minitransformer.bench.timing import compilations
from minitransformer.engine.request import Options, Sample
from minitransformer.engine.sampling import Draw, adjusted_logits, sample
from minitransformer.model.block import Block
from tests import oracle
from tests.helpers import (
    SMALL_ACCELERATOR,
    assert_close,
    assert_equals_cold,
    random_tokens,
    small_engine,
    small_model,
)
from tests.steps import running_with, watching


def test_greedy_follows_the_oracle(model):
    prompt = random_tokens(20)
    reply = small_engine(model).generate(prompt, 12)
    logits, _ = oracle.run(model, prompt + reply.tokens)
    assert reply.tokens == logits[19:-1].argmax(-1).tolist()
    assert_close(reply.logits, logits[19])
    assert (reply.prompt_tokens, reply.stop_reason, len(reply.tokens)) == (20, "length", 12)


def test_cached_tokens_is_the_work_skipped():
    with watching(engine := small_engine()) as steps:
        replies = [engine.generate(text, 1) for text in ("abcdef", "abcxyz", "abcxyz")]
    assert list(map(bytes, steps.prefilled())) == [b"abcdef", b"xyz", b"z"]
    assert [reply.computed_tokens for reply in replies] == [6, 3, 1]


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["capacity", "context"])
def test_a_full_context_is_a_length_stop_or_an_error(bound):
    if bound == "capacity":
        engine = small_engine(capacity=32)
    else:
        engine = small_engine(small_model("gpt2", context_length=32))
    for length, new in [(31, 2), (32, 1)]:
        reply = engine.generate(random_tokens(length), 8)
        assert (len(reply.tokens), reply.stop_reason) == (new, "length")
    with pytest.raises(ValueError, match=f"33 tokens do not fit.*{bound}"):
        engine.generate(random_tokens(33), 8)


def test_zero_new_tokens_only_stores_the_prompt():
    engine = small_engine()
    reply = engine.generate("hello", 0)
    assert (reply.tokens, reply.text, reply.stop_reason) == ([], "", "length")
    assert_equals_cold(engine, "hello world", 5)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([-1], {}, "outside the vocabulary"),
        ([258], {}, "outside the vocabulary"),
        ([1.5], {}, "integers"),
        ("a" * 1025, {}, "context"),
        ("a" * 2_000_001, {}, "the limit is 2,000,000"),
        ("a\ud800", {}, "not valid Unicode"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"top_p": 1.1}, "top_p"),
        ("a", {"seed": 1.5}, "seed"),
        ("a", {"seed": [1]}, "seed"),
        ("a", {"logprobs": 5}, "logprobs"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": 3}, "stop"),
        ("a", {"namespace": None}, "namespace"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_request_is_refused_at_once_and_changes_nothing(prompt, options, message):
    engine = small_engine()
    engine.generate("abc", 1)
    before = engine.store.stats()
    with pytest.raises(ValueError, match=message):
        engine.stream(prompt, **options)
    assert engine.store.stats() == before


def test_nan_weights_are_an_error_and_store_nothing():
    engine = small_engine(jax.tree.map(lambda weight: weight * np.nan, small_model()))
    with pytest.raises(ValueError, match="NaN"):
        engine.generate("abc")
    assert engine.store.stats().tokens == 0


def test_a_seed_repeats_with_or_without_a_hit():
    engine = small_engine()
    first = assert_equals_cold(engine, "hello", 0, 12, temperature=0.8, seed=1)
    again = assert_equals_cold(engine, "hello", 4, 12, temperature=0.8, seed=1)
    other = engine.generate("hello", 12, temperature=0.8, seed=2)
    assert first.tokens == again.tokens != other.tokens


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, 1, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1, 2, 1, [0, 4 / 7, 0, 3 / 7]),
        (1, 99, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1, 3, 0.75, [0, 4 / 7, 0, 3 / 7]),
        (1, None, 1e-9, [0, 1, 0, 0]),
        (1e-30, None, 1, [0, 1, 0, 0]),
    ],
)
def test_sampling_distribution(temperature, top_k, top_p, expected):
    logits = np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    options = Options(temperature=temperature, top_k=top_k, top_p=top_p)
    draws = [Draw(options, seed=0, number=number) for number in range(2000)]
    settings = map(jax.device_put, (logits, *draws[0].settings()[1:]))
    assert_close(jax.nn.softmax(adjusted_logits(*settings)), expected)
    rows = np.tile(logits, (2000, 1))
    tokens = sample(rows, draws, branch=False)
    assert_close(np.bincount(tokens, minlength=4) / 2000, expected, 0.04)
    assert sample(rows[:16], draws[:16], branch=True).tolist() == tokens[:16].tolist()


@pytest.mark.parametrize("spacing", [1e-4, 0.5], ids=["few ties", "many ties"])
def test_top_k_and_top_p_keep_what_a_sort_would(spacing):
    random, adjust = np.random.default_rng(0), jax.jit(adjusted_logits)
    for top_k, top_p in itertools.product([0, 1, 40, 999, 5000], [1e-9, 0.3, 0.9, 1.0]):
        logits = np.float32(spacing * np.round(3 * random.standard_normal(1000) / spacing))
        logits[7] = -1e30  # a token that someone has banned
        likeliest = np.argsort(-logits, kind="stable")[: top_k or None]
        chances = np.exp(np.float64(logits[likeliest]) / 0.7)
        before = (np.cumsum(chances) - chances) / chances.sum()
        expected = likeliest if top_p == 1 else likeliest[before < top_p]
        kept = np.flatnonzero(np.isfinite(adjust(logits, 0.7, top_k, top_p)))
        assert kept.tolist() == sorted(expected)


def test_of_equal_logits_the_first_is_the_likeliest():
    assert sample(np.float32([[0, 2, 1, 2]]), [Draw(Options(), 0, 0)], branch=True).tolist() == [1]


def test_a_seed_gives_the_reply_that_it_always_has():
    reply = mt.Engine.load("tiny").generate("Once upon", 6, temperature=0.8, seed=1)
    assert reply.tokens == [84, 62, 200, 147, 192, 98]  # as at ab90d86


@pytest.mark.parametrize("tuning", [None, SMALL_ACCELERATOR], ids=["cpu", "accelerator"])
def test_logprobs_are_the_models_own_whatever_the_sampling(tuning):
    engine, prompts = small_engine(tuning=tuning), [random_tokens(9), [1], [2, 3]]
    replies = engine.generate_many(prompts, 8, temperature=2, top_k=9, seed=1, logprobs=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = oracle.run(engine.model, prompt + reply.tokens)[0][len(prompt) - 1 : -1]
        assert_close(
            reply.logprobs, jax.nn.log_softmax(logits)[np.arange(8), np.array(reply.tokens)]
        )
    assert engine.generate([1], 0, logprobs=True).logprobs == []
    assert engine.generate([1], 2).logprobs is None


def scripted(engine, tokens):
    """Make every request sample these tokens."""

    def run(batch):
        return [Sample(tokens[row.request.num_new_tokens]) for row in batch.rows]

    return running_with(engine, lambda real: run)


@pytest.mark.parametrize(
    ("script", "stop", "pieces", "reason"),
    [
        ("a🙂b", (), ["a", "", "", "", "🙂", "b"], "length"),
        ("okENDx", "END", ["o", "k", "", "", ""], "stop_string"),
        ("okENx", "END", ["o", "k", "", "", "ENx"], "length"),
        ("okEN", "END", ["o", "k", "", "EN"], "length"),
        ("aaab", ["zz", "aab"], ["", "", "a", ""], "stop_string"),
    ],
)
def test_streamed_pieces(script, stop, pieces, reason):
    engine, tokens = small_engine(), list(script.encode())
    with scripted(engine, tokens):
        stream = engine.stream("go", len(tokens), stop=stop)
        assert list(stream) == pieces
        assert (stream.reply.text, stream.reply.stop_reason) == ("".join(pieces), reason)
        assert engine.generate("go", len(tokens), stop=stop, use_cache=False).text == "".join(
            pieces
        )


def test_an_end_token_releases_held_text_and_is_not_text_itself():
    with scripted(engine := small_engine(end_tokens=[ord(".")]), list(b"okE.never")):
        reply = engine.generate("go", 9, stop="END")
    assert (reply.text, reply.tokens, reply.stop_reason) == ("okE", list(b"okE."), "end_token")


@given(seed=st.integers(0, 2**16))
def test_streamed_text_is_the_decoding_of_the_tokens(model, seed):
    engine = small_engine(model)
    stream = engine.stream(random_tokens(3, seed), 20, temperature=1, seed=seed)
    assert "".join(stream) == engine.tokenizer.decode(stream.reply.tokens)


@pytest.mark.slow
def test_nothing_compiles_after_warm_up():
    model = small_model(context_length=777)  # a model that no other test compiled
    engine = small_engine(model, max_bytes=555 * 512)
    with compilations() as warming:
        engine.warm_up()
    assert warming
    assert engine.store.stats().tokens == 0
    with compilations() as serving:
        for length in (1, 3, 17, 40, 100, 200, 257, 700, 333):
            prompt = random_tokens(length // 2) + random_tokens(length - length // 2, length)
            engine.generate(prompt, 3, temperature=length / 100, top_k=length, seed=length)
            engine.generate(np.array(prompt), 2, use_cache=False)
        engine.generate_many([[1, 2, 3], [1, 2], [9] * 99], 4, temperature=1.0, top_p=0.5)
        engine.generate_many([[n] for n in range(20)], 20)
        list(engine.stream([5, 6], 3, logprobs=True))
    assert serving == []
    assert engine.store.stats().hits > 0
    assert engine.store.stats().evicted_tokens > 0


@pytest.mark.slow
def test_few_layers_are_compiled_however_many_the_model_has(monkeypatch):
    model = small_model(num_layers=12, context_length=701)  # which no other test has compiled
    traced, real = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *all: traced.append(len(all[1])) or real(*all))
    small_engine(model).generate([1, 2], 2)
    mt.prefill(model, [1, 2], mt.KVCache.empty(model.config, 64))
    assert traced == [20, 1, 1, 1, 20]  # the tokens in a prefill, a decode and a dense prefill


@pytest.mark.slow
def test_a_stream_that_nobody_reads_does_not_hold_up_a_request():
    engine = small_engine(max_bytes=2**23)
    streams = [engine.stream([number], 500) for number in range(16)]
    list(map(next, streams))
    with watching(engine) as steps:
        engine.generate("hi", 1)
    assert len(steps) <= 2


def test_a_stream_works_only_as_far_as_it_is_read():
    with watching(engine := small_engine()) as steps:
        stream = engine.stream("go", 99)
        next(stream), next(stream), next(stream)
        engine.store.stats()  # which waits for any step under way
        assert len(steps) == 3


def test_streams_that_are_read_in_turn_share_their_steps():
    engine = small_engine()
    solo = [engine.generate(prompt, 6, use_cache=False).text for prompt in ("a", "b")]
    with watching(engine) as steps:
        together = list(zip(engine.stream("a", 6), engine.stream("b", 6), strict=True))
    assert ["".join(pieces) for pieces in zip(*together, strict=True)] == solo
    assert 2 in steps.batch_sizes()


def test_beside_a_stream_a_long_prompt_comes_in_smaller_chunks():
    engine = small_engine()
    next(stream := engine.stream("go", 99))
    with watching(engine) as steps:
        engine.generate(random_tokens(600), 1)
    stream.close()
    chunks = [len(step.tokens) for step in steps if step.is_prefill]
    assert chunks == [128, 128, 128, 128, 88]
    assert [step.is_prefill for step in steps[:10]] == [False, True] * 5


def test_reuse_and_storing_can_be_limited():
    engine, prompt = small_engine(), random_tokens(40)
    assert_equals_cold(engine, prompt, 0, max_stored=25)
    assert engine.store.stats().tokens == 25
    assert_equals_cold(engine, prompt, 10, max_reused=10, max_stored=0)
    assert_equals_cold(engine, prompt, 25, max_reused=30)


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1}])
def test_extreme_settings_are_greedy(options):
    engine = small_engine()
    sampled = engine.generate("go", 8, **{"temperature": 1e300, **options}, seed=10**30)
    assert sampled.tokens == engine.generate("go", 8).tokens


def test_tiny_in_bfloat16_is_the_same_weights_rounded():
    exact, rounded = (
        jax.tree.leaves(mt.load("tiny", dtype=name)) for name in ("float32", "bfloat16")
    )
    for weight, its_rounding in zip(exact, rounded, strict=True):
        np.testing.assert_array_equal(weight.astype("bfloat16"), its_rounding)


def test_tiny_is_seeded_and_reads_bytes():
    first, second = (mt.Engine.load("tiny") for _ in range(2))
    assert first.tokenizer.encode("é\x00 ~\n") == list("é\x00 ~\n".encode())
    assert first.tokenizer.decode(range(256)) == bytes(range(256)).decode(errors="replace")
    assert (first.capacity, first.model.config.num_layers) == (32_768, 2)
    np.testing.assert_array_equal(first.generate("hi", 1).logits, second.generate("hi", 1).logits)
    assert first.generate("hi", 1).cached_tokens == 1
