"""The `cost` command."""

import json
from decimal import Decimal

from minitransformer.cli.terminal import new_table, output, printable
from minitransformer.model.checks import check_number
from minitransformer.providers.models import AS_OF, DAY
from minitransformer.providers.prices import SOURCE
from minitransformer.providers.raw import Json
from minitransformer.traffic.calculator import Pattern, Quote, quote, quote_own_prices
from minitransformer.traffic.units import counted, show_dollars, show_seconds


def run_cost(
    models: list[str],
    pattern: Pattern,
    prices: dict[str, float | None],
    batch: bool,
    regional: bool,
    as_json: bool,
) -> None:
    own = {name: Decimal(str(price)) for name, price in prices.items() if price is not None}
    for price in own.values():
        check_number("a price", float(price), allow_zero=True)
    if own and len(models) > 1:
        raise ValueError("your own prices are for one model: give just one --model")
    if own and (batch or regional):
        option = "--batch" if batch else "--regional"
        raise ValueError(f"{option} cannot change your own prices: give the prices that you pay")
    quotes = [
        quote_own_prices(model, pattern, own)
        if own
        else quote(model, pattern, batch=batch, regional=regional)
        for model in models
    ]
    source = "yours, where given" if own else SOURCE + ", batch" * batch + ", regional" * regional
    if as_json:
        rows = [_as_json(each) | {"prices": source} for each in quotes]
        print(json.dumps(rows if len(rows) > 1 else rows[0], indent=1))
        return
    output.print(f"{_describe(pattern)}\n")
    for each in quotes:
        _print_quote(each, pattern)
    if len(quotes) > 1:
        best = min(quotes, key=lambda each: each.cheapest.usd)
        output.print(f"Cheapest of all: {best.model}, {best.cheapest.name}.", style="bold")
    output.print(f"Prices: {source}. Rules as of {AS_OF}.")


def _describe(pattern: Pattern) -> str:
    if pattern.every is None:
        timing = f"of which {pattern.hit_rate:.1%} hit"
    else:
        how = {"fixed": "one", "random": "on average one", "bursts": f"{pattern.burst:,} at a time"}
        timing = f"{how[pattern.gaps]} every {show_seconds(pattern.every)}"
    sizes = f"{pattern.prefix:,} shared + {pattern.fresh:,} fresh tokens in, {pattern.output:,} out"
    sizes += f"; the shared part grows by {pattern.growth:,} each time" if pattern.growth else ""
    return f"{counted(pattern.requests, 'request')}, {timing}: {sizes}"


def _as_json(quote: Quote) -> Json:
    return {
        "model": quote.model,
        "uncached_usd": float(quote.strategies[0].usd),
        "cached_usd": float(quote.strategies[1].usd),
        "cheapest": quote.cheapest.name,
        "cacheable_tokens": quote.cacheable,
        "strategies": [
            {
                "name": each.name,
                "usd": float(each.usd),
                "hit_rate": each.hit_rate,
                "break_even_hit_rate": each.break_even,
            }
            for each in quote.strategies
        ],
    }


def _print_quote(quote: Quote, pattern: Pattern) -> None:
    rates, uncached = quote.rates, quote.strategies[0].usd
    writes = ", ".join(f"{show_seconds(life)} write ${_trim(x)}" for life, x in rates.write.items())
    output.print(printable(quote.model), style="bold")
    output.print(
        f"Per million tokens: input ${_trim(rates.plain)}, output ${_trim(rates.output)}, "
        f"read ${_trim(rates.read)}, {writes}"
    )
    table = new_table("", "cost", "against none", "hit rate", "breaks even at")
    for each in quote.strategies:
        table.add_row(
            each.name,
            show_dollars(each.usd),
            f"{each.usd / uncached - 1:+.1%}" if uncached else "",
            f"{each.hit_rate:.1%}",
            "" if each.break_even is None or not quote.cacheable else f"{each.break_even:.1%}",
        )
    output.print(table)
    if not quote.cacheable:
        output.print(f"Nothing is cached: the minimum is {quote.rules.minimum:,} tokens.")
    elif quote.cacheable < pattern.prefix and not pattern.growth:
        output.print(f"Hits come in steps of {quote.rules.step:,}: {quote.cacheable:,} are cached.")
    if DAY in quote.rules.lifetimes:
        output.print("24h is an upper limit. A hit is counted on for 30 minutes, which is usual.")
    if pattern.every is None:
        output.print("Each lifetime has the hit rate that you gave. To compare them, give --every.")
    output.print(f"Cheapest: {quote.cheapest.name}, at {show_dollars(quote.cheapest.usd)}.\n")


def _trim(price: Decimal) -> str:
    return f"{price.normalize():f}"
