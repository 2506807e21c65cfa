"""A log's bill, and the causes of its misses, each with what its fix would save."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from minitransformer.providers.usage import Usage, total
from minitransformer.traffic.explain.billing import Replayer
from minitransformer.traffic.explain.causes import Miss, find_kin, misses_of
from minitransformer.traffic.explain.differences import Place
from minitransformer.traffic.explain.fixes import Fixer
from minitransformer.traffic.explain.log import Log
from minitransformer.traffic.explain.segments import Segmenter

MOST_FINDINGS = 12  # each costs some replays of the whole log
WORTHWHILE = Decimal("0.01")  # of what the prompts cost
_UNEXPLAINED = (
    "None is known. It may be another key or workspace, an early eviction, routing to another "
    "machine, or a change that this log does not show."
)


@dataclass(frozen=True)
class Finding:
    cause: str
    lines: list[int]  # of the requests that missed
    compared_with: int | None  # the line of the first one's most similar forerunner
    place: Place | None  # in the first of them
    detail: str
    lost_tokens: int
    fix: str
    usages_after_fix: list[Usage]  # for every request of the log
    usd_after_fix: Decimal
    saving_usd: Decimal


@dataclass(frozen=True)
class Report:
    log: Log
    usages: list[Usage]  # reported where the log has them, and otherwise estimated
    usd: Decimal
    uncached_usd: Decimal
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
    replayer, segments = Replayer(log), Segmenter()
    kin = find_kin(replayer, segments)
    fixer = Fixer(replayer, kin, segments)
    replayed, groups = [], defaultdict(list)
    for step in replayer.steps(fixer.prompts):
        replayed.append(step.usage)
        for miss in misses_of(step, replayer, kin):
            groups[fixer.prompts[miss.number].rules.regime, *_group(miss)].append(miss)

    usages = [request.reported or own for request, own in zip(log.requests, replayed, strict=True)]
    usd, replayed_usd = (replayer.dollars(fixer.prompts, each) for each in (usages, replayed))
    output_usd = replayer.dollars(fixer.prompts, [Usage(output=each.output) for each in usages])
    largest = sorted(groups.values(), key=lambda misses: -sum(miss.tokens for miss in misses))
    findings = []
    for misses in largest[:MOST_FINDINGS]:
        # A fix is measured against the replay, so that an error in an estimate is on both sides.
        before = usd if misses[0].cause == "unexplained" else replayed_usd
        finding = _finding(misses, fixer, before, replayed)
        pays = finding.saving_usd > WORTHWHILE * (usd - output_usd)
        is_common = 2 * len(misses) >= len(log.requests) - 1 and _strands_text(misses[0], fixer)
        if pays or is_common or any(miss.is_certain for miss in misses):
            findings.append(finding)
    findings.sort(key=lambda finding: -finding.saving_usd)
    uncached = replayer.dollars(fixer.prompts, [usage.uncached() for usage in usages])
    return Report(log, usages, usd, uncached, findings, len(largest[MOST_FINDINGS:]))


def _group(miss: Miss) -> tuple[str, str]:
    """Misses at messages[2] and messages[4] are one fault. Those in two system blocks are two."""
    if miss.place is None or miss.cause in ("no_marker", "lookback", "below_minimum"):
        return miss.cause, ""
    if miss.cause == "model_changed":
        return miss.cause, str(miss.place.now)
    path = miss.place.path
    if miss.cause == "reordered" or path.startswith("tools"):
        return miss.cause, path.partition("[")[0]
    return miss.cause, re.sub(r"^(messages)\[[1-9]\d*\]\.content.*", r"\1", path)


def _strands_text(miss: Miss, fixer: Fixer) -> bool:
    """That is worth knowing even where the prompt is still too short or too rare to cache."""
    difference = fixer.kin[miss.number].difference
    return (
        difference.kind != "none"
        and miss.block >= difference.block
        and miss.cause != "below_minimum"
    )


def _finding(
    misses: list[Miss], fixer: Fixer, before: Decimal, replayed: Sequence[Usage]
) -> Finding:
    """With the cheapest of its fixes."""
    replayer, outcomes = fixer.replayer, []
    for fix in fixer.fixes(misses):
        usages = [step.usage for step in replayer.steps(fix.prompts, in_turn=fix.in_turn)]
        if not fix.must_add_reads or total(usages).read > total(replayed).read:
            outcomes.append((replayer.dollars(fix.prompts, usages), fix.advice, usages))
    if not outcomes:
        outcomes.append((replayer.dollars(fixer.prompts, replayed), _UNEXPLAINED, list(replayed)))
    after, advice, usages = min(outcomes, key=lambda outcome: outcome[0])
    first, earlier = misses[0], fixer.kin[misses[0].number].earlier
    return Finding(
        first.cause,
        [replayer.requests[miss.number].line for miss in misses],
        None if earlier is None else replayer.requests[earlier].line,
        first.place,
        first.detail,
        sum(miss.tokens for miss in misses),
        advice,
        usages,
        after,
        before - after,
    )
