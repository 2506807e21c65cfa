"""Running suites, with progress on screen and results on disk."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.markdown import Markdown

from minitransformer.bench import (
    decode,
    equivalence,
    prefix,
    roofline,
    scaling,
    serving,
    throughput,
)
from minitransformer.bench.environment import describe_environment
from minitransformer.bench.figures import FIGURES
from minitransformer.bench.plans import Plan, check_fits
from minitransformer.bench.results import Result, SuiteResult, write_result
from minitransformer.bench.tables import describe_run, suite_markdown
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import random_model
from minitransformer.model.transformer import Transformer

Suite = Callable[[Transformer, Plan, Timer], SuiteResult]
SUITES: dict[str, Suite] = {
    "equivalence": equivalence.run,
    "scaling": scaling.run,
    "prefix": prefix.run,
    "decode": decode.run,
    "roofline": roofline.run,
    "throughput": throughput.run,
    "serving": serving.run,
}


def run_suites(
    suites: Mapping[str, Suite],
    plan: Plan,
    folder: Path,
    console: Console,
    environment: dict[str, Any] | None = None,
) -> Result:
    """Results are saved after each suite, so a run that is cut short keeps what it finished."""
    check_fits(plan)
    result = Result(environment or describe_environment(), asdict(plan), suites={})
    try:
        folder.mkdir(parents=True)  # a new one: no earlier result is ever overwritten
    except OSError as error:
        raise ValueError(f"cannot create {folder}: {error.strerror}") from error
    console.print(describe_run(result))
    model = random_model(plan.config)
    for name, suite in suites.items():
        started = time.perf_counter()
        result.suites[name] = suite(model, plan, Timer(plan.rounds, progress=_progress(console)))
        save(result, name, folder)
        console.print(Markdown(suite_markdown(name, result.suites[name])))
        console.print(f"{name} took {time.perf_counter() - started:.0f} s")
    return result


def save(result: Result, newest_suite: str, folder: Path) -> None:
    write_result(result, folder / "result.json")
    tables = [suite_markdown(name, suite) for name, suite in result.suites.items()]
    text = "\n".join([f"# {describe_run(result)}\n", *tables])
    (folder / "tables.md").write_text(text, encoding="utf-8")
    if newest_suite in FIGURES:
        figure = FIGURES[newest_suite](result.suites[newest_suite])
        figure.supxlabel(describe_run(result), fontsize="small", color="0.4")
        figure.savefig(folder / f"{newest_suite}.png")


def _progress(console: Console) -> Callable[[str], None]:
    """A line every few seconds, between calls. A spinner's thread would disturb the timings."""
    last_shown = float("-inf")

    def show(description: str) -> None:
        nonlocal last_shown
        if time.perf_counter() - last_shown > 3:
            console.print(f"  {description}", style="dim")
            last_shown = time.perf_counter()

    return show
