"""Fixes for a template: fixed text comes after text that changes, or comes in another order."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from minitransformer.providers.prompt import Block
from minitransformer.providers.raw import Json
from minitransformer.store.index import shared_length
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.differences import ENDING, pieces, words
from minitransformer.traffic.explain.fixes import Fault, Fix, linked
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.losses import Loss

_MOVABLE = ("text", "image", "image_url", "input_image", "document", "file", "input_file")
LONGEST_LINE = 200  # characters
SEVERAL = 5  # requests


class Template(NamedTuple):
    """What some requests have in common, in the turn where they part."""

    start: int  # that turn's first block in which they differ
    model: Request  # the first of them, whose order is kept
    reordered: int  # blocks
    head: int  # the characters with which that block always begins, and always ends
    tail: int
    fixed: frozenset[str]  # the lines and sentences that all of them have


def mend_template(fault: Fault) -> Iterator[Fix]:
    """Two tenants may share a part of a template. So the smallest differences are tried alone."""
    yield Fix()
    sizes = [_characters_changed(fault, loss) for loss in fault.losses]
    small = 2 * sorted(sizes)[len(sizes) // 4] + 40
    close = [loss for loss, size in zip(fault.losses, sizes, strict=True) if size <= small]
    for losses in [close, fault.losses][: 1 + (len(close) < len(sizes))]:
        templates = _templates(fault, losses)
        if any(template.reordered for template in templates.values()):
            yield Fix("Send these in the same order every time.", partial(_in_order, templates))
        if not templates:
            continue
        advice = "Keep the fixed text together, and move what changes to the end of the"
        yield Fix(f"{advice} last message.", partial(_moved, templates, True))
        if any(_has_more_turns(fault.traffic.request(n), each) for n, each in templates.items()):
            yield Fix(f"{advice} message that it is in.", partial(_moved, templates, False))


def _characters_changed(fault: Fault, loss: Loss) -> float:
    difference = fault.traffic.kin[loss.number].difference
    turn = _turn(fault.traffic.request(loss.number), difference.block)
    rows = zip(turn, difference.shares, strict=False)
    return sum((1 - share) * len(block.text) for block, share in rows)


def _templates(fault: Fault, losses: list[Loss]) -> dict[int, Template]:
    """By request. Those that a loss has linked, and any with the same text, have one template."""
    kin, links = fault.traffic.kin, list[tuple[Hashable, Hashable]]()
    for loss in losses:
        at = kin[loss.number].difference.block
        links += [(loss.number, kin[n or 0].path[at]) for n in (loss.number, loss.earlier)]
    nodes, places = (
        {node for _, node in links},
        {kin[each.number].difference.block for each in losses},
    )
    there = Counter[Hashable]()  # how many requests have each prefix before those places
    for number in fault.peers:
        path = kin[number].path
        links += [(number, path[at]) for at in places if at < len(path) and path[at] in nodes]
        there.update(path[at - 1] if at else None for at in places if at < len(path))
    family, members, own = linked(links), defaultdict(list), defaultdict(list)
    for number in filter(family.__contains__, fault.peers):
        members[family[number]].append(number)
    for loss in losses:
        own[family[loss.number]].append(kin[loss.number].difference)

    alike = {name for name in members if any(each.is_small for each in own[name])}
    templates, in_alike = dict[int, Template](), sum(len(members[name]) for name in alike)
    for name, numbers in members.items():
        start = min(difference.block for difference in own[name])
        others = there[kin[numbers[0]].path[start - 1] if start else None]
        # A few requests may draw the same passages by chance, which no program could count on.
        is_usual = 2 * (in_alike if name in alike else len(numbers)) >= len(fault.peers)
        if is_usual or (len(numbers) >= SEVERAL and (name in alike or 2 * len(numbers) >= others)):
            reordered = max(
                each.reordered and each.block + each.reordered - start for each in own[name]
            )
            requests = [fault.traffic.request(number) for number in numbers]
            templates |= dict.fromkeys(numbers, _template(requests, start, reordered))
    return templates


def _template(requests: Sequence[Request], start: int, reordered: int) -> Template:
    turns = {tuple(_turn(request, start)) for request in requests}
    texts = [turn[0].text if turn[0].kind == "text" else "" for turn in turns]
    # Both stop at the end of a line or a sentence, or in a very long one at a space.
    head = _common_start(texts)
    ends = [found.end() for found in ENDING.finditer(head, max(len(head) - LONGEST_LINE, 0))]
    length = max(ends, default=head.rfind(" ") + 1 if len(head) > LONGEST_LINE else 0)
    tail = _common_start([text[length:][::-1] for text in texts])[::-1]
    end = ENDING.search(tail, 0, LONGEST_LINE) or (
        len(tail) > LONGEST_LINE and re.search(" ", tail)
    )
    template = Template(
        start, requests[0], reordered, length, len(tail) - end.end() if end else 0, frozenset()
    )
    counts = (Counter(p.strip() for block in _cut(turn, template) for p in block) for turn in turns)
    common = set.intersection(*({*each.items()} for each in counts))
    return template._replace(fixed=frozenset(piece for piece, _ in common))


def _common_start(texts: list[str]) -> str:
    first = min(texts)
    return first[: shared_length(first, max(texts))]


def _turn(request: Request, start: int) -> list[Block]:
    """The blocks from there on, for as long as they are one speaker's."""
    first = (blocks := request.prompt.blocks)[start]
    rest = (blocks[at] for at in range(start, len(blocks)))
    return list(takewhile(lambda b: (b.section, b.role) == (first.section, first.role), rest))


def _has_more_turns(request: Request, template: Template) -> bool:
    return template.start + len(_turn(request, template.start)) < len(request.prompt.blocks)


def _cut(turn: Sequence[Block], template: Template) -> list[Sequence[str]]:
    """Each block's pieces. One that is not text is a single piece."""
    cut: list[Sequence[str]] = [pieces(b.text) if b.kind == "text" else [b.text] for b in turn[1:]]
    text, head, end = turn[0].text, template.head, len(turn[0].text) - template.tail
    first = [text[:head], *pieces(text[head:end]), text[end:]] if turn[0].kind == "text" else [text]
    return [list(filter(None, first)), *cut]


def _in_order(templates: dict[int, Template], number: int, request: Request) -> Request:
    if (template := templates.get(number)) is None:
        return request
    run, model = slice(template.start, template.start + template.reordered), template.model
    ours, theirs = request.prompt.blocks[run], model.prompt.blocks[run]
    if [b.kind for b in ours] != [b.kind for b in theirs] or words(ours) != words(theirs):
        return request
    values = {}
    for block, other in zip(ours, theirs, strict=True):
        old, new = edits.get(request.body, block.path), edits.get(model.body, other.path)
        if isinstance(old, dict):  # its marker stays where it is
            new = edits.unmarked(new) | {name: old[name] for name in edits.MARKERS if name in old}
        values[block.path] = new
    return edits.with_values(request, values)


def _moved(
    templates: dict[int, Template], is_to_the_end: bool, number: int, request: Request
) -> Request:
    if (template := templates.get(number)) is None:
        return request
    original = request
    if not is_to_the_end and request.prompt.rules.has_markers:
        request = edits.with_only_turns(request)
    turn, fixed = _turn(request, template.start), template.fixed
    model = _cut(_turn(template.model, template.start), template)
    kept = [
        text for block in model if (text := "".join(p for p in block if p.strip() in fixed)).strip()
    ]
    body, moved, texts = request.body, list[Any](), list[str]()
    for block, own in zip(turn, _cut(turn, template), strict=True):
        has_fixed = any(piece.strip() and piece.strip() in fixed for piece in own)
        text = kept.pop(0) if has_fixed and kept else ""
        if (
            block.role not in ("system", "user")
            or block.kind not in _MOVABLE
            or (has_fixed and not text)
        ):
            continue
        if block.kind == "text":
            texts.append("".join(piece for piece in own if piece.strip() not in fixed).strip())
            body = edits.put(body, block.path, text) if text != block.text else body
        elif not has_fixed:
            moved.append(edits.unmarked(edits.get(body, block.path)))
            body = edits.put(body, block.path, {"type": "text", "text": ""})
    if body is request.body:
        return original
    moved += filter(None, ["\n".join(filter(None, texts))])
    if moved:
        body = _with_more(request, body, None if is_to_the_end else turn[-1].path, moved)
    return edits.edited(request, _without_empty_text(body, request.format.turns))


def _with_more(request: Request, body: Json, after: str | None, more: list[Any]) -> Json:
    """With these texts and parts at the end of the message that has that path, or of the last."""
    field = request.format.turns
    if after is None:
        turns = body.get(field) or []
        turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
        end = len(turns) - bool(turns and turns[-1].get("role") == "assistant")  # a begun reply
        if not end or turns[end - 1].get("role") != "user":
            turns, end = [*turns[:end], {"role": "user", "content": ""}, *turns[end:]], end + 1
        body, after = body | {field: turns}, f"{field}[{end - 1}].content"
    path = re.sub(r"(system|content)\[\d+\](\.text)?$", r"\1", after)
    old = edits.get(body, path)
    items = [old, *more] if isinstance(old, str) else [*old, *more]
    if all(isinstance(item, str) for item in items) and not request.prompt.rules.has_markers:
        return edits.put(body, path, "\n\n".join(filter(None, items)))
    kind = request.format.text_type
    return edits.put(
        body, path, [{"type": kind, "text": x} if isinstance(x, str) else x for x in items]
    )


def _without_empty_text(body: Json, field: str) -> Json:
    def filled(content: Any) -> Any:
        is_list = isinstance(content, list) and any(part.get("text") == "" for part in content)
        return [part for part in content if part.get("text") != ""] if is_list else content

    for name in ("system", "instructions"):
        body = edits.put(body, name, filled(body.get(name)) or None)
    turns = []
    for turn in body[field] if isinstance(body.get(field), list) else ():
        is_spoken = (
            turn.get("role") in ("system", "developer", "user") and "output_config" not in turn
        )
        content = filled(turn.get("content"))
        if content or not is_spoken:
            turns.append(turn if content is turn.get("content") else turn | {"content": content})
    return body | {field: turns} if turns else body
