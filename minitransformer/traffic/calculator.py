"""What a pattern of traffic costs under each way of caching. Random gaps give expected values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

from minitransformer.model.checks import check_integer, check_number
from minitransformer.providers.models import HOURS_12, MINUTES_5, MODELS, Rules, rules_for
from minitransformer.providers.prices import Rates, rates_for
from minitransformer.providers.usage import Usage
from minitransformer.traffic.units import show_seconds

GAPS = ("fixed", "random", "bursts")
PING_AFTER = 0.8  # of the lifetime: every four minutes, for five


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """Requests that share a prefix. Give either their `hit_rate`, or how often they come."""

    prefix: int
    fresh: int = 0
    output: int = 0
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
            "requests": 1,
            "burst": 1,
        }.items():
            check_integer(name, getattr(self, name), minimum=least)
            if getattr(self, name) > 10**12:
                raise ValueError(f"{name} must be at most {10**12:,}")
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

    @property
    def pauses(self) -> int:
        """How many gaps there are in which an entry could expire."""
        return -(-self.requests // (self.burst if self.gaps == "bursts" else 1)) - 1

    def misses(self, lifetime: float) -> Decimal:
        """The first request, and each that follows a gap longer than the lifetime."""
        if self.every is None:
            return self.requests * (1 - Decimal(str(self.hit_rate)))
        is_random = self.gaps == "random"
        chance = math.exp(-lifetime / self.every) if is_random else int(self.every > lifetime)
        return 1 + self.pauses * Decimal(chance)

    def pings(self, interval: float) -> Decimal:
        """Keep-alive requests, if one is sent whenever the entry has gone unused for so long."""
        assert self.every is not None
        if self.gaps != "random":
            return Decimal(self.pauses * (math.ceil(self.every / interval) - 1))
        # The chances that a gap outlasts one interval, two, three... are a geometric series.
        return self.pauses * Decimal(1 / math.expm1(min(interval / self.every, 700)))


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
    cacheable: int  # tokens of the prefix, after the minimum and any rounding
    strategies: list[Strategy]  # no caching, the default lifetime, and then the others

    @property
    def cheapest(self) -> Strategy:
        return min(self.strategies, key=lambda strategy: strategy.usd)


def quote(model: str, pattern: Pattern, *, batch: bool = False) -> Quote:
    rates_at = partial(rates_for, model, batch=batch)
    return quote_at(model, rules_for(model), rates_at, pattern)


def quote_at(model: str, rules: Rules, rates_at: Callable[[int], Rates], pattern: Pattern) -> Quote:
    """`rates_at` gives the rates for a prompt of some length."""
    cached, prompt = rules.cacheable(pattern.prefix), pattern.prefix + pattern.fresh
    rates, rest, requests = rates_at(prompt), prompt - cached, pattern.requests

    def strategy(
        name: str, lifetime: int, misses: Decimal, extra: Decimal | None = None
    ) -> Strategy:
        hit = rates.dollars(Usage(cached, {}, rest, pattern.output))
        miss = rates.dollars(Usage(0, {lifetime: cached}, rest, pattern.output))
        usd = (requests - misses) * hit + misses * miss + (extra or 0)
        share = float(1 - misses / requests) if cached else 0.0
        return Strategy(name, usd, share, break_even(rates, lifetime) if extra is None else None)

    uncached = requests * rates.dollars(Usage(plain=prompt, output=pattern.output))
    strategies = [Strategy("no caching", uncached, 0.0)]
    for lifetime in rules.lifetimes:
        name = show_seconds(lifetime) + (" (Responses API)" if lifetime == HOURS_12 else "")
        strategies.append(strategy(name, lifetime, pattern.misses(lifetime)))
    if pattern.every is not None and cached:
        # A ping is the prefix alone, with no output. What little follows it is left out.
        default, ping = rules.lifetimes[0], Usage(cached, plain=pattern.prefix - cached)
        upkeep = pattern.pings(PING_AFTER * default) * rates_at(ping.prompt).dollars(ping)
        strategies.append(
            strategy(f"{show_seconds(default)}, kept alive", default, Decimal(1), upkeep)
        )
    return Quote(model, rules, rates, cached, strategies)


def break_even(rates: Rates, lifetime: int) -> float | None:
    """Solves h · read + (1 - h) · write = plain. None if a read is no cheaper than plain input."""
    if rates.read >= rates.plain:
        return None
    write = max(rates.write[lifetime], rates.plain)
    return float((write - rates.plain) / (write - rates.read))


def quote_own_prices(
    model: str, pattern: Pattern, own: dict[str, Decimal], *, batch: bool = False
) -> Quote:
    """`own` may have plain, output, read, write and long_write, in dollars per million tokens.

    For a known model, the cache's prices keep their ratio to the input price unless they are given.
    An unknown one needs the first three, and has one five-minute lifetime and no minimum.
    """
    if batch:
        raise ValueError("--batch cannot change your own prices: give the batch prices themselves")
    if model in MODELS or not {"plain", "output", "read"} <= set(own):
        rules, listed = rules_for(model), rates_for(model, pattern.prefix + pattern.fresh)
    else:
        rules = Rules("automatic", 0, (MINUTES_5,))
        listed = Rates(Decimal(1), Decimal(1), Decimal(1), {MINUTES_5: Decimal(1)})
    scale = own.get("plain", listed.plain) / listed.plain
    writes = zip(rules.lifetimes, ("write", "long_write"), strict=False)
    rates = Rates(
        listed.plain * scale,
        own.get("output", listed.output),
        own.get("read", listed.read * scale),
        {lifetime: own.get(name, listed.write[lifetime] * scale) for lifetime, name in writes},
    )
    return quote_at(model, rules, lambda tokens: rates, pattern)
