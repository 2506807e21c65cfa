"""The `capstone` commands."""

import json
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import minitransformer as mt
from minitransformer.cli.terminal import new_table, notices, output, printable

app = typer.Typer(help="Write an engine of your own, and have it marked.", no_args_is_help=True)
Folder = Annotated[Path, typer.Argument(help="Where your work is.")]


@app.command()
def start(folder: Folder) -> None:
    """Write the brief and the starter files. A file that is there already is left alone."""
    from minitransformer.capstone import starter

    written = ", ".join(starter.start(folder)) or "nothing, since every file is there already"
    output.print(f"Wrote {written}.")
    output.print(printable(f"The brief is {folder / 'README.md'}"), soft_wrap=True)


@app.command()
def grade(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="For an autograder.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="Repeats a run's inputs.")] = None,
) -> None:
    """Mark each stage. Exits with 0 if all of them pass, and with 1 if not."""
    from minitransformer.capstone import grading

    seed = secrets.randbelow(10**9) if seed is None else seed
    marks = grading.grade(folder, seed)
    score = sum(mark.passed for mark in marks)
    if as_json:
        totals = {"passed": score == len(marks), "score": score, "max_score": len(marks)}
        stages = list(map(asdict, marks))
        print(json.dumps({"version": 1, "seed": seed, **totals, "stages": stages}, indent=1))
    else:
        for mark in marks:
            verdict, style = ("passed", "green") if mark.passed else ("not yet", "yellow")
            output.print(f"{mark.file}: {verdict}", style=style)
            if mark.message:
                output.print(printable(f"  {mark.message}"))
        output.print(f"{score} of {len(marks)} stages pass. For the same inputs: --seed {seed}")
    if score < len(marks):
        raise typer.Exit(1)


@app.command()
def run(
    folder: Folder,
    model: Annotated[str, typer.Option(help="A plain Llama, or 'tiny'.")] = mt.DEFAULT_MODEL,
) -> None:
    """Once every stage passes, run your engine on a real model, and time what it saves."""
    from minitransformer.capstone.showing import OwnEngine

    grade(folder)
    with notices.status("Running your engine"):
        engine = OwnEngine(folder, model)
        (text, difference), savings = engine.reply(), list(engine.savings())
    output.print(printable(f"\nYour engine writes: {text!r}"))
    output.print(f"Its logits are within {difference:.0e} of the package's.")
    table = new_table("", "without", "with", "speed-up", "logits differ by")
    for what, without, with_it, distance in savings:
        times = (f"{1000 * seconds:,.0f} ms" for seconds in (without, with_it))
        table.add_row(what, *times, f"{without / with_it:.1f}", f"{distance:.0e}")
    output.print(table)
