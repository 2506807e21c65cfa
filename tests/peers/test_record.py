"""The command that records a device, at a small size."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from zipfile import ZipFile

import pytest
from typer.testing import CliRunner

from benchmarks import archive, record
from minitransformer.bench import equivalence
from minitransformer.bench.results import SuiteResult, read_result
from minitransformer.kernels import tuning
from tests.helpers import SMALL_ACCELERATOR, SMALL_PLAN


@pytest.fixture(autouse=True)
def small_plan(monkeypatch):
    plan = replace(SMALL_PLAN, capacity=512)
    monkeypatch.setattr(record, "plan_for", lambda device, **options: plan)
    monkeypatch.setattr(record.experiments, "lesson_plan", lambda: plan)


def test_a_run_is_recorded_under_its_device(tmp_path, monkeypatch):
    # tests/bench runs every suite, and the quick run below has both lessons' experiments.
    monkeypatch.setattr(record, "SUITES", {"prefix": record.SUITES["prefix"]})
    monkeypatch.setattr(record, "LESSONS", {"lesson_6": record.LESSONS["lesson_6"]})
    outcome = CliRunner().invoke(record.app, ["--results", str(tmp_path), "--commit", "abc"])
    assert outcome.exit_code == 0, outcome.output
    (path,) = tmp_path.glob("*/result.json")
    result = read_result(path)
    assert list(result.suites) == ["prefix", "transformers", "lesson_6"]
    assert result.environment["commit"] == "abc"
    assert len(result.suites["transformers"].measurements) == 2 * len(SMALL_PLAN.cases)
    assert result.suites["transformers"].checks[0].difference < 1e-4


def test_a_failed_check_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "SUITES", {"equivalence": equivalence.run})
    monkeypatch.setattr(record, "LESSONS", {})
    monkeypatch.setattr(equivalence, "differences", lambda *_: {"planted": 0.5})
    outcome = CliRunner().invoke(record.app, ["--results", str(tmp_path), "--no-transformers"])
    assert outcome.exit_code == 1
    assert "FAILED" in outcome.output
    assert list(tmp_path.glob("*/result.json")) == []


def test_a_late_failure_keeps_the_other_suites_and_can_be_resumed(tmp_path, monkeypatch):
    ran, errors = [], [MemoryError("planted")]

    def suite(name, *arguments):
        ran.append(name)
        if name == "b" and errors:
            raise errors.pop()
        return SuiteResult(findings={name: 1})

    def invoke(*options):
        arguments = ["--results", str(tmp_path), "--no-transformers", *map(str, options)]
        return CliRunner().invoke(record.app, arguments)

    monkeypatch.setattr(record, "SUITES", {name: partial(suite, name) for name in "abc"})
    monkeypatch.setattr(record, "LESSONS", {})
    outcome = invoke("--commit", "one")
    (kept,) = tmp_path.glob("unfinished/*")
    assert "b stopped with an error" in str(outcome.exception)
    assert "MemoryError: planted" in outcome.output
    assert f"--resume {kept}" in outcome.output
    assert list(read_result(kept / "result.json").suites) == ["a", "c"]
    assert "its commit differed" in str(invoke("--commit", "two", "--resume", kept).exception)
    assert invoke("--commit", "one", "--resume", kept).exit_code == 0
    (path,) = tmp_path.glob("*/result.json")
    assert (ran, set(read_result(path).suites)) == (list("abcb"), set("abc"))


def test_a_quick_run_on_the_accelerators_path_becomes_a_recorded_device(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "CPU", SMALL_ACCELERATOR)
    sent, results = tmp_path / "figures.zip", ["--results", str(tmp_path / "results")]
    outcome = CliRunner().invoke(record.app, [*results, "--quick", str(sent)])
    assert outcome.exit_code == 0, outcome.output
    assert sent.stat().st_size < archive.MOST_BYTES
    assert list(tmp_path.rglob("result.json")) == []
    assert CliRunner().invoke(archive.app, [str(sent), *results]).exit_code == 0
    (path,) = tmp_path.rglob("result.json")
    assert list(read_result(path).suites) == ["equivalence", "lesson_2", "lesson_6", "transformers"]
    assert path.read_bytes() == ZipFile(sent).read("result.json")
    assert (path.parent / "transformers.png").exists()
    again = CliRunner().invoke(record.app, [*results, "--quick", str(sent)])
    assert "exists already" in str(again.exception)


def test_a_quick_run_that_is_cut_short_leaves_what_had_ended(tmp_path, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(equivalence, "differences", lambda *_: {"planted": 0})
    monkeypatch.setattr(record, "LESSONS", {"lesson_2": interrupted})
    sent, results = str(tmp_path / "figures.zip"), ["--results", str(tmp_path)]
    assert CliRunner().invoke(record.app, [*results, "--quick", sent]).exit_code != 0
    assert "Recorded equivalence in" in CliRunner().invoke(archive.app, [sent, *results]).output


def test_recording_needs_nothing_that_a_bare_gpu_machine_lacks():
    absent = ["pydantic", "fastapi", "uvicorn", "genai_prices", "prometheus_client", "IPython"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        "import benchmarks.record, benchmarks.versus_transformers"
    )
    subprocess.run([sys.executable, "-c", program], cwd=archive.RESULTS.parents[1], check=True)
