"""The entry was written, but the request came too soon or too late, or missed it anyway."""

from collections.abc import Iterator
from dataclasses import replace

from minitransformer.providers.formats import RESPONSES
from minitransformer.providers.models import DAY, HOUR, HOURS_12
from minitransformer.traffic.explain import edits
from minitransformer.traffic.explain.causes.case import Case, Fix, Miss, Traffic
from minitransformer.traffic.explain.replay import ASSUMED_WAIT
from minitransformer.traffic.units import show_seconds


def parallel(case: Case) -> Miss | None:
    if not case.entry or case.request.envelope.time is None:
        return None
    (at, entry), now = case.entry, case.request.time
    if entry.ready_at <= now and not case.step.is_too_soon:
        return None
    detail = f"sent {now - entry.last_used:.2f} s after a request whose response had not begun"
    ready_at = entry.ready_at if entry.ready_at > now else now + ASSUMED_WAIT
    lost = case.step.positions.tokens[at] - case.usage.read
    return Miss(case.number, "parallel", _wait, lost, detail, at=ready_at)


def _wait(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    later = {miss.number: replace(traffic.requests[miss.number], time=miss.at) for miss in misses}
    yield Fix("Send one request first, and the others once its response has begun.", later)


def unexplained(case: Case) -> Miss | None:
    if not case.step.fell_short:
        return None
    predicted, read = case.step.predicted.read, case.usage.read
    detail = f"the rules give about {predicted:,} tokens read, not {read:,}"
    return Miss(case.number, "unexplained", _nothing, predicted - read, detail)


def _nothing(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    yield Fix(
        "It may be a gap or an overlap that the log's times do not show, another key "
        "or workspace, an early eviction, routing to another machine, or a gateway that drops "
        "the markers."
    )


def expired(case: Case) -> Miss | None:
    if not case.entry or case.request.envelope.time is None:
        return None
    (at, entry), now = case.entry, case.request.time
    if not entry.has_expired(now):
        return None
    idle, lost = now - entry.last_used, case.step.positions.tokens[at] - case.usage.read
    detail = f"a {show_seconds(entry.lifetime)} entry went unused for {show_seconds(round(idle))}"
    site = str(idle > max(case.prompt.rules.lifetimes))  # a night's gap is another matter
    return Miss(case.number, "expired", _lengthen, lost, detail, site=site)


def _lengthen(traffic: Traffic, misses: list[Miss]) -> Iterator[Fix]:
    numbers = traffic.through(traffic.kin[miss.number].path[0] for miss in misses)
    example = traffic.requests[misses[0].number]
    rules = example.prompt.rules
    requests = {
        n: traffic.requests[n] for n in numbers if traffic.requests[n].prompt.rules == rules
    }
    yield Fix("At these gaps, no other lifetime would cost less.")
    if rules.regime == "automatic":
        longer = {"prompt_cache_retention": "24h"}
        if DAY in rules.lifetimes:
            yield Fix(
                "Ask for 24 hours.", {n: edits.with_values(r, longer) for n, r in requests.items()}
            )
        return
    lifetime = HOUR if rules.regime == "anthropic" else HOURS_12
    if lifetime == HOUR or example.format is RESPONSES:
        advice = f'Give the markers "ttl": "{show_seconds(lifetime)}".'
        yield Fix(advice, {n: edits.with_lifetime(each, lifetime) for n, each in requests.items()})
    advice = "Stop caching: at these gaps, the writes cost more than the reads save."
    yield Fix(advice, {n: edits.with_markers(each, {}, None) for n, each in requests.items()})
