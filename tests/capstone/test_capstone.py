"""The solution passes, the starter does not, and each planted bug fails its own stage."""

import inspect
import json
import shutil
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

from minitransformer.capstone import STAGES, solution
from minitransformer.capstone.grading import first_fault, grade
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
    (1, "return x + (bent", "return (bent", "after_attention's result"),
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
    (4, "while len(self.kv) > self.max_tokens", "while False", "room for"),
    (4, "self.kv.pop(tuple(tokens[:end]), None)", "pass", "room for"),
    (4, "range(len(tokens), 0, -1)", "range(1, len(tokens) + 1)", "room for"),
    (4, "tuple(tokens[:end])", "(end, tokens[end - 1])", "room for"),
    (4, ".copy()", "", "keeps its whole array alive"),
    (4, "store.save(tokens, cache)", "pass", "longest_prefix after saving"),
    (5, "np.array(lengths)", "np.arange(len(tokens))", "row 0"),
    (5, "free.pop()", "free[-1]", "must leave `free`"),
    (5, "if length == len(table) * page_size", "if True", "the table"),
    (5, "np.array(table)[", "np.sort(table)[", "of decode_batch|the pool"),
    (
        5,
        "keys[:, newest], values",
        "keys, values = keys.copy(), values.copy(); keys[:, newest], values",
        "the pool after",
    ),
    (5, "return model.unembed(x)", "lengths[0] += 1; return model.unembed(x)", "changed `lengths`"),
    (4, "tokens[:-1]", "tokens", "no tokens to run"),
    (5, "all_slots = []", EACH_ALONE, "in a single call"),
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


@pytest.mark.parametrize("stage", range(1, 6))
def test_the_solution_passes_on_any_inputs(stage):
    assert {first_fault(solved(stage), stage - 1, seed) for seed in range(8)} == {""}


@pytest.mark.parametrize(("stage", "right", "wrong", "message"), BUGS, ids=range(len(BUGS)))
def test_a_planted_bug_is_caught_on_any_inputs(stage, right, wrong, message):
    source, theirs = inspect.getsource(solved(stage)), ModuleType("theirs")
    assert right in source
    exec(source.replace(right, wrong), vars(theirs))
    for seed in range(4):
        try:
            fault = first_fault(theirs, stage - 1, seed)
        except ValueError as error:
            fault = str(error)
        assert any(part in fault for part in message.split("|")), fault


def test_a_store_may_take_its_room_in_advance():
    source, theirs = inspect.getsource(solved(4)), ModuleType("theirs")
    room = "np.zeros((max_tokens * (max_tokens == 1000) // 2, *np.shape(empty)[:3], 8), np.float32)"
    exec(
        source.replace("= max_tokens, empty", f"= max_tokens, empty; self.room = {room}"),
        vars(theirs),
    )
    assert first_fault(theirs, 3, seed=0) == ""


def test_the_starter_fails_every_stage_and_has_none_of_the_solution(tmp_path):
    assert run("capstone", "start", str(tmp_path))[0] == 0
    status, report, _ = run("capstone", "grade", str(tmp_path), "--json")
    assert (status, json.loads(report)["score"]) == (1, 0)
    assert all("is not written yet" in each["message"] for each in json.loads(report)["stages"])
    for stage in STAGES:
        text = (tmp_path / f"{stage}.py").read_text()
        assert not any(word in text for word in ("return ", "for layer", "_norm(", "self.kv"))


def test_start_restores_what_is_missing_and_overwrites_nothing(tmp_path):
    start(tmp_path)
    (tmp_path / "stage1_model.py").write_text("mine")
    (tmp_path / "stage2_decode.py").unlink()
    assert start(tmp_path) == ["stage2_decode.py"]
    assert (tmp_path / "stage1_model.py").read_text() == "mine"
    with pytest.raises(ValueError, match="cannot write"):
        start(tmp_path / "stage1_model.py")


def test_a_stage_is_marked_whatever_the_others_do(finished):
    (finished / "stage1_model.py").write_text("def broken(:")
    (finished / "stage2_decode.py").write_text("import sys; sys.exit(0)")
    (finished / "stage3_prefill.py").write_text(f"from {solved(3).__name__} import *")
    (finished / "stage4_store.py").write_text("\n\nPrefixStore = 1 / 0")
    fifth = finished / "stage5_pages.py"
    fifth.write_text(f"{fifth.read_text()}print('noise')", "utf-8-sig", newline="\r\n")
    status, report, errors = run("capstone", "grade", str(finished), "--json")
    messages = [each["message"] for each in json.loads(report)["stages"]]
    expected = ["SyntaxError", "ended Python", "imports minitransformer", "line 3: ZeroDivision"]
    assert all(part in message for part, message in zip(expected, messages, strict=False))
    assert (status, messages[4], errors) == (1, "", "noise\n")


def test_a_stage_that_never_ends_is_stopped(tmp_path):
    (tmp_path / "stage1_model.py").write_text("while True: pass")
    first, second, *_ = grade(tmp_path, 0, most_seconds=2)
    assert "had not finished" in first.message
    assert "missing" in second.message


@pytest.mark.slow
def test_a_finished_engine_passes_and_runs(finished):
    status, shown, _ = run("capstone", "run", str(finished), "--model", "tiny")
    assert status == 0
    assert "5 of 5 stages pass" in shown
    assert all(name in shown for name in ("KV cache", "Prefix store", "Batch"))
