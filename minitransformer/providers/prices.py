"""Usage into dollars. Today's list prices come from the genai-prices package, offline."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from minitransformer.providers.models import (
    HOUR,
    HOURS_12,
    MINUTES_5,
    MINUTES_30,
    MODELS,
    rules_for,
    why_no_rules,
)
from minitransformer.providers.usage import Usage

SOURCE = f"genai-prices {genai_prices.__version__}"
# What the price list lacks, as multiples of its prices. From the providers' guides.
_WRITE_FEES = {MINUTES_5: "1.25", MINUTES_30: "1.25", HOUR: "2", HOURS_12: "2.5"}
_REGIONAL = Decimal("1.1")
_SAME_IN_EVERY_REGION = re.compile(  # Claude before 4.5, and OpenAI's before 2026-03-05
    r"claude-(3.*|\w+-4-([01]|2025)(\d{4}|-\d+)?)|gpt-([34].*|5(\.[123])?(-.*)?)|o\d.*|codex.*"
)
_LISTED_WRITES = {MINUTES_5: "cache_write", MINUTES_30: "cache_write", HOUR: "cache_write_1h"}


@dataclass(frozen=True)
class Rates:
    """Dollars per million tokens."""

    plain: Decimal
    output: Decimal
    read: Decimal
    write: Mapping[int, Decimal]  # by lifetime

    def dollars(self, usage: Usage) -> Decimal:
        writes = usage.written_by_lifetime.items()
        written = sum(self.write.get(life, self.plain) * tokens for life, tokens in writes)
        rest = self.plain * usage.plain + self.read * usage.read + self.output * usage.output
        return (written + rest) / 1_000_000


@dataclass(frozen=True)
class Tariff:
    """Which prices apply. Each method raises ValueError if the list does not have them."""

    model: str  # its maker's name for it
    cloud: tuple[str, str] | None = None  # such as "aws", and its name for the model
    batch: bool = False
    tier: str | None = None  # such as "flex". None is the standard one, as for the speed
    speed: str | None = None
    is_regional: bool = False  # it must be served in one part of the world, which may cost more

    def dollars(self, usage: Usage) -> Decimal:
        """For one request. Tokens summed over several would be taken for one dearer prompt."""
        return self.rates(usage.prompt).dollars(usage)

    def rates(self, prompt_tokens: int) -> Rates:
        """A prompt over a threshold, reads and writes included, pays the higher rate on all."""
        return next(rates for over, rates in _by_length(self) if prompt_tokens > over)

    def fee(self, name: str, count: int) -> Decimal:
        """For so many "web_searches" or "storage_searches"."""
        price: Any = getattr(_prices(self), f"{name}_kcount", None) if count else 0
        if price is None:
            raise ValueError(f"{SOURCE} has no price for {name.replace('_', ' ')} on {self.model}")
        return Decimal(price) * count / 1000


def dollars(model: str, usage: Usage, *, batch: bool = False) -> Decimal:
    return rates_for(model, usage.prompt, batch=batch).dollars(usage)


def rates_for(
    model: str, prompt_tokens: int, *, batch: bool = False, regional: bool = False
) -> Rates:
    rules_for(model)  # which refuses a misspelt name, with a hint
    return Tariff(model, batch=batch, is_regional=regional).rates(prompt_tokens)


def _listing(tariff: Tariff) -> ModelInfo:
    maker = "anthropic" if tariff.model.startswith("claude") else "openai"
    seller, name = tariff.cloud or (maker, tariff.model)
    listing = _nearest_listing(seller, name)
    # The package would also price a near miss, such as claude-sonnet-4-66.
    is_known = tariff.model in MODELS or why_no_rules(tariff.model)
    undated = re.sub(r"-(latest|\d{8}|\d{4}-\d\d-\d\d)$", "", tariff.model)
    if listing is None or not (is_known or listing.id.removesuffix("-latest") == undated):
        raise ValueError(f"{SOURCE} has no price for {name[:80]}")
    return listing


@cache
def _nearest_listing(seller: str, name: str) -> ModelInfo | None:
    sellers = get_snapshot().providers
    return next(each for each in sellers if each.id == seller).find_model(
        name, all_providers=sellers
    )


def _prices(tariff: Tariff) -> ModelPrice:
    listing = _listing(tariff)
    terms = {
        "processing": "batch" if tariff.batch else None,
        "service_tier": tariff.tier,
        "speed": tariff.speed,
    }
    context = {name: value for name, value in terms.items() if value}
    for name, value in context.items():  # the package would give the standard price instead
        if all(each.when != {name: value} for each in listing.price_variants or ()):
            raise ValueError(f"{SOURCE} has no {value[:40]} price for {tariff.model}")
    return listing.get_prices(datetime.now(UTC), context)


@cache
def _by_length(tariff: Tariff) -> list[tuple[int, Rates]]:
    """Each threshold, and the rates above it. The dearest come first."""
    prices = _prices(tariff)
    tiers = prices.input_mtok.tiers if isinstance(prices.input_mtok, TieredPrices) else []
    thresholds = sorted([-1, *(tier.start for tier in tiers)], reverse=True)
    return [(over, _rates(tariff, prices, over + 1)) for over in thresholds]


def _rates(tariff: Tariff, prices: ModelPrice, tokens: int) -> Rates:
    def rate(name: str, otherwise: Decimal | None = None) -> Decimal:
        price: Any = getattr(prices, f"{name}_mtok", None)
        if price is None and otherwise is not None:
            return otherwise
        if price is None:
            raise ValueError(f"{SOURCE} has no {name} price for {tariff.model}")
        if isinstance(price, TieredPrices):
            price = [price.base, *(tier.price for tier in price.tiers if tokens > tier.start)][-1]
        is_dearer = tariff.is_regional and not _SAME_IN_EVERY_REGION.fullmatch(tariff.model)
        return price * _REGIONAL if is_dearer else price

    def write(lifetime: int) -> Decimal:
        if rules and rules.regime == "automatic":
            return plain
        fee = plain * Decimal(_WRITE_FEES[lifetime])
        return rate(_LISTED_WRITES[lifetime], fee) if lifetime in _LISTED_WRITES else fee

    rules, plain = MODELS.get(tariff.model), rate("input")
    read = plain if tariff.batch and rules and not rules.batch_stacks else rate("cache_read", plain)
    writes = {each: write(each) for each in (rules.lifetimes if rules else _WRITE_FEES)}
    return Rates(plain, rate("output"), read, writes)
