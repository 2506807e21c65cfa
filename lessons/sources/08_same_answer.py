# %% [markdown]
r"""
# 8. Does caching change the answer?

A prompt cache keeps the keys and values (the *KV*) of a prompt's first tokens, and a later request
resumes from them. On paper the result is the same as computing everything afresh. But computers
round, and caches have bugs, and a broken cache does not crash: it goes on writing fluent text.

In this lesson you learn to tell rounding from a bug. Allow 25 minutes. The first run downloads
SmolLM2 (270 MB).

**Predict first.** You plant a bug in a cache, and compare the model's text with that of correct
code. Is one token of it enough to show the bug? Are 50?
"""

# %%
from functools import partial

import numpy as np

import minitransformer as mt
from minitransformer.course import bugs, charts
from minitransformer.course.checking import check, solution
from minitransformer.model.attention import causal_attention

# %% [markdown]
r"""
## Why "the same" needs a tolerance

A float32 keeps about seven significant digits, and every addition rounds to them. So the order of a
sum matters.
"""

# %%
numbers = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
forwards, backwards = np.cumsum(numbers)[-1], np.cumsum(numbers[::-1])[-1]
print(f"forwards {forwards:.6f}, backwards {backwards:.6f}")
assert forwards != backwards

# %% [markdown]
r"""
Each rounding is off by up to $2^{-24}$, about $6 \times 10^{-8}$, of the running total. The errors
are as often up as down, so $N$ of them grow like $\sqrt{N}$ and not like $N$. With sums of about a
thousand terms and results of about ten, expect $6 \times 10^{-8} \cdot \sqrt{1000} \cdot 10
\approx 2 \times 10^{-5}$. That is a rough guide, but it tells us the size of an innocent
difference. bfloat16, the 2-byte format that servers commonly use, rounds at $2^{-8}$: 65,536 times
as coarsely.

## The comparison, by hand

A model's output is its *logits*, a score for every token that could come next. We compute them by
three routes: a forward pass with no cache, which we call `plain`; a cold prefill of the whole
prompt; and a prefill that resumes after 20 tokens. We call that number of reused tokens the
*split*.
"""

# %%
model, tokenizer = mt.load(), mt.load_tokenizer()
tokens = tokenizer.encode(
    "The library opens at nine and closes at five. Members may borrow ten books for three weeks, "
    "and renew them twice. Late books cost ten cents for each"
)


def empty():
    return mt.KVCache.empty(model.config, capacity=64)


plain = bugs.plain(model, tokens)  # model(tokens)[-1], compiled
cold, _ = mt.prefill(model, tokens, empty(), donate=True)
_, stored = mt.prefill(model, tokens[:20], empty(), donate=True)
resumed, _ = mt.prefill(model, tokens[20:], stored, donate=True)

print(f"resumed against no cache:       {np.abs(resumed - plain).max():.1e}")
print(f"resumed against a cold prefill: {np.abs(resumed - cold).max():.1e}")
assert np.allclose(resumed, plain, rtol=0, atol=1e-3)
assert np.allclose(resumed, bugs.resume(model, tokens, split=20), rtol=0, atol=1e-3)

# %% [markdown]
r"""
The uncached pass adds things up in another order, and differs by about as much as we estimated. On
the CPUs that were tested, the second line is exactly 0: the package takes care to add in the same
order wherever a prompt is split. Most engines do not. Their order of adding depends on the size of
a step, so your logits depend slightly on who else is in the batch. Code that avoids this is said to
have *batch invariance*.

## Four planted bugs

Here is a resumed prefill written out, with a switch for each of four mistakes that are easy to
make. `causal_attention` lets a query see the keys whose positions are at most its own.

| Bug | What goes wrong |
|---|---|
| position | The new tokens count their positions from 0, as if they began the prompt |
| mask | Each new token can see one token into its future |
| stale slots | Four slots left in the buffer by an earlier request are attended to |
| other weights | The stored KV came from a copy of the model with slightly different weights |

Each bug changes one line.
"""


# %%
def resume_by_hand(split, bug=None):
    author = bugs.lightly_tuned(model) if bug == "other weights" else model
    cache = bugs.prefix_cache(author, tokens, split)  # its unused slots hold an earlier request's
    new, slots = np.arange(split, len(tokens)), np.arange(cache.capacity)
    positions = new - split if bug == "position" else new
    query_positions = new + 1 if bug == "mask" else new
    key_positions = np.where(slots < len(tokens), slots, 999)  # 999 is in every query's future
    if bug == "stale slots":
        key_positions[len(tokens) : len(tokens) + 4] = 0

    x = model.embed(np.array(tokens[split:]), positions)
    for block, old_keys, old_values in zip(model.blocks, cache.keys, cache.values, strict=True):
        queries, keys, values = block.before_attention(x, positions)
        keys, values = old_keys.at[:, new].set(keys), old_values.at[:, new].set(values)
        attended = causal_attention(queries, keys, values, query_positions, key_positions)
        x = block.after_attention(x, attended)
    return model.unembed(x)[-1]


planted = bugs.planted(model)
print(f"{'no bug':14} moves a logit by {np.abs(resume_by_hand(20) - plain).max():.5f}")
for name in planted:
    by_hand = resume_by_hand(20, name)
    print(f"{name:14} moves a logit by {np.abs(by_hand - plain).max():.5f}")
    assert np.allclose(by_hand, planted[name](tokens, 20), atol=1e-3)

# %% [markdown]
r"""
`bugs.planted` has the same four, and `bugs.resume` the correct code, each compiled once for all
splits. We measure them against the uncached pass at several splits. We add the *correct* code in
bfloat16, against an uncached pass in bfloat16.
"""

# %%
splits = [*range(2, len(tokens) - 1, 4), len(tokens) - 1]
coarse = mt.load(dtype="bfloat16")
correct = {"float32": partial(bugs.resume, model), "bfloat16": partial(bugs.resume, coarse)}

logits = {
    name: np.array([resume(tokens, split) for split in splits])
    for name, resume in (correct | planted).items()
}
errors = {name: np.abs(rows - plain).max(axis=1) for name, rows in logits.items()}
errors["bfloat16"] = np.abs(logits["bfloat16"] - bugs.plain(coarse, tokens)).max(axis=1)

tolerance = 1e-3  # for this model's 30 layers; a small model can be held to 1e-4
assert errors["float32"].max() < tolerance
assert all(errors[name].max() > tolerance for name in planted)
charts.logit_errors(
    splits,
    {name: errors[name] for name in correct},
    {name: errors[name] for name in planted},
    tolerance,
)

# %% [markdown]
r"""
The vertical axis is logarithmic. In float32 there is a wide, empty band between rounding and the
bugs, and any tolerance inside it tells them apart. Set it from the rounding that you measure, never
by raising it until a test passes. Where a correct line is perfectly flat, the split changed no bit
at all.

Two warnings are in the picture too. At the last split the mask bug vanishes, because a suffix of
one token has no future to see: a test at one split can miss a bug. And in bfloat16, two correct
routes round so differently that a small bug could hide between them. That is no fault of the cache.
It is a reason to test in float32, even if you serve in bfloat16.

## Would the text have told us?

Now for your prediction. A common test is to generate with and without the cache, and compare the
text. That looks only at which logit is the highest. For three prompts, each resumed half-way, we
find the first of 50 tokens at which each bug would write something else.
"""

# %%
openings = [
    "The library opens at nine and closes at five. Late books cost ten cents for each",
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday,",
    "The old lighthouse keeper had not seen a ship for years, until one night he",
]
partings = [bugs.first_different_token(model, tokenizer.encode(text), planted) for text in openings]
print(f"{'':14} the first token that differs, for each prompt")
for name in planted:
    print(f"{name:14}", *(f"{each[name] or 'none':>6}" for each in partings))

at_once, ever = (sum(0 < each[name] <= n for each in partings for name in planted) for n in (1, 50))
print(f"of 12 trials, one token finds the bug in {at_once}, and 50 tokens find it in {ever}")

# %% [markdown]
r"""
One token shows only the largest bugs. Where a model is sure of what comes next, a bug has to be
large to change its mind. Fifty tokens do better, since sooner or later two tokens are nearly tied.
But a small bug, or a text that is easy to predict, can still get through, where the logits showed
all four from a single token. The converse holds too: where two tokens are nearly tied, innocent
rounding can swap them, and the texts differ from there on. Equal text does not prove a cache right,
and different text does not prove it wrong.

## Is the reply stored?

The name "prompt cache" suggests a table from prompts to answers. It is not one. What is stored is
the model's reading of the prompt, and the reply is written afresh each time. Here is one prompt,
three times. At `temperature=1.0` each token is drawn at random by its probability, and the `seed`
fixes the draws.
"""

# %%
engine = mt.Engine(model, tokenizer, capacity=64)
prompt = "My favourite thing about the library is"

replies = [engine.generate(prompt, 8, temperature=1.0, seed=seed) for seed in (1, 2, 3)]
for reply in replies:
    print(f"{reply.cached_tokens} of {reply.prompt_tokens} tokens reused: {reply.text!r}")

assert replies[-1].cached_tokens == replies[-1].prompt_tokens - 1
assert len({reply.text for reply in replies}) > 1
for seed, reply in enumerate(replies, start=1):
    uncached = engine.generate(prompt, 8, temperature=1.0, seed=seed, use_cache=False)
    assert uncached.tokens == reply.tokens

# %% [markdown]
r"""
The hits give different replies, and each is the reply that its seed gives with no cache at all.

## Exercise

Write the test. It is run five times on the two-layer model `tiny`: once with correct code, which it
must accept, and once with each planted bug, which it must reject by failing an `assert` (or
returning `False`). Choose your own tokens (up to 60 ids, each from 0 to 255), your splits and your
tolerance.
"""


# %%
def test_resume(resume, plain):
    """`resume(tokens, split)` and `plain(tokens)` each give the last token's logits.

    `split` is the number of tokens reused, from 0 to len(tokens) - 1.
    """
    raise NotImplementedError


check(test_resume)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(test_resume)

# %% [markdown]
r"""
## What to remember

- A correct cache changes the logits by rounding at most. It stores KV, never the reply.
- Compare logits, in float32, at many splits. Text is a weak test.
- Plant bugs, to learn whether your test can fail.

**To read.** Goldberg, *What Every Computer Scientist Should Know About Floating-Point Arithmetic*
(1991). In the package: [how its own cache is tested](../docs/correctness.md).

Next: [9. How does a server share and forget?](09_sharing.ipynb) ·
[Written problems](problems.md#8-the-same-answer) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
