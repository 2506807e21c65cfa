"""Both indexes against a brute-force model that keeps every prefix in a dict."""

from functools import partial
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import minitransformer as mt

INDEXES = {
    "radix": mt.RadixIndex,
    "blocks of 1": partial(mt.BlockHashIndex, 1),
    "blocks of 2": partial(mt.BlockHashIndex, 2),
}
prompts = st.lists(st.integers(0, 1), max_size=9).map(tuple)
scopes = st.sampled_from("AB")


@pytest.fixture(params=INDEXES)
def new_index(request):
    return INDEXES[request.param]


class AgainstBruteForce(RuleBasedStateMachine):
    def __init__(self, new_index):
        super().__init__()
        self.index = new_index()
        self.size = self.index.block_size
        self.handles_of = {}  # (scope, prefix) -> the handles of the prefix's last block
        self.last_used = {}
        self.pinned = []
        self.fresh_handles, self.now = count(), 0

    def stored_and_new(self, tokens, scope):
        keys = [(scope, tokens[:end]) for end in range(self.size, len(tokens) + 1, self.size)]
        stored = [key for key in keys if key in self.handles_of]
        return stored, keys[len(stored) :]

    def use(self, tokens, scope):
        self.now += 1
        stored, new = self.stored_and_new(tokens, scope)
        self.last_used.update(dict.fromkeys(stored, self.now))
        return stored, new

    def handles(self, keys):
        return [handle for key in keys for handle in self.handles_of[key]]

    def unpinned_oldest_first(self):
        keys = set(self.handles_of).difference(*(keys for _, keys in self.pinned))
        return sorted(keys, key=lambda key: (self.last_used[key], -len(key[1])))

    def check_dropped(self, handles, keys):
        assert sorted(handles) == sorted(self.handles(keys))
        for key in keys:
            del self.handles_of[key]

    @rule(tokens=prompts, scope=scopes)
    def insert(self, tokens, scope):
        _, new = self.use(tokens, scope)
        for key in new:
            self.handles_of[key] = [next(self.fresh_handles) for _ in range(self.size)]
            self.last_used[key] = self.now
        self.index.insert(tokens, self.handles(new), self.now, scope)

    @rule(tokens=prompts, scope=scopes)
    def peek(self, tokens, scope):
        stored, _ = self.stored_and_new(tokens, scope)
        assert self.index.peek(tokens, scope) == self.size * len(stored)

    @rule(tokens=prompts, scope=scopes, pin=st.booleans())
    def match(self, tokens, scope, pin):
        stored, _ = self.use(tokens, scope)
        match = self.index.match(tokens, self.now, scope)
        assert match.handles == self.handles(stored)
        if pin:
            self.index.pin(match)
            self.pinned.append((match, stored))

    @precondition(lambda self: self.pinned)
    @rule()
    def unpin(self):
        self.index.unpin(self.pinned.pop(0)[0])

    @rule(wanted=st.integers(0, 6))
    def evict(self, wanted):
        blocks = -(-wanted // self.size)
        self.check_dropped(self.index.evict(wanted), self.unpinned_oldest_first()[:blocks])

    @rule(age=st.integers(0, 12))
    def expire(self, age):
        old = [key for key in self.unpinned_oldest_first() if self.last_used[key] < self.now - age]
        self.check_dropped(self.index.expire(self.now - age), old)

    @rule(tokens=prompts, scope=scopes, spare=st.integers(0, 5))
    def make_room(self, tokens, scope, spare):
        stored, new = self.use(tokens, scope)
        others = [key for key in self.unpinned_oldest_first() if key not in stored]
        victims = others[: max(len(new) - spare // self.size, 0)]
        capacity = self.index.num_tokens + spare
        start, end, evicted = self.index.make_room(tokens, capacity, self.now, scope)
        self.check_dropped(evicted, victims)
        assert start == self.size * len(stored)
        assert end - start == self.size * min(len(new), spare // self.size + len(victims))

    @invariant()
    def count_and_tree_are_right(self):
        assert self.index.num_tokens == self.size * len(self.handles_of)
        drawn, prefix_at = [], {-1: ()}
        for run in self.index.runs():
            before = prefix_at[run.depth - 1]
            prefix = prefix_at[run.depth] = before + run.tokens
            ends = range(len(before) + self.size, len(prefix) + 1, self.size)
            drawn += [(run.scope, prefix[:end]) for end in ends]
        assert sorted(drawn) == sorted(self.handles_of)


def test_against_brute_force(new_index):
    run_state_machine_as_test(
        lambda: AgainstBruteForce(new_index), settings=settings(max_examples=90)
    )


@pytest.mark.parametrize(
    ("stored", "asked", "shared"),
    [([7, 8], [263, 8], 0), ([1, 23], [12, 3], 0), ([1, 5, 6], [2, 5, 6], 0), ([1, 5], [1, 6], 1)],
)
def test_no_false_hit(new_index, stored, asked, shared):
    index = new_index()
    index.insert(stored, range(index.whole_blocks(len(stored))), now=0)
    assert index.match(asked, now=0).handles == list(range(index.whole_blocks(shared)))


def test_one_block_after_two_parents_is_held_twice(new_index):
    index = new_index()
    index.insert([1, 1, 5, 6], [10, 11, 12, 13], now=0)
    index.insert([2, 2, 5, 6], [20, 21, 22, 23], now=0)
    assert index.match([1, 1, 5, 6], now=0).handles == [10, 11, 12, 13]
    assert index.match([2, 2, 5, 6], now=0).handles == [20, 21, 22, 23]


def test_blocks_round_a_hit_down_and_a_radix_tree_does_not():
    for index, reused in [(mt.BlockHashIndex(4), 8), (mt.RadixIndex(), 10)]:
        index.insert(range(15), range(index.whole_blocks(15)), now=0)
        assert index.peek([*range(10), 99, 99, 99]) == reused


def test_branches_are_listed_in_the_order_that_they_came(new_index):
    index = new_index()
    for token in (5, 3, 4):
        index.insert([token] * 2, range(2), now=0)
    index.match([5, 5], now=0)
    assert [run.tokens[0] for run in index.runs() if run.depth == 0] == [5, 3, 4]


def test_insert_needs_a_handle_per_new_token(new_index):
    with pytest.raises(ValueError, match="2 new tokens came with 1 handles"):
        new_index().insert([1, 2], [0], now=0)


@pytest.mark.parametrize("size", [0, 1.5, "16"])
def test_bad_block_size(size):
    with pytest.raises(ValueError, match="block_size"):
        mt.BlockHashIndex(size)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "step"), [("radix", 1), ("blocks of 1", 100)])
def test_a_deep_tree_needs_no_recursion(name, step):
    index = INDEXES[name]()
    for length in range(step, 3001, step):
        index.insert(range(length), range(length - step, length), now=length)
    assert index.match(range(3000), now=3001).handles == list(range(3000))
    assert len(list(index.runs())) == len(index.expire(used_before=4000)) == 3000
