# %% [markdown]
r"""
# 14. When does caching lose money?

"Caching takes 90% off the bill." On many models a cached token does cost a tenth of a plain one,
though on some it costs half. But not every token is cached, not every request hits, and a miss
often costs extra. In this lesson you derive the bill, find where caching starts to pay, and test
some popular advice. Allow 30 minutes. You need no API key and no download.

A few words, if you skipped lesson 13. A prompt's shared *prefix* is **written** to the cache on a
miss and **read** on a hit. The rest of the prompt is **plain**. An entry has a *lifetime*, which
starts again at each read. A *marker* in the request says where the prefix ends, and one that is
under the model's *minimum* length is not cached.

**Predict first.** A job sends the same long prompt every 20 minutes. You turn on caching, with the
default lifetime of five minutes. What happens to the prompt's cost: down 90%, down a little, no
change, or up?
"""

# %%
import json
import random

import ipywidgets

from minitransformer import survey
from minitransformer.course import money
from minitransformer.course.checking import check, solution
from minitransformer.providers.prices import SOURCE, dollars, rates_for
from minitransformer.providers.usage import Usage
from minitransformer.traffic.calculator import Pattern, quote
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain

MODEL, FIVE_MINUTES, HOUR = "claude-sonnet-4-6", 300, 3600
rates = rates_for(MODEL, prompt_tokens=10_000)
price, output_price = float(rates.plain) / 1e6, float(rates.output) / 1e6  # dollars per token
r = float(rates.read / rates.plain)
w, w_hour = (float(rates.write[lifetime] / rates.plain) for lifetime in (FIVE_MINUTES, HOUR))
print(f"{MODEL}, from {SOURCE}: ${rates.plain} in and ${rates.output} out, per million")
print(f"a read costs {r} times the input price; a write {w} times, or {w_hour} for an hour")

# %% [markdown]
r"""
## The bill, by hand

Call the price of a plain token 1, of a read $r$, and of a write $w$. If a share $h$ of the requests
hit, a token of the prefix costs on average

$$h\,r + (1 - h)\,w.$$

The rest of the prompt and the output cost what they always did. Take 1,000 requests with a prefix
of 8,000 tokens, 200 more of their own and 500 out, of which 95% hit.
"""

# %%
h = 0.95
untouched = 200 * price + 500 * output_price
uncached = 1000 * (8000 * price + untouched)
cached = 1000 * (8000 * price * (h * r + (1 - h) * w) + untouched)

pattern = Pattern(prefix=8000, fresh=200, output=500, hit_rate=h)
no_cache, short, long = quote(MODEL, pattern).strategies  # five minutes, and an hour
assert (round(uncached, 2), round(cached, 2)) == (float(no_cache.usd), float(short.usd))
print(f"${uncached:.2f} becomes ${cached:.2f}: {1 - cached / uncached:.1%} off the bill")
print(f"and {1 - (h * r + (1 - h) * w):.2%} off the prefix")

# %% [markdown]
r"""
Even the prefix does not get 90% off, because one miss costs as much as a dozen hits. With no hits
at all it costs $w$, which is *more* than no caching. How many reads does one write need to pay for
itself? One write and $k$ reads cost $w + k\,r$, against $1 + k$ without a cache.
"""

# %%
for name, write in [("5 minutes", w), ("1 hour", w_hour)]:
    k = next(k for k in range(100) if write + k * r < 1 + k)
    print(f"{name}: pays with {k} read(s), at {write + k * r:.2f} against {1 + k}")
print(f"as a hit rate, the 5-minute cache breaks even at {short.break_even:.1%}", end="")
print(f", and the 1-hour cache at {long.break_even:.1%}")

# %% [markdown]
r"""
## The gap between requests

You do not choose the hit rate. It follows from the gaps between requests: one hits if its gap is no
longer than the lifetime $L$. With fixed gaps that is all or nothing. With requests that come at
random, $g$ apart on average, a gap exceeds $L$ with probability $e^{-L/g}$, so $h = 1 - e^{-L/g}$.

There is one more choice. A *keep-alive* sends the prefix again every four minutes, asking for no
output, so that the entry never expires. Each such ping costs a read.
"""

# %%
money.cost_against_gap(MODEL, prefix=8000)

# %% [markdown]
r"""
That answers the prediction. At 20 minutes the default writes every time and never reads, so the
cost goes **up** by a quarter. The one-hour cache fits that job. With gaps much over an hour, it is
best not to cache.

A keep-alive is often called nearly free. Count it:
"""

# %%
pings = 24 * 60 / 4
print(f"a day of pings costs as much as {pings * r:.0f} plain prefixes")
print(f"a rewrite is the cheaper after {4 * (w - r) / r:.0f} idle minutes")

# %% [markdown]
r"""
## Providers side by side

OpenAI's models before GPT-5.6 have no write fee, so $w = 1$ and caching can never lose. But on
gpt-4o a read is half price, not a tenth. Which scheme is the better depends on how much repeats.
Each model is shown against its own uncached price, so this compares the schemes, not the models.
(The *Batch API*, further down, sells requests at half price to those who can wait for hours. It has
nothing to do with lesson 10's batches.)
"""

# %%
money.cost_against_hit_rate([MODEL, "gpt-4o", "gpt-5"], prefix=5120)

# %%
for model in (MODEL, "gpt-4o"):
    none, default, *_ = quote(model, Pattern(prefix=5000, requests=10_000, hit_rate=1)).strategies
    print(f"{model}, 10,000 hits on 5,000 tokens: ${none.usd:.2f} becomes ${default.usd:.2f}")

for model in ("gpt-4o", "gpt-5", MODEL):
    batched_read = rates_for(model, 5000, batch=True).read / rates_for(model, 5000).plain
    print(f"{model}: a read through the Batch API is {1 - batched_read:.0%} off")

# %% [markdown]
r"""
(gpt-4o caches in steps of 128, so 8 of the 5,000 tokens stay plain. Its batch and cache discounts
do not multiply; from GPT-5 on they do.)

## Three pieces of advice

**"Pad a short prefix up to the minimum."** A prefix of $p$ tokens under the minimum $m$ costs $p$.
Padded, it costs $m\,(h\,r + (1 - h)\,w)$. So padding pays whenever $p$ is more than that. Each
model has its own $m$ and $r$.
"""

# %%
for model in ("claude-sonnet-5-5", MODEL, "claude-opus-4-7", "claude-haiku-4-5"):
    minimum = quote(model, Pattern(prefix=0, hit_rate=h)).rules.minimum
    none, default, *_ = quote(model, Pattern(prefix=minimum, hit_rate=h)).strategies
    least = minimum * default.usd / none.usd
    print(f"{model}: minimum {minimum:,}; at 95% hits, pad from {least:,.0f} tokens up")

# %% [markdown]
r"""
**"Deep in a conversation, a small model costs more than staying."** Each model has its own cache.
To stay is to read the history. To switch is to write all of it again, and then to pay less for each
token of output. So staying wins only for replies below some length. A third way is to have the
large model write a short summary, and hand that over.
"""


# %%
def next_turn(model, history, output, is_cached):
    usage = (
        Usage(history, {}, 0, output) if is_cached else Usage(0, {FIVE_MINUTES: history}, 0, output)
    )
    return dollars(model, usage)


for large, small, history in [
    ("claude-opus-4-6", "claude-haiku-4-5", 100_000),
    ("claude-opus-5-5", "claude-haiku-5-5", 100_000),
    ("claude-opus-5-5", "claude-haiku-5-5", 100_001),  # which is in Haiku 5.5's dearer tier
]:
    even = next(
        output
        for output in range(0, 100_000, 10)
        if next_turn(small, history, output, False) <= next_turn(large, history, output, True)
    )
    stay, switch = next_turn(large, history, 1000, True), next_turn(small, history, 1000, False)
    hand_off = next_turn(large, history, 500, True) + next_turn(small, 500, 1000, False)
    print(f"{large} to {small}, {history:,} in: switching pays from {even:,} tokens out")
    print(f"  for 1,000 out: stay ${stay:.3f}, switch ${switch:.3f}, hand off 500 ${hand_off:.3f}")

# %% [markdown]
r"""
The advice is true of one pair of models and false of the next. A hand-off saves little on a single
short task, since the large model still reads the history and writes the summary. It pays as the
small model's share of the output grows.

**"Never summarise the history: it breaks the cache."** It does, once. After that, every turn reads
a shorter history.
"""

# %%
once = next_turn(MODEL, 100_000, 5000, True) + next_turn(MODEL, 5000, 0, False)
per_turn = next_turn(MODEL, 100_000, 0, True) - next_turn(MODEL, 5000, 0, True)
print(f"100,000 tokens into 5,000 costs ${once:.3f}, and pays back in {once / per_turn:.1f} turns")

# %% [markdown]
r"""
## The order of a prompt, in dollars

Most money is lost not to lifetimes but to a prefix that changes. `explain` prices a log of requests
under the provider's rules, with estimated tokens. Here are 200 requests, ten seconds apart, with
the same content arranged in different ways. Each has a marker on its system text. The model is
Sonnet 5.5, on which a read costs a twentieth.
"""

# %%
draw = random.Random(0)
examples = [f"Question: {question}\nAnswer: See the handbook.\n" for question in survey.QUESTIONS]
orders = ["".join(draw.sample(examples, 6)) for _ in range(200)]
document = survey.HANDBOOK
arrangements = {  # the system text and the user's message, for request number n
    "all fixed text first": lambda n: (orders[0] + document, f"Question {n}"),
    "examples: one of three sets": lambda n: (orders[n % 3] + document, f"Question {n}"),
    "examples shuffled": lambda n: (orders[n] + document, f"Question {n}"),
    "the document after the question": lambda n: (orders[0], f"Question {n}\n{document}"),
    "a timestamp in the system text": lambda n: (f"Time {n}\n{orders[0]}{document}", "Question"),
}
for name, arrange in arrangements.items():
    log = []
    for n, (system, question) in enumerate(map(arrange, range(200))):
        request = {
            "model": "claude-sonnet-5-5",
            "system": [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}],
            "messages": [{"role": "user", "content": question}],
        }
        log.append({"timestamp": 10 * n, "request": request})
    report = explain(parse_log(json.dumps(log)))
    causes = ", ".join(finding.cause for finding in report.findings) or "no findings"
    print(f"{name:32} {report.usd / report.uncached_usd:.2f} of the uncached cost ({causes})")

# %% [markdown]
r"""
A shuffle or a timestamp makes caching cost more than it would to switch it off. Three fixed sets of
examples cost almost as little as one, since each set is still read again within five minutes.
`explain` reports their two extra writes all the same, since one order would be cheaper still.

## Your own traffic

Here is the calculator for one pattern, and then the same with sliders. `minutes` is the gap between
requests. With `bursts`, ten requests come one straight after another, and the gap is between one
such burst and the next. In a terminal, this is [`minitransformer cost`](../docs/bill.md).
"""

# %%
example = {"prefix": 8000, "fresh": 200, "output": 500, "minutes": 20, "gaps": "random"}
money.bill(MODEL, **example)

# %%
sliders = ipywidgets.interact(
    money.bill,
    model=[MODEL, "claude-opus-5-5", "claude-haiku-4-5", "gpt-4o", "gpt-5", "gpt-5.6"],
    prefix=ipywidgets.IntSlider(example["prefix"], 0, 50_000, 500),
    fresh=ipywidgets.IntSlider(example["fresh"], 0, 5000, 100),
    output=ipywidgets.IntSlider(example["output"], 0, 5000, 100),
    minutes=ipywidgets.IntSlider(example["minutes"], 1, 120),
    gaps=ipywidgets.Dropdown(options=["fixed", "random", "bursts"], value=example["gaps"]),
)

# %% [markdown]
r"""
## Exercise

Find the hit rate at which caching costs exactly what no caching does. `write` and `read` are
multiples of the plain price, such as 1.25 and 0.1. Return a share, from 0 to 1.
"""


# %%
def break_even_hit_rate(write, read):
    raise NotImplementedError


check(break_even_hit_rate)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(break_even_hit_rate)

# %% [markdown]
r"""
## What to remember

- The discount applies to the prefix, on a hit. Misses, the rest of the prompt and the output dilute
  it, and with a write fee a low hit rate loses money.
- Choose the lifetime from the gaps between requests that share a prefix.
- Rules of thumb go out of date when prices change, so do the arithmetic with today's prices.

**To read.** [Popular claims, and how each held up](../docs/claims.md). In the package:
[calculator.py](../minitransformer/traffic/calculator.py) and
[prices.py](../minitransformer/providers/prices.py).

Next: [15. Why does attention need no n² memory?](15_flash_attention.ipynb) ·
[Written problems](problems.md#14-money) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
