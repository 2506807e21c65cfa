"""The core, turned by hand with a real model. test_scheduler.py has what needs none."""

import random
from dataclasses import replace

import numpy as np
import pytest

import minitransformer as mt
from minitransformer.engine import runner
from minitransformer.engine.request import Cancelled
from minitransformer.engine.sampling import sample
from minitransformer.kernels.tuning import CPU
from tests.helpers import (
    TOKEN_BYTES,
    assert_close,
    assert_identical,
    first_is_quick,
    random_tokens,
    small_engine,
    small_model,
)
from tests.pretend import assert_pages_are_accounted_for

SMALL_PAGES = replace(CPU, page_size=4, key_tile=64, chunk_sizes=(20,), batch_sizes=(1, 8))
RUNS_AHEAD = replace(SMALL_PAGES, spans=(128,), runs_ahead=True)
TUNINGS = pytest.mark.parametrize("tuning", [SMALL_PAGES, RUNS_AHEAD], ids=["cpu", "runs ahead"])
CAPACITY = 64


@pytest.fixture(scope="module")
def solo():
    return small_engine(capacity=CAPACITY, end_tokens=range(0, 256, 32), tuning=SMALL_PAGES)


def small_core(stored_tokens=12, tuning=SMALL_PAGES):
    return mt.PrefixStore(stored_tokens * TOKEN_BYTES, tuning=tuning).thread.core


def add(core, engine, prompt, max_new_tokens, **options):
    core.add(request := engine.request(prompt, max_new_tokens, **options))
    return request


def finish(core):
    """Each request's first result."""
    results = []
    while core.has_work:
        results += [(request, result) for request, result in core.step() if result is not None]
    return dict(reversed(results))


def reply_of(request):
    return request.tokens[request.prompt_length :]


@TUNINGS
@pytest.mark.parametrize("seed", first_is_quick([1, 2]))
def test_random_arrivals_cancellations_and_preemptions(solo, tuning, seed):
    draw, core = random.Random(seed), small_core(18 // seed, tuning)
    stems, asked, first, preempted = [random_tokens(40, n) for n in range(2)], {}, {}, set()
    while len(asked) < 30 or core.has_work:
        if len(asked) < 30 and draw.random() < 0.4:
            prompt = draw.choice(stems)[: draw.randint(1, 40)] + [256] * draw.randint(0, 4)
            options = {"temperature": draw.choice([0, 1]), "seed": draw.randrange(99)}
            options |= {"max_new_tokens": draw.choice([0, 1, 30, 30, 60])}
            sharing = {"namespace": draw.choice("aab"), "use_cache": draw.random() < 0.9}
            asked[add(core, solo, prompt, **options, **sharing)] = prompt, options
        if core.scheduler.running and draw.random() < 0.03:
            core.abort(draw.choice(core.scheduler.running), Cancelled())
        first = {request: result for request, result in core.step() if result} | first
        preempted.update(r for r in core.scheduler.waiting if r.num_new_tokens)
        assert_pages_are_accounted_for(core.store, core.scheduler.running)

    assert any(request.error for request in asked)
    assert any(request.error is None for request in preempted)
    assert any(request.cached_tokens for request in asked)
    for request, (prompt, options) in asked.items():
        if request.error is None:
            alone = solo.generate(prompt, **options, use_cache=False)
            assert reply_of(request) == alone.tokens
            assert_identical(first[request].logits, alone.logits)


def test_running_ahead_starts_each_step_early_and_none_twice(solo, monkeypatch):
    core, started = small_core(tuning=RUNS_AHEAD), []
    request = add(core, solo, [1], 7, temperature=1, seed=3)

    def recorded(logits, draws, **options):
        started.append((draws[0].number, request.num_new_tokens))
        return sample(logits, draws, **options)

    monkeypatch.setattr(runner, "sample", recorded)
    finish(core)
    # (the token that is started, the tokens read by then). Token 4 has to wait for a new page.
    assert started == [(0, 0), (1, 1), (2, 2), (3, 2), (4, 4), (5, 4), (6, 5)]
    assert reply_of(request) == solo.generate([1], 7, temperature=1, seed=3).tokens


@TUNINGS
def test_one_requests_nan_does_not_reach_the_others_in_its_batch(tuning):
    model = small_model()
    engine = small_engine(model, capacity=CAPACITY, tuning=SMALL_PAGES)
    doomed, healthy = (engine.generate([n], 6, use_cache=False) for n in (1, 2))
    assert doomed.tokens[2] not in [2, *healthy.tokens, *doomed.tokens[:2]]
    model.token_embedding[...] = model.token_embedding[...].at[doomed.tokens[2]].set(np.nan)
    core = small_core(tuning=tuning)
    requests = [add(core, engine, [n], 6) for n in (1, 2)]
    finish(core)
    assert "NaN" in str(requests[0].error)
    assert reply_of(requests[1]) == healthy.tokens


@pytest.mark.slow
def test_models_that_share_a_store_run_together_each_as_it_would_alone(solo):
    edited = small_model()
    edited.blocks[0].kind = replace(edited.blocks[0].kind, rope_base=50)
    others = [
        mt.Engine(m, solo.tokenizer, capacity=CAPACITY) for m in (small_model(seed=1), edited)
    ]
    core, prompt, engines = small_core(), random_tokens(9), [solo, *others, solo]
    requests = [add(core, engine, prompt, 8) for engine in engines]
    first = finish(core)
    assert [request.cached_tokens for request in requests[:3]] == [0, 0, 0]
    for engine, request in zip(engines, requests, strict=True):
        logits = engine.model(request.tokens[:-1])[8:]
        assert reply_of(request) == logits.argmax(axis=1).tolist()
        assert_close(first[request].logits, logits[0])


def test_a_write_preempts_running_requests_rather_than_store_less():
    engine = small_engine(capacity=CAPACITY, max_bytes=12 * TOKEN_BYTES, tuning=SMALL_PAGES)
    streams = [engine.stream(random_tokens(52, n), 9, use_cache=False) for n in (1, 2)]
    next(streams[0]), next(streams[1])
    assert engine.store.thread.ask(lambda store: store.pages.free) < 3
    tokens = random_tokens(12, 5)
    cache = mt.prefill(engine.model, tokens, mt.KVCache.empty(engine.model.config, 64))[1]
    engine.store.write(engine.model, tokens, cache)
    assert engine.store.peek(engine.model, tokens) == 12
    assert streams[1].reply.tokens == engine.generate(random_tokens(52, 2), 9).tokens


def test_a_chunk_that_fails_on_the_device_does_not_fail_later_prompts(solo):
    class Failed:
        def block_until_ready(self):
            raise MemoryError("no room")

    core = small_core(tuning=RUNS_AHEAD)
    first = add(core, solo, random_tokens(50), 1)
    core.step()
    core.runner._last_chunk = Failed()  # a device reports an error only when it is waited for
    second = add(core, solo, random_tokens(50), 1)
    finish(core)
    assert (type(first.error), second.error) == (MemoryError, None)
