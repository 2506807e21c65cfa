"""A report as JSON, and as plain text. A prompt's characters are only ever shown, never obeyed."""

import textwrap
import unicodedata
from dataclasses import asdict

from minitransformer.providers.fields import Json
from minitransformer.providers.prices import SOURCE
from minitransformer.providers.usage import Usage, total
from minitransformer.traffic.explain.log import Log
from minitransformer.traffic.explain.report import Finding, Report
from minitransformer.traffic.units import counted, show_dollars

MOST_BROKEN_SHOWN = 10


def as_json(report: Report) -> Json:
    log = report.log
    return {
        "requests": len(log.requests),
        "estimated_requests": report.estimated,
        "broken": [{log.unit: number, "error": error} for number, error in log.broken],
        "repeated_lines": log.repeats,
        "failed_requests": log.failed,
        "has_timestamps": log.has_times,
        **_tokens(total(report.usages)),
        "read_share": report.read_share,
        "usd": float(report.usd),
        "uncached_usd": float(report.uncached_usd),
        "prices": SOURCE,
        "findings": [_finding_json(finding) for finding in report.findings],
        "unexamined_findings": report.unexamined,
        "usage": [
            {log.unit: request.line, "estimated": request.reported is None, **_tokens(usage)}
            for request, usage in zip(log.requests, report.usages, strict=True)
        ],
    }


def _finding_json(finding: Finding) -> Json:
    place = asdict(finding.place) if finding.place else {}
    return {
        "cause": finding.cause,
        **{name: value for name, value in place.items() if value is not None},
        "detail": finding.detail,
        "lines": finding.lines,
        "compared_with": finding.compared_with,
        "lost_tokens": finding.lost_tokens,
        "fix": finding.fix,
        "saving_usd": float(finding.saving_usd),
        "after_fix": {
            "usd": float(finding.usd_after_fix),
            **_tokens(total(finding.usages_after_fix)),
        },
    }


def _tokens(usage: Usage) -> Json:
    return {
        f"{kind}_tokens": getattr(usage, kind) for kind in ("read", "written", "plain", "output")
    }


def as_text(report: Report) -> str:
    log, usage = report.log, total(report.usages)
    about = "about " if report.estimated else ""
    lines = [
        *_broken(log),
        f"{counted(len(log.requests), 'request')}, with {about}{usage.prompt:,} prompt tokens: "
        f"{usage.read:,} read ({report.read_share:.0%}), "
        f"{usage.written:,} written, {usage.plain:,} plain",
        f"Paid {about}{show_dollars(report.usd)}. "
        f"With no caching: {show_dollars(report.uncached_usd)}.",
        "",
    ]
    for rank, finding in enumerate(report.findings, start=1):
        lines += [*_finding_text(rank, finding, log.unit), ""]
    if not report.findings:
        lines += ["No findings.", ""]
    return "\n".join(lines + [textwrap.fill(note, 100) for note in _notes(report)])


def _finding_text(rank: int, finding: Finding, unit: str) -> list[str]:
    place, saving, after = finding.place, finding.saving_usd, total(finding.usages_after_fix)
    where = f" at {visible(place.path)}" if place else ""
    where += f", character {place.offset:,}" if place and place.offset is not None else ""
    count = counted(len(finding.lines), "request")
    lines = [f"{rank}. {finding.cause}{where}: {count}, first at {unit} {finding.lines[0]}"]
    if finding.detail:
        lines.append(f"   {finding.detail[0].upper()}{finding.detail[1:]}.")
    if place and place.was is not None and place.now is not None:
        labels = [f"{unit} {number}" for number in (finding.compared_with, finding.lines[0])]
        width = max(map(len, labels))
        for label, text in zip(labels, (place.was, place.now), strict=True):
            lines.append(f"   {label:{width}}  {visible(text) or '(nothing)'}")
    change = f"saves {show_dollars(saving)}" if saving >= 0 else f"{show_dollars(-saving)} more"
    return [
        *lines,
        textwrap.fill(f"Fix: {finding.fix}", 100, initial_indent="   ", subsequent_indent="   "),
        f"   Replayed after it: {show_dollars(finding.usd_after_fix)} ({change}), "
        f"{after.read / max(after.prompt, 1):.0%} read",
    ]


def _notes(report: Report) -> list[str]:
    log, notes = report.log, []
    if log.repeats:
        notes.append(f"Merged, for repeating a response's id: {counted(log.repeats, log.unit)}.")
    if log.failed:
        notes.append(f"Left out, since an error is not billed: {counted(log.failed, 'request')}.")
    if report.estimated:
        notes.append(
            f"Tokens are estimates for {counted(report.estimated, 'request')} with no reported "
            "usage, whose output is not priced."
        )
    if not log.has_times:
        notes.append("Not every request has a timestamp, so there is no verdict on lifetimes.")
    if report.unexamined:
        notes.append(f"{report.unexamined:,} smaller groups of misses were not examined.")
    if len(report.findings) > 1:
        notes.append(
            "Each fix is replayed alone, so savings do not add up, and one fault can hide another."
        )
    return [*notes, f"Prices: {SOURCE}, as of today."]


def visible(text: str, space: str = "·") -> str:
    """Spaces become dots, and all else that has no shape of its own is spelt out."""

    def shown(character: str) -> str:
        if character == " ":
            return space
        is_shapeless = unicodedata.category(character)[0] in "CZ" or character == "\\"
        return ascii(character)[1:-1] if is_shapeless else character

    return "".join(map(shown, text))


def _broken(log: Log) -> list[str]:
    if not log.broken:
        return []
    shown = log.broken[:MOST_BROKEN_SHOWN]
    return [
        f"Left out of every figure: {counted(len(log.broken), log.unit)} that could not be used.",
        *(f"  {log.unit} {number}: {visible(error, ' ')}" for number, error in shown),
        *["  --json lists them all."] * (len(log.broken) > len(shown)),
        "",
    ]
