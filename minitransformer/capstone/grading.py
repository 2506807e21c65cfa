"""Marking a folder. Each stage has a process of its own, so a crash or a hang costs only that one.

This is no sandbox: a student's code can do whatever the person who grades it can.
"""

import ast
import faulthandler
import importlib
import json
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from minitransformer.capstone import STAGES
from minitransformer.capstone.marks import MARKS, Wrong
from minitransformer.capstone.watched import random_model

MOST_SECONDS, MODELS_PER_STAGE = 60, 2


@dataclass(frozen=True)
class Mark:
    stage: int
    file: str
    passed: bool
    message: str


def grade(folder: Path, seed: int, most_seconds: float = MOST_SECONDS) -> list[Mark]:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder: `minitransformer capstone start` makes one")
    faults = [_in_a_process(folder, number, seed, most_seconds) for number in range(len(STAGES))]
    return [
        Mark(number + 1, f"{STAGES[number]}.py", not fault, fault)
        for number, fault in enumerate(faults)
    ]


def load_stage(folder: Path, stage: str) -> ModuleType:
    """The folder goes last on the path, so one stage can import another but hide no library."""
    sys.dont_write_bytecode = True  # an edit within the same second could otherwise be missed
    sys.path.append(str(folder.absolute()))
    return importlib.import_module(stage)


def first_fault(theirs: ModuleType, number: int, seed: int) -> str:
    """Empty if the stage passes."""
    random = np.random.default_rng([seed, number])
    try:
        with np.errstate(all="ignore"):
            for _ in range(MODELS_PER_STAGE):
                MARKS[number](theirs, random_model(random), random)
    except Wrong as wrong:
        return str(wrong)
    return ""


def _in_a_process(folder: Path, number: int, seed: int, most_seconds: float) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        verdict = Path(scratch) / "verdict.json"
        arguments = map(str, (folder.absolute(), number, seed, most_seconds, verdict))
        started = time.monotonic()
        # What they print goes to standard error, so that it cannot spoil the JSON.
        command = [sys.executable, "-P", "-m", __name__, *arguments]
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, timeout=2 * most_seconds)
        if verdict.exists():
            return json.loads(verdict.read_text())
    if time.monotonic() - started < most_seconds:
        return "it ended Python early"
    return f"it had not finished after {most_seconds:g} seconds. Where it was is shown above"


def _fault_in_folder(folder: Path, number: int, seed: int) -> str:
    if not (file := folder / f"{STAGES[number]}.py").is_file():
        return "the file is missing. `minitransformer capstone start` will write it again"
    try:
        if "minitransformer" in _imported_by(file):
            return "it imports minitransformer, where the work should be your own"
        return first_fault(load_stage(folder, file.stem), number, seed)
    except Exception as error:  # a student's code may fail in any way
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).parent == folder]
        if own and isinstance(error, NotImplementedError):
            return f"{own[-1].name} is not written yet"
        place = f"{Path(own[-1].filename).name}, line {own[-1].lineno}: " if own else ""
        return f"{place}{type(error).__name__}: {error}"


def _imported_by(file: Path) -> set[str]:
    nodes = list(ast.walk(ast.parse(file.read_bytes(), file.name)))
    names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    return {name.partition(".")[0] for name in names}


if __name__ == "__main__":
    _folder, _number, _seed, _seconds, _verdict = sys.argv[1:]
    faulthandler.dump_traceback_later(float(_seconds), exit=True)  # even if our parent is killed
    _fault = _fault_in_folder(Path(_folder), int(_number), int(_seed))
    Path(_verdict).write_text(json.dumps(_fault))
