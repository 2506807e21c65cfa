"""Each lesson runs, its cells can be run again in any order, and a reader's own text is safe."""

import ast
import symtable
from collections import Counter
from copy import deepcopy
from dataclasses import replace

import nbformat
import pytest
from nbclient import NotebookClient

from lessons import build
from tests.helpers import SMALL_PLAN

EACH_LESSON = pytest.mark.parametrize("source", build.SOURCES, ids=lambda source: source.stem)
ODD_TEXTS = [
    "",
    "é",
    "Привет, мир",
    "Привет, миг 🙂 $x_$ 日本",
    "a <|im_end|>\n\x1b",
    "word " * 900,
]
# Times are not checked here, so a small model will do. `make notebooks` runs the real sizes.
TIME_A_SMALL_MODEL = f"""
from minitransformer.bench import plans
from minitransformer.bench.plans import Plan
from minitransformer.course import experiments
plans.plan_for = experiments.lesson_plan = lambda *_, **__: {replace(SMALL_PLAN, capacity=8192)!r}
"""
OWN_TEXTS = {
    "06_prefixes": [
        f"prompt, edited = {first!r}, {second!r}"
        for first, second in [
            *zip(ODD_TEXTS, ODD_TEXTS[1:] + ODD_TEXTS[:1], strict=True),
            ("the same", "the same"),
            ("one two three", "one two"),
        ]
    ],
    "09_sharing": [f"prompts = {each!r}" for each in ([], ODD_TEXTS, ["abcdefgh", "abcd"] * 2)],
}


def shown(cell):
    return "".join(
        output.get("text", "") + output.get("data", {}).get("text/plain", "")
        for output in cell.outputs
        if not any("widget" in kind for kind in output.get("data", {}))  # each has a new id
    )


def tagged(cells, tag):
    return [cell for cell in cells if tag in cell.metadata.get("tags", ())]


@EACH_LESSON
def test_it_runs_and_then_gives_the_same_backwards_and_takes_any_text(source):
    notebook = build.from_source(source)
    client = NotebookClient(notebook, resources={"metadata": {"path": build.LESSONS}})
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]

    def run(cell):
        result = client.execute_cell(deepcopy(cell), 0)
        assert build.faults_in_output(nbformat.v4.new_notebook(cells=[result])) == []
        return shown(result)

    with client.setup_kernel():
        client.reset_execution_trackers()
        if tagged(cells, "timed"):
            run(nbformat.v4.new_code_cell(TIME_A_SMALL_MODEL))
        first = {cell.id: run(cell) for cell in cells}
        for cell in reversed(cells):
            again = run(cell)
            assert again == first[cell.id] or tagged([cell], "timed"), cell.source
        assert bool(tagged(cells, "yours")) == (source.stem in OWN_TEXTS)
        for own in OWN_TEXTS.get(source.stem, ()):
            run(nbformat.v4.new_code_cell(own))
            assert "\ufffd" not in "".join(map(run, tagged(cells, "uses yours")))


def test_the_map_says_what_it_leaves_out_and_errors_come_with_advice():
    notebook = build.from_source(build.SOURCES[5])
    client = NotebookClient(notebook, allow_errors=True)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (mapping,) = tagged(cells, "uses yours")

    def run(source):
        return shown(client.execute_cell(nbformat.v4.new_code_cell(source), 0))

    with client.setup_kernel():
        client.reset_execution_trackers()
        for cell in cells[: cells.index(mapping)]:
            run(cell.source)
        for texts, expected in [
            (("", "one"), "at least one token"),
            (("a " * 600 + "cat", "a " * 600 + "dog"), "only the first 512 of 601 tokens"),
            (("one two", "one two three"), "we said 30 entries may change, and 30 did"),
        ]:
            assert expected in run(f"prompt, edited = {texts!r}\n{mapping.source}")
        assert "run the cells above" in run("not_yet_defined")
        assert "need not hold" in run("assert False")


def names_that_depend_on_the_order(sources):
    """Those that a cell takes from elsewhere, although more than one cell sets them."""
    times_set, taken = Counter(), set()
    for source in sources:
        table = symtable.symtable(source, "cell", "exec")
        times_set.update(each.get_name() for each in table.get_symbols() if each.is_assigned())
        taken |= used_by_functions(table) | used_before_set(ast.parse(source), set())
    return {name for name in taken if times_set[name] > 1}


def used_by_functions(table, is_later=False):
    names = {each.get_name() for each in table.get_symbols() if is_later and each.is_global()}
    for child in table.get_children():
        runs_now = child.get_name() in ("listcomp", "setcomp", "dictcomp", "genexpr")
        names |= used_by_functions(child, is_later or not runs_now)
    return names


def used_before_set(node, known):
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Store):
            known.add(node.id)
        return {node.id} - known
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        return set()
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        children = [ast.Name(node.target.id, ast.Load()), node.value]
    if hasattr(node, "generators"):  # a comprehension's names are its own
        known, children = set(known), [*node.generators, *children]
    runs_first = [getattr(node, name) for name in ("value", "iter") if getattr(node, name, None)]
    if not hasattr(node, "generators"):
        children = [each for each in runs_first if isinstance(each, ast.AST)] + children
    return set().union(*(used_before_set(child, known) for child in children))


@EACH_LESSON
def test_what_a_cell_takes_from_others_is_set_in_only_one(source):
    cells = build.from_source(source).cells
    assert not names_that_depend_on_the_order(c.source for c in cells if c.cell_type == "code")


@pytest.mark.parametrize(
    "cells",
    [("x = 1", "x = 2", "print(x)"), ("x = 1", "x = x + 1"), ("x = 1\ndef f(): return x", "x = 2")],
)
def test_a_name_that_depends_on_the_order_is_found(cells):
    assert names_that_depend_on_the_order(cells) == {"x"}
