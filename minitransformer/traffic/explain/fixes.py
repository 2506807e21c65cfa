"""The plain changes that might mend a fault. Nothing here judges them: `trials` replays each."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from minitransformer.providers.estimates import BYTES_PER_TOKEN
from minitransformer.providers.models import DAY
from minitransformer.providers.raw import Json
from minitransformer.traffic.explain import edits, markers
from minitransformer.traffic.explain.changes import tool_name
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.losses import FEW, Loss, Traffic

BATCH = 10  # turns between two prunings, after the fix
MOST_GROWTH = 5  # times. If sending every tool would lengthen the list by more, it is not advised
_FILLER = "(More fixed text goes here.) "


@dataclass(frozen=True)
class Fault:
    traffic: Traffic
    losses: list[Loss]
    peers: list[int]  # the requests of the programs that have it, with a loss or without

    @property
    def original(self) -> Request:
        """The request that the first loss was compared with."""
        return self.traffic.request(self.losses[0].earlier or 0)


@dataclass(frozen=True)
class Fix:
    advice: str = ""
    changed: Callable[[int, Request], Request] = lambda number, request: request


def linked(links: Iterable[tuple[Hashable, Hashable]]) -> dict[Hashable, Hashable]:
    """For each thing, one that stands for all that it is linked with, directly or not."""
    parents: dict[Hashable, Hashable] = {}

    def root(item: Hashable) -> Hashable:
        while (parent := parents.setdefault(item, item)) != item:
            parents[item] = item = parents[parent]
        return item

    for first, second in links:
        parents[root(first)] = root(second)
    return {item: root(item) for item in parents}


def only_markers(fault: Fault) -> Iterator[Fix]:
    yield Fix()


def switch_on(fault: Fault) -> Iterator[Fix]:
    advice = "Leave cache_prompt out."
    yield Fix(advice, lambda _, request: edits.with_values(request, {"cache_prompt": None}))


def wait(fault: Fault) -> Fix:
    times = {loss.number: loss.blame.ready_at for loss in fault.losses}
    advice = "Send one request first, and the others once its response has begun."
    return Fix(
        advice, lambda n, request: replace(request, time=times[n]) if n in times else request
    )


def keep_longer(fault: Fault) -> Iterator[Fix]:
    yield Fix()
    if DAY in fault.original.prompt.rules.lifetimes:
        longer = {"prompt_cache_retention": "24h"}
        yield Fix("Ask for 24h.", lambda _, request: edits.with_values(request, longer))


def look_there(fault: Fault) -> Iterator[Fix]:
    places = {loss.number: loss.blame.entry_block for loss in fault.losses}

    def changed(number: int, request: Request) -> Request:
        if number not in places:
            return request
        return markers.also_marked(fault.traffic.sent[number], places[number]).request

    yield Fix("Add a marker on the block where that entry ends.", changed)
    yield Fix()


def pad(fault: Fault) -> Iterator[Fix]:
    """Only if the prefix has half of the minimum, and is not going to grow past it anyway."""
    yield Fix()
    minimum, kin = (
        fault.traffic.request(fault.losses[0].number).prompt.rules.minimum,
        fault.traffic.kin,
    )
    sizes = [
        loss.start + loss.tokens
        for loss in fault.losses
        if kin[loss.number].difference.shares
        or kin[loss.number].prefix.blocks == len(kin[loss.number].path)
    ]
    if not (sizes := [size for size in sizes if minimum / 2 <= size < minimum]):
        return
    filler = _FILLER * ((minimum - min(sizes) + FEW) * BYTES_PER_TOKEN // len(_FILLER) + 1)

    def changed(number: int, request: Request) -> Request:
        texts = [block for block in request.prompt.blocks if block.kind == "text"]
        return edits.with_values(request, {block.path: filler + block.text for block in texts[:1]})

    yield Fix(f"Add about {len(filler):,} characters of fixed text, to pass the minimum.", changed)


def keep_setting(fault: Fault) -> Iterator[Fix]:
    name = fault.losses[0].blame.site
    if name not in ("images", "citations", "API"):  # these are not options
        same = {name: edits.get(fault.original.body, name)}
        advice = f"Keep {name} the same from one request to the next."
        yield Fix(advice, lambda _, request: edits.with_values(request, same))


def keep_model(fault: Fault) -> Iterator[Fix]:
    kept = fault.original
    others = {fault.traffic.request(loss.number).prompt.model for loss in fault.losses}

    def changed(number: int, request: Request) -> Request:
        if request.prompt.model not in others - {kept.prompt.model}:
            return request
        body = request.body | {"model": kept.body.get("model")}
        moved = edits.edited(request, body, kept.prompt.model)
        return replace(moved, bill=replace(moved.bill, tariff=kept.bill.tariff))

    advice = f"Stay on {kept.prompt.model}. The saving includes any difference in their prices."
    yield Fix(advice, changed)


def same_tools(fault: Fault) -> Iterator[Fix]:
    """Lists that a loss has linked become one list, with every tool of theirs."""

    def key(number: int | None) -> tuple[str, ...]:
        blocks = fault.traffic.request(number or 0).prompt.blocks
        return tuple(block.text for block in blocks if block.section == "tools")

    family = linked((key(loss.number), key(loss.earlier)) for loss in fault.losses)
    lists: dict[Hashable, dict[Hashable, list[Json]]] = {}
    for number in fault.peers:
        if (own := key(number)) in family:
            tools = fault.traffic.request(number).body.get("tools") or []
            lists.setdefault(family[own], {}).setdefault(own, tools)
    merged = {name: _every_tool([*each.values()]) for name, each in lists.items()}

    def changed(number: int, request: Request) -> Request:
        tools = merged.get(family.get(key(number)))
        return request if tools is None else edits.with_values(request, {"tools": tools})

    yield Fix("Send the same tools in every request, with the same text and in one order.", changed)


def _every_tool(lists: Sequence[list[Json]]) -> list[Json]:
    every: dict[str, Json] = {}
    for tool in (tool for tools in lists for tool in tools):
        every.setdefault(tool_name(tool), tool)
    tools = [*every.values()] if len(every) <= MOST_GROWTH * max(map(len, lists)) else lists[0]
    marks = [{name: tool[name]} for tool in tools for name in edits.MARKERS if tool.get(name)]
    tools = [*map(edits.unmarked, tools)]
    return [*tools[:-1], tools[-1] | marks[0]] if marks else tools


def only_append(fault: Fault) -> Iterator[Fix]:
    """Each request is the one before it, and its own new turn."""
    traffic, lost = fault.traffic, {loss.number: loss for loss in fault.losses}
    turns: dict[int, list[Json]] = {}
    appended: dict[int | None, int] = {}  # turns since the history was last pruned
    for number in fault.peers:
        request, kin = traffic.request(number), traffic.kin[number]
        if kin.earlier is None or kin.difference.kind not in ("none", "history"):
            continue
        is_pruned = number in lost and lost[number].blame.is_pruned
        if is_pruned and appended.get(kin.earlier, 0) >= BATCH - 1:
            continue
        appended[number] = appended.get(kin.earlier, 0) + 1
        earlier, start = traffic.request(kin.earlier), kin.difference.reply or kin.difference.block
        paths = (block.path for block in request.prompt.blocks[start : start + 1])
        if (number in lost or kin.earlier in turns) and earlier.format is request.format:
            for path in (path for path in paths if path.startswith(f"{request.format.turns}[")):
                own, first_new = edits.turns_of(request), int(path.split("[")[1].split("]")[0])
                old = turns.get(kin.earlier) or edits.turns_of(earlier)
                # The markers on the last of the old turns have moved on to the new one.
                turns[number] = [*old[:-3], *map(_unmarked_turn, old[-3:]), *own[first_new:]]

    def changed(number: int, request: Request) -> Request:
        if number not in turns:
            return request
        return edits.edited(request, request.body | {request.format.turns: turns[number]})

    yield Fix()
    if any(loss.blame.is_pruned for loss in fault.losses):
        yield Fix(
            f"Keep the earlier turns as they are, and prune only once in {BATCH} turns.", changed
        )
    else:
        advice = "Send the earlier messages back exactly as they were first sent."
        yield Fix(f"{advice} Say what has changed since in the newest message.", changed)


def _unmarked_turn(turn: Json) -> Json:
    return turn if turn.get("role") in ("system", "developer") else edits.unmarked(turn)
