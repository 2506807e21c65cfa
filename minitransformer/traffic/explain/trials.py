"""Trying a fault's fixes. Each is replayed on a sample, and the best on all of its requests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain import fixes, markers
from minitransformer.traffic.explain.bills import Bill
from minitransformer.traffic.explain.fixes import Fault, Fix
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.losses import FEW, Loss, Remedy, Traffic, tokens_in
from minitransformer.traffic.explain.markers import Plan
from minitransformer.traffic.explain.moves import mend_template
from minitransformer.traffic.explain.replay import Sent, replayed

WORTHWHILE = 0.05  # of what the prompts cost that a fix affects. Other traffic plays no part
ONE_MORE_STEP = 1.1  # a fix with one more thing to do must save so many times as much
TIE = 1.02  # within this, the fix that is tried first is kept, as the more usual one
SAMPLE = 100  # losses, with the requests that they were compared with, and twice as many others
_FIXES: dict[Remedy, Callable[[Fault], Iterator[Fix]]] = {
    "template": mend_template,
    "history": fixes.only_append,
    "tools": fixes.same_tools,
    "setting": fixes.keep_setting,
    "model": fixes.keep_model,
    "markers": fixes.only_markers,
    "lookback": fixes.look_there,
    "minimum": fixes.pad,
    "lifetime": fixes.keep_longer,
    "switch": fixes.switch_on,
    "unmark": fixes.only_markers,
}


@dataclass(frozen=True)
class Mended:
    """A fault, its fix, and the requests whose usage or bill the fix would change."""

    fault: Fault
    advice: str
    fix: Fix = field(default_factory=Fix)
    plan: Plan = field(default_factory=Plan)
    usages: dict[int, Usage] = field(default_factory=dict)
    bills: dict[int, Bill] = field(default_factory=dict)

    def request(self, number: int) -> Request:
        """As it would be sent."""
        if number not in self.fault.peers:
            return self.fault.traffic.request(number)
        sent = _changed(self.fault.traffic, number, self.fix)
        return markers.written_into_json(markers.planned(sent, self.plan).request)


def best_fix(fault: Fault) -> Mended | None:
    """None unless it pays."""
    remedy = fault.losses[0].blame.remedy
    if remedy == "wait":
        return _if_it_pays(fault, fixes.wait(fault), Plan())
    best = _best_on_a_sample(fault) if remedy in _FIXES else None
    return _if_it_pays(fault, *best) if best else None


def regained(losses: list[Loss], usages: Mapping[int, Usage]) -> int:
    """How many of the lost tokens these usages read."""
    return sum(
        min(max(usages[loss.number].read - loss.start, 0), loss.tokens)
        for loss in losses
        if loss.number in usages
    )


def in_plain_tokens(usage: Usage) -> float:
    """At the usual prices. Even on a server of one's own, a read takes memory and attention."""
    return usage.plain + 1.25 * usage.written + 0.1 * usage.read


def _best_on_a_sample(fault: Fault) -> tuple[Fix, Plan] | None:
    """Each fix is tried with each plan for the markers."""
    traffic, losses, remedy = fault.traffic, fault.losses[:SAMPLE], fault.losses[0].blame.remedy
    pairs = [
        (x.earlier if x.earlier is not None and x.tokens else x.number, x.number) for x in losses
    ]
    start = pairs[0][0] if tokens_in(losses) else 0
    following = [number for number in fault.peers if number >= start][: 2 * SAMPLE]
    numbers = sorted({*following, *(number for pair in pairs for number in pair)})
    requests = [traffic.request(number) for number in numbers]
    cost_before = sum(map(_cost, requests, _usages(traffic.sent[number] for number in numbers)))
    gaps = [traffic.request(later).time - traffic.request(earlier).time for earlier, later in pairs]
    example = traffic.request(losses[0].number)
    has_long_gaps = remedy == "lifetime" or max(gaps) > min(example.prompt.rules.lifetimes)

    best, best_saving = None, 0.0
    for fix in _FIXES[remedy](fault):
        changed = [_changed(traffic, number, fix) for number in numbers]
        for plan in markers.plans(example, changed, has_long_gaps):
            usages = _usages(markers.planned(sent, plan) for sent in changed)
            things_to_do = bool(fix.advice) + len(plan.advice(example.prompt))
            saving = (cost_before - sum(map(_cost, requests, usages))) / ONE_MORE_STEP**things_to_do
            # A fix gets no credit for mending some other fault.
            is_mended = 10 * regained(losses, dict(zip(numbers, usages, strict=True))) > tokens_in(
                losses
            )
            if saving > TIE * best_saving and (is_mended or _only_drops(fault, fix, plan)):
                best, best_saving = (fix, plan), saving
    return best


def _if_it_pays(fault: Fault, fix: Fix, plan: Plan) -> Mended | None:
    traffic, losses = fault.traffic, fault.losses
    after = (markers.planned(_changed(traffic, number, fix), plan) for number in fault.peers)
    usages, bills, saving, cost, affected = {}, {}, 0.0, 0.0, 0.0
    for number, (changed, usage) in zip(fault.peers, replayed(after), strict=True):
        request, paid = traffic.request(number), traffic.usages[number]
        usage, is_repriced = (
            _believed(traffic, number, changed, usage),
            changed.bill != request.bill,
        )
        if usage != paid or is_repriced:
            usages[number], bills[number] = usage, changed.bill
            # At the prices that it had: that another model is cheaper is no matter of caching.
            saving += _cost(request, paid) - _cost(request, usage)
        # A moved line shifts a few tokens in every request. That alone does not count.
        if is_repriced or abs(in_plain_tokens(usage) - in_plain_tokens(paid)) > FEW / 3:
            cost, affected = cost + _cost(request, paid), affected + in_plain_tokens(paid)
    # The saving must come from this fault's own tokens, and not just from moving the markers.
    is_its_own = regained(losses, usages) > WORTHWHILE * affected or _only_drops(fault, fix, plan)
    if saving <= WORTHWHILE * cost or not is_its_own:
        return None
    advice = [fix.advice, *plan.advice(traffic.request(losses[0].number).prompt)]
    return Mended(fault, " ".join(filter(None, advice)), fix, plan, usages, bills)


def _only_drops(fault: Fault, fix: Fix, plan: Plan) -> bool:
    """To read nothing more, and stop writing, is a fix only where the writes were the fault."""
    is_in_vain = fault.losses[0].blame.remedy in ("unmark", "lifetime")
    return is_in_vain and not fix.advice and plan.ending == "none" and not plan.marks_fixed


def _changed(traffic: Traffic, number: int, fix: Fix) -> Sent:
    sent = traffic.sent[number]
    request = fix.changed(number, sent.request)
    if request.body is not sent.request.body:
        return Sent.of(request, traffic.sizes.changed(number, request.prompt))
    return sent if request is sent.request else replace(sent, request=request)


def _believed(traffic: Traffic, number: int, request: Request, usage: Usage) -> Usage:
    """What a replay gives after a fix, unless the reported usage knows better."""
    paid, predicted = traffic.usages[number], traffic.predicted[number]
    is_later = request.time != traffic.request(number).time
    did_better = predicted.read <= usage.read < paid.read - FEW  # than the rules can account for
    would_miss_again = paid.read < predicted.read and any(
        loss.blame.remedy in ("server", "wait") for loss in traffic.losses[number]
    )
    is_as_paid = usage == predicted or did_better or would_miss_again or request.why_undiagnosed
    return paid if is_as_paid and not is_later else replace(usage, output=paid.output)


def _usages(traffic: Iterable[Sent]) -> list[Usage]:
    return [usage for _, usage in replayed(traffic)]


def _cost(request: Request, usage: Usage) -> float:
    """Of the prompt. With no price list, a plain token is taken to cost a millionth."""
    if (tariff := request.bill.tariff) is None:
        return in_plain_tokens(usage) / 1e6
    return float(tariff.dollars(Usage(usage.read, usage.written_by_lifetime, usage.plain)))
