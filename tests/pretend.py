"""A scheduler and a store with no model and no arrays.

A slot's "KV" is the very prefix that it was computed from. So a step can check exactly that each
row finds its own tokens in its pages, which a real model would show only as wrong logits.
"""

from collections import Counter
from functools import partial
from types import SimpleNamespace

from minitransformer.engine.request import Options, Request, Sample
from minitransformer.engine.scheduler import Scheduler
from minitransformer.store.paged_store import PagedStore
from minitransformer.store.pages import Pages
from minitransformer.store.radix import RadixIndex

PAGE, CHUNK, CAPACITY = 4, 20, 64
LAYOUT = SimpleNamespace(token_bytes=1, state_bytes=0)


class Pool:
    def __init__(self, most_pages=10**9):
        self.slots, self.most_pages = {}, most_pages

    def resize(self, layout, least, wanted, in_use):
        self.layout = layout
        return max(min(wanted, self.most_pages), least)

    def copy_page(self, source, target):
        for offset in range(PAGE):
            self.slots[target * PAGE + offset] = self.slots.get(source * PAGE + offset)


def next_token(tokens):
    return hash(tuple(tokens)) % 7


def reply_alone(prompt, count, end_tokens=()):
    reply = []
    while len(reply) < count and not set(reply) & set(end_tokens):
        reply.append(next_token(prompt + reply))
    return reply


def new_store(max_tokens=12, index=None, ttl=None, clock=lambda: 0, pool=None):
    store = PagedStore(index or RadixIndex(), Pages(PAGE), pool or Pool(), max_tokens, ttl, clock)
    store.reserve(LAYOUT, CAPACITY)
    return store


class Core:
    def __init__(self, *arguments, batch_size=8, **options):
        self.store = new_store(*arguments, **options)
        self.scheduler = Scheduler(self.store, batch_size, partial(min, CHUNK), 8)

    def add(self, prompt, count, scope="ours", options=None, **fields):
        count = min(count, CAPACITY - len(prompt) + 1)
        request = Request(list(prompt), count, options or Options(), scope=scope, **fields)
        self.scheduler.waiting.append(request)
        return request

    @property
    def requests(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def step(self):
        batch = self.scheduler.schedule()
        self.scheduler.update(batch, list(map(self._run, batch.rows)))
        assert_pages_are_accounted_for(self.store, self.requests)
        return batch

    def run(self):
        batches = []
        while any(request.is_wanted for request in self.requests):
            batches.append(self.step())
            assert len(batches) < 5000
        return batches

    def _run(self, row):
        tokens, held = row.request.tokens, self.store.pool.slots
        for position, slot in enumerate(self.store.pages.slots(row.request.table, 0, row.end)):
            if position >= row.start:
                held[slot] = row.request.scope, tokens[: position + 1]
            assert held[slot] == (row.request.scope, tokens[: position + 1])
        return Sample(next_token(tokens)) if row.is_last else None


def assert_pages_are_accounted_for(store, requests):
    """Counted afresh from the index and the requests, every page has just its holders."""
    path, stored = [], Counter()
    for run in list(store.index.runs()):
        path[run.depth :] = [run.tokens]
        tokens = [token for part in path for token in part]
        stored.update(slot // PAGE for slot in _slots(store.index, tokens, run))
    expected = Counter(stored.keys())
    expected.update(page for request in requests for page in request.table.pages)
    assert dict(store.tokens_in_page) == dict(stored)
    assert dict(store.pages.holders) == dict(expected)
    assert max(expected, default=-1) < store.pages.total
    assert store.index.num_tokens * store.token_bytes <= store.max_bytes
    assert len(stored) <= store.max_pages or any(run.pins for run in store.index.runs())


def _slots(index, tokens, run):
    """A run's own, found without renewing it."""
    if isinstance(index, RadixIndex):
        return index._path(tuple(tokens), run.scope)[-1][0].handles
    return index._stored(index.names(tokens, run.scope))[-1].handles
