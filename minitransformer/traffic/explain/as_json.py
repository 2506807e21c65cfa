"""A report as JSON."""

from collections import Counter, defaultdict
from dataclasses import asdict
from decimal import Decimal

from minitransformer.providers.prices import SOURCE
from minitransformer.providers.raw import Json
from minitransformer.providers.usage import Usage, total
from minitransformer.traffic.explain.report import Finding, Lost, Report


def as_json(report: Report) -> Json:
    log, lost = report.log, defaultdict[int, Counter[str]](Counter)
    for each in (*report.findings, *report.other_losses):
        for line, tokens in each.tokens_by_line.items():
            lost[line][each.cause] += tokens
    return {
        "requests": len(log.requests),
        "estimated_requests": report.estimated,
        "broken": [{log.unit: number, "error": error} for number, error in log.broken],
        "repeated_lines": log.repeats,
        "failed_requests": log.failed,
        "has_timestamps": not log.untimed,
        "not_diagnosed": [{"reason": why, "lines": lines} for why, lines in report.doubts.items()],
        "not_priced": [{"reason": why, "lines": lines} for why, lines in report.unpriced.items()],
        **_tokens(total(report.usages)),
        "read_share": report.read_share,
        "usd": _number(report.usd),
        "uncached_usd": _number(report.uncached_usd),
        "prices": SOURCE,
        "findings": [_finding_json(finding) for finding in report.findings],
        "new_tokens": sum(report.new_tokens.values()),
        "other_losses": [_lost_json(lost) for lost in report.other_losses],
        "unexamined_findings": report.unexamined,
        "usage": [
            {
                log.unit: request.line,
                "estimated": request.reported is None,
                "reads_are_known": not request.why_reads_unknown,
                **_tokens(usage),
                "compared_with": report.compared_with.get(request.line),
                "new_tokens": report.new_tokens.get(request.line),
                "lost_tokens": lost[request.line],
            }
            for request, usage in zip(log.requests, report.usages, strict=True)
        ],
    }


def _lost_json(lost: Lost) -> Json:
    place = asdict(lost.place) if lost.place else {}
    return {
        "cause": lost.cause,
        **{name: value for name, value in place.items() if value is not None},
        "detail": lost.detail,
        "lines": lost.lines,
        "compared_with": lost.compared_with,
        "lost_tokens": lost.tokens,
    }


def _finding_json(finding: Finding) -> Json:
    return _lost_json(finding) | {
        "fix": finding.fix,
        "change": [change._asdict() for change in finding.change],
        "changed_line": finding.changed_line,
        "saving_usd": _number(finding.saving_usd),
        "saving_tokens": finding.saving_tokens,
        "after_fix": {
            "usd": _number(finding.usd_after_fix),
            **_tokens(total(finding.usages_after_fix)),
        },
    }


def _number(amount: Decimal | None) -> float | None:
    return None if amount is None else float(amount)


def _tokens(usage: Usage) -> Json:
    return {
        f"{kind}_tokens": getattr(usage, kind) for kind in ("read", "written", "plain", "output")
    }
