"""The scheduler and the step loop, turned by hand: joining, leaving, preemption and pages."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import minitransformer as mt
from minitransformer.engine import runner
from minitransformer.engine.machine import Machine
from minitransformer.engine.request import Cancelled
from minitransformer.engine.sampling import sample
from minitransformer.engine.snapshot import Snapshot
from minitransformer.kernels.tuning import CPU
from tests.helpers import (
    TOKEN_BYTES,
    Clock,
    assert_close,
    assert_identical,
    random_tokens,
    small_engine,
    small_model,
)

SMALL_PAGES = replace(CPU, page_size=4, key_tile=64, chunk_sizes=(20,), batch_sizes=(1, 8))
RUNS_AHEAD = replace(SMALL_PAGES, spans=(32, 128), runs_ahead=True)
CAPACITY = 64


@pytest.fixture(scope="module")
def solo():
    return small_engine(capacity=CAPACITY, end_tokens=range(0, 256, 32), tuning=SMALL_PAGES)


def small_machine(engine, stored_tokens=12, index=None, ttl=None, clock=None, tuning=SMALL_PAGES):
    model, index = Snapshot(engine.model), index or mt.RadixIndex()
    machine = Machine(model, index, stored_tokens * TOKEN_BYTES, ttl, clock or Clock(), tuning)
    machine.reserve(CAPACITY)
    return machine


def submit(machine, engine, prompt, max_new_tokens, **options):
    machine.scheduler.waiting.append(request := engine.request(prompt, max_new_tokens, **options))
    return request


def assert_pages_are_accounted_for(machine):
    """Counted afresh from the index and the running requests, every page has just its holders."""
    store, size, stored = machine.store, SMALL_PAGES.page_size, Counter()
    path, index = [], machine.store.index
    for run in list(index.runs()):
        path[run.depth :] = [run.tokens]
        tokens = [token for part in path for token in part]
        slots = index.match(tokens, store.clock(), run.scope).handles[-len(run.tokens) :]
        stored.update(slot // size for slot in slots)
    expected = Counter(stored.keys())
    expected.update(page for request in machine.requests() for page in request.lease.pages)
    assert dict(store.tokens_in_page) == dict(stored)
    assert dict(machine.pages.holders) == dict(expected)
    assert max(expected, default=0) < machine.pages.total
    assert index.num_tokens <= store.max_tokens
    assert len(stored) <= store.max_pages


@pytest.mark.parametrize("seed", range(12))
def test_random_arrivals_cancellations_and_preemptions(solo, seed):
    draw, clock = random.Random(seed), Clock()
    index = mt.BlockHashIndex(block_size=3) if seed % 4 == 3 else mt.RadixIndex()
    tuning = RUNS_AHEAD if seed % 3 == 2 else SMALL_PAGES
    machine = small_machine(solo, draw.choice([9, 18]), index, 20, clock, tuning)
    stems, asked, cancelled, preempted = [random_tokens(40, n) for n in range(2)], {}, set(), set()
    for _ in range(3000):
        clock.now += draw.choice([0] * 30 + [25])
        if len(asked) < 30 and draw.random() < 0.4:
            prompt = draw.choice(stems)[: draw.randint(1, 40)] + [256] * draw.randint(0, 4)
            options = {"temperature": draw.choice([0, 1]), "seed": draw.randrange(99)}
            options |= {"max_new_tokens": draw.choice([0, 1, 30, 30, 60])}
            sharing = {"namespace": draw.choice("aab"), "use_cache": draw.random() < 0.9}
            asked[submit(machine, solo, prompt, **options, **sharing)] = prompt, options
        if machine.is_wanted and draw.random() < 0.03:
            cancelled.add(victim := draw.choice(list(machine.requests())))
            victim.end(Cancelled())
            machine.remove_those_over()
        if draw.random() < 0.005:
            machine.store.clear()
        if machine.is_wanted:
            machine.step()
            preempted.update(r for r in machine.scheduler.waiting if r.num_new_tokens)
        elif len(asked) == 30:
            break
        assert_pages_are_accounted_for(machine)

    assert not machine.is_wanted  # nobody was starved
    assert cancelled
    assert preempted - cancelled
    assert any(request.cached_tokens for request in asked)
    for request in asked.keys() - cancelled:
        prompt, options = asked[request]
        reply, alone = request.reply(), solo.generate(prompt, **options, use_cache=False)
        assert (reply.tokens, reply.text) == (alone.tokens, alone.text)
        assert_identical(reply.logits, alone.logits)
    machine.store.clear()
    assert machine.pages.free == machine.pages.total
    taken = [machine.pages.take() for _ in range(machine.pages.total)]
    assert taken == list(range(machine.pages.total))  # none was freed twice


def test_a_long_prompt_takes_turns_with_those_decoding(solo):
    machine = small_machine(solo)
    talker = submit(machine, solo, [1, 2], 9, temperature=1, seed=3)
    machine.step()
    long, progress = submit(machine, solo, random_tokens(50), 1), []
    for _ in range(5):
        machine.step()
        progress.append((talker.num_new_tokens, long.lease.length))
    assert progress == [(2, 0), (2, 20), (3, 20), (3, 40), (4, 40)]


def test_running_ahead_starts_each_step_early_and_none_twice(solo, monkeypatch):
    machine, started = small_machine(solo, tuning=RUNS_AHEAD), []
    request = submit(machine, solo, [1], 7, temperature=1, seed=3)

    def recorded(logits, draws, **options):
        started.append((draws[0][1], request.num_new_tokens))
        return sample(logits, draws, **options)

    monkeypatch.setattr(runner, "sample", recorded)
    while machine.is_wanted:
        machine.step()
    # (the token that is started, the tokens read by then). Token 4 has to wait for a new page.
    assert started == [(0, 0), (1, 1), (2, 2), (3, 2), (4, 4), (5, 4), (6, 5)]
    assert request.reply().tokens == solo.generate([1], 7, temperature=1, seed=3).tokens


def test_leaving_in_the_middle_of_a_prefill_frees_the_pages(solo):
    machine = small_machine(solo, stored_tokens=100)
    request = submit(machine, solo, random_tokens(60), 5)
    machine.step()
    assert (request.lease.length, len(machine.pages.holders)) == (20, 15)
    request.end(Cancelled())
    machine.remove_those_over()
    assert (machine.store.index.num_tokens, len(machine.pages.holders)) == (20, 5)


def test_small_requests_cannot_starve_a_large_one(solo):
    machine = small_machine(solo, stored_tokens=1)
    submit(machine, solo, random_tokens(9), 6, use_cache=False)
    large = submit(machine, solo, random_tokens(CAPACITY), 1)
    for number in range(20):
        submit(machine, solo, random_tokens(9, number), 6, use_cache=False)
        machine.step()
    assert large.is_over


def test_a_hit_shares_whole_pages_and_copies_the_partial_one(solo):
    machine, prompt = small_machine(solo, stored_tokens=100), random_tokens(10)
    first = submit(machine, solo, prompt, 9, temperature=1, seed=3)
    second = submit(machine, solo, [*prompt, 7], 9, temperature=1, seed=3)
    for _ in range(3):
        machine.step()
    assert (first.lease.pages, second.lease.pages) == ([0, 1, 2], [0, 1, 3])
    assert second.cached_tokens == 10


@pytest.mark.parametrize("tuning", [SMALL_PAGES, RUNS_AHEAD], ids=["cpu", "runs ahead"])
def test_one_requests_nan_does_not_reach_the_others_in_its_batch(tuning):
    model = small_model()
    engine = small_engine(model, capacity=CAPACITY, tuning=SMALL_PAGES)
    doomed, healthy = (engine.generate([n], 6, use_cache=False) for n in (1, 2))
    assert doomed.tokens[2] not in [2, *healthy.tokens, *doomed.tokens[:2]]
    model.token_embedding[...] = model.token_embedding[...].at[doomed.tokens[2]].set(np.nan)
    machine = small_machine(engine, tuning=tuning)
    requests = [submit(machine, engine, [n], 6) for n in (1, 2)]
    while machine.is_wanted:
        machine.step()
    with pytest.raises(ValueError, match="NaN"):
        requests[0].reply()
    assert requests[1].reply().tokens == healthy.tokens


def test_models_that_share_a_store_run_together_each_with_its_own_weights(solo):
    other = mt.Engine(small_model(seed=1), solo.tokenizer, store=solo.store, capacity=CAPACITY)
    machine, prompt = small_machine(solo), random_tokens(9)
    requests = [submit(machine, engine, prompt, 8) for engine in (solo, other, solo)]
    while machine.is_wanted:
        machine.step()
    assert [request.cached_tokens > 0 for request in requests[:2]] == [False, False]
    for engine, request in zip((solo, other, solo), requests, strict=True):
        alone = engine.generate(prompt, 8, use_cache=False)
        assert request.reply().tokens == alone.tokens
        assert_close(request.reply().logits, alone.logits)


def test_a_write_preempts_running_requests_rather_than_store_less():
    solo = small_engine(capacity=CAPACITY, tuning=SMALL_PAGES)
    machine, tokens = small_machine(solo, stored_tokens=12), random_tokens(12, 5)
    requests = [submit(machine, solo, random_tokens(52, n), 9, use_cache=False) for n in (1, 2)]
    while not requests[1].num_new_tokens:
        machine.step()
    assert machine.pages.free < 3
    cache = mt.prefill(solo.model, tokens, mt.KVCache.empty(solo.model.config, 64))[1]
    machine.write(tokens, "scope", (cache.keys, cache.values))
    assert machine.store.index.peek(tokens, "scope") == 12
    while machine.is_wanted:
        machine.step()
    assert requests[1].reply().tokens == solo.generate(random_tokens(52, 2), 9).tokens


def test_a_chunk_that_fails_on_the_device_does_not_fail_later_prompts(solo):
    class Failed:
        def block_until_ready(self):
            raise MemoryError("no room")

    machine = small_machine(solo, tuning=RUNS_AHEAD)
    first = submit(machine, solo, random_tokens(50), 1)
    machine.step()
    machine.runner._last_chunk = Failed()  # a device reports an error only when it is waited for
    with pytest.raises(MemoryError):
        machine.step()
    second = submit(machine, solo, random_tokens(50), 1)
    while machine.is_wanted:
        machine.step()
    assert (type(first.error), second.error) == (MemoryError, None)
