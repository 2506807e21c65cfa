"""Working out a template from the requests that were made from it: which of its text is fixed."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

from minitransformer.providers.prompt import Block
from minitransformer.store.index import shared_length
from minitransformer.traffic.explain.differences import ENDING, Difference, pieces
from minitransformer.traffic.explain.fixes import Fault, linked
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.losses import Loss

LONGEST_LINE = 200  # characters
SHORTEST_FIXED = 40  # characters. A label or a tag belongs with the value beside it
SEVERAL = 5  # requests
_OPENING_TAGS, _CLOSING_TAGS = re.compile(r"(<\w[^<>]*>\s*)+\Z"), re.compile(r"\s*(</\w+>\s*)*")


class Template(NamedTuple):
    """What some requests have in common, in the turn where they part."""

    example: Request  # the first of them, whose order is kept
    start: int  # that turn's first block in which they differ
    reordered: int  # how many blocks from there on may only be in another order
    head: int  # the characters with which that block always begins
    tail: int  # and always ends
    fixed: frozenset[str]  # the pieces that all of them have
    counts: Counter[str]  # how many have each piece

    def cut(self, turn: Sequence[Block]) -> list[Sequence[str]]:
        """Each block's lines and sentences. One that is not text is a single piece."""
        cut: list[Sequence[str]] = [[block.text] for block in turn]
        for at, block in enumerate(turn):
            if block.kind == "text":
                text, (head, tail) = block.text, (0, 0) if at else (self.head, self.tail)
                end = len(text) - tail
                cut[at] = list(filter(None, [text[:head], *pieces(text[head:end]), text[end:]]))
        return cut

    def runs(self, block: Sequence[str]) -> list[tuple[bool, list[str]]]:
        """A block's pieces, in runs that are fixed or not."""
        grouped = groupby(block, key=lambda piece: piece.strip() in self.fixed)
        return [(is_fixed, list(run)) for is_fixed, run in grouped]


def templates_of(fault: Fault, losses: list[Loss]) -> dict[int, Template]:
    """By request."""
    families, templates = _families(fault, losses), dict[int, Template]()
    alike = sum(len(numbers) for numbers, found in families if any(d.is_small for d in found))
    kin = fault.traffic.kin
    places = {min(each.block for each in found) for _, found in families}
    paths = (kin[number].path for number in fault.peers)
    through = Counter(path[at - 1] for path in paths for at in places if 0 < at <= len(path))
    for numbers, found in families:
        start, is_alike = min(each.block for each in found), any(each.is_small for each in found)
        neighbours = through[kin[numbers[0]].path[start - 1]] if start else len(fault.peers)
        # A few requests may draw the same passages by chance, which no program could count on.
        is_usual = 2 * (alike if is_alike else len(numbers)) >= len(fault.peers)
        is_many = len(numbers) >= SEVERAL and (is_alike or 2 * len(numbers) >= neighbours)
        if is_usual or is_many:
            ends = [each.block + each.reordered for each in found if each.reordered]
            requests = [fault.traffic.request(number) for number in numbers]
            template = _template(requests, start, max(ends, default=start) - start)
            templates |= dict.fromkeys(numbers, template)
    return templates


def turn_at(request: Request, start: int) -> list[Block]:
    """The blocks from there on, for as long as they are one speaker's."""
    first = (blocks := request.prompt.blocks)[start]
    rest = (blocks[at] for at in range(start, len(blocks)))
    return list(takewhile(lambda b: (b.section, b.role) == (first.section, first.role), rest))


def _families(fault: Fault, losses: list[Loss]) -> list[tuple[list[int], list[Difference]]]:
    """Requests that a loss links are from one template, as are any with the same text there."""
    kin, links, places = fault.traffic.kin, list[tuple[Hashable, Hashable]](), set[int]()
    for loss in losses:
        places.add(at := kin[loss.number].difference.block)
        links += [(loss.number, kin[n or 0].path[at]) for n in (loss.number, loss.earlier)]
    nodes = {node for _, node in links}
    for number in fault.peers:
        path = kin[number].path
        links += [(number, path[at]) for at in places if at < len(path) and path[at] in nodes]
    family, members, found = linked(links), defaultdict(list), defaultdict(list)
    for number in filter(family.__contains__, fault.peers):
        members[family[number]].append(number)
    for loss in losses:
        found[family[loss.number]].append(kin[loss.number].difference)
    return [(members[name], found[name]) for name in members]


def _template(requests: Sequence[Request], start: int, reordered: int) -> Template:
    turns = {tuple(turn_at(request, start)) for request in requests}
    texts = [turn[0].text if turn[0].kind == "text" else "" for turn in turns]
    head = _whole_lines_of_head(_common_start(texts))
    tail = _whole_lines_of_tail(_common_start([text[head:][::-1] for text in texts])[::-1])
    template = Template(requests[0], start, reordered, head, tail, frozenset(), Counter())

    each_has = [Counter(p.strip() for block in template.cut(turn) for p in block) for turn in turns]
    in_all = set.intersection(*({*each.items()} for each in each_has))
    template = template._replace(fixed=frozenset(piece for piece, _ in in_all))
    example = template.cut(turn_at(requests[0], start))
    runs = [run for block in example for is_fixed, run in template.runs(block) if is_fixed]
    short = [run for run in runs[bool(head) :] if len("".join(run)) < SHORTEST_FIXED]
    fixed = template.fixed.difference(piece.strip() for run in short for piece in run)
    return template._replace(fixed=fixed, counts=Counter(p for each in each_has for p in each))


def _common_start(texts: list[str]) -> str:
    first = min(texts)
    return first[: shared_length(first, max(texts))]


def _whole_lines_of_head(head: str) -> int:
    """Its length up to the end of a line or a sentence, or in a very long one to a space."""
    ends = [found.end() for found in ENDING.finditer(head, max(len(head) - LONGEST_LINE, 0))]
    length = max(ends, default=head.rfind(" ") + 1 if len(head) > LONGEST_LINE else 0)
    tags = _OPENING_TAGS.search(head, max(length - LONGEST_LINE, 0), length)
    return tags.start() if tags else length


def _whole_lines_of_tail(tail: str) -> int:
    end = ENDING.search(tail, 0, LONGEST_LINE)
    if not end and len(tail) > LONGEST_LINE:
        end = re.search(" ", tail)
    tags = _CLOSING_TAGS.match(tail, end.end()) if end else None
    return len(tail) - tags.end() if tags else 0
