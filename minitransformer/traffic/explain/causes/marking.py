"""The ways to end fixed text with a marker, which several fixes choose among."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from minitransformer.providers import anthropic, openai
from minitransformer.providers.models import HOUR, MINUTES_5
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.causes.case import Fix, Traffic
from minitransformer.traffic.explain.log import Request


def with_marker_choices(
    traffic: Traffic,
    advice: str,
    changed: Mapping[int, Request],
    marks: Mapping[int, Sequence[int]],
) -> Iterator[Fix]:
    """Markers are added to those blocks, or moved there from later ones; or last for an hour."""
    requests = {n: changed.get(n) or traffic.requests[n] for n in {*changed, *marks}}
    added = {n: edits.marked(each, marks.get(n, ())) for n, each in requests.items()}
    regime = next(iter(requests.values())).prompt.rules.regime if requests else "automatic"
    if any(edits.markers_of(added[n]) != edits.markers_of(traffic.requests[n]) for n in added):
        name = anthropic.MARKER if regime == "anthropic" else openai.MARKER
        advice = f"{advice} End the fixed text with a {name}.".strip()
    fixes = [Fix(advice, added)]
    moved = {
        n: edits.marked(each, marks.get(n, ()), and_none_after=True) for n, each in added.items()
    }
    if any(moved[number] is not added[number] for number in moved):
        fixes.append(Fix(f"{advice} Mark nothing after it.", moved, must_add_reads=True))
    yield from fixes
    times = sorted(request.time for request in requests.values())
    if regime == "anthropic" and any(
        later - earlier > MINUTES_5 for earlier, later in pairwise(times)
    ):
        for fix in fixes:
            longer = {
                number: edits.with_lifetime(each, HOUR) for number, each in fix.changed.items()
            }
            yield Fix(f'{fix.advice} Use "ttl": "1h".', longer, must_add_reads=True)
