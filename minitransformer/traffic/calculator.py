"""What a pattern of traffic costs under each way of caching. Random gaps give expected values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from minitransformer.model.checks import check_integer, check_number
from minitransformer.providers.models import (
    HOURS_12,
    MINUTES_5,
    MODELS,
    Rules,
    UnknownModel,
    dependable,
    rules_for,
)
from minitransformer.providers.prices import Rates, rates_for
from minitransformer.providers.usage import Usage
from minitransformer.traffic.units import show_seconds

GAPS = ("fixed", "random", "bursts")
PING_AFTER = 0.8  # of the lifetime: every four minutes, for five
MOST_TURNS = 10_000


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """Requests that share a prefix. Give either their `hit_rate`, or how often they come."""

    prefix: int
    fresh: int = 0
    output: int = 0
    growth: int = 0  # tokens that the prefix gains at each turn, if this is a conversation
    requests: int = 1000
    hit_rate: float | None = None
    every: float | None = None  # seconds between requests, or between bursts; the mean, if random
    gaps: str = "fixed"
    burst: int = 10  # requests in a burst, one straight after another

    def __post_init__(self) -> None:
        for name, least in {
            "prefix": 0,
            "fresh": 0,
            "output": 0,
            "growth": 0,
            "requests": 1,
            "burst": 1,
        }.items():
            check_integer(name, getattr(self, name), minimum=least)
            if getattr(self, name) > 10**12:
                raise ValueError(f"{name} must be at most {10**12:,}")
        if self.growth and self.requests > MOST_TURNS:
            raise ValueError(f"a conversation can have at most {MOST_TURNS:,} requests")
        if (self.hit_rate is None) == (self.every is None):
            raise ValueError("give either --hit-rate, such as 0.95, or --every, such as 20m")
        if self.every is not None:
            check_number("every", self.every)
        elif not isinstance(self.hit_rate, int | float) or not 0 <= self.hit_rate <= 1:
            raise ValueError(f"the hit rate must be from 0 to 1, such as 0.95, not {self.hit_rate}")
        if self.every is None and self.gaps != "fixed":
            raise ValueError("--gaps and --burst go with --every, not with --hit-rate")
        if self.gaps not in GAPS:
            raise ValueError(f"gaps must be one of {', '.join(GAPS)}, not {self.gaps!r}")

    def turns(self) -> Iterator["Turns"]:
        """The requests, in groups that cost alike."""
        burst = self.burst if self.gaps == "bursts" else 1
        yield Turns(1, self.prefix, self.prefix, pauses=0, is_first=True)
        if not self.growth:
            yield Turns(self.requests - 1, self.prefix, self.prefix, (self.requests - 1) // burst)
        for turn in range(1, self.requests if self.growth else 0):
            prefix = self.prefix + turn * self.growth
            yield Turns(1, prefix, prefix - self.growth, pauses=int(turn % burst == 0))

    def misses(self, turns: "Turns", lifetime: float) -> Decimal:
        """The first request, and each that follows a gap longer than the lifetime."""
        if self.every is None:
            return turns.number * (1 - Decimal(str(self.hit_rate)))
        is_random = self.gaps == "random"
        chance = math.exp(-lifetime / self.every) if is_random else int(self.every > lifetime)
        return turns.is_first + turns.pauses * Decimal(chance)

    def pings(self, interval: float) -> Decimal:
        """Keep-alive requests in a pause, if one is sent whenever the entry has idled so long."""
        assert self.every is not None
        if self.gaps != "random":
            return Decimal(math.ceil(self.every / interval) - 1)
        # The chances that a gap outlasts one interval, two, three... are a geometric series.
        return Decimal(1 / math.expm1(min(interval / self.every, 700)))


class Turns(NamedTuple):
    number: int
    prefix: int
    previous_prefix: int  # what a hit can read
    pauses: int  # how many of them follow a gap, in which an entry could expire
    is_first: bool = False


@dataclass(frozen=True)
class Strategy:
    name: str
    usd: Decimal
    hit_rate: float
    break_even: float | None = None  # the hit rate at which it costs what no caching does


@dataclass(frozen=True)
class Quote:
    model: str
    rules: Rules
    rates: Rates
    cacheable: int  # tokens of the last prefix, after the minimum and any rounding
    strategies: list[Strategy]  # no caching, the default lifetime, and then the others

    @property
    def cheapest(self) -> Strategy:
        return min(self.strategies, key=lambda strategy: strategy.usd)


def quote(model: str, pattern: Pattern, *, batch: bool = False, regional: bool = False) -> Quote:
    if model not in MODELS:
        how = "To price another model, give --input-price, --output-price and --read-price"
        raise ValueError(f"{UnknownModel(model)}. {how}")
    rates_at = partial(rates_for, model, batch=batch, regional=regional)
    return quote_at(model, rules_for(model), rates_at, pattern)


def quote_at(model: str, rules: Rules, rates_at: Callable[[int], Rates], pattern: Pattern) -> Quote:
    """`rates_at` gives the rates for a prompt of some length."""
    groups, default = list(pattern.turns()), rules.lifetimes[0]
    rates, cached = rates_at(pattern.prefix + pattern.fresh), rules.cacheable(groups[-1].prefix)

    def dollars(turns: Turns, read: int, written: dict[int, int]) -> Decimal:
        prompt = turns.prefix + pattern.fresh
        plain = prompt - read - sum(written.values())
        return rates_at(prompt).dollars(Usage(read, written, plain, pattern.output))

    def strategy(name: str, lifetime: int, is_kept_alive: bool = False) -> Strategy:
        usd = hits = Decimal(0)
        kept = dependable(lifetime)
        for turns in groups:
            old, new = rules.cacheable(turns.previous_prefix), rules.cacheable(turns.prefix)
            misses = Decimal(turns.is_first) if is_kept_alive else pattern.misses(turns, kept)
            usd += misses * dollars(turns, 0, {lifetime: new})
            usd += (turns.number - misses) * dollars(turns, old, {lifetime: new - old})
            hits += turns.number - misses if old else 0
            if is_kept_alive and old:  # a ping is the prefix alone, with no output
                ping = Usage(old, plain=turns.previous_prefix - old)
                pings = turns.pauses * pattern.pings(PING_AFTER * kept)
                usd += pings * rates_at(ping.prompt).dollars(ping)
        is_simple = not (is_kept_alive or pattern.growth)
        share = float(hits / pattern.requests)
        return Strategy(name, usd, share, break_even(rates, lifetime) if is_simple else None)

    uncached = sum((turns.number * dollars(turns, 0, {}) for turns in groups), Decimal(0))
    strategies = [Strategy("no caching", uncached, 0.0)]
    for lifetime in rules.lifetimes:
        name = show_seconds(lifetime) + (" (Responses API)" if lifetime == HOURS_12 else "")
        strategies.append(strategy(name, lifetime))
    if pattern.every is not None and cached:
        strategies.append(strategy(f"{show_seconds(default)}, kept alive", default, True))
    return Quote(model, rules, rates, cached, strategies)


def break_even(rates: Rates, lifetime: int) -> float | None:
    """Solves h · read + (1 - h) · write = plain. None if a read is no cheaper than plain input."""
    if rates.read >= rates.plain:
        return None
    write = max(rates.write[lifetime], rates.plain)
    return float((write - rates.plain) / (write - rates.read))


def quote_own_prices(model: str, pattern: Pattern, own: dict[str, Decimal]) -> Quote:
    """`own` may have plain, output, read, write and long_write, in dollars per million tokens.

    For a known model, the cache's prices keep their ratio to the input price unless they are given.
    An unknown one needs the first three, and has one five-minute lifetime and no minimum.
    """
    if model in MODELS or not {"plain", "output", "read"} <= set(own):
        rules, listed = rules_for(model), rates_for(model, pattern.prefix + pattern.fresh)
    else:
        rules = Rules("automatic", 0, (MINUTES_5,))
        listed = Rates(Decimal(1), Decimal(1), Decimal(1), {MINUTES_5: Decimal(1)})
    scale = own.get("plain", listed.plain) / listed.plain
    writes = zip(sorted(rules.lifetimes), ("write", "long_write"), strict=False)
    rates = Rates(
        listed.plain * scale,
        own.get("output", listed.output),
        own.get("read", listed.read * scale),
        {lifetime: own.get(name, listed.write[lifetime] * scale) for lifetime, name in writes},
    )
    return quote_at(model, rules, lambda tokens: rates, pattern)
