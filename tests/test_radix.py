"""The radix index against a brute-force model that keeps every prefix in a dict."""

from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import minitransformer as mt

prompts = st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple)
scopes = st.sampled_from("AB")


class AgainstBruteForce(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.index = mt.RadixIndex()
        self.handle_of = {}  # (scope, prefix) -> the handle of the prefix's last token
        self.last_used = {}
        self.pinned = []
        self.fresh_handles, self.now = count(), 0

    def use(self, tokens, scope):
        self.now += 1
        keys = [(scope, tokens[:end]) for end in range(1, len(tokens) + 1)]
        stored = [key for key in keys if key in self.handle_of]
        self.last_used.update(dict.fromkeys(stored, self.now))
        return stored, keys[len(stored) :]

    def unpinned_oldest_first(self):
        keys = set(self.handle_of).difference(*(keys for _, keys in self.pinned))
        return sorted(keys, key=lambda key: (self.last_used[key], -len(key[1])))

    def check_dropped(self, handles, keys):
        assert sorted(handles) == sorted(self.handle_of.pop(key) for key in keys)

    @rule(tokens=prompts, scope=scopes)
    def insert(self, tokens, scope):
        _, new = self.use(tokens, scope)
        for key in new:
            self.handle_of[key], self.last_used[key] = next(self.fresh_handles), self.now
        self.index.insert(tokens, [self.handle_of[key] for key in new], self.now, scope)

    @rule(tokens=prompts, scope=scopes, pin=st.booleans())
    def match(self, tokens, scope, pin):
        stored, _ = self.use(tokens, scope)
        match = self.index.match(tokens, self.now, scope)
        assert match.handles == [self.handle_of[key] for key in stored]
        if pin:
            self.index.pin(match)
            self.pinned.append((match, stored))

    @precondition(lambda self: self.pinned)
    @rule()
    def unpin(self):
        self.index.unpin(self.pinned.pop(0)[0])

    @rule(wanted=st.integers(0, 6))
    def evict(self, wanted):
        self.check_dropped(self.index.evict(wanted), self.unpinned_oldest_first()[:wanted])

    @rule(age=st.integers(0, 12))
    def expire(self, age):
        old = [key for key in self.unpinned_oldest_first() if self.last_used[key] < self.now - age]
        self.check_dropped(self.index.expire(self.now - age), old)

    @invariant()
    def count_is_right(self):
        assert self.index.num_tokens == len(self.handle_of)


TestAgainstBruteForce = AgainstBruteForce.TestCase
TestAgainstBruteForce.settings = settings(max_examples=150)


@pytest.mark.parametrize(
    ("stored", "asked", "shared"),
    [([7, 8], [263, 8], 0), ([1, 23], [12, 3], 0), ([1, 5, 6], [2, 5, 6], 0), ([1, 5], [1, 6], 1)],
)
def test_no_false_hit(stored, asked, shared):
    index = mt.RadixIndex()
    index.insert(stored, range(len(stored)), now=0)
    assert index.match(asked, now=0).handles == list(range(shared))


def test_one_block_after_two_parents_is_held_twice():
    index = mt.RadixIndex()
    index.insert([1, 5, 6], [10, 11, 12], now=0)
    index.insert([2, 5, 6], [20, 21, 22], now=0)
    assert index.match([1, 5, 6], now=0).handles == [10, 11, 12]
    assert index.match([2, 5, 6], now=0).handles == [20, 21, 22]


def test_insert_needs_a_handle_per_new_token():
    with pytest.raises(ValueError, match="2 new tokens came with 1 handles"):
        mt.RadixIndex().insert([1, 2], [0], now=0)


def test_a_deep_tree_needs_no_recursion():
    index = mt.RadixIndex()
    for length in range(1, 3001):
        index.insert(range(length), [length - 1], now=length)
    assert index.match(range(3000), now=3001).handles == list(range(3000))
    assert len(index.expire(used_before=4000)) == 3000
