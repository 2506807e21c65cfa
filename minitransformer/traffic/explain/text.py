"""A report as plain text. A prompt's characters are only ever shown, never obeyed."""

import json
import textwrap
import unicodedata
from typing import Any

from minitransformer.providers.prices import SOURCE
from minitransformer.providers.usage import total
from minitransformer.store.index import shared_length
from minitransformer.traffic.explain.changes import Change, tool_name
from minitransformer.traffic.explain.doubts import NO_READ_COUNT
from minitransformer.traffic.explain.log import ANY_SERVER, Log, Request
from minitransformer.traffic.explain.report import Finding, Lost, Report
from minitransformer.traffic.units import counted, show_dollars

MOST_SHOWN, MOST_CHANGES_SHOWN = 10, 5
_HOW_TO_COUNT = (
    "For a count, vLLM needs --enable-prompt-tokens-details, SGLang needs --enable-cache-report, "
    "and a chat stream needs include_usage."
)


def as_text(report: Report) -> str:
    """What limits the verdict comes first, then the facts, and then the advice."""
    findings = [
        _finding_text(n, each, report.log.unit) for n, each in enumerate(report.findings, 1)
    ]
    parts = [
        _broken(report.log) + _wrapped(_caveats(report)),
        _totals(report),
        _account(report),
        *(findings or [[_no_findings(report)]]),
        _wrapped(_notes(report)),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _wrapped(paragraphs: list[str]) -> list[str]:
    return [textwrap.fill(paragraph, 100) for paragraph in paragraphs]


def _caveats(report: Report) -> list[str]:
    caveats = [
        f"No verdict on the reads of {_which(lines, report.log)}: {why}. {_HOW_TO_COUNT}"
        if why == NO_READ_COUNT
        else f"No verdict on {_which(lines, report.log)}: {visible(why, ' ')}."
        for why, lines in list(report.doubts.items())[:MOST_SHOWN]
    ]
    if report.estimated:
        caveats.append(
            f"Tokens are estimates for {counted(report.estimated, 'request')} with no reported "
            "usage, whose output is not priced."
        )
    return caveats


def _which(lines: list[int], log: Log) -> str:
    return f"{counted(len(lines), 'request')}, first at {log.unit} {lines[0]}"


def _totals(report: Report) -> list[str]:
    log, usage, known = report.log, total(report.usages), report.counted
    about = "about " if report.estimated else ""
    reads = "how many were read is not known"
    if report.read_share is not None:
        reads = f"{known.read:,} read ({report.read_share:.0%}), "
        reads += f"{known.written:,} written, {known.plain:,} plain"
        if usage.prompt > known.prompt:
            reads += f", {usage.prompt - known.prompt:,} not known"
    requests = counted(len(log.requests), "request")
    lines = [f"{requests}, with {about}{usage.prompt:,} prompt tokens: {reads}"]
    if report.usd is not None and report.uncached_usd is not None:
        priced = len(log.requests) - sum(map(len, report.unpriced.values()))
        part = f" for the {priced:,} that can be priced" if priced < len(log.requests) else ""
        lines.append(
            f"Paid {about}{show_dollars(report.usd)}{part}. "
            f"With no caching: {show_dollars(report.uncached_usd)}."
        )
    return lines


def _account(report: Report) -> list[str]:
    """Every token that was not read, in the requests that were diagnosed."""
    if not report.new_tokens:
        return []
    rows = [(sum(report.new_tokens.values()), "new text, which no cache could have had")]
    rows += [
        (f.tokens, f"{_named(f)}: finding {n}") for n, f in enumerate(report.findings, start=1)
    ]
    for lost in report.other_losses[:MOST_SHOWN]:
        why = (
            lost.detail
            if lost.cause in ("rounding", "not_in_log")
            else "no fix was found that pays"
        )
        rows.append(
            (lost.tokens, f"{_named(lost)}, first at {report.log.unit} {lost.lines[0]}: {why}")
        )
    if more := report.other_losses[MOST_SHOWN:]:
        rows.append((sum(lost.tokens for lost in more), "smaller losses, which --json lists"))
    unread = f"{sum(tokens for tokens, _ in rows):,}"
    title = f"Tokens that were not read, {unread} in all"
    if any(call.why_reads_unknown and not call.why_undiagnosed for call in report.log.requests):
        title = f"Tokens that no server could have read, {unread} in all"
    if len(report.new_tokens) < len(report.usages):
        title += ", in the requests that were diagnosed"
    return [f"{title}:", *(f"  {tokens:{len(unread)},}  {what}" for tokens, what in rows if tokens)]


def _named(lost: Lost) -> str:
    return lost.cause + (f" at {visible(lost.place.path)}" if lost.place else "")


def _no_findings(report: Report) -> str:
    doubted = {line for lines in report.doubts.values() for line in lines}
    if not (clear := len(report.log.requests) - len(doubted)):
        return "No verdict: see the first lines."
    if doubted or report.log.broken:
        return f"Nothing to mend in the {counted(clear, 'request')} with a verdict."
    return "No findings."


def _finding_text(rank: int, finding: Finding, unit: str) -> list[str]:
    place, saving, after = finding.place, finding.saving_usd, total(finding.usages_after_fix)
    where = f", character {place.offset:,}" if place and place.offset is not None else ""
    count = counted(len(finding.lines), "request")
    lines = [
        f"{rank}. {_named(finding)}{where}: {count}, first at {unit} {finding.lines[0]}",
        f"   {finding.detail[0].upper()}{finding.detail[1:]}.",
    ]
    if place and place.was is not None and place.now is not None:
        labels = [f"{unit} {number}" for number in (finding.compared_with, finding.lines[0])]
        width, space = max(map(len, labels)), " " if place.offset is None else "·"
        for label, text in zip(labels, (place.was, place.now), strict=True):
            lines.append(f"   {label:{width}}  {_clipped(visible(text, space)) or '(nothing)'}")
    advice = (
        f"   {'Fix' if finding.promises_a_saving else 'What to try'}: {visible(finding.fix, ' ')}"
    )
    lines.append(textwrap.fill(advice, 100, subsequent_indent="   "))
    if not finding.promises_a_saving:
        return lines
    if finding.changed_line != finding.lines[0]:
        lines.append(f"   In {unit} {finding.changed_line}:")
    for change in finding.change[:MOST_CHANGES_SHOWN]:
        lines += _change_text(change)
    if more := finding.change[MOST_CHANGES_SHOWN:]:
        lines.append(f"     and {counted(len(more), 'more change')}, which --json has")
    outcome = f"{finding.saving_tokens:,} fewer tokens computed"
    if saving is not None and finding.usd_after_fix is not None:
        gain = f"saves {show_dollars(saving)}" if saving >= 0 else f"{show_dollars(-saving)} more"
        outcome = f"{show_dollars(finding.usd_after_fix)} ({gain})"
    share = after.read / max(after.prompt, 1)
    return [
        *lines,
        f"   Replayed with that change to every such request: {outcome}, {share:.0%} read",
    ]


def _change_text(change: Change) -> list[str]:
    path, before, after = change
    start = max(shared_length(before, after) - 24, 0) if type(before) is type(after) is str else 0
    sides = [(sign, value) for sign, value in (("-", before), ("+", after)) if value is not None]
    lines = (f"     {sign} {path}: {_outline(path, value, start)}" for sign, value in sides)
    return [visible(_clipped(line), " ").replace("\\\\", "\\") for line in lines]


def _outline(path: str, value: Any, start: int) -> str:
    if path == "tools":
        return ", ".join(map(tool_name, value))
    if path in ("messages", "input") and isinstance(value, list) and len(value) > 2:
        return counted(len(value), "message")
    return json.dumps(_short(value, start), ensure_ascii=False)


def _clipped(line: str) -> str:
    return line if len(line) <= 200 else f"{line[:120]}…{line[-79:]}"


def _short(value: Any, start: int = 0, length: int = 64) -> Any:
    """The same JSON, with only a stretch of each long string."""
    if isinstance(value, dict):
        return {name: _short(each, 0, 32) for name, each in value.items()}
    if isinstance(value, list):
        return [_short(each, 0, 32) for each in value]
    if isinstance(value, str):
        end = start + length
        return "…" * (start > 0) + value[start:end] + "…" * (len(value) > end)
    return value


def _notes(report: Report) -> list[str]:
    log, notes = report.log, []
    servers = sorted(
        {
            c.prompt.model
            for c in log.requests
            if isinstance(c, Request) and c.prompt.rules is ANY_SERVER
        }
    )
    if servers:
        names = visible(", ".join(name[:80] for name in servers[:MOST_SHOWN]), " ")
        notes.append(
            f"Taken for a plain prefix cache, with no markers, minimum or lifetime: {names}."
        )
    for why, lines in list(report.unpriced.items())[:MOST_SHOWN]:
        notes.append(f"Not priced ({_which(lines, log)}): {visible(why, ' ')}.")
    if log.repeats:
        notes.append(f"Merged, for repeating a response's id: {counted(log.repeats, log.unit)}.")
    if log.failed:
        notes.append(
            f"Left out, since no provider billed for it: {counted(log.failed, 'request')}."
        )
    if log.untimed == len(log.requests):
        notes.append("No request has a timestamp, so there is no verdict on lifetimes.")
    elif log.untimed:
        notes.append(
            f"With no time, so placed after the usual gap: {counted(log.untimed, 'request')}."
        )
    if report.unexamined:
        notes.append(f"No fix was tried for the {report.unexamined:,} smallest faults.")
    if len(report.findings) > 1:
        notes.append(
            "Each fix is replayed alone, so savings do not add up, and one fault can hide another."
        )
    return notes if report.usd is None else [*notes, f"Prices: {SOURCE}, as of today."]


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
    shown = log.broken[:MOST_SHOWN]
    return [
        f"Left out of every figure: {counted(len(log.broken), log.unit)} that could not be used.",
        *(f"  {log.unit} {number}: {visible(error, ' ')}" for number, error in shown),
        *["  --json lists them all."] * (len(log.broken) > len(shown)),
    ]
