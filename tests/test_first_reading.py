"""docs/architecture.md places every file that a request runs code in, and no other."""

import re
import sys
import threading
from pathlib import Path

import pytest

import minitransformer as mt
from tests.helpers import small_engine, small_model

PACKAGE = Path(mt.__file__).parent
PAGE = (PACKAGE.parent / "docs/architecture.md").read_text("utf-8").split("## The rest")[0]
ROWS = re.findall(r"^\| \[`([\w/]+\.py)`\]\S* \|([^|]*)\|", PAGE, re.MULTILINE)
PLACED = {file for file, _ in ROWS}


def test_generate_enters_just_the_files_that_the_page_places():
    entered = set()

    def note(frame, event, argument):
        entered.add(frame.f_code.co_filename)

    # JAX runs a model's code only to compile it, so this is a shape that no other test has.
    model = small_model(width=24, mlp_width=40, head_width=6)
    threading.setprofile(note)
    try:
        engine = small_engine(model, max_bytes=2000)
        engine.store.stats()
        entered.clear()
        sys.setprofile(note)
        engine.generate("Once upon", 3)
        hit = engine.generate("Once more, with an eviction", 3, temperature=1, top_p=0.9)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    paths = [path for path in map(Path, list(entered)) if path.is_relative_to(PACKAGE)]
    assert hit.cached_tokens == 5
    assert {path.relative_to(PACKAGE).as_posix() for path in paths} == PLACED


def test_the_page_says_how_much_there_is_to_read():
    files, lines = re.search(r"the (\d+) files.*?about ([\d,]+) lines", PAGE, re.DOTALL).groups()
    counted = sum((PACKAGE / file).read_text("utf-8").count("\n") for file in PLACED)
    assert int(files) == len(PLACED)
    assert int(lines.replace(",", "")) == pytest.approx(counted, rel=0.05)


def test_what_the_page_says_to_read_is_there():
    for file, advice in ROWS:
        source = (PACKAGE / file).read_text("utf-8")
        for name in re.findall(r"`(\w+)`", advice):
            assert re.search(rf"(def|class) {name}\b|^{name} =", source, re.MULTILINE), (file, name)
