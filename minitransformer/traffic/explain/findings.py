"""From losses to findings: which are one fault, and which faults are worth mending."""

from collections import defaultdict
from collections.abc import Hashable

from minitransformer.traffic.explain.fixes import Fault, linked
from minitransformer.traffic.explain.losses import FEW, Loss, Traffic, tokens_in
from minitransformer.traffic.explain.trials import (
    WORTHWHILE,
    Mended,
    best_fix,
    in_plain_tokens,
    regained,
)

MOST_FAULTS = 12  # each costs a replay of its program's requests
HEAVY = 0.25  # of what a program's prompts cost
_WHAT_TO_TRY = {  # by cause or by site, for a fault that matters though no saving can be promised
    "unexplained": (
        "It may be a gap or an overlap that the log's times do not show, another key or workspace, "
        "an early eviction, routing to another machine, or a gateway that drops the markers."
    ),
    "evicted": (
        "Check that the server's prefix cache is on, and has no minimum length. Give it more "
        "memory or more slots, and with several replicas keep each conversation on one. "
        "`minitransformer replay` says how much memory is enough."
    ),
    "API": "Send one program's requests through one API.",
    "images": "Have pictures in all of a conversation's requests, or in none.",
    "citations": "Have citations on in all of a conversation's requests, or in none.",
}


def worth_mending(traffic: Traffic) -> tuple[list[Mended], list[list[Loss]], int]:
    """The findings, the losses of each other fault, and how many of those were not examined."""
    groups = defaultdict(list)
    for loss in (loss for losses in traffic.losses for loss in losses):
        regime, blame = traffic.request(loss.number).prompt.rules.regime, loss.blame
        is_by_cause = blame.remedy in ("server", "nothing")
        groups[regime, blame.remedy, blame.cause if is_by_cause else blame.site].append(loss)
    found: list[Mended] = []
    others, examined, programs = [], 0, _programs(traffic)
    for losses in sorted(groups.values(), key=tokens_in, reverse=True):
        if same := next((each for each in found if _also_mends(each, losses)), None):
            same.fault.losses.extend(loss for loss in losses if loss.tokens)
            continue
        if _might_pay(traffic, losses) and (examined := examined + 1) <= MOST_FAULTS:
            fault = Fault(traffic, losses, _peers(traffic, programs, losses))
            if mended := best_fix(fault) or _with_no_fix(fault):
                found.append(mended)
                continue
        if tokens_in(losses):
            others.append([loss for loss in losses if loss.tokens])
    return found, others, max(examined - MOST_FAULTS, 0)


def _also_mends(mended: Mended, losses: list[Loss]) -> bool:
    """If one fix mends both, they are one fault."""
    if not tokens_in(losses):  # the markers of a program are judged once its faults are mended
        return not set(mended.fault.peers).isdisjoint(loss.number for loss in losses)
    is_traced = losses[0].blame.remedy != "nothing"
    return is_traced and 2 * regained(losses, mended.usages) >= tokens_in(losses)


def _might_pay(traffic: Traffic, losses: list[Loss]) -> bool:
    remedy = losses[0].blame.remedy
    if remedy == "unmark":
        return len(losses) > 1  # to write something just once is no fault
    usages = [traffic.usages[number] for number in {loss.number for loss in losses}]
    is_large = tokens_in(losses) >= WORTHWHILE * sum(map(in_plain_tokens, usages))
    return remedy == "minimum" or (remedy != "nothing" and is_large)


def _with_no_fix(fault: Fault) -> Mended | None:
    """That no fix was found must not hide a fault."""
    traffic, blame = fault.traffic, fault.losses[0].blame
    if advice := _WHAT_TO_TRY.get(blame.cause) or _WHAT_TO_TRY.get(blame.site):
        return Mended(fault, advice)
    if blame.remedy == "minimum":
        is_marked = any(b.marker for b in traffic.request(fault.losses[0].number).prompt.blocks)
        in_vain = is_marked and not any(traffic.sent[number].asked for number in fault.peers)
        advice = "Add fixed text if it is of use: as mere padding, it would not pay."
        return Mended(fault, advice) if in_vain else None
    cost = sum(in_plain_tokens(traffic.usages[number]) for number in fault.peers)
    if tokens_in([loss for loss in fault.losses if _broke_an_entry(traffic, loss)]) > HEAVY * cost:
        advice = (
            "Keep this the same. That alone saves too little, so look for a second change after it."
        )
        return Mended(fault, advice)
    return None


def _broke_an_entry(traffic: Traffic, loss: Loss) -> bool:
    """Whether a small change to the tools or the system text lost what had just been cached."""
    request, earlier = traffic.request(loss.number), traffic.sent[loss.earlier or 0]
    difference, rules = traffic.kin[loss.number].difference, request.prompt.rules
    if loss.blame.remedy not in ("tools", "template") or not difference.is_small:
        return False
    return (
        request.prompt.blocks[difference.block].section != "messages"
        and min(earlier.asked, loss.start + loss.tokens) >= max(rules.minimum, loss.start + FEW)
        and request.time - earlier.request.time < min(rules.lifetimes)
    )


def _programs(traffic: Traffic) -> dict[Hashable, Hashable]:
    """A name for each request's program: those that share some text are taken to be from one."""
    links = []
    for number, kin in enumerate(traffic.kin):
        if traffic.predicted[number].read + tokens_in(traffic.losses[number]) >= FEW:
            links += [
                (number, other) for other in (kin.prefix_of, kin.earlier) if other is not None
            ]
    return linked(links)


def _peers(traffic: Traffic, programs: dict[Hashable, Hashable], losses: list[Loss]) -> list[int]:
    """The requests that a fix would be made to.

    A program cannot know which of its prompts will come again. So these include the ones that share
    nothing, if they have the same shape, and what the fix wastes on them counts against it.
    """

    def shape(number: int) -> tuple[str, str]:
        prompt = traffic.request(number).prompt
        return prompt.model, prompt.blocks[0].path

    numbers = {loss.number for loss in losses}
    numbers.update(loss.earlier for loss in losses if loss.earlier is not None and loss.tokens)
    names, shapes = set(map(programs.get, numbers)), set(map(shape, numbers))
    return [
        number
        for number in range(len(traffic.sent))
        if (programs[number] in names if number in programs else shape(number) in shapes)
    ]
