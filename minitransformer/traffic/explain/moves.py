"""Fixes that move text: fixed text ahead of what changes, or into the same order each time."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from minitransformer.providers.raw import Json
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.differences import words
from minitransformer.traffic.explain.fixes import Fault, Fix
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.losses import Loss
from minitransformer.traffic.explain.templates import Template, templates_of, turn_at

_MOVABLE = ("text", "image", "image_url", "input_image", "document", "file", "input_file")
_FIXED_FIRST = "Put the text that is always sent first, in one order, and move what changes"
Templates = dict[int, Template]  # by request


def mend_template(fault: Fault) -> Iterator[Fix]:
    yield Fix()
    yield from _as_messages(fault)
    # Two tenants may share a part of a template, so the smallest differences are also tried alone.
    sizes = [_characters_changed(fault, loss) for loss in fault.losses]
    small = 2 * sorted(sizes)[len(sizes) // 4] + 40
    close = [loss for loss, size in zip(fault.losses, sizes, strict=True) if size <= small]
    for losses in [close] if len(close) == len(sizes) else [close, fault.losses]:
        if not (templates := templates_of(fault, losses)):
            continue
        if any(template.reordered for template in templates.values()):
            yield Fix("Send these in the same order every time.", partial(_in_order, templates))
        yield Fix(
            f"{_FIXED_FIRST} to the end of the last message.", partial(_moved, templates, True)
        )
        if any(_has_more_turns(fault.traffic.request(n), each) for n, each in templates.items()):
            yield Fix(f"{_FIXED_FIRST} to just after it.", partial(_moved, templates, False))


def _characters_changed(fault: Fault, loss: Loss) -> float:
    difference = fault.traffic.kin[loss.number].difference
    turn = turn_at(fault.traffic.request(loss.number), difference.block)
    rows = zip(turn, difference.shares, strict=False)
    return sum((1 - share) * len(block.text) for block, share in rows)


def _has_more_turns(request: Request, template: Template) -> bool:
    return template.start + len(turn_at(request, template.start)) < len(request.prompt.blocks)


def _as_messages(fault: Fault) -> Iterator[Fix]:
    """For a whole conversation that is sent as one growing text."""
    cuts: dict[int | None, list[int]] = {}  # where each request's text had ended before
    for number in fault.peers:
        kin, blocks = fault.traffic.kin[number], fault.traffic.request(number).prompt.blocks
        at, offset = kin.difference.block, kin.difference.offset
        if offset and at == len(blocks) - 1 and blocks[at].content[:2] == ("user", "text"):
            earlier = fault.traffic.request(kin.earlier or 0).prompt.blocks[at]
            if offset == len(earlier.text):
                cuts[number] = [*cuts.get(kin.earlier, []), offset]

    def changed(number: int, request: Request) -> Request:
        text, turns = request.prompt.blocks[-1].text, edits.turns_of(request)
        if number not in cuts or not isinstance(turns[-1].get("content"), str):
            return request
        ends = pairwise([0, *cuts[number], len(text)])
        messages = [{"role": "user", "content": text[start:end]} for start, end in ends]
        return edits.edited(request, request.body | {request.format.turns: turns[:-1] + messages})

    if cuts:
        yield Fix("Send each turn as a message of its own, and not as one growing text.", changed)


def _in_order(templates: Templates, number: int, request: Request) -> Request:
    if (template := templates.get(number)) is None:
        return request
    run, example = slice(template.start, template.start + template.reordered), template.example
    ours, theirs = request.prompt.blocks[run], example.prompt.blocks[run]
    if [b.kind for b in ours] != [b.kind for b in theirs] or words(ours) != words(theirs):
        return request
    values = {}
    for block, other in zip(ours, theirs, strict=True):
        old, new = edits.get(request.body, block.path), edits.get(example.body, other.path)
        if isinstance(old, dict):  # its marker stays where it is
            new = edits.unmarked(new) | {name: old[name] for name in edits.MARKERS if name in old}
        values[block.path] = new
    return edits.with_values(request, values)


def _moved(templates: Templates, to_the_end: bool, number: int, original: Request) -> Request:
    if (template := templates.get(number)) is None:
        return original
    needs_parts = not to_the_end and original.prompt.rules.has_markers
    request = edits.with_only_turns(original) if needs_parts else original
    turn = turn_at(request, template.start)
    runs = [template.runs(block) for block in template.cut(turn)]
    with_fixed = [at for at, own in enumerate(runs) if _fixed_text(own)]
    example = template.cut(turn_at(template.example, template.start))
    kept = list(filter(None, (_fixed_text(template.runs(block)) for block in example)))
    if len(kept) != len(with_fixed) or turn[0].role not in ("system", "user"):
        return original
    count = len(turn) if to_the_end else max(with_fixed, default=-1) + 1  # later blocks can stay

    body, parts, changing = request.body, list[Any](), list[list[str]]()
    for at, block in enumerate(turn[:count]):
        path = block.path.removesuffix(".text")
        stays_whole = block.kind != "text" or (not to_the_end and path != block.path)
        if at not in with_fixed and block.kind in _MOVABLE and stays_whole:
            part = edits.get(body, path)
            parts.append(edits.unmarked(part) if to_the_end else part)
            body = edits.put(body, path, {"type": "text", "text": ""})
        elif block.kind == "text":
            changing += [run for is_fixed, run in runs[at] if not is_fixed]
            text = kept[with_fixed.index(at)] if at in with_fixed else ""
            body = body if text == block.text else edits.put(body, block.path, text)
    if body is request.body:
        return original
    if not to_the_end:  # what many requests have, such as a tenant's text, goes before the rest
        changing.sort(key=lambda run: -template.counts.get(max(run, key=len).strip(), 0))
    if text := "\n".join("".join(run).strip() for run in changing).strip():
        parts.append(text)
    if parts and to_the_end:
        body, after = _with_a_last_user_turn(body, request.format.turns)
        body = _with_more(request, body, after, parts)
    elif parts:
        body = _with_more(request, body, turn[count - 1].path, parts)
    return edits.edited(request, _without_empty_text(body, request.format.turns))


def _fixed_text(runs: list[tuple[bool, list[str]]]) -> str:
    text = "".join(piece for is_fixed, run in runs if is_fixed for piece in run)
    return text if text.strip() else ""


def _with_a_last_user_turn(body: Json, field: str) -> tuple[Json, str]:
    """And the path of its content. If the caller has begun the reply, that stays after it."""
    turns = edits.as_turns(body.get(field))
    end = len(turns) - bool(turns and turns[-1].get("role") == "assistant")
    if not end or turns[end - 1].get("role") != "user":
        turns, end = [*turns[:end], {"role": "user", "content": ""}, *turns[end:]], end + 1
    return body | {field: turns}, f"{field}[{end - 1}].content"


def _with_more(request: Request, body: Json, after: str, more: list[Any]) -> Json:
    """With these texts and parts after the part at that path, or at the end of that content."""
    part = re.fullmatch(r"(.*(?:system|content))\[(\d+)\](\.text)?", after)
    path = part[1] if part else after
    old = edits.get(body, path)
    items = [old] if isinstance(old, str) else old
    at = int(part[2]) + 1 if part else len(items)
    items = [*items[:at], *more, *items[at:]]
    if all(isinstance(item, str) for item in items) and not request.prompt.rules.has_markers:
        return edits.put(body, path, "\n\n".join(filter(None, items)))
    kind = request.format.text_type
    parts = [{"type": kind, "text": item} if isinstance(item, str) else item for item in items]
    return edits.put(body, path, parts)


def _without_empty_text(body: Json, field: str) -> Json:
    def filled(content: Any) -> Any:
        has_empty = isinstance(content, list) and any(part.get("text") == "" for part in content)
        return [part for part in content if part.get("text") != ""] if has_empty else content

    for name in filter(body.__contains__, ("system", "instructions")):
        body = edits.put(body, name, filled(body[name]) or None)
    turns = []
    for turn in body[field] if isinstance(body.get(field), list) else ():
        content, is_only_text = (
            filled(turn.get("content")),
            turn.keys() <= {"role", "content", "type"},
        )
        if content or not is_only_text:
            turns.append(turn if content is turn.get("content") else turn | {"content": content})
    return body | {field: turns} if turns else body
