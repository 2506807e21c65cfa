"""Prices, the calculator and the prompt template."""

import json
import random
from decimal import Decimal

import genai_prices
import pytest

import minitransformer as mt
from minitransformer.providers.models import HOUR, MINUTES_5, MINUTES_30, MODELS, rules_for
from minitransformer.providers.prices import Rates, dollars, rates_for
from minitransformer.providers.reported import Counts
from minitransformer.providers.usage import Usage
from minitransformer.traffic.calculator import Pattern, quote, quote_own_prices
from tests.helpers import python, run
from tests.serving import SONNET, BareRules, claude, system_ending_at

EXAMPLE = ["--prefix", "8000", "--fresh", "200", "--output", "500", "--requests", "1000"]


def costs(found):
    return {strategy.name: strategy.usd for strategy in found.strategies}


def test_each_token_is_billed_once():
    assert dollars(SONNET, Usage(0, {MINUTES_5: 10_000}, 100, 200)) == Decimal("0.0408")
    assert dollars(SONNET, Usage(0, {MINUTES_5: 1000, HOUR: 3000})) == Decimal("0.02175")
    reported = {
        "prompt_tokens": 5000,
        "prompt_tokens_details": {"cached_tokens": 3000, "cache_write_tokens": 1500},
    }
    usage = Counts(**reported).usage(MINUTES_30)
    rates = Rates(Decimal(1), Decimal(5), Decimal("0.1"), {MINUTES_30: Decimal("1.25")})
    assert rates.dollars(usage) == Decimal("0.002675")


def test_reads_and_writes_count_towards_a_tier_and_requests_do_not():
    at, over = (Usage(60_000, {MINUTES_5: 40_000}, plain, 10) for plain in (0, 1))
    assert dollars("claude-haiku-5-5", over) == 5 * dollars("claude-haiku-5-5", at) + Decimal(
        "0.0000005"
    )
    assert costs(quote("claude-haiku-5-5", Pattern(prefix=1000, hit_rate=0)))[
        "no caching"
    ] == Decimal("0.1")


@pytest.mark.parametrize("model", MODELS)
def test_every_model_is_priced_as_the_package_prices_it(model):
    rules = rules_for(model)
    if model in ("claude-mythos-5", "claude-mythos-5-1"):  # which it does not list
        with pytest.raises(ValueError, match="has no price"):
            rates_for(model, 0)
        return
    has_no_listed_fee = model in ("gpt-6-astra-healthcare", "gpt-6.1-sol-healthcare")
    written = 0 if rules.regime == "automatic" or has_no_listed_fee else 700
    for read in (5000, 300_000):
        theirs = genai_prices.Usage(
            input_tokens=read + written + 30,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=9,
        )
        expected = genai_prices.calc_price(theirs, model, provider_id=rules.provider).total_price
        assert dollars(model, Usage(read, {rules.lifetimes[0]: written}, 30, 9)) == expected


def test_batch_stacks_with_caching_only_where_the_provider_says():
    for model, share in [
        (SONNET, "0.05"),
        ("gpt-5", "0.05"),
        ("gpt-4o", "0.5"),
        ("gpt-4.1", "0.5"),
    ]:
        assert rates_for(model, 9, batch=True).read == Decimal(share) * rates_for(model, 9).plain


def test_a_conversation_that_grows_reads_its_last_turn_and_writes_its_new_one():
    quick, slow = (Pattern(prefix=2000, growth=1000, requests=3, every=gap) for gap in (60, 600))
    assert costs(quote(SONNET, quick))["no caching"] * 10**6 == 3 * 9000
    assert costs(quote(SONNET, quick))["5m"] * 10**6 == 3.75 * 4000 + 0.3 * 5000
    assert costs(quote(SONNET, slow))["5m"] * 10**6 == 3.75 * 9000
    pings = 0.3 * 2 * 5000  # two in each pause
    assert costs(quote(SONNET, slow))["5m, kept alive"] * 10**6 == 3.75 * 4000 + 0.3 * 5000 + pings
    _, output, _ = run("cost", "--prefix", "2k", "--grow", "1k", "--every", "1m", "--json")
    assert json.loads(output)["uncached_usd"] == pytest.approx(
        3e-6 * sum(range(2000, 22_000, 1000))
    )


def test_openai_keeps_a_prefix_for_a_day_by_default_where_it_can():
    defaults = (
        quote(model, Pattern(prefix=8000, every=1200)).strategies[1]
        for model in ("gpt-5.4", "gpt-5.4-mini")
    )
    assert [(each.name, each.hit_rate) for each in defaults] == [("24h", 0.999), ("5m", 0)]


def test_no_hit_is_counted_on_after_hours_even_with_24h():
    assert quote("gpt-5.4", Pattern(prefix=8000, every=7200)).strategies[1].hit_rate == 0


@pytest.mark.parametrize(
    ("model", "factor"),
    [
        *((name, "1.1") for name in ("gpt-5.4", "gpt-5.4-mini", "gpt-6-sol", "claude-haiku-4-5")),
        *((name, "1") for name in ("gpt-5", "gpt-5.2", "gpt-4o", "o3", "claude-sonnet-4-20250514")),
    ],
)
def test_a_regional_endpoint_costs_a_tenth_more_for_later_models(model, factor):
    usual, regional = (
        quote(model, Pattern(prefix=8000, output=9, hit_rate=0.5), regional=each).strategies[1].usd
        for each in (False, True)
    )
    assert regional == usual * Decimal(factor)


def test_another_makers_model_is_not_said_to_have_no_discount():
    with pytest.raises(ValueError, match=r"no caching rules are known.*give --input-price"):
        quote("gemini-2.5-pro", Pattern(prefix=8000, hit_rate=0.5))


def test_break_even_and_the_cheapest():
    found = quote(SONNET, Pattern(prefix=8000, every=1200))
    assert [round(each.break_even, 3) for each in found.strategies[1:3]] == [0.217, 0.526]
    assert costs(found)["5m"] == Decimal("1.25") * costs(found)["no caching"]
    assert found.cheapest.name == "1h"
    assert quote(SONNET, Pattern(prefix=8000, every=7200)).cheapest.name == "no caching"
    assert quote(SONNET, Pattern(prefix=1023, every=1)).cheapest.name == "no caching"
    assert quote("gpt-4o", Pattern(prefix=2006, every=1)).cacheable == 1920


def played(gaps, ttl, ping_every=None):
    """Dollars for the prefix, when the requests really go through the rules."""
    api, usd = BareRules(), Decimal(0)
    body = claude(system=system_ending_at((1100, ttl)))
    for gap in [0, *gaps]:
        while ping_every and gap > ping_every:
            api.clock.now, gap = api.clock.now + ping_every, gap - ping_every
            usd += dollars(SONNET, Usage(api.send(body).read))
        api.clock.now += gap
        usage = api.send(body)
        usd += dollars(SONNET, Usage(usage.read, usage.written_by_lifetime))
    return usd


@pytest.mark.parametrize("every", [60, 240, 300, 301, 1200, 4000])
@pytest.mark.parametrize("gaps", ["fixed", "bursts"])
def test_the_calculator_agrees_with_the_rules(every, gaps):
    waits = [every if gaps == "fixed" or n % 3 == 0 else 0 for n in range(1, 8)]
    found = costs(quote(SONNET, Pattern(prefix=1100, requests=8, every=every, gaps=gaps, burst=3)))
    assert list(found.values())[1:] == [
        played(waits, "5m"),
        played(waits, "1h"),
        played(waits, "5m", 240),
    ]


@pytest.mark.slow
def test_random_gaps_agree_with_the_rules_on_average():
    draw = random.Random(0)
    waits = [draw.expovariate(1 / 400) for _ in range(1499)]
    found = costs(quote(SONNET, Pattern(prefix=1100, requests=1500, every=400, gaps="random")))
    # A standard error here is under 2.5%.
    assert float(played(waits, "5m") / found["5m"]) == pytest.approx(1, abs=0.07)
    assert float(played(waits, "5m", 240) / found["5m, kept alive"]) == pytest.approx(1, abs=0.07)


def test_own_prices():
    pattern = Pattern(prefix=8000, fresh=200, hit_rate=0.95)
    halved = quote_own_prices(SONNET, pattern, {"plain": Decimal("1.5")})
    assert 2 * costs(halved)["1h"] == costs(quote(SONNET, pattern))["1h"]
    own = {"plain": Decimal(1), "output": Decimal(2), "read": Decimal(0)}
    assert costs(quote_own_prices("mine", pattern, own)) == {
        "no caching": Decimal("8.2"),
        "5m": Decimal("0.6"),
    }
    with pytest.raises(ValueError, match="no caching rules"):
        quote_own_prices("mine", pattern, {"plain": Decimal(1)})


def test_the_command():
    code, output, errors = run("cost", "--model", SONNET, *EXAMPLE, "--hit-rate", "0.95", "--json")
    assert code == 0, errors
    found = json.loads(output)
    assert (found["uncached_usd"], found["cached_usd"]) == (32.10, 11.88)
    assert found["prices"] == f"genai-prices {genai_prices.__version__}"
    _, output, _ = run("cost", "--model", SONNET, "--model", "gpt-5.6", *EXAMPLE, "--every", "20m")
    assert "Cheapest of all: claude-sonnet-4-6, 1h." in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "claude-sonnet-4-66", "--hit-rate", "1"], f"Near matches: {SONNET}"),
        (["--hit-rate", "95"], "from 0 to 1"),
        (["--hit-rate", "nan"], "from 0 to 1"),
        ([], "either --hit-rate"),
        (["--every", "soon"], "expected a time"),
        (["--every", "1m", "--input-price", "-3"], "a price"),
    ],
)
def test_bad_input_gets_no_price(arguments, message):
    code, output, errors = run("cost", *EXAMPLE, *arguments)
    assert (code, output) == (2, "")
    assert message in errors


def test_the_bill_needs_no_jax():
    program = (
        "import sys, minitransformer.cli.cost, minitransformer.cli.explain, minitransformer.survey;"
    )
    assert python("-c", program + "sys.exit('jax' in sys.modules)") == (0, "", "")


def test_a_template_in_both_layouts():
    form = mt.PromptTemplate("Q1 {{x}}\nA: {an email}\nQ2\nA: {n} of {n}", closing="Reply.")
    answers = {"an email": "{n}@a.example", "n": 3}
    assert form.filled_in(answers) == [
        {"type": "text", "text": "Q1 {x}\nA: ", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "{n}@a.example\nQ2\nA: 3 of 3\n\nReply."},
    ]
    assert form.fixed_first(answers, marker="openai") == [
        {
            "type": "text",
            "text": "Q1 {x}\nA: [an email]\nQ2\nA: [n] of [n]",
            "prompt_cache_breakpoint": {"mode": "explicit"},
        },
        {"type": "text", "text": "\n\nAnswers:\nan email: {n}@a.example\nn: 3\n\nReply."},
    ]
    assert mt.PromptTemplate("{a}!").filled_in({"a": 1}) == [{"type": "text", "text": "1!"}]
    with pytest.raises(ValueError, match=r"no answer: \['n'\].*no blank: \['m'\]"):
        form.fixed_first({"an email": "", "m": 1})
    for bad in ("{", "{}", '{"name": 1}'):
        with pytest.raises(ValueError, match="write it twice"):
            mt.PromptTemplate(bad)
