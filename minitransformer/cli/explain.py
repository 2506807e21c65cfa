"""The `explain` command."""

import gc
import json

import typer

from minitransformer.cli.terminal import notice
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain
from minitransformer.traffic.explain.text import as_json, as_text
from minitransformer.traffic.records import read_text


def run_explain(path: str, wants_json: bool, min_read_share: float | None) -> None:
    if min_read_share is not None and not 0 <= min_read_share <= 1:
        raise ValueError(f"--min-read-share must be from 0 to 1, such as 0.8, not {min_read_share}")
    gc.disable()  # a large log is millions of objects, and none is garbage
    report = explain(parse_log(read_text(path)))
    print(json.dumps(as_json(report), indent=1) if wants_json else as_text(report))
    if min_read_share is None:
        return
    if broken := report.log.broken:
        raise ValueError(f"no verdict, since {report.log.unit} {broken[0][0]} could not be used")
    holds = report.read_share >= min_read_share
    verdict = "holds" if holds else "falls short"
    notice(f"A read share of {report.read_share:.1%} against {min_read_share:.1%}: {verdict}.")
    raise typer.Exit(0 if holds else 1)
