"""A log of real requests as a trace, so that a store can be sized from one's own traffic."""

from collections import defaultdict
from itertools import count, islice

from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.doubts import NO_READ_COUNT
from minitransformer.traffic.explain.log import Call, Log, Request
from minitransformer.traffic.explain.prefixes import Node, longest_match, path_of
from minitransformer.traffic.explain.sizes import Sizes, tokens_at
from minitransformer.traffic.trace import Arrival, Trace
from minitransformer.traffic.units import counted

TOKENS_PER_ID = 16  # vLLM's block


def trace_of(log: Log) -> Trace:
    """Each request has the ids of the longest prefix that came before it, and then new ones."""
    requests, left_out = [], [f"{log.unit} {number}: {why}" for number, why in log.broken]
    for call in log.requests:
        if isinstance(call, Request) and not _why_left_out(call):
            requests.append(call)
        else:
            left_out.append(f"{log.unit} {call.line}: {_why_left_out(call)}")
    if not requests:
        raise ValueError(f"no request can be replayed; {left_out[0]}")

    roots, paths, prefixes = defaultdict[str, Node](Node), [], []
    for number, request in enumerate(requests):
        root = roots[request.prompt.cache_name(request.envelope.owner)]
        match = longest_match(root, request.prompt.blocks)
        prefixes.append((match, match.node.latest))
        paths.append(path_of(root, request.prompt.blocks))
        for node in paths[-1]:
            node.latest = number

    arrivals, unused = list[Arrival](), count()
    layouts = Sizes(requests, paths).layouts
    for request, layout, (match, earlier) in zip(requests, layouts, prefixes, strict=True):
        shared = tokens_at(request.prompt, layout, match.blocks, match.offset)
        shared = max(shared, (request.reported or Usage()).read) // TOKENS_PER_ID
        ids = list(arrivals[earlier].ids[:shared]) if earlier >= 0 else []
        ids += islice(unused, -(-layout.total // TOKENS_PER_ID) - len(ids))
        arrivals.append(Arrival(1000 * (request.time - requests[0].time), layout.total, ids))

    notes = [
        f"Left out: {counted(len(left_out), 'request')}, first at {why}" for why in left_out[:1]
    ]
    if estimated := sum(request.reported is None for request in requests):
        notes.append(f"Tokens are estimates for {counted(estimated, 'request')} with no usage")
    return Trace(arrivals, TOKENS_PER_ID, has_times=log.untimed < len(log.requests), notes=notes)


def _why_left_out(call: Call) -> str:
    if isinstance(call, Request) and any(block.kind == "hidden" for block in call.prompt.blocks):
        return "a part of its prompt is not in the log"
    return "" if call.why_undiagnosed == NO_READ_COUNT else call.why_undiagnosed
