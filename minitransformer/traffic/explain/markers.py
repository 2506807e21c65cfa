"""The ways in which a program could place its markers.

A plan is tried on the parsed prompts, which is quick. Only the best goes into their JSON.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal, NamedTuple

from minitransformer.providers import anthropic, openai
from minitransformer.providers.formats import CHAT
from minitransformer.providers.prompt import Block, Prompt
from minitransformer.providers.raw import Json
from minitransformer.providers.responses import MARKABLE_OUTPUTS
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.replay import Sent

Ending = Literal["as it is", "last", "last but one", "previous reply", "none"]
_TTLS = {seconds: name for name, seconds in (anthropic.LIFETIMES | openai.LIFETIMES).items()}
_ENDINGS: dict[Ending, str] = {
    "as it is": "",
    "last": "Mark the end of each turn, with {automatic}.",
    "previous reply": "Mark {previous}, and nothing after it: the newest message changes later.",
    "last but one": "Put the last marker just before the last block, which is not sent again.",
    "none": "Drop the marker on the text that is new each time.",
}


class Plan(NamedTuple):
    fixed: str = ""  # the path at which the fixed text ends. By default, the system text's end
    marks_fixed: bool = False
    ending: Ending = "as it is"  # where the marker after the fixed text goes
    lifetime: int = 0  # 0 leaves each as it is

    def advice(self, prompt: Prompt) -> list[str]:
        if self == NO_MARKERS:
            return ["Stop caching: the writes cost more than the reads save."]
        is_claude = prompt.rules.regime == "anthropic"
        name = anthropic.MARKER if is_claude else openai.MARKER
        sentences = [
            f"End the fixed text with a {name}." if self.marks_fixed else "",
            _ENDINGS[self.ending].format(
                automatic="a top-level cache_control" if is_claude else "implicit mode",
                previous="the previous reply" if is_claude else "the previous question",
            ),
            f'Give the markers "ttl": "{_TTLS[self.lifetime]}".' if self.lifetime else "",
        ]
        return list(filter(None, sentences))


NO_MARKERS = Plan("nowhere", ending="none")


def plans(request: Request, traffic: Sequence[Sent], has_long_gaps: bool) -> Iterator[Plan]:
    """Every combination that might suit traffic like this request. The first changes nothing."""
    rules, prompts = request.prompt.rules, [sent.request.prompt for sent in traffic]
    if not rules.has_markers:
        yield Plan()
        return
    is_a_conversation = any(b.role == "assistant" for each in prompts for b in each.blocks)
    endings: list[Ending] = [*_ENDINGS] if is_a_conversation else ["as it is", "none"]
    can_last = has_long_gaps and (rules.regime == "anthropic" or request.format is not CHAT)
    lifetimes, places = [0, max(rules.lifetimes)] if can_last else [0], [("", False)]
    for path in _ends_of_fixed_text(traffic):
        is_bare = any(b.path == path and not b.marker for each in prompts for b in each.blocks)
        places.append((path, is_bare))
    for (path, is_bare), ending, lifetime in product(places, endings, lifetimes):
        if is_bare or not path or ending != "as it is":
            yield Plan(path, is_bare, ending, lifetime)
    yield NO_MARKERS


def _ends_of_fixed_text(traffic: Sequence[Sent]) -> list[str]:
    """The two paths at which most shared prefixes end, apart from conversations that go on."""
    paths_of = defaultdict[str, set[str]](set)
    for sent in traffic:
        for block in sent.request.prompt.blocks:
            paths_of[block.text].add(block.path)
    seen, tokens = set[bytes](), Counter[str]()
    for sent in traffic:
        blocks, at = sent.request.prompt.blocks, sum(map(seen.__contains__, sent.names)) - 1
        seen.update(sent.names)
        # A retrieved passage comes first only by chance, and in other requests it comes later.
        while at >= 0 and blocks[at].section == "messages" and len(paths_of[blocks[at].text]) > 1:
            at -= 1
        replies = (block.role == "assistant" for block in blocks[at + 1 :])
        if at >= 0 and (blocks[at].section != "messages" or not any(replies)):
            tokens[blocks[at].path] += sent.layout.block_ends[at]
    return [path for path, _ in tokens.most_common(2)]


def planned(sent: Sent, plan: Plan) -> Sent:
    if plan == Plan() or not sent.request.prompt.rules.has_markers:
        return sent
    prompt = sent.request.prompt
    blocks, markers, automatic = prompt.blocks, _own_markers(prompt), prompt.automatic
    shortest = min(filter(None, [*markers.values(), automatic]), default=prompt.rules.lifetimes[0])
    usual = -1 if plan == NO_MARKERS else sum(block.section != "messages" for block in blocks) - 1
    fixed = next((at for at, block in enumerate(blocks) if block.path == plan.fixed), None)
    places = [fixed] if plan.marks_fixed and fixed is not None else []
    if plan.ending != "as it is":
        markers = {at: markers[at] for at in markers if at <= (usual if fixed is None else fixed)}
        automatic = shortest if plan.ending == "last" else None
    if plan.ending in ("last but one", "previous reply"):
        last = (
            len(blocks) - 2 if plan.ending == "last but one" else _reply_before(blocks, len(blocks))
        )
        places.append(last)
        if prompt.rules.regime == "marked":  # it looks only at markers, so the last turn's is kept
            places.append(_reply_before(blocks, _markable(prompt, last)))
    return _with_markers(sent, markers, places, automatic, shortest, plan.lifetime)


def also_marked(sent: Sent, at: int) -> Sent:
    prompt = sent.request.prompt
    return _with_markers(
        sent, _own_markers(prompt), [at], prompt.automatic, prompt.rules.lifetimes[0]
    )


def _with_markers(
    sent: Sent,
    markers: dict[int, int],
    places: list[int],
    automatic: int | None,
    shortest: int,
    lifetime: int = 0,
) -> Sent:
    prompt = sent.request.prompt
    for at in (at for place in places if (at := _markable(prompt, place)) >= 0):
        # A longer lifetime may not follow a shorter, so it takes that of the next marker.
        markers[at] = next((markers[n] for n in sorted(markers) if n >= at), automatic or shortest)
    kept = sorted(markers)[-(anthropic.MOST_MARKERS - bool(automatic)) :]
    markers = {at: lifetime or markers[at] for at in kept}
    automatic = automatic and (lifetime or automatic)
    if automatic and prompt.rules.regime == "anthropic":
        markers[_markable(prompt, len(prompt.blocks) - 1)] = automatic
    blocks = [
        block if block.marker == markers.get(at) else block._replace(marker=markers.get(at))
        for at, block in enumerate(prompt.blocks)
    ]
    prompt = replace(prompt, blocks=blocks, automatic=automatic)
    return Sent(replace(sent.request, prompt=prompt), sent.layout, sent.names)


def _own_markers(prompt: Prompt) -> dict[int, int]:
    """Each block's number and lifetime, but for the one that a top-level marker put there."""
    markers = {at: block.marker for at, block in enumerate(prompt.blocks) if block.marker}
    if markers and prompt.automatic and prompt.rules.regime == "anthropic":
        del markers[max(markers)]
    return markers


def _reply_before(blocks: Sequence[Block], end: int) -> int:
    return next((at for at in reversed(range(end)) if blocks[at].role == "assistant"), -1)


def _markable(prompt: Prompt, place: int) -> int:
    """That block, or the nearest before it that can take a marker. -1 if none can."""

    def takes_one(block: Block) -> bool:
        if prompt.rules.regime == "anthropic":
            is_deferred = block.kind == "tool" and block.section != "tools"
            return anthropic.can_be_marked(block) and not is_deferred and block.kind != "hidden"
        is_a_part = block.kind in ("text", *MARKABLE_OUTPUTS) or ".content[" in block.path
        return is_a_part and block.role != "assistant"

    return next((at for at in range(place, -1, -1) if takes_one(prompt.blocks[at])), -1)


def written_into_json(request: Request) -> Request:
    """With the markers of its prompt written into its JSON."""
    wanted, rules = _own_markers(request.prompt), request.prompt.rules
    if not rules.has_markers:
        return request
    automatic, request = request.prompt.automatic, edits.edited(request, dict(request.body))
    if any(request.prompt.blocks[at].path in ("instructions", "input") for at in wanted):
        request = edits.with_only_turns(request)
    body, had, is_claude = request.body, _markers_in(request), rules.regime == "anthropic"
    name, kind = (
        (anthropic.MARKER, {"type": "ephemeral"})
        if is_claude
        else (openai.MARKER, {"mode": "explicit"})
    )

    def marker(lifetime: int | None) -> Json:
        ttl = {"ttl": _TTLS[lifetime]} if lifetime and lifetime != rules.lifetimes[0] else {}
        return {name: kind | ttl} if lifetime else {}

    for at in (at for at in {*had, *wanted} if had.get(at) != wanted.get(at)):
        block = request.prompt.blocks[at]
        path, mark = block.path.removesuffix(".text"), marker(wanted.get(at))
        if at in had and (message := re.match(r"messages\[\d+\]", path)):
            body = edits.put(body, f"{message[0]}.{name}", None)  # where LiteLLM also takes one
        path = f"{path}.output" if block.kind in MARKABLE_OUTPUTS else path
        part = edits.get(body, path)
        if isinstance(part, dict):
            part = edits.unmarked(part) | mark
        elif mark or isinstance(part, list):  # a string cannot carry one, so it becomes a list
            parts = (
                part
                if isinstance(part, list)
                else [{"type": request.format.text_type, "text": part}]
            )
            part = [
                *map(edits.unmarked, parts[:-1]),
                *(edits.unmarked(p) | mark for p in parts[-1:]),
            ]
        body = edits.put(body, path, part)
    if automatic != request.prompt.automatic and is_claude:
        body = edits.put(body, name, marker(automatic).get(name))
    elif automatic != request.prompt.automatic:
        body = edits.put(body, "prompt_cache_options.mode", None if automatic else "explicit")
        body = edits.put(
            body, "prompt_cache_options.ttl", marker(automatic).get(name, {}).get("ttl")
        )
    return edits.edited(request, body)


def _markers_in(request: Request) -> Mapping[int, int]:
    """Those that are written on blocks, even where a top-level one falls too."""
    prompt = request.prompt
    if prompt.automatic and prompt.rules.regime == "anthropic":
        prompt = edits.with_values(request, {anthropic.MARKER: None}).prompt
    return {at: block.marker for at, block in enumerate(prompt.blocks) if block.marker}
