"""The command that records a device, at a small size."""

from dataclasses import replace

import pytest
from typer.testing import CliRunner

from benchmarks import record
from minitransformer.bench import equivalence
from minitransformer.bench.results import read_result
from tests.helpers import SMALL_PLAN


@pytest.fixture(autouse=True)
def small_plan(monkeypatch):
    plan = replace(SMALL_PLAN, capacity=512)
    monkeypatch.setattr(record, "plan_for", lambda backend, full: plan)
    monkeypatch.setattr(record.experiments, "lesson_plan", lambda: plan)


def test_a_run_is_recorded_under_its_device(tmp_path):
    outcome = CliRunner().invoke(record.app, ["--results", str(tmp_path), "--commit", "abc"])
    assert outcome.exit_code == 0, outcome.output
    (path,) = tmp_path.glob("*/result.json")
    result = read_result(path)
    assert list(result.suites) == [*record.SUITES, "transformers", "lesson_2", "lesson_6"]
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
