"""The solution passes, the starter does not, and each planted bug fails its own stage."""

import inspect
import json
import shutil
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from minitransformer.capstone import PART_1, STAGES, solution
from minitransformer.capstone.grading import first_fault, grade
from minitransformer.capstone.limits import Limits
from minitransformer.capstone.marks.stage6_scheduler import Runner
from minitransformer.capstone.solution import stage1_model
from minitransformer.capstone.starter import start
from minitransformer.course.weights import numpy_weights
from tests import oracle
from tests.helpers import assert_close, random_tokens, run, small_model

ONE_BY_ONE = """from minitransformer.capstone.solution.stage2_decode import decode
    for token in tokens:
        logits, cache = decode(model, token, cache)
    return logits, cache
    start, x"""
EACH_ALONE = """if len(tokens) > 1:
        rows = zip(tokens, lengths, tables)
        return [decode_batch(model, [a], [b], [c], pool, free, page_size)[0] for a, b, c in rows]
    all_slots = []"""
WHOLE_POOL = """np.nan_to_num(keys), np.nan_to_num(values),
                np.isin(np.arange(keys.shape[1]), slots)[None]"""
OWN_SLOTS = "keys[:, slots], values[:, slots], np.ones((1, len(slots)), bool)"
# A bug is the solution with one piece of its text replaced. Then comes a part of its message.
BUGS = [
    (1, " + epsilon", "", "queries at position 0"),
    (1, "first * cos - second", "first * cos + second", "queries at later positions"),
    (1, "np.outer(positions", "np.outer(np.arange(len(positions))", "at position 0"),
    (1, "base), values", "base), _rotate(values, positions, base)", "values at later"),
    (1, " / queries.shape[2] ** 0.5", "", "every key visible"),
    (1, "scores, -np.inf", "scores, 0", "some keys hidden"),
    (1, " - scores.max(axis=-1, keepdims=True)", "", "very large scores"),
    (1, "attended.swapaxes(0, 1)", "attended", "after_attention's result"),
    (1, "return x + (activated", "return (activated", "after_attention's result"),
    (1, "return normed @ self", "return x @ self", "unembed's result"),
    (1, "dtype=bool))", "dtype=bool).T)", "logits from plain_pass"),
    (2, "np.array([position])", "np.array([0])", "logits from decode at position 1"),
    (2, "[old_keys, key]", "[key, old_keys]", "decode at position 1"),
    (2, "append((keys, values))", "append((key, value))", "the new cache"),
    (
        2,
        "longer.append((keys, values))",
        "longer.append((keys, values)); cache[layer] = keys, values",
        "must not change",
    ),
    (3, "positions = start + ", "positions = ", "after 5 cached"),
    (3, "<= positions[:, None]", "<= positions[:, None] + 1", "4 token(s) after 0"),
    (3, "<= positions[:, None]", "<= positions[:, None] - start", "after 5 cached"),
    (3, "x[-1:]", "x[:1]", "logits from prefill of 4"),
    (3, "start, x", ONE_BY_ONE, "in a single call"),
    (4, "store.longest_prefix(tokens[:-1])", "store.empty", "through each layer, and should run"),
    (4, "while len(self.kv) > self.max_tokens", "while False", "forgets the least recently"),
    (4, "while len(self.kv) >", "if len(self.kv) >", "forget several tokens"),
    (
        5,
        "queries, new_keys",
        "keys, values = pool[layer] = keys.copy(), values.copy(); queries, new_keys",
        "put new arrays",
    ),
    (4, "next(iter(self.kv))", "next(reversed(self.kv))", "forgets the least recently"),
    (
        4,
        "len(self.kv) > self.max_tokens",
        "len(self.kv) >= self.max_tokens",
        "only until the rest|only once",
    ),
    (4, "self.kv.pop(tuple(tokens[:end]), None)", "pass", "Saving a prompt again"),
    (4, "range(len(tokens), 0, -1)", "range(1, len(tokens) + 1)", "the last is forgotten first"),
    (4, "tuple(tokens[:end])", "(end, tokens[end - 1])", "by its whole prefix"),
    (
        4,
        "found.append(self.kv[name])",
        "self.kv[name] = self.kv.pop(name); found.append(self.kv[name])",
        "A look-up changes nothing",
    ),
    (4, ".copy()", ".tolist()", "takes the memory of"),
    (
        4,
        "        while len(self.kv)",
        "        globals().setdefault('kept', []).append(stacked)\n        while len(self.kv)",
        "takes the memory of",
    ),
    (4, ".copy()", "", "keeps its whole array alive"),
    (4, "store.save(tokens, cache)", "pass", "The whole prompt must be saved"),
    (5, "np.array(lengths)", "np.arange(len(tokens))", "the positions [0, 1, 2, 3, 4]"),
    (5, "free.pop()", "free[-1]", "must leave `free`"),
    (5, "if length == len(table) * page_size", "if True", "the table"),
    (5, "np.array(table)[", "np.sort(table)[", "changed the pool's slots|should see its own"),
    (5, "pages * page_size +", "pages +", "changed the pool's slots"),
    (5, OWN_SLOTS, WHOLE_POOL, "pages that no table lists"),
    (5, "np.ones((1, len(slots)), bool)", "np.arange(len(slots))[None] < 1", "should see its own"),
    (5, "[:, slots]", "[:, [*slots[:-1], slots[-1] ^ 1]]", "holds NaN"),
    (5, "[:, [row]]", "[:, [0]]", "the logits from decode_batch"),
    (
        5,
        "keys[:, newest], values",
        "keys, values = keys.copy(), values.copy(); keys[:, newest], values",
        "and not in a copy",
    ),
    (5, "return model.unembed(x)", "lengths[0] += 1; return model.unembed(x)", "changed `lengths`"),
    (4, "tokens[:-1]", "tokens", "no tokens to run"),
    (5, "all_slots = []", EACH_ALONE, "in a single call"),
    (6, "request.to_write == 0", "request.to_write < 0", "one from each later step"),
    (6, "len(each.tokens) - 1 for", "len(each.tokens) for", "the number of tokens before it"),
    (
        6,
        "-(-len(request.tokens) // self.page_size)",
        "len(request.tokens) // self.page_size + 1",
        "none in advance",
    ),
    (6, "while self.waiting and", "if self.waiting and", "admits every waiting request"),
    (6, "while self.waiting and", "while not batch and self.waiting and", "A newcomer joins"),
    (6, "len(self.running) < self.max_batch and ", "", "At most `max_batch`"),
    (6, "self.free += request.table", "pass", "frees its pages at once"),
    (
        6,
        "reply_length))",
        "reply_length)); self.waiting.sort(key=lambda each: len(each.tokens))",
        "Only the first in the queue",
    ),
    (6, "self.running[-1]", "self.running[0]", "admitted last is preempted"),
    (
        6,
        "self.running[-1]",
        "self.running[-1 - (0 < ready == len(self.running) - 1)]",
        "preempt itself",
    ),
    (6, "self.waiting.insert(0, ", "self.waiting.append(", "front of the queue"),
    (6, "self.free.pop() for", "len(request.table) + _ for", "no longer hold its KV"),
    (6, "        return new\n", "        return {}\n", "should return {'A': 101}"),
    (6, "reply_length - 1 >", "reply_length >", "`add` must accept"),
    (
        6,
        'raise ValueError(f"{name} needs more than the whole pool")',
        "pass",
        "must raise ValueError",
    ),
]


JIT = '@partial(jax.jit, static_argnames="config", donate_argnames="cache")'
JAX_BUGS = [
    (
        "tuple(jnp.zeros(shape) for _ in range(config.num_layers))",
        "(jnp.zeros(shape),) * config.num_layers",
        "donated twice",
    ),
    ("jnp.int32(0)", "0", "must be jnp.int32(0)"),
    (JIT, "", "not compiled"),
    (', donate_argnames="cache"', "", "Donate it"),
    (
        'static_argnames="config"',
        'static_argnames=("config", "count") if "prefill" not in globals() else "config"',
        "compiled again",
    ),
    ("tuple(keys), tuple(values)", "keys, values", "same containers"),
    ("cache.length + count", "cache.length + len(tokens)", "the length should be 10"),
    ("values[n] = values[n].at", "values[n].at", "`.at[].set` gives a copy"),
    ("positions = cache.length + ", "positions = ", "old tokens' keys and values have changed"),
    (
        "_rotate(new_keys, positions,",
        "_rotate(new_keys, positions - cache.length,",
        "must start at `length`",
    ),
    ("jnp.where(visible, scores, -jnp.inf)", "scores", "what the unused slots hold"),
    (
        "<= positions[:, None]",
        "< cache.length + count + 0 * positions[:, None]",
        "a later layer's are not",
    ),
    ("tuple(keys), tuple(values)", "tuple(jnp.stack(keys)), tuple(values)", "builds its buffers"),
    (" + config.norm_epsilon", "", "the embedding, the norm"),
    ('static_argnames="config", ', "", "mark `config` as static"),
    ("x[count - 1]", "x[-1]", "last real token"),
]


def solved(stage):
    return import_module(f"{solution.__name__}.{STAGES[stage - 1]}")


@pytest.fixture
def finished(tmp_path):
    return Path(shutil.copytree(Path(solution.__file__).parent, tmp_path / "my work é"))


def test_the_solution_is_the_real_model():
    model, tokens = small_model(), random_tokens(40)
    own = stage1_model.Model(model.config, numpy_weights(model))
    assert_close(stage1_model.plain_pass(own, tokens), oracle.run(model, tokens)[0])
    with pytest.raises(ValueError, match="plain Llama"):
        numpy_weights(small_model("gpt2"))


def with_a_bug(stage, right, wrong):
    source, theirs = inspect.getsource(solved(stage)), ModuleType("theirs")
    assert right in source
    exec(source.replace(right, wrong), vars(theirs))
    return theirs


@pytest.mark.parametrize("stage", range(1, 8))
def test_the_solution_passes_on_any_inputs(stage):
    seeds = range(1 if stage == 7 else 3)  # each seed's models must be compiled
    assert {first_fault(solved(stage), stage - 1, seed) for seed in seeds} == {""}


@pytest.mark.parametrize(("stage", "right", "wrong", "message"), BUGS, ids=range(len(BUGS)))
def test_a_planted_bug_is_caught_on_any_inputs(stage, right, wrong, message):
    theirs = with_a_bug(stage, right, wrong)
    for seed in range(4):
        try:
            fault = first_fault(theirs, stage - 1, seed)
        except ValueError as error:
            fault = str(error)
        assert any(part in fault for part in message.split("|")), fault


@pytest.mark.slow
@pytest.mark.parametrize(("right", "wrong", "message"), JAX_BUGS, ids=range(len(JAX_BUGS)))
def test_a_bug_in_the_jax_engine_is_named(right, wrong, message):
    assert message in first_fault(with_a_bug(7, right, wrong), 6, seed=0)


def test_the_briefs_example_of_scheduling():
    runner = Runner(num_pages=2, page_size=4)
    scheduler = solved(6).Scheduler(runner, 2, 4, max_batch=4)
    scheduler.add("A", [100, 101, 102, 103], 3)
    scheduler.add("B", [200, 201], 2)
    steps = [scheduler.step() for _ in range(4)]
    assert steps == [{"A": 104, "B": 202}, {"A": 105}, {"A": 106, "B": 203}, {}]
    assert runner.calls[2:] == ["decode A", "decode A", "prefill 3 token(s) of B"]


def test_a_store_may_take_its_room_in_advance():
    class PrefixStore(solved(4).PrefixStore):
        def __init__(self, max_tokens, empty):
            super().__init__(max_tokens, empty)
            layers, _, heads, _, width = np.shape(empty)
            self.room = np.zeros((max_tokens, layers, 2, heads, width), np.float32)

        def save(self, tokens, cache):
            super().save(tokens, cache)
            self.room[: len(self.kv)] = list(self.kv.values())
            self.kv = dict(zip(self.kv, self.room, strict=False))

    theirs = SimpleNamespace(PrefixStore=PrefixStore, read_prompt=solved(4).read_prompt)
    assert first_fault(theirs, 3, seed=0) == ""


@pytest.mark.slow
def test_the_starter_fails_every_stage_and_has_none_of_the_solution(tmp_path):
    assert run("capstone", "start", str(tmp_path))[0] == 0
    status, report, _ = run("capstone", "grade", str(tmp_path), "--json")
    assert (status, json.loads(report)["score"]) == (1, 0)
    assert all("is not written yet" in each["message"] for each in json.loads(report)["stages"])
    for stage in STAGES:
        text = (tmp_path / f"{stage}.py").read_text()
        assert not any(
            word in text for word in ("return ", "for layer", "_norm(", "self.kv", "@partial")
        )


def test_start_restores_what_is_missing_and_overwrites_nothing(tmp_path):
    start(tmp_path)
    (tmp_path / "stage1_model.py").write_text("mine")
    (tmp_path / "stage2_decode.py").unlink()
    assert start(tmp_path) == ["stage2_decode.py"]
    assert (tmp_path / "stage1_model.py").read_text() == "mine"
    with pytest.raises(ValueError, match="cannot write"):
        start(tmp_path / "stage1_model.py")


@pytest.mark.slow
def test_a_folder_with_only_part_1_is_marked_and_told_of_part_2(finished):
    for stage in STAGES[len(PART_1) :]:
        (finished / f"{stage}.py").unlink()
    (finished / "README.md").write_text("mine")
    status, report, _ = run("capstone", "grade", str(finished), "--json")
    marks = json.loads(report)
    assert (status, marks["version"], marks["score"], marks["max_score"]) == (0, 1, 5, 5)
    assert "capstone start" in marks["note"]
    assert start(finished) == ["PART2.md", "stage6_scheduler.py", "stage7_jax.py"]


@pytest.mark.slow
def test_a_stage_is_marked_whatever_the_others_do(finished):
    (finished / "stage7_jax.py").unlink()
    (finished / "stage1_model.py").write_text("def broken(:")
    (finished / "stage2_decode.py").write_text("import sys; sys.exit(0)")
    (finished / "stage3_prefill.py").write_text(f"from {solved(3).__name__} import *")
    (finished / "stage4_store.py").write_text("\n\nPrefixStore = 1 / 0")
    fifth = finished / "stage5_pages.py"
    fifth.write_text(f"{fifth.read_text()}print('noise\\x1b')", "utf-8-sig", newline="\r\n")
    status, report, errors = run("capstone", "grade", str(finished), "--json")
    messages = [each["message"] for each in json.loads(report)["stages"]]
    expected = ["SyntaxError", "ended Python", "imports minitransformer", "line 3: ZeroDivision"]
    assert all(part in message for part, message in zip(expected, messages, strict=False))
    assert (status, messages[4], errors) == (1, "", "noise\\x1b\n")
    assert "missing" in messages[6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "limits", "message"),
    [
        ("\nwhile True: pass", Limits(seconds=4), "not finished after 4 seconds"),
        ("while True: print('x' * 999)", Limits(output=2**20), "printed more than 1 MiB"),
        ("raise ValueError('x' * 8_000_000)", Limits(), "[message cut: it had 8,000,"),
        ("kept = []\nwhile True: kept.append(b'x' * 2**20)", Limits(memory=2**28), "0.25 GiB"),
    ],
)
def test_time_output_and_memory_are_limited(tmp_path, code, limits, message):
    (tmp_path / "stage1_model.py").write_text(code)
    mark, printed = next(grade(tmp_path, 0, limits))
    assert message in mark.message
    assert len(mark.message) + len(printed) < 25_000
    assert ("[output cut" in printed) == ("print" in code)


@pytest.mark.slow
def test_a_jitted_answer_to_a_counted_stage_is_told_why_not(finished):
    second = finished / "stage2_decode.py"
    second.write_text(f"{second.read_text()}import jax\ndecode = jax.jit(decode, static_argnums=0)")
    _, (mark, _) = islice(grade(finished, 0, Limits()), 2)
    assert "leave `jax.jit` to stage 7" in mark.message


@pytest.mark.slow
def test_a_finished_engine_passes_and_runs(finished):
    # Right answers that differ from the solution: any free page, and arrays in place of lists.
    for stage, right, other in [
        ("stage5_pages", "length == len(table) * page_size", "length % page_size == 0"),
        ("stage5_pages", "free.pop()", "free.pop(0)"),
        (
            "stage6_scheduler",
            "[each.tokens[-1] for each in batch]",
            "np.array([each.tokens[-1] for each in batch])",
        ),
        ("stage6_scheduler", "import Any\n", "import Any\nimport numpy as np\n"),
    ]:
        text = (file := finished / f"{stage}.py").read_text()
        assert right in text
        file.write_text(text.replace(right, other))
    status, shown, _ = run("capstone", "run", str(finished), "--model", "tiny")
    assert status == 0
    assert "7 of 7 stages pass" in shown
    assert all(name in shown for name in ("KV cache", "Prefix store", "Batch", "Scheduler", "JAX"))
