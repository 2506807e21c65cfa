"""From losses to findings. Each fault's fixes are replayed, and the best is kept if it pays."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain import fixes, markers
from minitransformer.traffic.explain.fixes import Fault, Fix
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.losses import FEW, Loss, Remedy, Traffic
from minitransformer.traffic.explain.markers import Plan
from minitransformer.traffic.explain.replay import Sent, replayed
from minitransformer.traffic.explain.templates import mend_template

WORTHWHILE = 0.05  # of what the prompts cost that a fix affects. Other traffic plays no part
ONE_MORE_STEP = 1.1  # a fix with one more thing to do must save so many times as much
TIE = 1.02  # within this, the fix that is tried first is kept, as the more usual one
MOST_FAULTS = 12  # each costs a replay of its program's requests
SAMPLE = 100  # losses, and twice as many other requests, on which the fixes are compared
_FIXES: dict[Remedy, Callable[[Fault], Iterator[Fix]]] = {
    "template": mend_template,
    "history": fixes.only_append,
    "tools": fixes.same_tools,
    "setting": fixes.keep_setting,
    "model": fixes.keep_model,
    "markers": fixes.only_markers,
    "lookback": fixes.look_there,
    "minimum": fixes.pad,
    "wait": fixes.wait,
    "lifetime": fixes.keep_longer,
    "switch": fixes.switch_on,
    "unmark": fixes.only_markers,
}
_WITH_NO_FIX = {  # what is said of a fault that matters, though no saving can be promised
    "unexplained": (
        "It may be a gap or an overlap that the log's times do not show, another key or workspace, "
        "an early eviction, routing to another machine, or a gateway that drops the markers."
    ),
    "evicted": (
        "Check that the server's prefix cache is on, and give it more memory or more slots. With "
        "several replicas, keep each conversation on one. `minitransformer replay` sizes a cache."
    ),
    "below_minimum": "Add fixed text if it is of use: as mere padding, it would not pay.",
    "images": "Have pictures in all of a conversation's requests, or in none.",
    "citations": "Have citations on in all of a conversation's requests, or in none.",
}


@dataclass(frozen=True)
class Mended:
    """A fault, and its requests as its fix would leave them."""

    losses: list[Loss]
    advice: str
    requests: dict[int, Request]  # only those that change
    usages: dict[int, Usage]


def worth_mending(traffic: Traffic) -> tuple[list[Mended], list[list[Loss]], int]:
    """The findings, the losses of each other fault, and how many of those were not examined."""
    groups = defaultdict(list)
    for loss in (loss for losses in traffic.losses for loss in losses):
        regime, blame = traffic.request(loss.number).prompt.rules.regime, loss.blame
        is_by_cause = blame.remedy in ("server", "nothing")
        groups[regime, blame.remedy, blame.cause if is_by_cause else blame.site].append(loss)
    found: list[Mended] = []
    others, examined, programs = [], 0, _programs(traffic)
    for losses in sorted(groups.values(), key=lambda losses: -sum(loss.tokens for loss in losses)):
        if same := next((each for each in found if _also_mends(each, losses)), None):
            same.losses.extend(loss for loss in losses if loss.tokens)
            continue
        mended = None
        if _matters(traffic, losses):
            examined += 1
            if examined <= MOST_FAULTS:
                mended = _mended(Fault(traffic, losses, _peers(traffic, programs, losses)))
        if mended:
            found.append(mended)
        elif losses[0].tokens:
            others.append(losses)
    return found, others, max(examined - MOST_FAULTS, 0)


def _programs(traffic: Traffic) -> dict[Hashable, Hashable]:
    """A name for each request's program: those that share some text are taken to be from one."""
    links = [
        (number, other)
        for number, kin in enumerate(traffic.kin)
        for other in (kin.prefix_of, kin.earlier)
        if other is not None
        and traffic.predicted[number].read + sum(loss.tokens for loss in traffic.losses[number])
        >= FEW
    ]
    return fixes.linked(links)


def _peers(traffic: Traffic, programs: dict[Hashable, Hashable], losses: list[Loss]) -> list[int]:
    """A program cannot know which of its prompts will come again. So a fix is also made to those
    that share nothing, if they have the same shape, and what it wastes on them counts."""

    def shape(number: int) -> tuple[str, str]:
        prompt = traffic.request(number).prompt
        return prompt.model, prompt.blocks[0].path

    numbers = {number for loss in losses for number in (loss.number, loss.earlier or 0)}
    names, shapes = set(map(programs.get, numbers)), set(map(shape, numbers))
    return [
        number
        for number in range(len(traffic.sent))
        if (programs[number] in names if number in programs else shape(number) in shapes)
    ]


def _matters(traffic: Traffic, losses: list[Loss]) -> bool:
    """Whether it could pay, even if every lost token came back."""
    if losses[0].blame.remedy == "nothing":
        return False
    if losses[0].blame.remedy == "unmark":
        return len(losses) > 1  # to write something just once is no fault
    usages = [traffic.usages[number] for number in {loss.number for loss in losses}]
    return sum(loss.tokens for loss in losses) >= WORTHWHILE * sum(map(_in_plain_tokens, usages))


def _also_mends(mended: Mended, losses: list[Loss]) -> bool:
    if losses[0].blame.remedy == "unmark":
        return 2 * sum(loss.number in mended.usages for loss in losses) >= len(losses)
    is_traced = losses[0].blame.remedy != "nothing"
    return is_traced and _regained(losses, mended.usages) >= 0.5


def _regained(losses: list[Loss], usages: Mapping[int, Usage]) -> float:
    """The share of the lost tokens that these usages read."""
    reads = ((usages.get(loss.number, Usage()).read - loss.start, loss.tokens) for loss in losses)
    return sum(min(max(read, 0), most) for read, most in reads) / max(
        sum(x.tokens for x in losses), 1
    )


def _mended(fault: Fault) -> Mended | None:
    traffic, blame = fault.traffic, fault.losses[0].blame
    if (best := _best(fault)) and (mended := _if_it_pays(fault, *best)):
        return mended
    if blame.cause == "below_minimum":  # it is a fault only if caching was asked for, in vain
        has_markers = any(b.marker for b in traffic.request(fault.losses[0].number).prompt.blocks)
        if not has_markers or any(traffic.sent[number].asked for number in fault.peers):
            return None
    advice = _WITH_NO_FIX.get(blame.cause) or _WITH_NO_FIX.get(blame.site)
    return Mended(fault.losses, advice, {}, {}) if advice else None


def _if_it_pays(fault: Fault, fix: Fix, plan: Plan) -> Mended | None:
    """Replays all of the program's requests with the fix."""
    traffic, losses = fault.traffic, fault.losses
    after = [markers.planned(sent, plan) for sent in _changed(traffic, fault.peers, fix)]
    requests, usages, saving, cost = {}, {}, 0.0, 0.0
    for number, sent, usage in zip(fault.peers, after, replayed(after), strict=True):
        request, paid = traffic.request(number), traffic.usages[number]
        usage = _believed(traffic, number, sent.request, usage)
        if sent.request is not request:
            requests[number] = sent.request
        if usage != paid or sent.request.bill != request.bill:
            usages[number] = usage
            # At the prices that it had: that another model is cheaper is no matter of caching.
            saving += _cost(request, paid) - _cost(request, usage)
            cost += _cost(request, paid)
    # A trifle must not take the credit for what its fix does to the markers.
    regained = _regained(losses, usages) * sum(loss.tokens for loss in losses)
    affected = sum(_in_plain_tokens(traffic.usages[number]) for number in usages)
    if saving <= WORTHWHILE * cost or not (
        regained > WORTHWHILE * affected or _only_drops(fault, fix, plan)
    ):
        return None
    advice = [fix.advice, *plan.advice(traffic.request(losses[0].number).prompt)]
    return Mended(losses, " ".join(filter(None, advice)), requests, usages)


def _only_drops(fault: Fault, fix: Fix, plan: Plan) -> bool:
    """To read nothing more, and stop writing, is a fix only where the writes were the fault."""
    is_in_vain = fault.losses[0].blame.remedy in ("unmark", "lifetime")
    return is_in_vain and not fix.advice and plan.ending == "none" and not plan.marks_fixed


def _best(fault: Fault) -> tuple[Fix, Plan] | None:
    """Of each fix with each plan for the markers, the one that saves most on a sample."""
    traffic, losses, remedy = fault.traffic, fault.losses[:SAMPLE], fault.losses[0].blame.remedy
    if remedy in ("server", "wait"):  # there is nothing to choose
        return next(((fix, Plan()) for fix in fixes.wait(fault) if remedy == "wait"), None)
    pairs = [(loss.earlier or 0, loss.number) for loss in losses]
    following = [number for number in fault.peers if number >= pairs[0][0]][: 2 * SAMPLE]
    numbers = sorted({*following, *(number for pair in pairs for number in pair)})
    requests = [traffic.request(number) for number in numbers]
    before = sum(map(_cost, requests, replayed(traffic.sent[number] for number in numbers)))
    gaps = [traffic.request(later).time - traffic.request(earlier).time for earlier, later in pairs]
    has_long_gaps = max(gaps) > min(requests[0].prompt.rules.lifetimes) or remedy == "lifetime"

    best, most = None, 0.0
    for fix in _FIXES[remedy](fault):
        changed = _changed(traffic, numbers, fix)
        for plan in markers.plans(changed, has_long_gaps):
            usages = replayed(markers.planned(sent, plan) for sent in changed)
            steps = bool(fix.advice) + len(plan.advice(requests[0].prompt))
            saving = (before - sum(map(_cost, requests, usages))) / ONE_MORE_STEP**steps
            # A fix gets no credit for mending some other fault.
            mends_this = _regained(losses, dict(zip(numbers, usages, strict=True))) >= 0.1
            if saving > TIE * most and (mends_this or _only_drops(fault, fix, plan)):
                best, most = (fix, plan), saving
    return best


def _changed(traffic: Traffic, numbers: list[int], fix: Fix) -> list[Sent]:
    changed = []
    for number in numbers:
        sent = traffic.sent[number]
        request = fix.changed(number, sent.request)
        if request.body is not sent.request.body:
            sent = Sent.of(request, traffic.sizes.changed(number, request.prompt))
        changed.append(sent if request is sent.request else replace(sent, request=request))
    return changed


def _believed(traffic: Traffic, number: int, request: Request, usage: Usage) -> Usage:
    """What a replay gives after a fix, unless the reported usage knows better."""
    paid, predicted = traffic.usages[number], traffic.predicted[number]
    causes = {loss.blame.cause for loss in traffic.losses[number]}
    if request.time == traffic.request(number).time:
        is_beyond_us = (
            paid.read > max(predicted.read, usage.read) + FEW and usage.read >= predicted.read
        )
        would_miss_again = paid.read < predicted.read and causes & {
            "unexplained",
            "evicted",
            "parallel",
        }
        if usage == predicted or is_beyond_us or would_miss_again or request.why_undiagnosed:
            return paid
    return replace(usage, output=paid.output)


def _cost(request: Request, usage: Usage) -> float:
    """Of the prompt. With no price list, a plain token is taken to cost a millionth."""
    if (tariff := request.bill.tariff) is None:
        return _in_plain_tokens(usage) / 1e6
    return float(tariff.dollars(Usage(usage.read, usage.written_by_lifetime, usage.plain)))


def _in_plain_tokens(usage: Usage) -> float:
    """At the usual ratios. Even on a server of one's own, a read takes memory and attention."""
    return usage.plain + 1.25 * usage.written + 0.1 * usage.read
