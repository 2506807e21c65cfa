"""Text that changes comes ahead of text that does not, or the same texts change places."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mode
from typing import Any

from minitransformer.providers.prompt import Block
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.causes.case import Case, Fix, Miss, Told, Traffic
from minitransformer.traffic.explain.causes.marking import with_marker_choices
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.retrieval import turn_at
from minitransformer.traffic.explain.segments import cut

_MOVABLE = ("image", "image_url", "input_image", "document", "file", "input_file")


def changing_text(case: Case) -> Miss | None:
    difference = case.difference
    if difference.kind not in ("variable", "reordered", "drawn") or not case.stranded:
        return None
    in_last_turn = all(block.role == "user" for block in case.prompt.blocks[difference.block :])
    is_taken_for_fixed = (not in_last_turn or case.has_marker_after()) and difference.blanks <= 2
    cause = "changed_prefix" if is_taken_for_fixed else "stranded_static_text"
    cause, fixes = ("reordered", _keep_order) if difference.is_reordered else (cause, fixed_first)
    was_cached = case.was_cached_past_the_difference
    # Stranded text is worth knowing of even while the prompt is too short or too rare to cache.
    told = Told.ALWAYS if was_cached and cause != "stranded_static_text" else Told.IF_COMMON
    detail = f"about {case.stranded:,} tokens that come after the difference were sent before"
    place = case.place()
    return Miss(case.number, cause, fixes, case.stranded, detail, place, told, site_of(place.path))


def site_of(path: str) -> str:
    """Misses at messages[2] and messages[4] are one fault. Those in two system blocks are two."""
    return re.sub(r"^(messages|input)\[[1-9]\d*\].*", r"\1", path)


def fixed_first(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    changed, marks = {}, {}
    for members, own in traffic.families(misses):
        found = [traffic.kin[miss.number].difference for miss in own]
        start, end = min(each.block for each in found), mode(each.last_changed for each in found)
        lead = min(each.offset for each in found if each.block == start)
        last_fixed = max(end, min(each.last_fixed for each in found))
        turn = turn_at(traffic.requests[own[0].number].prompt.blocks[start:])
        if end >= start + len(turn):  # what changes in later turns is another fault
            end = last_fixed = start + len(turn) - 1
        members = [n for n in members if len(traffic.requests[n].prompt.blocks) > end]
        blanks = [
            _blanks([traffic.requests[n].prompt.blocks[at] for n in members], lead * (at == start))
            for at in range(start, end + 1)
        ]
        for row, number in enumerate(members):
            request = traffic.requests[number]
            changed[number] = _with_values_last(request, start, [each[row] for each in blanks])
            marks[number] = [last_fixed]
    advice = (
        "Send what changes in a last message of its own, which later turns need not repeat. "
        "Where it stood, leave a label such as [1], so that the model can tell where it belongs."
    )
    yield from with_marker_choices(traffic, advice, changed, marks)


def _blanks(blocks: Sequence[Block], lead: int) -> list[list[str] | None]:
    """One block of each request, as fixed text and values in turn. None if it is all one value."""
    if all(block.content == blocks[0].content for block in blocks):
        return [[block.text] for block in blocks]
    if any(block.kind != "text" for block in blocks):
        return [None] * len(blocks)
    while lead and not blocks[0].text[lead - 1].isspace():  # do not split a word, or a time
        lead -= 1
    pieces = [cut(block.text[lead:]) for block in blocks]
    fixed = {piece for piece, _ in set.intersection(*({*Counter(each).items()} for each in pieces))}
    gaps: list[dict[int, str]] = []  # by request: its own text, by the fixed pieces before it
    for own in pieces:
        gaps.append({})
        count = 0
        for piece in own:
            if piece in fixed:
                count += 1
            else:
                gaps[-1][count] = gaps[-1].get(count, "") + piece
    places, rows = sorted({place for each in gaps for place in each}), []
    for block, own, values in zip(blocks, pieces, gaps, strict=True):
        kept, row = [piece for piece in own if piece in fixed], []
        for start, end in zip([0, *places], places, strict=False):
            row += ["".join(kept[start:end]), values.get(end, "")]
        row.append("".join(kept[places[-1] if places else 0 :]))
        rows.append([block.text[:lead] + row[0], *row[1:]])
    return list(rows)


def _with_values_last(request: Request, start: int, blanks: list[list[str] | None]) -> Request:
    changes, moved, text_type = dict[str, Any](), [], request.format.text_type
    count = 0
    for block, row in zip(request.prompt.blocks[start:], blanks, strict=False):
        if row is None and block.kind in _MOVABLE:
            count += 1
            changes[block.path] = {"type": text_type, "text": f"[{count}]"}
            moved += [f"[{count}]\n", edits.unmarked(edits.get(request.body, block.path))]
        elif row and len(row) > 1:
            for at in range(1, len(row), 2):
                count += 1
                moved.append(f"[{count}] {row[at].strip()}\n")
                row[at] = f"[{count}]\n"
            changes[block.path] = "".join(row)
    if not moved:
        return request
    markers, automatic = edits.markers_of(request), request.prompt.automatic
    request = edits.with_values(request, changes)
    parts = [{"type": text_type, "text": each} if isinstance(each, str) else each for each in moved]
    content = "".join(moved).strip() if all(isinstance(each, str) for each in moved) else parts
    turns, last = edits.turns_of(request), len(request.prompt.blocks) - 1
    # If the caller has begun the reply, that stays last.
    end = len(turns) - (turns[-1].get("role") == "assistant") if turns else 0
    turns = [*turns[:end], {"role": "user", "content": content}, *turns[end:]]
    request = edits.with_values(request, {request.format.turns: turns})
    if not automatic or request.prompt.rules.regime == "automatic" or end < len(turns) - 1:
        return request
    # The marker at the end would now come after the values, and its entry would never be found.
    return edits.marked(
        edits.with_markers(request, markers, automatic), [last], and_none_after=True
    )


def _keep_order(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    changed, marks = {}, {}
    for members, own in traffic.families(misses):
        found = [traffic.kin[miss.number].difference for miss in own]
        run = slice(min(each.block for each in found), max(each.last_changed for each in found) + 1)
        first = traffic.requests[members[0]].prompt.blocks[run]
        pieces = [piece for block in first for piece in traffic.segments(block)]
        rank = {piece: number for number, piece in enumerate(pieces)}
        for number in members:
            request, texts = traffic.requests[number], {}
            blocks = request.prompt.blocks[run]
            is_same = Counter(p for block in blocks for p in traffic.segments(block)) == Counter(
                pieces
            )
            for block, model in zip(blocks, first, strict=False):
                if block.kind == model.kind == "text":
                    known = iter(
                        sorted(
                            (p for p in traffic.segments(block) if p in rank), key=rank.__getitem__
                        )
                    )
                    in_order = (next(known) if p in rank else p for p in traffic.segments(block))
                    texts[block.path] = (
                        model.text if is_same and len(blocks) == len(first) else "".join(in_order)
                    )
            changed[number], marks[number] = edits.with_values(request, texts), [run.stop - 1]
    yield from with_marker_choices(
        traffic, "Send these in the same order every time.", changed, marks
    )
