"""A log's bill, and the causes of its misses, each with what its fix would save."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from statistics import mode

from minitransformer.providers.usage import Usage, total
from minitransformer.traffic.explain import causes
from minitransformer.traffic.explain.bills import Bill
from minitransformer.traffic.explain.causes.case import Case, Fix, Miss, Told, Traffic
from minitransformer.traffic.explain.changes import Change, Place, changes
from minitransformer.traffic.explain.history import History
from minitransformer.traffic.explain.log import Call, Log, Request
from minitransformer.traffic.explain.replay import Replay
from minitransformer.traffic.explain.retrieval import without_chance
from minitransformer.traffic.explain.segments import Segmenter

MOST_FINDINGS = 12  # each costs some replays of the whole log
WORTHWHILE = Decimal("0.01")  # of what the prompts cost
UNKNOWN_SIZE = "it has no usage, and the size of a part, such as a linked file, cannot be known"


@dataclass(frozen=True)
class Finding:
    cause: str
    lines: list[int]  # of the requests that missed
    compared_with: int | None  # the line of the first one's most similar forerunner
    place: Place | None  # in the first of them
    detail: str
    lost_tokens: int
    fix: str
    change: list[Change]  # that the fix makes to the first of them
    requests_after_fix: list[Call]  # every request of the log
    usages_after_fix: list[Usage]
    usd_after_fix: Decimal | None  # None if none of the requests that missed has a price
    saving_usd: Decimal | None


@dataclass(frozen=True)
class Report:
    log: Log
    usages: list[Usage]  # reported where the log has them, and otherwise estimated
    usd: Decimal | None  # of the requests that have a price. None if none has
    uncached_usd: Decimal | None
    findings: list[Finding]  # the largest saving first
    unexamined: int  # smaller groups of misses, past MOST_FINDINGS

    @property
    def estimated(self) -> int:
        return sum(request.reported is None for request in self.log.requests)

    @property
    def read_share(self) -> float:
        usage = total(self.usages)
        return usage.read / max(usage.prompt, 1)


def explain(log: Log) -> Report:
    requests = [call for call in log.requests if isinstance(call, Request)]
    replay, history = Replay(requests), History(Segmenter())
    for number, request in enumerate(requests):
        history.add(
            f"{request.prompt.rules.provider} {request.envelope.owner}", request.prompt.blocks
        )
        is_unknown = request.reported is None and None in replay.sizes.estimates[number]
        bill = Bill(why_unpriced=UNKNOWN_SIZE) if is_unknown else request.bill
        requests[number] = replace(
            request, bill=bill, why_undiagnosed=replay.why_undiagnosed(number)
        )
    kin = list(without_chance(history, [request.prompt.blocks for request in requests]))
    traffic, groups = Traffic(requests, kin, history.segments), defaultdict(list)
    for step in replay.steps():
        if not requests[step.number].why_undiagnosed:
            for miss in causes.misses(Case(step, replay, traffic)):
                groups[requests[miss.number].prompt.rules.regime, miss.fixes, miss.site].append(
                    miss
                )

    calls, usages = _merged(log, requests, map(replay.usage, range(len(requests))))
    usd = _dollars(calls, usages)
    prompts_usd = usd - _dollars(calls, (Usage(output=usage.output) for usage in usages))
    largest = sorted(groups.values(), key=lambda misses: -sum(miss.tokens for miss in misses))
    findings, read_before = [], total(usages).read
    for misses in largest[:MOST_FINDINGS]:
        finding = _finding(misses, traffic, replay, log, usd)
        reads_more = total(finding.usages_after_fix).read > read_before
        pays = (
            reads_more
            if finding.saving_usd is None
            else finding.saving_usd > WORTHWHILE * prompts_usd
        )
        if _is_worth_telling(misses, pays, len(requests)):
            findings.append(finding)
    findings.sort(key=lambda finding: -(finding.saving_usd or 0))
    uncached = _dollars(calls, (usage.uncached() for usage in usages))
    paid, otherwise = (usd, uncached) if _has_a_price(calls) else (None, None)
    return Report(
        replace(log, requests=calls),
        usages,
        paid,
        otherwise,
        findings,
        len(largest[MOST_FINDINGS:]),
    )


def _is_worth_telling(misses: list[Miss], pays: bool, requests: int) -> bool:
    told, is_common = {miss.told for miss in misses}, 2 * len(misses) >= requests - 1
    if Told.ALWAYS in told or (is_common and Told.IF_COMMON in told):
        return True
    return pays and (len(misses) > 1 or is_common)


def _finding(
    misses: list[Miss], traffic: Traffic, replay: Replay, log: Log, usd: Decimal
) -> Finding:
    """With the cheapest of its fixes."""
    count = len(traffic.requests)
    read_before = sum(replay.usage(number).read for number in range(count))
    outcomes: list[tuple[Decimal, Fix, list[Call], list[Usage]]] = []
    for fix in misses[0].fixes(traffic, misses):
        replayed = replay.after(fix.changed)
        if not fix.must_add_reads or total(replayed).read > read_before:
            requests = [fix.changed.get(n, request) for n, request in enumerate(traffic.requests)]
            calls, usages = _merged(log, requests, replayed)
            outcomes.append((_dollars(calls, usages), fix, calls, usages))
    after, fix, calls, usages = min(outcomes, key=lambda outcome: outcome[0])
    if after > usd * (1 + WORTHWHILE):
        fix = Fix(f"It is cheaper as it is. This was tried, and cost more: {fix.advice}")
        after = usd
        calls, usages = _merged(log, list(traffic.requests), map(replay.usage, range(count)))

    cause = mode(miss.cause for miss in misses)
    misses = sorted(misses, key=lambda miss: (miss.cause != cause, miss.number not in fix.changed))
    first, missed = misses[0], [traffic.requests[miss.number] for miss in misses]
    fixed, earlier = fix.changed.get(first.number, missed[0]), traffic.kin[first.number].earlier
    change = [
        *changes(missed[0].body, fixed.body),
        *changes(missed[0].time, fixed.time, "timestamp"),
    ]
    once = " It happened only once: if that was meant, there is nothing to mend."
    return Finding(
        cause,
        [request.line for request in missed],
        None if earlier is None else traffic.requests[earlier].line,
        first.place,
        first.detail,
        sum(miss.tokens for miss in misses),
        fix.advice + once * (len(misses) == 1 and count >= 10),
        change,
        calls,
        usages,
        *((after, usd - after) if _has_a_price(missed) else (None, None)),
    )


def _merged(
    log: Log, requests: list[Request], usages: Iterable[Usage]
) -> tuple[list[Call], list[Usage]]:
    """Those that were replayed, back among those that could only be counted."""
    replayed = zip(requests, usages, strict=True)
    rows = [
        next(replayed) if isinstance(call, Request) else (call, call.reported or Usage())
        for call in log.requests
    ]
    return [call for call, _ in rows], [usage for _, usage in rows]


def _dollars(calls: Iterable[Call], usages: Iterable[Usage]) -> Decimal:
    return sum(
        (call.bill.dollars(usage) for call, usage in zip(calls, usages, strict=True)), Decimal(0)
    )


def _has_a_price(calls: Iterable[Call]) -> bool:
    return not all(call.bill.why_unpriced for call in calls)
