"""Accounting for the tokens that a request did not read. Each is new, or is lost to one cause.

From its start, a prompt has up to five stretches. The first four are the prefix that it shares with
an earlier request.

1. What was read.
2. What the rules say should have been read too.
3. What had an entry, which could not be read: it had expired, say.
4. What had no entry: no marker ended it, say.
5. What comes after the first difference. That is new, unless the earlier request had it too.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import gcd

from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain import causes
from minitransformer.traffic.explain.causes import Case
from minitransformer.traffic.explain.kin import kin_of
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.losses import FEW, Loss, Traffic
from minitransformer.traffic.explain.replay import Caches, Sent
from minitransformer.traffic.explain.sizes import Sizes


def accounted(requests: Sequence[Request]) -> Traffic:
    kin = list(kin_of(requests))
    sizes = Sizes(requests, [each.path for each in kin])
    traffic = Traffic([*map(Sent.of, requests, sizes.layouts)], kin, sizes, [], [], [])
    caches, steps = Caches(), _steps(requests)
    by_id = {str(each.envelope.response.get("id")): each.reported for each in requests}
    for number, sent in enumerate(traffic.sent):
        request, cache = sent.request, caches.of(sent)
        written, predicted = cache.written(sent), cache.serve(sent)
        traffic.predicted.append(predicted)
        traffic.usages.append((not request.why_reads_unknown and request.reported) or predicted)
        case, continued = Case(traffic, number, written), by_id.get(_id_continued(request))
        step = steps[request.prompt.model]
        traffic.losses.append([] if request.why_undiagnosed else _losses(case, step, continued))
    return traffic


def _losses(case: Case, step: int, continued: Usage | None) -> list[Loss]:
    """`continued` is the usage of the request before it, where the provider holds the history."""
    number, kin, start, losses = case.number, case.kin, case.usage.read, list[Loss]()
    for end, why in [
        (case.predicted.read, causes.why_not_read),
        (case.written.tokens if case.written else 0, causes.why_not_readable),
        (case.prompt.rules.cacheable(case.shared) or case.shared, causes.why_never_written),
    ]:
        end = min(end, case.shared)
        margin = case.traffic.sizes.error(number, end) + step if start else 0
        if end - start >= FEW + margin and (blame := why(case)):
            is_of_the_text = blame.remedy in ("template", "history", "tools")
            earlier = kin.earlier if is_of_the_text else kin.prefix_of
            losses.append(Loss(number, earlier, start, end - start, blame))
            start = end

    rest = max(case.shared - start, 0)  # of the prefix. It goes with a larger loss, if there is one
    hidden = _end_of_hidden(case, continued) - start
    if case.stranded:
        tokens = rest + case.stranded
        losses.append(Loss(number, kin.earlier, start, tokens, causes.what_changed(case)))
    elif losses:
        losses[-1] = losses[-1]._replace(tokens=losses[-1].tokens + rest)
    elif hidden >= FEW + step:
        losses.append(Loss(number, None, start, hidden, causes.NOT_IN_LOG))
    elif rest >= FEW / 4:
        is_near = rest < FEW + step + case.traffic.sizes.error(number, case.shared)
        blame = causes.ROUNDING if is_near else causes.UNEXPLAINED
        losses.append(Loss(number, kin.prefix_of, start, rest, blame))
    if blame := causes.marked_in_vain(case):
        losses.append(Loss(number, kin.earlier, start, 0, blame))
    return losses


def _end_of_hidden(case: Case, continued: Usage | None) -> int:
    hidden = [at for at, block in enumerate(case.prompt.blocks) if block.kind == "hidden"]
    end = case.sent.layout.block_ends[hidden[-1]] if hidden else 0
    return min(end, continued.prompt) if continued else end  # the reply after that is new


def _id_continued(request: Request) -> str:
    thread = request.body.get("thread")
    in_thread = thread.get("previous_message_id") if isinstance(thread, dict) else None
    return str(in_thread or request.body.get("previous_response_id") or "")


def _steps(requests: Sequence[Request]) -> dict[str, int]:
    """By model: what a hit is rounded down to. A server's block size divides all of its counts."""
    steps, reads = {}, defaultdict[str, set[int]](set)
    for request in requests:
        steps[request.prompt.model] = request.prompt.rules.step
        if request.prompt.rules.regime == "local" and request.reported and request.reported.read:
            reads[request.prompt.model].add(request.reported.read)
    for model, counts in reads.items():  # one or two counts would have a large divisor by chance
        steps[model] = gcd(*counts) if len(counts) > 2 else gcd(*counts, FEW)
    return steps
