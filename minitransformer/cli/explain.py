"""The `explain` command."""

import gc
import json

import typer

from minitransformer.cli.terminal import notice
from minitransformer.providers.models import makers_name, rules_for
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import UNKNOWN_SIZE, explain
from minitransformer.traffic.explain.text import as_json, as_text
from minitransformer.traffic.records import read_text


def run_explain(
    path: str, wants_json: bool, min_read_share: float | None, aliases: list[str]
) -> None:
    if min_read_share is not None and not 0 <= min_read_share <= 1:
        raise ValueError(f"--min-read-share must be from 0 to 1, such as 0.8, not {min_read_share}")
    gc.disable()  # a large log is millions of objects, and none is garbage
    report = explain(parse_log(read_text(path), dict(map(_alias, aliases))))
    print(json.dumps(as_json(report), indent=1) if wants_json else as_text(report))
    if min_read_share is None:
        return
    if broken := report.log.broken:
        raise ValueError(f"no verdict, since {report.log.unit} {broken[0][0]} could not be used")
    if unknown := [each for each in report.log.requests if each.bill.why_unpriced == UNKNOWN_SIZE]:
        raise ValueError(
            f"no verdict, because of {report.log.unit} {unknown[0].line}: {UNKNOWN_SIZE}"
        )
    holds = report.read_share >= min_read_share
    verdict = "holds" if holds else "falls short"
    notice(f"A read share of {report.read_share:.1%} against {min_read_share:.1%}: {verdict}.")
    raise typer.Exit(0 if holds else 1)


def _alias(text: str) -> tuple[str, str]:
    name, _, model = text.rpartition("=")
    if not name:
        raise ValueError(f"--alias takes NAME=MODEL, such as my-deployment=gpt-5.4, not {text!r}")
    rules_for(makers_name(model)[0])
    return name, model
