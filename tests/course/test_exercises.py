"""Solutions are right, wrong answers never pass, and a hint names only a mistake that was made."""

import inspect
from bisect import bisect
from functools import partial
from itertools import product

import jax
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.course import serving_exercises, solutions, speed_exercises
from minitransformer.course.checking import EXERCISES, check, solution
from minitransformer.course.hints import Exercise
from tests import oracle
from tests.helpers import assert_close, small_engine, small_model

BY_CASES = {name: each for name, each in EXERCISES.items() if isinstance(each, Exercise)}
BY_CASES["online_attention"] = speed_exercises.ONLINE_RESULTS
WAIT = "jax.block_until_ready(function())"
COMPARE = "np.abs(resume(tokens, split) - plain(tokens)).max() < 1e-4"
# The solution with one piece of its text replaced, and a part of what it must be told.
EDITS = [
    ("causal_attention", "return ", "", "returned None"),
    ("causal_attention", "keys.T", "keys", "should give"),
    ("causal_attention", "return ", "return np.nan * ", "all NaN"),
    (
        "causal_attention",
        "scores = queries @",
        "queries *= 2; scores = queries / 2 @",
        "changed one",
    ),
    ("count_weights", "+ ends", "", "count_weights(mt.Config(num_layers=1, tied_embeddings=True))"),
    ("flops", "4 * d", "3 * d", "flops(1, 4, 100)\nshould give 216\nbut it gave 212"),
    ("crossover", "- 1", "+ 1", "should give"),
    ("decode_step", "scores.max())", "scores.max()); weights[0] = 0", "should give"),
    (
        "decode_step",
        "    keys, values = np.vstack",
        "    weights = np.exp(scores := keys @ query / len(query) ** 0.5) / np.exp(scores).sum()\n"
        "    return weights @ values, np.vstack([keys, key]), np.vstack([values, value])\n"
        "    keys, values = np.vstack",
        "before you attend",
    ),
    ("seconds_per_call", f"{WAIT}  # the first", "pass  #", "first call compiles"),
    ("seconds_per_call", WAIT, "function()", "returns as soon as"),
    ("seconds_per_call", f"{WAIT}  # the first", "function()  #", "Wait for the warm-up"),
    ("seconds_per_call", "clock() - started", "0.02", "takes 0.03 seconds, and you returned 0.02"),
    ("seconds_per_call", "clock()", "0", "read the time with"),
    ("empty_cache", "capacity, config.head_width", "config.head_width, capacity", "with shape"),
    ("seconds_per_call", "clock() - started", "1000 * (clock() - started)", "not milliseconds"),
    ("seconds_per_call", "clock() - started", "10 * (clock() - started)", "divide by their"),
    ("empty_cache", "return ", "return mt.KVCache.empty(config, capacity) or ", "ready-made"),
    ("decode", "return prefill", "return mt.prefill", "ready-made `prefill`"),
    ("prefill", "model.unembed(x[-1:])[0], longer", "longer, x", "first the logits"),
    ("greedy_reply", "_, tokens =", "tokens =", "only the outputs"),
    (
        "largest_batch",
        "int((most_bytes - weight_bytes) //",
        "round((most_bytes - weight_bytes) /",
        "should give",
    ),
    ("online_attention", "-np.inf", "0.0", "starts at -inf"),
    ("online_attention", "np.maximum(peak, ", "0 * (", "far from 0"),
    (
        "merge",
        "np.logaddexp(first_log, second_log)",
        "np.log(np.exp(first_log) + np.exp(second_log))",
        "overflows",
    ),
    ("verify", "return len(guesses)", "return kept + 1", "no guesses"),
    ("empty_cache", "KVCache(keys, values", "KVCache(keys, keys", "donated twice"),
    ("prefill", "@jax.jit", "", "not compiled"),
    ("prefill", "jnp.where(visible, scores, -jnp.inf)", "scores", "unused slots hold"),
    ("prefill", "x[-1:]", "x[:1]", "last real token"),
    ("decode", ', donate_argnames="cache"', "", "Donate it"),
    ("greedy_reply", "(chosen, longer), chosen", "(chosen, longer), carry[0]", "starts with"),
    ("greedy_reply", "(chosen, longer)", "(chosen, carry[1])", "the same cache"),
    (
        "greedy_reply",
        "_, tokens = ",
        "with jax.disable_jit(): _, tokens = ",
        "Python called `step`",
    ),
    ("online_attention", "in tiles", "in list(tiles)", "300 tiles took"),
    ("choose_replica", "0.2 *", "0 *", "`recent_work` must count against"),
    ("choose_replica", "0.2 *", "100 *", "in its favour"),
    ("flops", "pairs = n", "pairs = no_such_name * n", "run the cells above"),
    ("test_resume", "list(range(30, 50))", "[7] * 20", "Vary the ids"),
    ("build_request", 'sorted(tools, key=lambda tool: tool["name"])', "tools", "Sort them"),
    ("kv_bytes", '(4 if config.dtype == "float32" else 2)', "2", "A float32 takes 4"),
    ("kv_bytes", "= 2 * config.num_layers * ", "= ", "should give"),
    ("reusable_length", "return length", "return 0", "reusable_length([7], [7, 7])"),
    ("reusable_length", "len(stored), ", "99, ", "raised IndexError"),
    ("resume_prefill", "min(shared, len(tokens) - 1)", "shared // 2", "swapped for 7s"),
    ("match", "return length", "table.clear(); return length", "changed one"),
    ("match", "length + block_size <= len(tokens)", "length < 12", "should give"),
    ("match", "return length", "return min(length, block_size)", "should give"),
    ("match", "return length", "return str(length)", "should give"),
    ("insert", "return ", "return table or ", "should give"),
    ("insert", "others + names[::-1]", "names[::-1] + others", "should give"),
    ("insert", "[-capacity:]", "[-capacity - 1 :]", "should give"),
    ("insert", "tuple(tokens[:end])", "tokens[:end]", "should give"),
    ("pages_needed", "len(prompt) + 1", "len(prompt)", "should give"),
    ("slots_to_keep", "range(length)", "range(length)[::-1]", "should give"),
    ("resume_point", "return max(", "return min(", "should give"),
    ("break_even_hit_rate", "(write - 1) / (write - read)", "0.2174", "should give"),
    ("build_request", 'marker="1h"', 'marker="5m"', "expired"),
    ("build_request", 'marker="1h"', "marker=None", "no_marker"),
    ("build_request", "fixed_first", "filled_in", "stranded_static_text"),
    (
        "build_request",
        "survey.HANDBOOK",
        'time + "\\n" + survey.HANDBOOK',
        "changed_prefix at system",
    ),
    ("build_request", ", clock]", "]", "given the time"),
    ("build_request", ", clock]}],", ']}], "metadata": {"user_id": time},', "given the time"),
    ("build_request", '"max_tokens": 100,', "", "refused: missing .*max_tokens"),
    ("build_request", '"max_tokens"', '"time": time, "max_tokens"', "refused: .*'time'"),
    ("build_request", "survey.HANDBOOK", "survey.HANDBOOK * 20", "raises the bill"),
    ("test_resume", "< 1e-4", "== 0", "round differently"),
    ("test_resume", "< 1e-4", "> 1", "It must pass on that"),
    ("test_resume", "assert ", "", "`assert` that all"),
    ("test_resume", "range(len(tokens))", "[19]", "mask bug. The last token has no future"),
    ("test_resume", "range(len(tokens))", "[0]", "position bug. It cannot show"),
    (
        "test_resume",
        COMPARE,
        "resume(tokens, split).argmax() == plain(tokens).argmax()",
        "within 1e-4",
    ),
]


@pytest.mark.parametrize("name", EXERCISES)
def test_solution_passes_and_stub_is_not_attempted(name, capsys):
    def stub(*arguments):
        raise NotImplementedError

    stub.__name__ = name
    assert check(stub).outcome == "not attempted"
    solution(stub)
    # What is printed must run as it is in a lesson, which has imported only these.
    names = "survey", "np", "mt", "jax", "jnp", "partial", "prefill"
    pasted = {each: getattr(solutions, each) for each in names}
    exec(capsys.readouterr().out, pasted)
    assert check(pasted[name]).outcome == "passed"


@pytest.mark.parametrize("name", BY_CASES)
def test_each_known_mistake_fails_with_its_own_hint_and_no_other(name):
    for hint in BY_CASES[name].mistakes:
        verdict = check(BY_CASES[name].mistaken(hint))
        assert (verdict.outcome, verdict.hint) == ("not yet", hint)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "right", "wrong", "told"), EDITS, ids=range(len(EDITS)))
def test_other_wrong_answers(name, right, wrong, told):
    source, namespace = inspect.getsource(getattr(solutions, name)), dict(vars(solutions))
    assert right in source
    exec(source.replace(right, wrong), namespace)
    verdict = check(namespace[name])
    assert verdict.outcome == "not yet"
    assert all(part in verdict.hint for part in told.split(".*"))


@pytest.mark.slow
def test_an_answer_in_another_style_passes_or_gets_its_hint():
    def causal_attention(queries, keys, values):
        scores = queries @ keys.T / np.sqrt(head_width or keys.shape[1])
        return [jax.nn.softmax(row[: n + 1]) @ values[: n + 1] for n, row in enumerate(scores)]

    head_width = None
    assert check(causal_attention).outcome == "passed"
    head_width = 16  # as the lesson's own variable is
    assert "root of 16" in check(causal_attention).hint


def test_other_right_answers_pass():
    def resume_point(checkpoints, shared, length):
        checkpoints.sort()
        return [0, *checkpoints][bisect(checkpoints, min(shared, length - 1))]

    def seconds_per_call(function, clock):
        np.asarray(function())
        started = clock()
        for _ in range(5):
            function().block_until_ready()
        return (clock() - started) / 5

    assert check(resume_point).outcome == check(seconds_per_call).outcome == "passed"


@pytest.mark.slow
def test_a_function_that_compiles_too_often_fails_every_time_that_it_is_checked():
    prefill = solutions.prefill

    @partial(jax.jit, static_argnames="token", donate_argnames="cache")
    def decode(model, token, cache):
        return prefill(model, np.array([token]), cache)

    assert all("compiled again" in check(decode).hint for _ in range(2))


def test_tiles_and_merges_give_the_softmax_and_speculation_the_models_own_odds():
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 6, 4))
    scores = queries @ keys.T / 2
    expected = np.exp(scores) @ values / np.exp(scores).sum(axis=1, keepdims=True)
    tiles = [(keys[part], values[part]) for part in (slice(2), slice(2, 6))]
    assert_close(solutions.online_attention(queries, tiles), expected)
    parts = [
        (solutions.online_attention(queries, [tile]), np.log(np.exp(own).sum(1, keepdims=True)))
        for tile, own in zip(tiles, np.split(scores, [2], axis=1), strict=True)
    ]
    assert_close(solutions.merge(*parts)[0], expected)

    draft, target = np.array([[0.2, 0.3, 0.5]]), np.array([[0.6, 0.3, 0.1]] * 2)
    written = np.zeros(3)
    for guess, draw in product(range(3), (np.arange(100) + 0.5) / 100):
        kept, chances = solutions.verify([guess], draft, target, [draw])
        written += draft[0, guess] / 100 * (np.eye(3)[guess] if kept else chances)
    assert_close(written, target[0])


def test_the_solutions_agree_with_the_package():
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 6, 4))
    expected = oracle.attend(queries, keys, values, mt.Config().kind_of(0))
    assert_close(solutions.causal_attention(queries, keys, values), expected)
    output, *_ = solutions.decode_step(queries[5], keys[5], values[5], keys[:5], values[:5])
    assert_close(output, expected[5])
    for model in (small_model(), small_model(tied_embeddings=True, dtype="bfloat16", head_width=6)):
        assert solutions.count_weights(model.config) == sum(w.size for w in jax.tree.leaves(model))
        assert solutions.kv_bytes(model.config, 9) == mt.KVCache.empty(model.config, 9).nbytes
    assert solutions.flops(even := solutions.crossover(8, 768), 8, 768) == 2 * (2 * even * 768)
    engine = small_engine(capacity=64)
    engine.warm(stored := [1, 2, 3, 4])
    for prompt in ([1, 2, 3, 4], [1, 2], [1, 2, 9, 4], [9]):
        reply = engine.generate(prompt, 1, max_stored=0)
        assert solutions.reusable_length(stored, prompt) == reply.cached_tokens


def test_the_block_cache_agrees_with_the_packages_index():
    for table, tokens, size, capacity in serving_exercises.block_traffic():
        index = mt.BlockHashIndex(size)
        for now, prompt in enumerate([*table, tokens]):
            found = index.peek(prompt)
            start, end, _ = index.make_room(prompt, size * capacity, now)
            index.insert(prompt[:end], [0] * (end - start), now)
        assert solutions.match(table, tokens, size) == found
        after = solutions.insert(table, tokens, size, capacity)
        assert [index.peek(name) for name in after] == list(map(len, after))
        assert index.num_tokens == size * len(after)


def test_an_unknown_function_is_refused():
    with pytest.raises(ValueError, match=r"named one of: .*causal_attention"):
        check(print)
