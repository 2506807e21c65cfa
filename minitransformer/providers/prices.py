"""Usage into dollars. Today's list prices come from the genai-prices package, offline."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelPrice, TieredPrices

from minitransformer.providers.models import HOUR, HOURS_12, HOURS_12_WRITE_FEE, rules_for
from minitransformer.providers.usage import Usage

SOURCE = f"genai-prices {genai_prices.__version__}"


@dataclass(frozen=True)
class Rates:
    """Dollars per million tokens."""

    plain: Decimal
    output: Decimal
    read: Decimal
    write: Mapping[int, Decimal]  # by lifetime

    def dollars(self, usage: Usage) -> Decimal:
        written = sum(self.write[life] * n for life, n in usage.written_by_lifetime.items() if n)
        rest = self.plain * usage.plain + self.read * usage.read + self.output * usage.output
        return (written + rest) / 1_000_000


def dollars(model: str, usage: Usage, *, batch: bool = False) -> Decimal:
    """For one request. Tokens summed over several would be taken for one long, dearer, prompt."""
    return rates_for(model, usage.prompt, batch=batch).dollars(usage)


def rates_for(model: str, prompt_tokens: int, *, batch: bool = False) -> Rates:
    """A prompt over a tier's threshold, reads and writes included, pays that tier on all."""
    return next(rates for over, rates in _tiers(model, batch) if prompt_tokens > over)


@cache
def _tiers(model: str, batch: bool) -> list[tuple[int, Rates]]:
    """The dearest first."""
    rules = rules_for(model)  # the package itself would also price a misspelt name
    provider = next(each for each in get_snapshot().providers if each.id == rules.provider)
    if (listing := provider.find_model(model)) is None:
        raise ValueError(f"{SOURCE} has no price for {model}: upgrade it")
    prices = listing.get_prices(datetime.now(UTC))
    if batch:
        standard, prices = prices, listing.get_prices(datetime.now(UTC), {"processing": "batch"})
        if prices == standard:
            raise ValueError(f"{SOURCE} has no batch price for {model}")
    tiers = prices.input_mtok.tiers if isinstance(prices.input_mtok, TieredPrices) else []
    thresholds = sorted([-1, *(tier.start for tier in tiers)], reverse=True)
    return [(over, _rates(model, prices, over + 1, batch)) for over in thresholds]


def _rates(model: str, prices: ModelPrice, tokens: int, batch: bool) -> Rates:
    def rate(name: str) -> Decimal:
        price: Any = getattr(prices, f"{name}_mtok")
        if price is None:
            raise ValueError(f"{SOURCE} has no {name} price for {model}")
        if not isinstance(price, TieredPrices):
            return price
        return [price.base, *(tier.price for tier in price.tiers if tokens > tier.start)][-1]

    def write(lifetime: int) -> Decimal:
        if rules.regime == "automatic":
            return rate("input")
        if lifetime == HOURS_12:
            return rate("input") * Decimal(HOURS_12_WRITE_FEE)
        return rate("cache_write_1h" if lifetime == HOUR else "cache_write")

    rules = rules_for(model)
    read = rate("input" if batch and not rules.batch_stacks else "cache_read")
    return Rates(
        rate("input"), rate("output"), read, {each: write(each) for each in rules.lifetimes}
    )
