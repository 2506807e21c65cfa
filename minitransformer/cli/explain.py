"""The `explain` command."""

import gc
import json

import typer

from minitransformer.cli.terminal import notice
from minitransformer.providers.models import makers_name, rules_for
from minitransformer.traffic.explain.as_json import as_json
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import Report, explain
from minitransformer.traffic.explain.text import as_text
from minitransformer.traffic.records import read_text
from minitransformer.traffic.units import counted


def run_explain(
    path: str,
    wants_json: bool,
    min_read_share: float | None,
    fail_on_findings: bool,
    aliases: list[str],
) -> None:
    if min_read_share is not None and not 0 <= min_read_share <= 1:
        raise ValueError(f"--min-read-share must be from 0 to 1, such as 0.8, not {min_read_share}")
    gc.disable()  # a large log is millions of objects, and none is garbage
    report = explain(parse_log(read_text(path), dict(map(_alias, aliases))))
    print(json.dumps(as_json(report), indent=1) if wants_json else as_text(report))
    if fail_on_findings and report.findings:
        notice(f"The check fails, with {counted(len(report.findings), 'finding')}.")
        raise typer.Exit(1)
    if min_read_share is not None:
        calls = report.log.requests
        _refuse_if_in_doubt(report, {c.why_reads_unknown: [c.line] for c in reversed(calls)})
        share = report.read_share or 0
        verdict = "holds" if share >= min_read_share else "falls short"
        what = "An estimated" if report.estimated else "A"
        notice(f"{what} read share of {share:.1%} against {min_read_share:.1%}: {verdict}.")
        if share < min_read_share:
            raise typer.Exit(1)
    if fail_on_findings:
        _refuse_if_in_doubt(report, report.doubts)


def _refuse_if_in_doubt(report: Report, doubts: dict[str, list[int]]) -> None:
    """A check must not pass on a log that was understood only in part."""
    unit = report.log.unit
    if broken := report.log.broken:
        raise ValueError(f"no verdict, since {unit} {broken[0][0]} could not be used")
    if why := next(filter(None, doubts), None):
        raise ValueError(f"no verdict, because of {unit} {doubts[why][0]}: {why}")


def _alias(text: str) -> tuple[str, str]:
    name, _, model = text.rpartition("=")
    if not name:
        raise ValueError(f"--alias takes NAME=MODEL, such as my-deployment=gpt-5.4, not {text!r}")
    rules_for(makers_name(model)[0])
    return name, model
