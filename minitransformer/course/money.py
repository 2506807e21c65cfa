"""Figures of the bill, for lesson 14."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import NullLocator, PercentFormatter

from minitransformer.colours import ATTENTION, COMPUTED, REFERENCE, REUSED, WHOLE_MODEL
from minitransformer.course.notebook import Picture
from minitransformer.plotting import new_figure
from minitransformer.traffic.calculator import Pattern, Quote, quote
from minitransformer.traffic.units import show_dollars

_STYLES = [(REUSED, "-"), (WHOLE_MODEL, "--"), (ATTENTION, "-.")]
_RELATIVE = "cost of the prefix (no caching = 1)"


def _relative(found: Quote) -> list[float]:
    return [float(each.usd / found.strategies[0].usd) for each in found.strategies[1:]]


def cost_against_gap(model: str, prefix: int) -> Picture:
    figure, panels = new_figure(2, sharey=True)
    minutes = np.geomspace(1, 240, 500)
    for axes, gaps in zip(panels, ("fixed", "random"), strict=True):
        quotes = [quote(model, Pattern(prefix=prefix, every=60 * m, gaps=gaps)) for m in minutes]
        costs = np.array([_relative(each) for each in quotes]).T
        axes.axhline(1, color=REFERENCE, linewidth=1, label="no caching")
        for strategy, line, style in zip(quotes[0].strategies[1:], costs, _STYLES, strict=False):
            axes.plot(minutes, line, color=style[0], linestyle=style[1], label=strategy.name)
        loses, all_lose = (minutes[np.argmax(line > 1)] for line in (costs[0], costs.min(axis=0)))
        axes.set(xscale="log", ylim=(0, 2.2), xlabel="minutes between requests", ylabel=_RELATIVE)
        axes.set_xticks([1, 5, 20, 60, 240], ["1", "5", "20", "60", "240"])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_title(
            f"With {gaps} gaps, the default loses money\n"
            f"past {loses:.0f} minutes, and every choice past {all_lose:.0f}"
        )
        axes.legend(frameon=False, loc="upper left")
    return Picture(figure, "The cost of each way of caching, against the gap between requests")


def cost_against_hit_rate(models: Sequence[str], prefix: int) -> Picture:
    figure, (axes,) = new_figure(1)
    hit_rates = np.linspace(0, 1, 201)
    costs = np.array(
        [
            [_relative(quote(m, Pattern(prefix=prefix, hit_rate=h)))[0] for h in hit_rates]
            for m in models
        ]
    )
    axes.axhline(1, color=REFERENCE, linewidth=1, label="no caching")
    for model, line, (colour, dashes) in zip(models, costs, _STYLES, strict=True):
        axes.plot(hit_rates, line, color=colour, linestyle=dashes, label=model)
    crossing = np.interp(0, costs[1] - costs[0], hit_rates)
    axes.set(xlabel="hit rate", ylabel=_RELATIVE, ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(f"{models[0]}'s scheme beats {models[1]}'s\nabove a hit rate of {crossing:.1%}")
    axes.legend(frameon=False)
    return Picture(figure, "The cost of a prefix against the hit rate, for several models")


def bill(model: str, prefix: int, fresh: int, output: int, minutes: float, gaps: str) -> Picture:
    pattern = Pattern(prefix=prefix, fresh=fresh, output=output, every=60 * minutes, gaps=gaps)
    found = quote(model, pattern)
    figure, (axes,) = new_figure(1)
    figure.set_figheight(2.9)
    bars = axes.barh(
        [each.name for each in found.strategies],
        [float(each.usd) for each in found.strategies],
        color=[COMPUTED] + [REUSED] * (len(found.strategies) - 1),
    )
    axes.bar_label(bars, [show_dollars(each.usd) for each in found.strategies], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(False, axis="y")
    axes.set(xlabel=f"dollars for {pattern.requests:,} requests to {model}")
    title = f"The cheapest is {found.cheapest.name}"
    if not found.cacheable:
        title = f"Nothing is cached: the prefix is under\nthe minimum of {found.rules.minimum:,}"
    elif gaps == "bursts":
        title += f",\nfor {pattern.burst} requests in a row every {minutes:g} minutes"
    axes.set_title(title)
    return Picture(figure, "The bill under each way of caching")
