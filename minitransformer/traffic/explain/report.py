"""A log's bill, where its unread tokens went, and its findings with what each fix would save."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from statistics import mode

from minitransformer.providers.usage import Usage, total
from minitransformer.traffic.explain.accounting import accounted
from minitransformer.traffic.explain.changes import Change, Place, changes
from minitransformer.traffic.explain.findings import worth_mending
from minitransformer.traffic.explain.log import Call, Log, Request
from minitransformer.traffic.explain.losses import Loss, Traffic
from minitransformer.traffic.explain.trials import Mended


@dataclass(frozen=True)
class Lost:
    """The tokens that one fault kept from being read."""

    cause: str
    detail: str
    place: Place | None  # in the first request that lost any
    compared_with: int | None  # the line of the earlier request that this one shares most with
    tokens_by_line: dict[int, int]

    @property
    def lines(self) -> list[int]:
        return list(self.tokens_by_line)

    @property
    def tokens(self) -> int:
        return sum(self.tokens_by_line.values())


@dataclass(frozen=True)
class Finding(Lost):
    """A fault that is worth mending."""

    fix: str
    change: list[Change]
    changed_line: int  # of the request that `change` is made to
    requests_after_fix: Callable[[], Iterable[Request]] = field(repr=False)  # that were replayed
    usages_after_fix: list[Usage] = field(repr=False)
    usd_after_fix: Decimal | None  # None if none of the requests that missed has a price
    saving_usd: Decimal | None
    saving_tokens: int  # that need no longer be computed

    @property
    def promises_a_saving(self) -> bool:
        return bool(self.change or self.saving_tokens)


@dataclass(frozen=True)
class Report:
    log: Log
    usages: list[Usage]  # reported where the log has them, and otherwise estimated
    usd: Decimal | None  # of the requests that have a price. None if none has
    uncached_usd: Decimal | None
    findings: list[Finding]  # the largest saving first
    other_losses: list[Lost]  # for which no fix pays
    unexamined: int  # how many of those had no fix tried
    new_tokens: dict[int, int]  # by line, for the requests that were diagnosed
    compared_with: dict[int, int]  # likewise

    @property
    def estimated(self) -> int:
        return sum(request.reported is None for request in self.log.requests)

    @property
    def counted(self) -> Usage:
        """Of the requests whose reads are known."""
        rows = zip(self.log.requests, self.usages, strict=True)
        return total([usage for request, usage in rows if not request.why_reads_unknown])

    @property
    def read_share(self) -> float | None:
        usage = self.counted
        return usage.read / usage.prompt if usage.prompt else None

    @property
    def unpriced(self) -> dict[str, list[int]]:
        return _by_reason((call.bill.why_unpriced, call.line) for call in self.log.requests)

    @property
    def doubts(self) -> dict[str, list[int]]:
        """Each reason why requests have no verdict, or only a part of one, with their lines."""
        reasons = [(c.why_undiagnosed or c.why_reads_unknown, c.line) for c in self.log.requests]
        for lost in self.other_losses:
            if lost.cause == "not_in_log":
                why = f"it missed on text that is not in the log: {lost.detail}"
                reasons += [(why, line) for line in lost.lines]
        return _by_reason(reasons)


def explain(log: Log) -> Report:
    requests = [call for call in log.requests if isinstance(call, Request)]
    traffic = accounted(requests)
    mended, others, unexamined = worth_mending(traffic)
    lines = [request.line for request in requests]
    assumed = dict(zip(lines, traffic.usages, strict=True))
    usages = [_usage(call, assumed.get(call.line)) for call in log.requests]
    usd = _dollars(log.requests, usages)
    findings = [_finding(traffic, each, log.requests, usages, usd) for each in mended]
    findings.sort(key=lambda finding: (-(finding.saving_usd or 0), -finding.saving_tokens))
    new = {
        request.line: usage.prompt - usage.read - sum(loss.tokens for loss in losses)
        for request, usage, losses in zip(requests, traffic.usages, traffic.losses, strict=True)
        if not request.why_undiagnosed
    }
    has_a_price = not all(call.bill.why_unpriced for call in log.requests)
    return Report(
        log,
        usages,
        usd if has_a_price else None,
        _dollars(log.requests, (usage.uncached() for usage in usages)) if has_a_price else None,
        findings,
        [_lost(traffic, losses) for losses in others],
        unexamined,
        new,
        {
            n: lines[kin.earlier]
            for n, kin in zip(lines, traffic.kin, strict=True)
            if kin.earlier is not None
        },
    )


def _by_reason(reasons: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    lines: dict[str, list[int]] = {}
    for reason, line in reasons:
        lines.setdefault(reason, []).append(line)
    return {reason: lines[reason] for reason in lines if reason}


def _usage(call: Call, predicted: Usage | None) -> Usage:
    """No reads are claimed for a request whose reads cannot be known."""
    usage = call.reported or predicted or Usage()
    return usage.uncached() if call.why_reads_unknown and not call.reported else usage


def _lost(traffic: Traffic, losses: list[Loss]) -> Lost:
    """It is named after the commonest cause among the losses of its own kind, which come first."""
    cause = mode(x.blame.cause for x in losses if x.blame.remedy == losses[0].blame.remedy)
    first = next(loss for loss in losses if loss.blame.cause == cause)
    tokens = {traffic.request(first.number).line: 0}
    for loss in sorted(losses, key=lambda loss: loss.number):
        line = traffic.request(loss.number).line
        tokens[line] = tokens.get(line, 0) + loss.tokens
    earlier = None if first.earlier is None else traffic.request(first.earlier).line
    return Lost(cause, first.blame.detail, first.blame.place, earlier, tokens)


def _finding(
    traffic: Traffic, mended: Mended, calls: Sequence[Call], usages: list[Usage], usd: Decimal
) -> Finding:
    losses, request = mended.fault.losses, traffic.request
    lost, numbers = _lost(traffic, losses), range(len(traffic.sent))
    regained = {request(number).line: usage for number, usage in mended.usages.items()}
    usages_after = [regained.get(c.line, usage) for c, usage in zip(calls, usages, strict=True)]
    # The fix may leave the request that missed as it is, and change the one before it.
    by_line = {request(number).line: number for number in numbers}
    shown = (
        by_line[line] for line in (lost.lines[0], lost.compared_with, *lost.lines[1:10]) if line
    )
    edits = ((request(n).line, [*changes(request(n).body, mended.request(n).body)]) for n in shown)
    line, change = next((each for each in edits if each[1]), (lost.lines[0], []))
    saving = sum(
        request(n).bill.dollars(traffic.usages[n]) - mended.bills[n].dollars(usage)
        for n, usage in mended.usages.items()
    )
    has_a_price = any(request(loss.number).bill.tariff for loss in losses)
    before = [traffic.usages[number] for number in mended.usages]
    return Finding(
        **vars(lost),
        fix=mended.advice,
        change=change,
        changed_line=line,
        requests_after_fix=lambda: map(mended.request, numbers),
        usages_after_fix=usages_after,
        usd_after_fix=usd - saving if has_a_price else None,
        saving_usd=Decimal(saving) if has_a_price else None,
        saving_tokens=_computed(before) - _computed(mended.usages.values()),
    )


def _computed(usages: Iterable[Usage]) -> int:
    return sum(usage.prompt - usage.read for usage in usages)


def _dollars(calls: Iterable[Call], usages: Iterable[Usage]) -> Decimal:
    rows = zip(calls, usages, strict=True)
    return sum((call.bill.dollars(usage) for call, usage in rows), Decimal(0))
