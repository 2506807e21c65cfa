"""Why each request read less than it had in common with an earlier one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from minitransformer.providers.prompt import Prompt
from minitransformer.traffic.explain.billing import Replayer, Step
from minitransformer.traffic.explain.differences import Difference, Place, compare, place_of
from minitransformer.traffic.explain.history import History, Node
from minitransformer.traffic.explain.segments import Segmenter
from minitransformer.traffic.units import show_seconds

FEW = 64  # tokens: a smaller loss is not worth a finding


@dataclass(frozen=True)
class Kin:
    """A request's place among the others."""

    path: list[Node]
    earlier: int | None  # the most similar request before it
    difference: Difference


@dataclass(frozen=True)
class Miss:
    number: int
    cause: str
    tokens: int  # that could have been read
    place: Place | None = None
    detail: str = ""
    block: int = 0  # where a marker would help
    is_certain: bool = True  # if not, it is a finding only where it is common or its fix pays


def find_kin(replayer: Replayer, segments: Segmenter) -> list[Kin]:
    history, requests, found = History(segments), replayer.requests, []
    for request in requests:
        blocks = request.prompt.blocks
        likeness = history.add(f"{request.prompt.rules.provider} {request.owner}", blocks)
        differences = {
            other: compare(requests[other].prompt.blocks, blocks, likeness.shared, segments)
            for other in likeness.candidates
        }
        best = max(
            differences,
            key=lambda other: differences[other].offset + differences[other].fixed_after,
            default=None,
        )
        difference = Difference("none", 0) if best is None else differences[best]
        found.append(Kin(likeness.path, best, difference))
    return found


def misses_of(step: Step, replayer: Replayer, kin: list[Kin]) -> Iterator[Miss]:
    request, own = replayer.requests[step.number], kin[step.number]
    prompt, reported = request.prompt, request.reported
    reached = max(step.usage.read, reported.read if reported else 0)
    if too_short := _marked_below_minimum(step, replayer, own):
        yield too_short
    elif reported and reported.read < 0.8 * step.usage.read - FEW:
        detail = f"the rules give about {step.usage.read:,} tokens read, not {reported.read:,}"
        yield Miss(step.number, "unexplained", step.usage.read - reported.read, detail=detail)
    if entry_missed := _entry_not_read(step, prompt, reached):
        yield entry_missed
        reached += entry_missed.tokens
    if own.earlier is None:
        return

    shared = _tokens_before(step, prompt, own.difference)
    earlier_cached = replayer.cached_tokens(own.earlier)
    stranded = round(own.difference.fixed_after / replayer.bytes_per_token[step.number])
    if stranded >= FEW and not _both_stay_in_use(step.number, kin):
        yield _changed(step, replayer, own, stranded, earlier_cached > shared + FEW)
        if prompt.automatic or any(block.marker for block in prompt.blocks):
            return  # its fix also puts the marker right
    lost = prompt.rules.cacheable(shared) - reached
    if lost >= FEW:
        other = _other_cache(replayer.requests[own.earlier].prompt, prompt, step.number, lost)
        if other and earlier_cached > reached + FEW:
            yield other
        elif prompt.rules.regime != "automatic" and not too_short:
            yield _never_written(step, replayer, own, lost)
    elif not too_short and not reached and _is_nearly_long_enough(prompt, own.difference, shared):
        miss = _below_minimum(step, prompt, own.difference.block - 1, shared)
        yield replace(miss, is_certain=False)


def _is_nearly_long_enough(prompt: Prompt, difference: Difference, shared: int) -> bool:
    """A conversation that is growing will get there by itself."""
    is_growing = difference.kind == "none" and difference.block < len(prompt.blocks)
    return not is_growing and prompt.rules.minimum / 2 <= shared < prompt.rules.minimum


def _tokens_before(step: Step, prompt: Prompt, difference: Difference) -> int:
    ends, at = step.layout.block_ends, difference.block
    start = ends[at - 1] if at else 0
    if difference.offset == 0:
        return start
    return start + (ends[at] - start) * difference.offset // len(prompt.blocks[at].text)


def _marked_below_minimum(step: Step, replayer: Replayer, own: Kin) -> Miss | None:
    request = replayer.requests[step.number]
    marked = [at for at, block in enumerate(request.prompt.blocks) if block.marker]
    if not marked:
        return None
    tokens, minimum = step.layout.block_ends[marked[-1]], request.prompt.rules.minimum
    if request.reported:  # it knows better than our count of the marked part
        is_short = request.reported.plain == request.reported.prompt and tokens < 1.25 * minimum
    else:
        is_short = tokens < minimum
    # A conversation that is short at first, and then grows past the minimum, has nothing to mend.
    later = own.path[-1].latest
    if not is_short or (later > step.number and replayer.cached_tokens(later)):
        return None
    return _below_minimum(step, request.prompt, marked[-1], tokens)


def _below_minimum(step: Step, prompt: Prompt, block: int, tokens: int) -> Miss:
    detail = f"the prefix has about {tokens:,} tokens; the minimum is {prompt.rules.minimum:,}"
    block = max(block, 0)
    return Miss(
        step.number, "below_minimum", tokens, Place(prompt.blocks[block].path), detail, block
    )


def _entry_not_read(step: Step, prompt: Prompt, reached: int) -> Miss | None:
    """The longest entry that was written for this very prefix, and why it was of no use."""
    positions = step.positions
    for at in reversed(range(len(positions.names))):
        if (lost := positions.tokens[at] - reached) < FEW:
            break
        if (entry := step.ledger.entries.get(positions.names[at])) is None:
            continue
        age = step.now - entry.last_used
        if entry.has_expired(step.now):
            detail = (
                f"a {show_seconds(entry.lifetime)} entry went unused for {age / 60:,.1f} minutes"
            )
            return Miss(step.number, "expired", lost, detail=detail)
        if entry.ready_at > step.now:
            detail = f"sent {age:.2f} s after a request whose response had not begun"
            return Miss(step.number, "parallel", lost, detail=detail)
        if at not in positions.looks:
            place, following = (
                Place(prompt.blocks[at].path),
                [n for n in positions.writes if n > at],
            )
            if following and prompt.rules.regime == "anthropic":
                detail = f"the entry is {following[0] - at} blocks before the next marker"
                return Miss(step.number, "lookback", lost, place, detail, at)
            cause = "lookback" if following and prompt.blocks[at].ends_message else "no_marker"
            return Miss(step.number, cause, lost, place, "no marker looks for its entry", at)
    return None


def _both_stay_in_use(number: int, kin: list[Kin]) -> bool:
    """Two prompts that are each sent again are two prefixes by design, such as two agents'."""
    own = kin[number]
    if own.earlier is None or own.difference.kind == "reordered":
        return False
    at = own.difference.block
    return min(own.path[at].latest, kin[own.earlier].path[at].latest) > number


def _place(replayer: Replayer, number: int, own: Kin) -> Place:
    assert own.earlier is not None
    old, new = (
        replayer.requests[n].prompt.blocks[own.difference.block] for n in (own.earlier, number)
    )
    return place_of(old, new, own.difference.kind)


def _changed(step: Step, replayer: Replayer, own: Kin, tokens: int, was_cached: bool) -> Miss:
    """A difference with fixed text after it."""
    prompt, difference = replayer.requests[step.number].prompt, own.difference
    rest = prompt.blocks[difference.block :]
    in_last_turn = all(block.role == "user" for block in rest)
    is_marked = prompt.automatic is None and any(block.marker for block in rest)
    if difference.kind == "reordered":
        cause = "reordered"
    elif difference.kind == "variable" and (
        difference.blanks > 2 or (in_last_turn and not is_marked)
    ):
        cause = "stranded_static_text"
    else:
        cause = "changed_prefix"
    detail = f"about {tokens:,} tokens that both requests have come after the difference"
    certain = was_cached and cause != "stranded_static_text"
    place = _place(replayer, step.number, own)
    return Miss(step.number, cause, tokens, place, detail, difference.last_fixed, certain)


def _other_cache(earlier: Prompt, later: Prompt, number: int, lost: int) -> Miss | None:
    """The same text, in a cache of its own."""
    if earlier.model != later.model:
        return Miss(number, "model_changed", lost, Place("model", None, earlier.model, later.model))
    settings = [
        prompt.settings | {"prompt_cache_key": prompt.cache_key} for prompt in (earlier, later)
    ]
    for name, value in settings[1].items():
        if value != settings[0][name]:
            place, detail = Place(name, None, settings[0][name], value), "a setting differs"
            return Miss(
                number, "changed_prefix", lost, place, detail, is_certain=name != "prompt_cache_key"
            )
    return None


def _never_written(step: Step, replayer: Replayer, own: Kin, lost: int) -> Miss:
    """The prefix is shared and long enough, but no marker ended within it."""
    prompt, difference = replayer.requests[step.number].prompt, own.difference
    block = difference.block - 1
    is_marked = prompt.automatic is None and any(
        b.marker for b in prompt.blocks[difference.block :]
    )
    if difference.kind != "none" and is_marked:
        detail = "the marker comes after text that changes, so its entry is never found again"
        place = _place(replayer, step.number, own)
        return Miss(step.number, "changed_prefix", lost, place, detail, block, is_certain=False)
    if block < 0 or difference.offset >= FEW * replayer.bytes_per_token[step.number]:
        place = _place(replayer, step.number, own)
    else:
        place = Place(prompt.blocks[block].path)
    detail = f"about {lost:,} tokens were sent before, but no marker ends them"
    return Miss(step.number, "no_marker", lost, place, detail, block, is_certain=False)
