"""Where a hybrid model resumes. A pretend state is the very prefix that it comes after."""

import random
from types import SimpleNamespace

import pytest

from minitransformer.engine import scheduler
from minitransformer.engine.request import Options
from minitransformer.store.block_hash import BlockHashIndex
from tests import pretend

STATE_BYTES, INTERVAL = 5, 16


@pytest.fixture(autouse=True)
def hybrid(monkeypatch):
    monkeypatch.setattr(pretend, "LAYOUT", SimpleNamespace(token_bytes=1, state_bytes=STATE_BYTES))
    monkeypatch.setattr(scheduler, "INTERVAL", INTERVAL)


class Core(pretend.Core):
    def _run(self, row):
        request = row.request
        assert request.table.states == (
            (request.scope, request.tokens[: row.start]) if row.start else ()
        )
        request.table.states = request.scope, request.tokens[: row.end]
        return super()._run(row)

    def step(self):
        batch, store = super().step(), self.store
        assert store.index.num_tokens + store.saved.nbytes <= store.max_bytes
        for saved in store.saved._by_slot.values():  # none outlives its prefix
            scope, tokens = saved.states
            assert store.index.peek(tokens, scope) == saved.length == len(tokens)
        return batch

    def cached(self, prompt, count=1, **options):
        request = self.add(prompt, count, **options)
        self.run()
        return request.cached_tokens


@pytest.mark.parametrize("shared", [1, 15, 16, 17, 40, 47])
def test_the_second_prompt_reruns_less_than_an_interval_and_later_ones_nothing(shared):
    core, prefix = Core(1000), list(range(100, 100 + shared))
    cached = [core.cached([*prefix, own, own, own]) for own in range(4)]
    assert cached == [0, shared - shared % INTERVAL, shared, shared]


def test_the_next_turn_reuses_the_prompt_and_the_reply():
    core = Core(1000)
    first = core.add([9] * 21, 6)
    core.run()
    assert core.cached([*first.tokens, 9, 9]) == 21 + 5  # a reply's last token is never run
    assert core.cached([9] * 21 + [8]) == 21


def test_max_reused_and_max_stored_are_kept():
    core, prompt = Core(1000), list(range(40))
    core.cached(prompt, options=Options(max_stored=27))
    assert core.cached(prompt, options=Options(max_reused=26, max_stored=0)) == 16
    assert core.cached(prompt) == 27


def test_states_that_serve_outlast_those_that_only_might():
    core = Core(24 * STATE_BYTES * 2)
    prefixes = [[group] * 5 for group in range(8)]
    cached = [core.cached([*prefixes[n % 8], 10 + n, 0], 2) for n in range(64)]
    assert cached[16:] == [5] * 48


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_resumes_from_the_right_state_within_the_budget(seed):
    draw = random.Random(seed)
    index = BlockHashIndex(4) if seed % 4 == 0 else None
    core = Core(draw.choice([6, 30, 120]), index, pool=pretend.Pool(draw.choice([18, 10**9])))
    texts, requests = [[]], []
    for _ in range(30):
        start = draw.choice(texts)[: draw.choice([draw.randrange(50), 50])]
        prompt = start + draw.choices(range(3), k=draw.randint(not start, 12))
        request = core.add(prompt, draw.randrange(20), scope=draw.choice(["ours", "ours", None]))
        requests.append((prompt, request))
        for _ in range(draw.randrange(12)):
            core.step()
        if request.status != "over" and draw.random() < 0.1:
            core.scheduler.finish(requests.pop()[1], ValueError("cancelled"))
        texts.append(list(request.tokens))
    core.run()
    for prompt, request in requests:
        assert request.tokens[len(prompt) :] == pretend.reply_alone(prompt, request.max_new_tokens)
