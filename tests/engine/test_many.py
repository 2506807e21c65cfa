"""Many requests: their order, batched decode, both indexes under the engine, and a long run."""

import gc
import random

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minitransformer as mt
from minitransformer.engine import runner
from minitransformer.engine.queues import longest_prefix_first
from minitransformer.engine.sampling import sample
from minitransformer.kernels.tuning import CPU
from minitransformer.store.index import shared_length
from tests import oracle
from tests.helpers import (
    SMALL_ACCELERATOR,
    TOKEN_BYTES,
    Clock,
    assert_close,
    assert_equals_cold,
    assert_identical,
    first_is_quick,
    random_tokens,
    small_engine,
)
from tests.steps import watching

P = random_tokens(40, 1)
queues = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), max_size=12)


@given(queues)
def test_each_prompt_shares_the_most_with_the_one_before(prompts):
    served = longest_prefix_first(prompts, [""] * len(prompts), [0] * len(prompts))
    assert sorted(served) == list(range(len(prompts)))
    for place, last in enumerate(served[:-1]):
        shared = [shared_length(prompts[last], prompts[later]) for later in served[place + 1 :]]
        assert shared[0] == max(shared)


def test_what_is_stored_goes_first_and_ties_go_by_arrival():
    prompts, scopes = [[1], [2], [3, 3], [1], [1]], ["", "", "", "other", ""]
    assert longest_prefix_first(prompts, scopes, [0, 0, 2, 0, 0]) == [2, 0, 4, 1, 3]


@pytest.mark.parametrize(
    "tuning", first_is_quick([CPU, SMALL_ACCELERATOR]), ids=["cpu", "accelerator"]
)
def test_every_batched_step_equals_the_oracle(model, tuning, monkeypatch):
    """Two rows share more than a tile, one shares less than a page, and one shares nothing."""
    long, seen, engine = random_tokens(530), [], small_engine(model, tuning=tuning)

    def recorded(logits, draws, **options):
        seen.append((np.asarray(logits), draws))
        return sample(logits, draws, **options)

    monkeypatch.setattr(runner, "sample", recorded)
    prompts = [[9], [*long[:20], 7], long, [*long, 3]]
    replies = engine.generate_many(prompts, 9, order="arrival", seed=range(4))
    assert max(len(draws) for _, draws in seen) == 4
    expected = [
        oracle.run(model, prompt + reply.tokens)[0][len(prompt) - 1 :]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    for logits, draws in seen:
        for row, draw in enumerate(draws):
            assert_close(logits[row], expected[draw.seed][draw.number])


def test_each_prompt_can_have_a_seed_of_its_own():
    engine, seeds = small_engine(), [1, 2, 3, 1]
    replies = [r.tokens for r in engine.generate_many([P] * 4, 6, temperature=1, seed=seeds)]
    assert replies == [engine.generate(P, 6, temperature=1, seed=seed).tokens for seed in seeds]
    assert len(set(map(tuple, replies))) == 3


def test_only_a_queue_whose_logits_would_be_large_leaves_them_out(monkeypatch):
    monkeypatch.setattr("minitransformer.engine.engine.MOST_LOGITS", 3 * 258)
    small, large = (small_engine().generate_many([P] * count, 1) for count in (3, 4))
    assert [reply.logits.shape for reply in small] == [(258,)] * 3
    assert [(reply.logits, reply.tokens) for reply in large] == [(None, small[0].tokens)] * 4


@pytest.mark.parametrize("order", ["arrival", "longest_prefix"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 3, "stop": list("aeiou")}])
def test_replies_are_their_solo_runs_in_the_callers_order(order, options):
    engine = small_engine(capacity=128, end_tokens=range(0, 256, 16))
    prompts = [P[: 4 * n] + random_tokens(n + 1, n) for n in (9, 0, 3, 10, 3, 7, 1, 9, 5, 2)]
    prompts.append(random_tokens(126))  # runs out of room
    replies = engine.generate_many(prompts, 12, order=order, **options)
    assert len({len(reply.tokens) for reply in replies}) > 2
    for prompt, reply in zip(prompts, replies, strict=True):
        solo = engine.generate(prompt, 12, use_cache=False, **options)
        assert (reply.tokens, reply.text, reply.stop_reason) == (
            solo.tokens,
            solo.text,
            solo.stop_reason,
        )
        assert_close(reply.logits, solo.logits)
        # What the batch wrote for the reply has been stored, and is right.
        continued = (prompt + reply.tokens)[:128]
        assert_equals_cold(engine, continued, min(len(prompt + reply.tokens), 128) - 1, 1)


def test_a_shared_prefix_is_computed_once_and_requests_join_as_others_leave():
    with watching(engine := small_engine()) as steps:
        engine.generate_many([[*P, n, n] for n in range(10)], 5, batch_size=3)
    assert list(map(len, steps.prefilled())) == [42] + [2] * 9
    assert (max(steps.batch_sizes()), sum(steps.batch_sizes())) == (3, 40)
    assert steps.batch_sizes().count(3) > 8


@pytest.mark.slow
def test_a_huge_batch_size_takes_only_what_the_queue_needs():
    with watching(engine := small_engine()) as steps:
        replies = engine.generate_many([[n] for n in range(17)], 20, batch_size=10**9)
    assert (len(replies), max(steps.batch_sizes())) == (17, 17)
    assert replies[16].tokens == engine.generate([16], 20).tokens


def test_arrival_order_thrashes_and_longest_prefix_does_not():
    prompts = [[tenant] * 30 + [turn] for turn in (7, 8) for tenant in (1, 2, 3)]
    for order, cached in [("arrival", [0] * 6), ("longest_prefix", [0, 0, 0, 30, 30, 30])]:
        replies = small_engine(max_bytes=62 * TOKEN_BYTES).generate_many(prompts, 1, order=order)
        assert [reply.cached_tokens for reply in replies] == cached


def test_a_reply_that_ends_late_does_not_evict_the_prefix_that_the_queue_has_moved_on_to():
    prompts = [[tenant] * 100 + [turn] for tenant in (1, 2, 3) for turn in range(10, 18)]
    replies = small_engine(max_bytes=120 * TOKEN_BYTES).generate_many(prompts, 12)
    assert [reply.cached_tokens for reply in replies] == [0, *[100] * 7] * 3


def test_a_queue_keeps_namespaces_apart():
    replies = small_engine().generate_many([P] * 3, 2, namespace=["A", "B", "A"])
    assert [reply.cached_tokens for reply in replies] == [0, 0, 39]


def test_warm_fills_the_store_ahead_of_traffic():
    engine = small_engine()
    assert engine.warm(P, namespace="a") == 40
    assert_equals_cold(engine, [*P, 1], 40, namespace="a")
    assert small_engine(max_bytes=25 * TOKEN_BYTES).warm(P) == 25


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("one text", {}, "list of prompts"),
        ([P, []], {}, "prompt 1: the prompt is empty"),
        ([P], {"order": "random"}, "order must be"),
        ([], {"temprature": 1}, "no option 'temprature'"),
        ([], {"temperature": np.float32("inf")}, "temperature"),
        ([P], {"use_cache": "no"}, "use_cache"),
        ([P], {"seed": [1, 2]}, "1 prompts came with 2 seeds"),
        ([P, P], {"seed": [1, -1]}, "prompt 1: seed"),
        ([P], {"batch_size": 0}, "batch_size"),
        ([P], {"namespace": ["a", "b"]}, "1 prompts came with 2 namespaces"),
    ],
)
def test_a_bad_queue_is_refused_before_any_work(prompts, options, message):
    engine = small_engine()
    with pytest.raises(ValueError, match=message):
        engine.generate_many(prompts, **options)
    assert engine.store.stats().misses == 0
    assert engine.generate_many([]) == []


def test_block_hashes_reuse_whole_blocks_and_equal_cold(model):
    engine = small_engine(model, index=mt.BlockHashIndex(block_size=16))
    first = assert_equals_cold(engine, P, 0, 1)
    assert engine.store.stats().tokens == 32
    assert_identical(assert_equals_cold(engine, P, 32).logits, first.logits)
    assert_equals_cold(engine, P[:32], 16)  # the last token is run, and so is its whole block
    assert_equals_cold(engine, P[:20] + [0] * 20, 16)
    assert_equals_cold(engine, P, 0, namespace="other")


@pytest.mark.slow
@pytest.mark.parametrize("new_index", [mt.RadixIndex, mt.BlockHashIndex])
def test_a_hundred_prompts_hold_their_4000_shared_tokens_once(new_index):
    store = mt.PrefixStore(max_bytes=7200 * TOKEN_BYTES, index=new_index())
    engine, prefix = mt.Engine.load("tiny", store=store, capacity=4096), random_tokens(4000)
    engine.generate_many([prefix + [n] * 32 for n in range(100)], 1)
    stats = store.stats()
    assert (stats.tokens, stats.evicted_tokens) == (4000 + 100 * 32, 0)
    assert stats.bytes == stats.used_bytes


@pytest.mark.slow
def test_sixteen_running_requests_hold_their_4000_shared_tokens_once():
    engine, prefix = mt.Engine.load("tiny", capacity=4096), random_tokens(4000)
    engine.tokenizer.end_tokens = frozenset()
    streams = [engine.stream(prefix + [n] * 32, 30) for n in range(16)]
    with watching(engine) as steps:
        for stream in streams:
            next(stream)
        assert engine.store.stats().used_bytes <= (4000 + 16 * 64) * TOKEN_BYTES
        assert [stream.reply.cached_tokens for stream in streams] == [0] + [4000] * 15
    assert max(steps.batch_sizes()) == 16


@pytest.mark.slow
def test_ten_thousand_mixed_requests_leave_nothing_behind():
    """Counts objects and array bytes. benchmarks/limits.py measures the process's memory."""
    clock, draw = Clock(), random.Random(0)
    engine = small_engine(capacity=64, max_bytes=300 * TOKEN_BYTES, ttl=40, clock=clock)
    stems, sizes, hits, read = [random_tokens(30, seed) for seed in range(12)], [], 0, 0
    for number in range(10_000):
        clock.now += draw.choice([0, 1, 1, 30])
        prompt = draw.choice(stems)[: draw.randint(1, 30)] + [draw.randrange(256)] * 5
        namespace = draw.choice(["a", "b", str(number)])
        cached = engine.generate(prompt, draw.choice([0, 1, 2]), namespace=namespace).cached_tokens
        hits, read = hits + (cached > 0), read + cached
        if number in (999, 9999):
            gc.collect()
            sizes.append((sum(x.nbytes for x in jax.live_arrays()), len(gc.get_objects())))
    stats = engine.store.stats()
    assert (stats.hits, stats.misses, stats.read_tokens) == (hits, 10_000 - hits, read)
    assert stats.tokens == sum(len(run.tokens) for run in engine.store.runs())
    assert stats.tokens == stats.written_tokens - stats.evicted_tokens - stats.expired_tokens
    assert min(hits, stats.evicted_tokens, stats.expired_tokens) > 100
    assert sizes[1][0] <= sizes[0][0]
    assert sizes[1][1] - sizes[0][1] < 900  # a tenth of an object per request


@pytest.mark.parametrize("text", ["שלום", "مرحبا"])
def test_right_to_left_text_is_kept_apart_from_its_count(text):
    engine = small_engine()
    engine.warm(text)
    assert str(engine.show_store()).endswith(f"\u2068'{text}'\u2069 ({2 * len(text)})")


def test_the_store_is_drawn_with_its_text_as_text():
    engine = small_engine()
    for text in ("the cat", "the cow", "the dog", "<b>\x1b"):
        engine.warm(text)
    engine.warm("x" * 100, namespace="team")
    with engine.store.hold(engine.model, list(b"<b>\x1b")):
        drawing = engine.show_store()
    assert str(drawing).splitlines() == [
        "116 tokens in 59,392 bytes; hits 2, misses 3",
        "tokens read 9, written 116, evicted 0, expired 0",
        "root",
        "├─ 'the ' (4)",
        "│  ├─ 'c' (1)",
        "│  │  ├─ 'at' (2)",
        "│  │  └─ 'ow' (2)",
        "│  └─ 'dog' (3)",
        "└─ '<b>\\x1b' (4, pinned)",
        "namespace 'team'",
        f"└─ '{'x' * 28} … {'x' * 28}' (100)",
    ]
    assert "<b>" not in drawing._repr_html_()
