"""Record this device: `python -m benchmarks.record`. Needs no network.

Runs the equivalence checks, every suite at full size, the comparison with transformers, and the
experiments of lessons 2 and 6.
"""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import jax
import typer

from minitransformer.bench.environment import describe_environment
from minitransformer.bench.plans import plan_for
from minitransformer.bench.runner import SUITES, run_suites
from minitransformer.bench.tables import device_name
from minitransformer.cli.bench import new_folder
from minitransformer.cli.terminal import output, run_command
from minitransformer.course import experiments

LESSONS = {"lesson_2": experiments.lesson_2, "lesson_6": experiments.lesson_6}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def record(
    results: Annotated[Path, typer.Option(help="Gets a folder named for the device.")] = Path(
        __file__
    ).parent
    / "results",
    transformers: Annotated[bool, typer.Option(help="Compare with transformers.")] = True,
    commit: Annotated[str | None, typer.Option(help="The commit, in a copy without git.")] = None,
) -> None:
    """Measure this device. If every check passes, the result replaces its recorded one."""
    suites, environment = dict(SUITES), describe_environment()
    environment["commit"] = commit or environment["commit"]
    if transformers:
        try:
            from benchmarks import versus_transformers
        except ImportError as error:
            raise ValueError(f"{error}: install '.[peers]', or pass --no-transformers") from error
        versus_transformers.torch_device()  # refuses now, rather than after the other suites
        suites["transformers"] = versus_transformers.run
        environment["versions"] |= {name: version(name) for name in ("torch", "transformers")}

    suites |= LESSONS  # last, so that a run cut short has the rest
    unfinished = new_folder(results / "unfinished", "record")
    result = run_suites(
        suites, plan_for(jax.default_backend(), full=True), unfinished, output, environment
    )
    if not result.passed:
        output.print(f"A check failed, so nothing was recorded. See {unfinished}")
        raise typer.Exit(1)
    folder = results / re.sub(r"\W+", "-", device_name(environment).lower()).strip("-")
    folder.mkdir(exist_ok=True)
    for file in sorted(unfinished.iterdir()):
        file.replace(folder / file.name)
    unfinished.rmdir()
    output.print(f"Recorded in {folder}")


if __name__ == "__main__":
    run_command(app, "python -m benchmarks.record")
