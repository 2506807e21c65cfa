"""The text was the same, but the model, an option or the tools were not."""

from collections.abc import Iterator
from dataclasses import replace

from minitransformer.providers.raw import Json
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.causes.case import Case, Fix, Miss, Told, Traffic
from minitransformer.traffic.explain.changes import Place
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.replay import FEW

MOST_GROWTH = 5  # times. If sending every tool would lengthen the list by more, it is not advised
_LOST = {"tools": "the whole prompt", "system": "all but the tools", "messages": "the messages"}


def other_model(case: Case) -> Miss | None:
    if (
        not (case.earlier and _has_lost_an_entry(case))
        or case.earlier.prompt.model == case.prompt.model
    ):
        return None
    place = Place("model", None, case.earlier.prompt.model, case.prompt.model)
    return Miss(
        case.number, "model_changed", _keep_model, case.unread, place=place, site=case.prompt.model
    )


def _keep_model(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    kept, sharers = _kept_and_sharers(traffic, misses)
    changed = {}
    for number, request in sharers.items():
        if request.prompt.model == traffic.requests[misses[0].number].prompt.model:
            moved = edits.edited(
                request, request.body | {"model": kept.body.get("model")}, kept.prompt.model
            )
            changed[number] = replace(moved, bill=replace(moved.bill, tariff=kept.bill.tariff))
    yield Fix("Each model has a cache of its own, but staying on the first would cost more.")
    if kept.bill.tariff and all(
        each.prompt.model == kept.prompt.model for each in changed.values()
    ):
        yield Fix(f"Stay on {kept.prompt.model}: each model has a cache of its own.", changed)


def other_setting(case: Case) -> Miss | None:
    if not (case.earlier and _has_lost_an_entry(case)):
        return None
    for name, now in case.prompt.settings.items():
        if (was := case.earlier.prompt.settings.get(name, now)) != now:
            lost = _LOST[now.section]
            # A key may be there in order to keep requests apart.
            told = Told.IF_IT_PAYS if name == "prompt_cache_key" else Told.ALWAYS
            place = Place(name, None, was.value, now.value)
            detail = f"when this changes, {lost} must be written again"
            return Miss(
                case.number, "changed_prefix", _keep_setting, case.unread, detail, place, told, name
            )
    return None


def _keep_setting(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    (kept, sharers), name = _kept_and_sharers(traffic, misses), misses[0].site
    if name in ("images", "citations"):  # these are not options, but follow from the blocks
        yield Fix(f"Have {name} in all of a conversation's requests, or in none.")
        return
    same = {name: edits.get(kept.body, name)}
    changed = {number: edits.with_values(request, same) for number, request in sharers.items()}
    yield Fix(f"Keep {name} the same from one request to the next.", changed)


def _has_lost_an_entry(case: Case) -> bool:
    return case.unread >= FEW and case.was_cached > case.usage.read + FEW


def _kept_and_sharers(traffic: Traffic, misses: list[Miss]) -> tuple[Request, dict[int, Request]]:
    kept = traffic.requests[traffic.kin[misses[0].number].earlier or 0]
    numbers = traffic.through(traffic.kin[miss.number].fork for miss in misses)
    pairs = (traffic.kin[miss.number].earlier or 0 for miss in misses)
    numbers = sorted({*numbers, *pairs, *(miss.number for miss in misses)})
    return kept, {
        n: traffic.requests[n] for n in numbers if traffic.requests[n].format is kept.format
    }


def other_tools(case: Case) -> Miss | None:
    if case.difference.kind != "tools" or not case.stranded:
        return None
    place = case.place()
    if not place.path.startswith("tools"):  # the output's schema, which is a setting
        detail = f"when this changes, {_LOST['tools']} must be written again"
        site = place.path.split(".json_schema")[0].split(".schema")[0].removesuffix(".name")
        return Miss(
            case.number,
            "changed_prefix",
            _keep_setting,
            case.stranded,
            detail,
            place,
            Told.IF_IT_PAYS,
            site,
        )
    cause = "reordered" if case.difference.is_reordered else "changed_prefix"
    detail = (
        f"tools come first, so this costs about {case.stranded:,} tokens that both requests have"
    )
    told = Told.ALWAYS if case.was_cached_past_the_difference else Told.IF_IT_PAYS
    return Miss(case.number, cause, _same_tools, case.stranded, detail, place, told)


def _same_tools(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    changed: dict[int, Request] = {}
    for members, _ in traffic.families(misses):
        lists = [traffic.requests[number].body.get("tools") or [] for number in members]
        every: dict[str, Json] = {}
        for tool in (tool for tools in lists for tool in tools):
            every.setdefault(_name(tool), tool)
        tools = [*every.values()] if len(every) <= MOST_GROWTH * max(map(len, lists)) else lists[0]
        if markers := [tool["cache_control"] for tool in tools if tool.get("cache_control")]:
            tools = edits.put(
                [*map(edits.unmarked, tools)], f"[{len(tools) - 1}].cache_control", markers[0]
            )
        changed |= {n: edits.with_values(traffic.requests[n], {"tools": tools}) for n in members}
    yield Fix("Send the same tools in every request, with the same text and in one order.", changed)


def _name(tool: Json) -> str:
    inner = tool.get("function")
    return str((inner if isinstance(inner, dict) else tool).get("name", tool.get("type")))
