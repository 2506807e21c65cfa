"""A conversation went on, but its earlier turns were edited, pruned or cut."""

from collections.abc import Iterator

from minitransformer.providers.anthropic import THINKING
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.causes.case import Case, Fix, Miss, Told, Traffic
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.replay import FEW

BATCH = 10  # turns between two prunings, after the fix
SELDOM = 5  # turns. A history that is pruned no more often than this is not at fault


def edited_history(case: Case) -> Miss | None:
    if case.difference.kind != "history" or not case.earlier or case.is_past_the_difference:
        return None
    before = case.earlier.prompt.blocks
    if case.prompt.rules.drops_thinking and before[case.difference.block].kind in THINKING:
        return None  # the provider did that
    asked = case.was_cached - case.usage.read
    lost = min(asked, case.step.layout.total - case.usage.read) if asked >= FEW else case.stranded
    new = _first_new_block(case.earlier, case.request)
    kept = sum(len(block.text) for block in case.prompt.blocks[:new])
    is_pruned = sum(len(block.text) for block in before) - kept > 4 * FEW
    if lost < FEW or (is_pruned and case.traffic.kin[case.kin.earlier or 0].appends >= SELDOM):
        return None
    cause = "reordered" if case.difference.is_reordered and not is_pruned else "changed_prefix"
    detail = f"an earlier turn was {'cut' if is_pruned else 'changed'}: about {lost:,} tokens lost"
    fixes = _prune_seldom if is_pruned else _only_append
    told = Told.ALWAYS if asked >= FEW else Told.IF_IT_PAYS
    return Miss(case.number, cause, fixes, lost, detail, case.place(), told)


def _only_append(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    advice = "Only append: send the earlier messages back exactly as they were."
    yield Fix(advice, _appended(traffic, misses, len(traffic.requests)))


def _prune_seldom(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    advice = f"Prune seldom, in batches: once in {BATCH} turns. In between, only append."
    yield Fix(advice, _appended(traffic, misses, BATCH - 1))


def _appended(traffic: Traffic, misses: list[Miss], most_turns: int) -> dict[int, Request]:
    """Each request is the one before it and its own new turn, for so many turns in a row."""
    missed, changed, held = {miss.number for miss in misses}, dict[int, Request](), dict[int, int]()
    for number, request in enumerate(traffic.requests):
        kin = traffic.kin[number]
        follows = kin.earlier in changed and kin.difference.kind in ("none", "history")
        if (
            kin.earlier is None
            or not (number in missed or follows)
            or held.get(kin.earlier, 0) >= most_turns
        ):
            continue
        earlier, field = traffic.requests[kin.earlier], request.format.turns
        paths = (
            block.path for block in request.prompt.blocks[_first_new_block(earlier, request) :]
        )
        turn = next((path for path in paths if path.startswith(f"{field}[")), None)
        if turn and earlier.format is request.format:
            old = edits.turns_of(changed.get(kin.earlier, earlier))
            old = [each if each.get("role") == "system" else edits.unmarked(each) for each in old]
            new = edits.turns_of(request)[int(turn[len(field) + 1 : turn.index("]")]) :]
            changed[number] = edits.with_values(request, {field: old + new})
            held[number] = held.get(kin.earlier, 0) + 1
    return changed


def _first_new_block(earlier: Request, later: Request) -> int:
    """Where the reply to the earlier request begins."""
    known, blocks = {block.content for block in earlier.prompt.blocks}, later.prompt.blocks
    replies = [at for at, block in enumerate(blocks) if block.role == "assistant"]
    seen = max((at for at in replies if blocks[at].content in known), default=-1)
    starts = (at for at in replies if at > seen and (at == 0 or blocks[at - 1].role != "assistant"))
    return next(starts, len(blocks))
