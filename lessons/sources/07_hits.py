# %% [markdown]
r"""
# 7. What does a hit save?

A request has two phases. *Prefill* reads the prompt and ends with the first token of the reply;
*decode* then writes the rest, a token at a time. If the prompt starts with tokens whose keys and
values (their *KV*) are in a store, prefill can skip them. That is a **hit**, and a request without
one is **cold**.

In this lesson you work out what a hit should save, and then time it. Allow 30 minutes, and close
other busy programs.

**Predict first.** A prompt has 4,200 tokens, of which 4,000 are stored. Only one token in 21 is
left to compute. Does the first token arrive 21 times sooner, more, or less? And how much faster
does the rest of the reply come?
"""

# %%
import numpy as np

import minitransformer as mt
from minitransformer import survey
from minitransformer.bench.prefix import hit_against_cold
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import bench_engine, random_model, random_tokens
from minitransformer.course import charts, diagrams
from minitransformer.course.checking import check, solution
from minitransformer.course.experiments import decode_after_hit_and_cold, lesson_plan
from minitransformer.model import costs

plan, timer = lesson_plan(), Timer()
model = random_model(plan.config)  # four of SmolLM2's layers; time does not depend on the weights

# %% [markdown]
r"""
## A hit, by hand

There is no special machinery. `prefill` appends tokens to whatever cache it is given, so a hit is
a prefill that starts from a cache that is not empty.
"""

# %%
prefix, suffix = random_tokens(300), random_tokens(20, seed=1)
empty = mt.KVCache.empty(model.config, capacity=512)

_, stored = mt.prefill(model, prefix, empty)  # an earlier request did this
hit, _ = mt.prefill(model, suffix, stored)
cold, _ = mt.prefill(model, prefix + suffix, empty)
assert np.allclose(hit, cold, atol=1e-4)

# %% [markdown]
r"""
An `Engine` does the same, with a store that finds the longest matching prefix. It keeps KV in small
pieces of memory called *pages*, so a request can read the stored ones where they lie, with no need
to copy the prefix. `warm_up` compiles everything first, so that no timing below includes it.
`max_new_tokens=0` reads a prompt and writes nothing.
"""

# %%
engine = bench_engine(model, plan.capacity)
engine.warm_up(batches=False)

engine.generate(prefix, max_new_tokens=0)
reply = engine.generate(prefix + suffix, max_new_tokens=1)
print(f"{reply.cached_tokens} tokens reused, {reply.computed_tokens} computed")
assert reply.cached_tokens == len(prefix)
assert np.allclose(reply.logits, hit, atol=1e-4)

# %% [markdown]
r"""
## What it should save

Say $p$ tokens are stored and $s$ are new. A model's work has two parts, and a hit treats them
differently.

The **matrices** cost the same for every token. A hit runs $s$ tokens in place of $p + s$.

**Attention** costs the same for every *pair* of a token and one at or before it. The pairs form a
triangle with a row for each token. A hit skips the top $p$ rows, but those are the short ones. Each
of the $s$ rows that remain still reaches back across the whole prefix:

$$\text{cold: } \frac{(p+s)(p+s+1)}{2} \text{ pairs}$$

$$\text{hit: } s\,p + \frac{s(s+1)}{2} \text{ pairs}.$$
"""

# %%
diagrams.skipped_rows()

# %%
p, s = 4000, 200
cold_pairs, hit_pairs = (p + s) * (p + s + 1) // 2, s * p + s * (s + 1) // 2
assert (cold_pairs, hit_pairs) == (costs.causal_pairs(p + s), costs.causal_pairs(s, cached=p))

by_flops = costs.step_flops(model.config, p + s) / costs.step_flops(model.config, s, cached=p)
print(f"by tokens:            {(p + s) / s:.1f} times less")
print(f"by attention's pairs: {cold_pairs / hit_pairs:.1f} times less")
print(f"this model's FLOPs:   {by_flops:.1f} times less")

# %% [markdown]
r"""
So for these lengths, 21 is a ceiling. A model's saving in arithmetic lies between the first two
figures, nearer to the second the more of its work is attention.

## What it does save

Now we measure the *time to first token*, or TTFT. We go through the engine, so that finding the
prefix is counted too. This is the slowest cell of the lesson. Grey lines are the same experiment,
cold above and hit below, on a device recorded in the repository.
"""

# %% tags=["timed"]
engine.store.clear()
points = hit_against_cold(engine, plan.prefixes, plan.suffixes, timer)
charts.hit_against_cold(points)

# %% [markdown]
r"""
Three things to see. On a GPU, fixed costs can hide them at the shorter prefixes.

- The longer the prefix and the shorter the suffix, the larger the gain. So a claim such as "caching
  makes it 16 times faster" means nothing without both lengths.
- The hit's line is not flat. A stored prefix is not free: every new token attends to all of it.
- In the second panel, the gain at 4,000 usually falls short of what we counted in FLOPs. The 200
  new tokens are padded to one of the few sizes that are compiled, and every call has a fixed cost.

## The rest of the reply

After the first token, a cold request and a hit have the same cache, holding the same numbers. So a
decode step should take the same time in both. That time is known as *TPOT*, the time per output
token, or as the *inter-token latency*. We time it both ways.
"""

# %% tags=["timed"]
cold_first, hit_first = points[-2:]  # the longest prefix, with the longer suffix
prompt_length = plan.prefixes[-1] + plan.suffixes[-1]
after_cold, after_hit = decode_after_hit_and_cold(engine, prompt_length, timer)

charts.timelines(
    first_token=(cold_first.timing.median, hit_first.timing.median),
    per_token=(after_cold.timing.median, after_hit.timing.median),
    reply=100,
)

# %% [markdown]
r"""
The grey bars are the same length, give or take noise. A hit makes the reply *start* sooner, and
does not make its own steps any faster. (On a busy server it does help everyone's replies to flow,
since they no longer wait behind the prefill that it skipped. Lesson 10 shows that wait.) With $P$
for the prefill's time and $D$ for a decode step, the share of the whole request that is saved, for
a reply of $m$ tokens, is

$$\frac{P_\text{cold} - P_\text{hit}}{P_\text{cold} + (m - 1)\,D}.$$

That is the curve in the second panel. "Caching cuts latency by 80%" can be true for a long prompt
with a short reply, and is not true for a long reply.

## On a real prompt

A town library has a model read its members' surveys. Each prompt is some fixed instructions, and
then six questions with one member's answers. Each answer can go in the blank after its question, or
all of them at the bottom. Here is how the two layouts begin and end.
"""

# %%
for layout in (survey.answers_in_the_blanks, survey.answers_at_the_bottom):
    lines = [line[:70] for line in layout(survey.ANSWERS["Ana"]).splitlines()[:-2]]
    print(f"{layout.__name__}:", *lines[:4], "...", *lines[-2:], sep="\n    ")

# %% [markdown]
r"""
A chat model takes the instructions as a *system* message, and the survey as a *user* message. We
send one member's survey, and then time the next member's. The first run downloads SmolLM2 (270 MB).
"""

# %% tags=["timed"]
smol = mt.Engine.load(capacity=512)


def ask(layout, person):
    form = layout(survey.ANSWERS[person])
    messages = [
        {"role": "system", "content": survey.INSTRUCTIONS},
        {"role": "user", "content": form},
    ]
    return smol.chat(messages, max_new_tokens=0)


def second_request(layout):
    smol.store.clear()
    ask(layout, "Ana")
    return ask(layout, "Bo")


reused = []
for layout in (survey.answers_in_the_blanks, survey.answers_at_the_bottom):
    reply = second_request(layout)  # which also compiles what it needs
    seconds = second_request(layout).time_to_first_token
    reused.append(reply.cached_tokens)
    print(
        f"{layout.__name__}: {reply.cached_tokens} tokens reused, "
        f"{reply.computed_tokens} computed, first token in {seconds * 1000:,.0f} ms"
    )
assert reused[1] > 2 * reused[0]

# %% [markdown]
r"""
With the answers in the blanks, the shared prefix ends at the email address, and the five questions
after it are computed again for every member. Moving the answers to the bottom recovers them. It
also gives the model a different prompt, so check that its replies are still good.

## Exercise

Write a prefill that uses a hit. You are given the cache of an *earlier* prompt, whose first
`shared` tokens are the same as yours. It may go on with other tokens after those, and
`cache.truncated(n)` gives a cache of just the first `n`. Compute as few tokens as you can. Think
about what should happen when `shared` is 0, and when it is the whole of your prompt: logits come
only from running a token.
"""


# %%
def resume_prefill(model, tokens, cache, shared):
    """Return the logits of the last of `tokens`."""
    raise NotImplementedError


check(resume_prefill)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(resume_prefill)

# %% [markdown]
r"""
## What to remember

- A hit skips the prefix's rows of attention. The new tokens still attend to the whole prefix, so
  the saving is less than the ratio of tokens.
- A hit shortens the wait for the first token. The reply's own steps cost what they did.
- A speed-up depends on the prefix, the suffix, the reply and the device, so measure your own.

**To read.** Zheng and others, [SGLang](https://arxiv.org/abs/2312.07104), section 3. Kwon and
others, [PagedAttention](https://arxiv.org/abs/2309.06180), on sharing KV without copying it. In
the package: `borrow` in [paged_store.py](../minitransformer/store/paged_store.py).

Next: [8. Does caching change the answer?](08_same_answer.ipynb) ·
[Written problems](problems.md#7-hits) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
