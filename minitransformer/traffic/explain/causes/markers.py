"""The markers are missing, too early, too far away, or on text that is never sent again."""

from collections import Counter
from collections.abc import Iterator, Sequence

from minitransformer.providers.estimates import BYTES_PER_TOKEN
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.causes.case import Case, Fix, Miss, Told, Traffic
from minitransformer.traffic.explain.causes.marking import with_marker_choices
from minitransformer.traffic.explain.causes.templates import fixed_first, site_of
from minitransformer.traffic.explain.changes import Place
from minitransformer.traffic.explain.replay import FEW

_FILLER = "(More fixed text goes here.) "


def below_minimum(case: Case) -> Miss | None:
    marked = [at for at, block in enumerate(case.prompt.blocks) if block.marker]
    if not marked or case.usage.plain < case.usage.prompt:
        return None
    tokens, later = case.step.layout.block_ends[marked[-1]], case.kin.path[-1].latest
    # A conversation that starts short, and grows past the minimum, has nothing to mend.
    if tokens >= case.prompt.rules.minimum or (later > case.number and case.asked_by(later)):
        return None
    return _too_short(case, marked[-1], tokens, Told.ALWAYS)


def nearly_long_enough(case: Case) -> Miss | None:
    difference, minimum = case.difference, case.prompt.rules.minimum
    is_growing = difference.kind == "none" and difference.block < len(case.prompt.blocks)
    if is_growing or case.usage.read or case.stranded or not minimum / 2 <= case.shared < minimum:
        return None
    return _too_short(case, max(difference.block - 1, 0), case.shared, Told.IF_IT_PAYS)


def _too_short(case: Case, at: int, tokens: int, told: Told) -> Miss:
    detail = f"the prefix has about {tokens:,} tokens; the minimum is {case.prompt.rules.minimum:,}"
    place = Place(case.prompt.blocks[at].path)
    return Miss(case.number, "below_minimum", _pad, tokens, detail, place, told, at=at)


def _pad(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    yield Fix("Add fixed text if it is of use: as mere padding, it would not pay.")
    marks = _both_ends(traffic, misses)
    lacking = max(traffic.requests[m.number].prompt.rules.minimum - m.tokens for m in misses) + FEW
    filler = _FILLER * (lacking * BYTES_PER_TOKEN // len(_FILLER) + 1)
    changed = {}
    for number, (at,) in marks.items():
        request = traffic.requests[number]
        if block := next((b for b in request.prompt.blocks[: at + 1] if b.kind == "text"), None):
            changed[number] = edits.with_values(request, {block.path: filler + block.text})
    advice = f"Add about {len(filler):,} characters of fixed text, to pass the minimum."
    yield from with_marker_choices(traffic, advice, changed, marks)


def out_of_reach(case: Case) -> Miss | None:
    """The entry is there, but no marker of this request looks for it."""
    positions = case.step.positions
    if not case.entry or (at := case.entry[0]) in positions.looks or not positions.has_write_fee:
        return None
    block, later = case.prompt.blocks[at], [each for each in positions.writes if each > at]
    cause, detail = "no_marker", "no marker looks for its entry"
    if later and (case.prompt.rules.regime == "anthropic" or block.ends_message):
        cause, detail = "lookback", f"its entry is {later[0] - at} blocks before the next marker"
    lost = positions.tokens[at] - case.usage.read
    return Miss(case.number, cause, _look_there, lost, detail, Place(block.path), at=at)


def _look_there(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    changed = {m.number: edits.marked(traffic.requests[m.number], [int(m.at)]) for m in misses}
    yield Fix("Add a marker on the block where that entry ends.", changed)


def never_written(case: Case) -> Miss | None:
    """The prefix is shared and long enough, but no marker ended within it."""
    difference, prompt = case.difference, case.prompt
    if case.unread < FEW or prompt.rules.regime == "automatic":
        return None
    at = difference.block - 1
    splits = at < 0 or case.shared - case.step.layout.block_ends[at] >= FEW
    has_markers = prompt.automatic or any(block.marker for block in prompt.blocks)
    if (case.stranded and (has_markers or splits)) or (
        difference.kind == "history" and has_markers
    ):
        return None  # the fix for the difference also puts the marker right
    if difference.kind not in ("none", "hidden") and case.has_marker_after():
        cause, place = "changed_prefix", case.place()
        detail = "the marker comes after text that changes, so its entry is never found again"
    else:
        cause, place = "no_marker", case.place() if splits else Place(prompt.blocks[at].path)
        detail = f"about {case.unread:,} tokens were sent before, but no marker ends them"
    fixes, site = (fixed_first, site_of(place.path)) if splits else (_mark, "")
    return Miss(case.number, cause, fixes, case.unread, detail, place, Told.IF_IT_PAYS, site, at)


def _mark(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    """A request that continues an earlier one is a conversation's next turn."""

    def is_a_turn(miss: Miss) -> bool:
        kin = traffic.kin[miss.number]
        return kin.difference.kind == "none" and kin.difference.block < len(kin.path)

    turns, changed, advice = [miss for miss in misses if is_a_turn(miss)], {}, ""
    for number in traffic.through(traffic.kin[miss.number].path[0] for miss in turns):
        request = traffic.requests[number]
        markers, rules = edits.markers_of(request), request.prompt.rules
        if rules.regime != "automatic":
            kept = dict([*markers.items()][-3:])
            lifetime = min([*markers.values(), *rules.lifetimes])
            changed[number] = edits.with_markers(request, kept, lifetime)
            how = "a top-level cache_control" if rules.regime == "anthropic" else "implicit mode"
            advice = f"Mark the end of each turn, with {how}."
    marks = _both_ends(traffic, [miss for miss in misses if not is_a_turn(miss)])
    yield from with_marker_choices(traffic, advice, changed, marks)


def _both_ends(traffic: Traffic, misses: list[Miss]) -> dict[int, list[int]]:
    """The block to mark in each request, be it the writer or the reader.

    Nobody knows in advance which prefixes will come again. So it is marked wherever a request has
    the same blocks before it, and the writes that are never read count against the fix.
    """
    usual = Counter(int(miss.at) for miss in misses)
    marks: dict[int, list[int]] = {}
    for at, _ in usual.most_common(3):
        own = [miss.number for miss in misses if miss.at == at and miss.number not in marks]
        paths = {traffic.requests[number].prompt.blocks[at].path for number in own}
        for number in _alike_up_to(traffic, own, at):
            if any(
                block.path in paths for block in traffic.requests[number].prompt.blocks[at : at + 1]
            ):
                marks.setdefault(number, [at])
    return marks


def _alike_up_to(traffic: Traffic, numbers: list[int], at: int) -> Sequence[int]:
    """Every request that has the same blocks before block `at` as one of these has."""
    if at == 0:
        return range(len(traffic.requests))
    return traffic.through(traffic.kin[number].path[at - 1] for number in numbers)


def written_in_vain(case: Case) -> Miss | None:
    positions, path = case.step.positions, case.kin.path
    if case.difference.kind in ("none", "hidden", "history"):
        return None
    if case.is_past_the_difference and not case.is_drawn:
        return None
    if case.usage.written < FEW or case.unread >= FEW or not positions.has_write_fee:
        return None
    later = [at for at in positions.writes if at >= case.difference.block]
    vain = [at for at in later if case.is_drawn or path[at].latest == case.number]
    if not vain or any(block.kind == "hidden" for block in case.prompt.blocks):
        return None
    detail = "what follows is written each time, and never read"
    site, at = case.prompt.blocks[vain[0]].section, case.difference.block
    return Miss(
        case.number,
        "changed_prefix",
        _unmark,
        case.usage.written,
        detail,
        case.place(),
        Told.IF_IT_PAYS,
        site,
        at,
    )


def _unmark(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    """From every request that parts at that place, whether or not it would have come again."""
    at, changed = int(min(miss.at for miss in misses)), {}
    for number in _alike_up_to(traffic, [miss.number for miss in misses], at):
        request = traffic.requests[number]
        markers, blocks = edits.markers_of(request), request.prompt.blocks
        kept = {n: markers[n] for n in markers if n < at or blocks[n].section != misses[0].site}
        if request.prompt.rules.regime != "automatic":
            changed[number] = edits.with_markers(request, kept, None)
    advice = "This text is new each time, as retrieved chunks are. Drop the marker after it."
    yield Fix(advice, changed if len(misses) > 1 else {})  # to come just once is no fault
