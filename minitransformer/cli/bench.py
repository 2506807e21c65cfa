"""The `bench` command."""

from datetime import datetime
from pathlib import Path

import jax
import typer

from minitransformer.bench.plans import plan_for
from minitransformer.bench.runner import SUITES, run_suites
from minitransformer.cli.terminal import output, printable


def run_bench(suite: str, full: bool, shape: str | None, dtype: str | None, out: Path) -> None:
    if suite != "all" and suite not in SUITES:
        raise ValueError(f"suite must be one of {', '.join(SUITES)} or all, not {suite!r}")
    plan = plan_for(jax.default_backend(), full=full, shape=shape, dtype=dtype)
    folder = new_folder(out, suite)
    result = run_suites(SUITES if suite == "all" else {suite: SUITES[suite]}, plan, folder, output)
    files = ", ".join(sorted(path.name for path in folder.iterdir()))
    output.print(printable(f"Wrote {files} in {folder}"), soft_wrap=True)
    if not result.passed:
        raise typer.Exit(1)


def new_folder(parent: Path, name: str) -> Path:
    return parent / f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
