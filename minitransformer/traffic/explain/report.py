"""A log's bill, and the causes of its misses, each with what its fix would save."""

import re
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from statistics import mode

from minitransformer.providers.usage import Usage, total
from minitransformer.traffic.explain.billing import Replayer
from minitransformer.traffic.explain.causes import Diagnosis, Miss
from minitransformer.traffic.explain.fixes import Fixer
from minitransformer.traffic.explain.history import History
from minitransformer.traffic.explain.log import Log
from minitransformer.traffic.explain.places import Place
from minitransformer.traffic.explain.segments import Segmenter

MOST_FINDINGS = 12  # each costs some replays of the whole log
WORTHWHILE = Decimal("0.01")  # of what the prompts cost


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
    history, prompts = History(segments), [request.prompt for request in log.requests]
    kin = [
        history.add(f"{request.prompt.rules.provider} {request.owner}", request.prompt.blocks)
        for request in log.requests
    ]
    replayed, groups = [], defaultdict(list)
    for step in replayer.steps(prompts):
        replayed.append(step.usage)
        for miss in Diagnosis(step, replayer, kin).misses():
            groups[prompts[miss.number].rules.regime, miss.remedy, _site(miss)].append(miss)

    usages = [request.reported or own for request, own in zip(log.requests, replayed, strict=True)]
    usd, replayed_usd = (replayer.dollars(prompts, each) for each in (usages, replayed))
    prompts_usd = usd - replayer.dollars(prompts, [Usage(output=each.output) for each in usages])
    largest = sorted(groups.values(), key=lambda misses: -sum(miss.tokens for miss in misses))
    findings = []
    for misses in largest[:MOST_FINDINGS]:
        cause = mode(miss.cause for miss in misses)
        misses.sort(key=lambda miss: miss.cause != cause)  # the first will be the example
        # A fix is measured against the replay, so that an error in an estimate is on both sides.
        before = usd if cause == "unexplained" else replayed_usd
        finding = _finding(Fixer(misses, replayer, kin, segments), before, total(replayed).read)
        if _is_worth_telling(misses, finding.saving_usd > WORTHWHILE * prompts_usd, len(prompts)):
            findings.append(finding)
    findings.sort(key=lambda finding: -finding.saving_usd)
    uncached = replayer.dollars(prompts, [usage.uncached() for usage in usages])
    return Report(log, usages, usd, uncached, findings, len(largest[MOST_FINDINGS:]))


def _site(miss: Miss) -> str:
    """Misses at messages[2] and messages[4] are one fault. Those in two system blocks are two."""
    if miss.place is None or miss.remedy in ("mark", "unmark", "look_further", "pad"):
        return ""
    if miss.remedy == "keep_model":
        return str(miss.place.now)
    if miss.remedy == "fixed_first":
        return re.sub(r"^(messages)\[[1-9]\d*\]\.content.*", r"\1", miss.place.path)
    return miss.place.path.partition("[")[0]


def _is_worth_telling(misses: list[Miss], pays: bool, requests: int) -> bool:
    if any(miss.was_meant_to_hit for miss in misses):
        return True
    is_common = 2 * len(misses) >= requests - 1
    if misses[0].remedy == "unmark":  # a prompt that happens to come just once is no fault
        return is_common and pays and (len(misses) > 1 or _only_spacing_differs(misses[0].place))
    # Stranded text is worth knowing of even while the prompt is too short or too rare to cache.
    strands = misses[0].cause in ("stranded_static_text", "changed_prefix", "reordered")
    strands = strands and misses[0].remedy not in ("mark", "keep_setting")
    return (pays and (len(misses) > 1 or is_common)) or (is_common and strands)


def _only_spacing_differs(place: Place | None) -> bool:
    if place is None or not place.was or not place.now:
        return False
    shorter, longer = sorted(("".join(text.split()) for text in (place.was, place.now)), key=len)
    return longer.startswith(shorter)


def _finding(fixer: Fixer, usd_before: Decimal, read_before: int) -> Finding:
    """With the cheapest of its fixes."""
    replayer, outcomes = fixer.replayer, []
    for fix in fixer.fixes():
        usages = [step.usage for step in replayer.steps(fix.prompts, in_turn=fix.in_turn)]
        if not fix.must_add_reads or total(usages).read > read_before:
            outcomes.append((replayer.dollars(fix.prompts, usages), fix.advice, usages))
    after, advice, usages = min(outcomes, key=lambda outcome: outcome[0])
    first, earlier = fixer.first, fixer.kin[fixer.first.number].earlier
    if len(fixer.misses) == 1 and len(usages) >= 10:
        advice += " It happened only once: if that was meant, there is nothing to mend."
    return Finding(
        first.cause,
        [replayer.requests[number].line for number in fixer.numbers],
        None if earlier is None else replayer.requests[earlier].line,
        first.place,
        first.detail,
        sum(miss.tokens for miss in fixer.misses),
        advice,
        usages,
        after,
        usd_before - after,
    )
