"""The `bench` command."""

from datetime import datetime
from pathlib import Path

import jax
import typer
from rich.markdown import Markdown

from minitransformer.bench.plans import plan_for
from minitransformer.bench.runner import SUITES, run_suites, start_result
from minitransformer.bench.summary import summary
from minitransformer.cli.terminal import output, printable


def run_bench(suite: str, full: bool, shape: str | None, dtype: str | None, out: Path) -> None:
    if suite != "all" and suite not in SUITES:
        raise ValueError(f"suite must be one of {', '.join(SUITES)} or all, not {suite!r}")
    plan = plan_for(jax.devices()[0], full=full, shape=shape, dtype=dtype)
    folder = new_folder(out, suite)
    result = start_result(plan, folder)
    suites = SUITES if suite == "all" else {suite: SUITES[suite]}
    failed = run_suites(suites, plan, result, folder, output)
    if files := ", ".join(sorted(path.name for path in folder.iterdir())):
        output.print(printable(f"Wrote {files} in {folder}\n"), soft_wrap=True)
    output.print(Markdown(summary(result)))
    if failed:
        raise ValueError(f"{' and '.join(failed)} stopped with an error, which is shown above")
    if not result.passed:
        raise typer.Exit(1)


def new_folder(parent: Path, name: str) -> Path:
    return parent / f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
