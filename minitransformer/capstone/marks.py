"""What each stage must do. Each function raises `Wrong` at the first thing that it does not."""

import gc
from contextlib import suppress
from copy import deepcopy
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from minitransformer.capstone.solution import stage1_model, stage2_decode, stage3_prefill
from minitransformer.capstone.solution.stage1_model import Model
from minitransformer.capstone.solution.stage2_decode import Cache
from minitransformer.capstone.watched import Watched
from minitransformer.store.radix import RadixIndex

TOLERANCE = 1e-3
Random = np.random.Generator


class Wrong(Exception):
    """Its message is for the student."""


def mark_model(theirs: Any, model: Model, random: Random) -> None:
    config, own = model.config, theirs.Model(model.config, deepcopy(model.weights))
    tokens, layer = _tokens(model, random, 5), config.num_layers - 1
    x, positions = model.embed(tokens), random.integers(1, 40, 5)
    _same("embed's result", own.embed(list(tokens)), x)
    for where, at in [
        ("at position 0, where only the norm, the matrices and the heads matter", 0 * positions),
        ("", positions),
    ]:
        queries, keys, values = expected = model.before_attention(layer, x, at)
        found = _parts(own.before_attention(layer, x.copy(), at.copy()), "queries, keys, values")
        for name, *pair in zip(("queries", "keys", "values"), found, expected, strict=True):
            _same(f"before_attention's {name} {where or 'at later positions'}", *pair)
    some = (random.random((4, 5)) < 0.5) | np.eye(4, 5, dtype=bool)
    for when, size, visible in [
        ("with every key visible", 1, np.ones((4, 5), bool)),
        ("with some keys hidden", 1, some),
        ("with very large scores", 300, some),
    ]:
        arguments = size * queries[:, :4], keys, values, visible
        _same(f"attend's result {when}", own.attend(*deepcopy(arguments)), model.attend(*arguments))
    expected_x = model.after_attention(layer, x, queries)
    _same("after_attention's result", own.after_attention(layer, x.copy(), queries), expected_x)
    _same("unembed's result", own.unembed(x.copy()), model.unembed(x))
    for count in (1, int(random.integers(13, 25))):
        tokens, what = _tokens(model, random, count), f"plain_pass of {count} token(s)"
        logits = theirs.plain_pass(watched := Watched(model), list(tokens))
        _same(f"the logits from {what}", logits, stage1_model.plain_pass(model, tokens))
        _one_pass(what, watched, count)


def mark_decode(theirs: Any, model: Model, random: Random) -> None:
    _same_cache("the empty cache", theirs.empty_cache(model.config), _cache_of(model, []))
    tokens = _tokens(model, random, int(random.integers(13, 25)))
    for at, token in enumerate(tokens):
        _appends(f"decode at position {at}", theirs.decode, token, model, tokens[: at + 1], at)


def mark_prefill(theirs: Any, model: Model, random: Random) -> None:
    for cached, new in [(0, 1), (0, 4), (5, 1), (4, 5), random.integers(13, 25, 2).tolist()]:
        tokens = _tokens(model, random, cached + new)
        what = f"prefill of {new} token(s) after {cached} cached"
        _appends(what, theirs.prefill, tokens[cached:], model, tokens, cached)


def mark_store(theirs: Any, model: Model, random: Random) -> None:
    """What it should hold is worked out by the package's own index."""
    for room in (1000, int(random.integers(9, 14)), int(random.integers(20, 30))):
        store, index = theirs.PrefixStore(room, _cache_of(model, [])), RadixIndex()
        sent: list[list[int]] = []
        for now in range(40):
            earlier = sent[-random.integers(1, min(now, 4) + 1)] if sent else []
            tokens = earlier[: random.integers(0, 16)] + random.integers(0, 3, now % 4 * 2).tolist()
            sent.append(tokens := tokens or [7])
            when = f"{tokens}, with room for {room} tokens (saved just before: {sent[-5:-1]})"
            stored, watched = index.peek(tokens), Watched(model)
            _finds(store, tokens, stored, f"before {when}", model)
            prefill = partial(stage3_prefill.prefill, watched)
            logits = theirs.read_prompt(store, prefill, list(tokens))
            _same(f"the logits for {when}", logits, stage1_model.plain_pass(model, tokens)[-1])
            _one_pass(f"read_prompt for {when}", watched, max(len(tokens) - stored, 1))
            start, end, _ = index.make_room(tokens, room, now)
            index.insert(tokens[:end], [0] * (end - start), now)
            _finds(store, [*tokens, 9], end, f"after saving {when}", model)
            if (held := _array_bytes(store) // model.config.kv_bytes_per_token) > room:
                raise Wrong(
                    f"after saving {when}, the store's arrays take the memory of {held} tokens. "
                    "Has it forgotten enough? Is each token held once, in float32? "
                    "A slice that is not copied keeps its whole array alive"
                )


def _finds(store: Any, tokens: list[int], count: int, when: str, model: Model) -> None:
    found = store.longest_prefix(list(tokens))
    with suppress(TypeError, IndexError):  # `_same_cache` will say what is wrong with its shape
        if (length := np.shape(found[0][0])[1]) != count:
            raise Wrong(
                f"longest_prefix {when} should find {count} token(s), and found {length}. "
                "Check which tokens `save` keeps and forgets, and how they are looked up"
            )
    _same_cache(f"longest_prefix {when}", found, _cache_of(model, tokens[:count]))


def mark_pages(theirs: Any, model: Model, random: Random) -> None:
    size, config = int(random.integers(3, 6)), model.config
    free, shared = random.permutation(40).tolist(), _tokens(model, random, 2 * size)
    texts = [shared + _tokens(model, random, own) for own in (1, 0, size + 2)]
    texts += [_tokens(model, random, size - 1), []]
    common = [free.pop(), free.pop()]
    tables = [list(common) if text[: 2 * size] == shared else [] for text in texts]
    for table, text in zip(tables, texts, strict=True):
        table += [free.pop() for _ in range(-(-len(text) // size) - len(table))]

    def right_pool() -> np.ndarray:
        shape = config.num_layers, 2, config.num_kv_heads, 40 * size, config.head_width
        pool = np.full(shape, np.nan, np.float32)
        for table, text in zip(tables, texts, strict=True):
            slots = [table[at // size] * size + at % size for at in range(len(text))]
            pool[:, :, :, slots] = _cache_of(model, text)
        return pool

    for _ in range(size + 1):
        tokens, lengths = _tokens(model, random, len(texts)), [len(text) for text in texts]
        what = f"decode_batch at lengths {lengths}, in pages of {size}"
        pool, before, was_free = [tuple(layer) for layer in right_pool()], deepcopy(tables), free[:]
        arguments = list(tokens), list(lengths), tables, pool, free, size
        logits = theirs.decode_batch(watched := Watched(model), *arguments)
        if arguments[1] != lengths:
            raise Wrong(f"{what} changed `lengths`, which is the caller's to update")
        texts = [[*text, token] for text, token in zip(texts, tokens, strict=True)]
        taken = []
        for old, table, text in zip(before, tables, texts, strict=True):
            needed = -(-len(text) // size)
            if table[: len(old)] != old or len(table) != needed:
                raise Wrong(
                    f"after {what}, the table {old} is {table}. For {len(text)} tokens, that very "
                    f"list should have {needed} pages"
                )
            taken += table[len(old) :]
        if sorted(taken + free) != sorted(was_free):
            raise Wrong(f"{what} handed out {taken}. Each must leave `free`, and no other page may")
        for row, text in enumerate(texts):
            found = logits[row] if np.shape(logits)[:1] == (len(texts),) else None
            _same(f"row {row} of {what}", found, stage1_model.plain_pass(model, text)[-1])
        _same_cache(f"the pool after {what} (each is [K, slots, H])", pool, list(right_pool()))
        _one_pass(what, watched, len(texts))


MARKS = mark_model, mark_decode, mark_prefill, mark_store, mark_pages


def _appends(what: str, step: Any, new: Any, model: Model, tokens: list[int], cached: int) -> None:
    cache, watched = _cache_of(model, tokens[:cached]), Watched(model)
    logits, longer = _parts(step(watched, new, cache), "logits, cache")
    _same(f"the logits from {what}", logits, stage1_model.plain_pass(model, tokens)[-1])
    _same_cache(f"the new cache from {what}", longer, _cache_of(model, tokens))
    _same_cache(
        f"the old cache, which {what} must not change", cache, _cache_of(model, tokens[:cached])
    )
    _one_pass(what, watched, len(tokens) - cached)


def _one_pass(what: str, watched: Watched, rows: int) -> None:
    calls = 2 * watched.config.num_layers  # one before each layer's attention, and one after
    if sum(watched.rows) != rows * calls:
        ran = sum(watched.rows) / calls
        raise Wrong(f"{what} ran {ran:g} token(s) through each layer, and should run {rows}")
    if len(watched.rows) != calls:
        raise Wrong(f"{what} must send its {rows} tokens through each layer in a single call")


def _same(what: str, found: Any, expected: np.ndarray) -> None:
    if found is None or np.shape(found) != expected.shape:
        got = "None, or another shape" if found is None else np.shape(found)
        raise Wrong(f"{what}: expected shape {expected.shape}, and got {got}")
    is_off = ~np.isclose(found, expected, rtol=0, atol=TOLERANCE, equal_nan=True)
    if is_off.any():
        at = tuple(np.argwhere(is_off)[0].tolist())
        raise Wrong(
            f"{what}: {is_off.sum()} of {is_off.size} numbers are wrong. At {list(at)}, "
            f"expected {expected[at]:.4f} and got {np.asarray(found)[at]:.4f}"
        )


def _same_cache(what: str, found: Any, expected: Cache) -> None:
    if not isinstance(found, list | tuple) or len(found) != len(expected):
        raise Wrong(f"{what}: expected a list with a pair for each of {len(expected)} layers")
    for layer, (pair, right) in enumerate(zip(found, expected, strict=True)):
        for name, *both in zip(
            ("keys", "values"), _parts(pair, "keys, values"), right, strict=True
        ):
            _same(f"{what}, layer {layer}'s {name}", *both)


def _parts(result: Any, names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise Wrong(f"expected the tuple ({names}), and got a {type(result).__name__}")
    return result


def _tokens(model: Model, random: Random, count: int) -> list[int]:
    return random.integers(0, model.config.vocab_size, count).tolist()


def _cache_of(model: Model, tokens: list[int]) -> Cache:
    empty = stage2_decode.empty_cache(model.config)
    return stage3_prefill.prefill(model, tokens, empty)[1] if tokens else empty


def _array_bytes(root: Any) -> int:
    """The memory of all the arrays that an object keeps alive."""
    seen, waiting, total = set(), [root], 0
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        if isinstance(each, np.ndarray) and each.base is None:
            total += each.nbytes
        else:
            waiting += [each.base] if isinstance(each, np.ndarray) else gc.get_referents(each)
    return total
