# %% [markdown]
r"""
# 11. Can the cache be smaller?

A cache holds a key and a value for every token, in every layer. Its size decides how many people a
device can serve. There are two ways to shrink it without training a new model: keep fewer tokens,
or keep fewer bits of each number. Unlike everything so far, both change the model's answers. In
this lesson you measure by how much.

You need attention, logits and RoPE (lessons 1 and 2), and the KV cache (lesson 4). Allow 30
minutes. The first run downloads SmolLM2 (270 MB).

**Predict first.** You can keep 68 tokens of a text of 512. One choice is the latest 68. Another is
the latest 64, and the text's very first 4. Which predicts the text better, and by much?
"""

# %%
from itertools import product

import jax
import numpy as np

import minitransformer as mt
from minitransformer import survey
from minitransformer.course import cache_charts, diagrams
from minitransformer.course.checking import check, solution
from minitransformer.model.attention import causal_attention, causal_scores
from minitransformer.model.layers import rotate

model, tokenizer = mt.load(), mt.load_tokenizer()
tokens = tokenizer.encode("\n".join([survey.HANDBOOK, *survey.QUESTIONS]))[:513]
inputs, targets = tokens[:-1], tokens[1:]

# %% [markdown]
r"""
## A measure of harm

The softmax of a model's logits gives a probability for each token that might come next. We look at
the probability $p$ that it gave to the token that really did. *Perplexity* is $e$ to the power of
the mean of $-\log p$. A perplexity of 20 means that the model was as unsure as if it were choosing
evenly among 20 tokens. Lower is better.

`model(inputs, attention=...)` runs a function of ours in place of attention, in every layer. Its
arrays have an axis for heads, and the queries have two, since heads come in groups (lesson 2).
`now` is the queries' positions, and `then` the keys'.
"""


# %%
def log_chances(logits):
    return np.asarray(jax.nn.log_softmax(logits))


def perplexity(logs):
    return np.exp(-logs[np.arange(len(targets)), targets].mean())


seen = []  # for each layer: its attention weights, keys and values


def watching(queries, keys, values, now, then):
    seen.append(
        (jax.nn.softmax(causal_scores(queries, keys, now, then))[:, :, -100:], keys, values)
    )
    return causal_attention(queries, keys, values)


exact = log_chances(model(inputs, attention=watching))
print(f"with every token kept, the perplexity is {perplexity(exact):.1f}")

# %% [markdown]
r"""
## Fewer tokens

A *sliding window* lets each token see only the latest few. Whatever has left the window can then be
dropped. We compare that with a window plus the very first tokens, which are called *sinks*.
"""

# %%
diagrams.sinks_and_window()


# %%
def keeping(sinks, window):
    def attention(queries, keys, values, now, then):
        is_kept = (then < sinks) | (now[:, None] - then < window)
        scores = np.where(is_kept, causal_scores(queries, keys, now, then), -np.inf)
        return jax.nn.softmax(scores) @ values[:, None]

    return attention


def harm(sinks, window):
    if sinks < 0 or window < 1:
        raise ValueError("a token must at least see itself, so the window is 1 or more")
    found = perplexity(log_chances(model(inputs, attention=keeping(sinks, window))))
    print(f"the first {sinks} and the latest {window}: perplexity {found:.1f}")
    return found


assert harm(sinks=0, window=68) > 1.5 * harm(sinks=4, window=64)

# %%
for sinks, window in [(1, 67), (0, 400)]:  # try others
    harm(sinks, window)

# %% [markdown]
r"""
The oldest token matters most, though it says nothing about what comes 400 tokens later. Lesson 1
had a hint of why. Let us see where the last 100 tokens put their attention, over all layers and
heads.
"""

# %%
shares = np.mean([weights.mean(axis=(0, 1, 2)) for weights, _, _ in seen], axis=0)
print(f"on the first token: {shares[0]:.0%}; on the next 300 together: {shares[1:301].sum():.0%}")

# %% [markdown]
r"""
A head's weights must add up to 1, even when it has nothing to look for. So in training, models
learn to put the spare weight on the one token that every other can see. That is an *attention
sink*. Take it away, and all that weight lands on tokens that the head meant to ignore.

The masks above saved no memory. `mt.evict` really drops tokens from a cache, and closes up the
gaps. But RoPE has rotated each key by its position, and a kept key now has a new one. Rotations add
up, so `evict` rotates the key by the difference. Here it moves a key from position 100 to position
64.
"""

# %%
unrotated = np.random.default_rng(0).standard_normal((1, 64), np.float32)
base = model.config.rope_base
cached_key = rotate(unrotated, np.array([100]), base)
moved_key = rotate(cached_key, np.array([64 - 100]), base)
assert np.allclose(moved_key, rotate(unrotated, np.array([64]), base), atol=1e-4)

# %% [markdown]
r"""
Values have no position in them, and are simply moved. Now the 512 tokens pass through a cache of 96
slots, 32 at a time. `all_logits=True` gives the logits of every token in a piece.
"""

# %%
cache, pieces = mt.KVCache.empty(model.config, capacity=96), []
for start in range(0, len(inputs), 32):
    length = int(cache.length)
    if length + 32 > cache.capacity:
        cache = mt.evict(model, cache, keep=[*range(4), *range(length - 60, length)])
    logits, cache = mt.prefill(model, inputs[start : start + 32], cache, all_logits=True)
    pieces.append(log_chances(logits))

print(f"perplexity {perplexity(np.vstack(pieces)):.1f}, in {cache.nbytes / 1e6:.1f} MB")
print(f"all the tokens would take {len(inputs) * model.config.kv_bytes_per_token / 1e6:.1f} MB")

# %% [markdown]
r"""
That is a little better than the mask, because a token here sees up to 96 others. It could go on for
a text of any length, and stay fluent. But the model cannot recall anything from the tokens that
were dropped.

## Fewer bits

To *quantise* is to round numbers to a few evenly spaced levels, and keep only each one's level.
With $b$ bits there are $2^b$ levels. A group of numbers shares one range, from its least to its
greatest, which is kept beside them.

The choice of groups matters, because one large number stretches its group's range and leaves the
others few levels. So look at the numbers first. A *channel* is one place in a head's vector, across
all the tokens: one column below.
"""

# %%
_, some_keys, some_values = seen[10]
cache_charts.magnitudes(
    {"keys": np.array(some_keys[0, 1:]), "values": np.array(some_values[0, 1:])}
)

# %% [markdown]
r"""
Keys and values are not alike. The keys have stripes: a few channels are large for every token. A
group that runs along one *token's* vector has those mixed in with the rest. A group that runs down
one *channel* keeps them apart. The values have a stripe too, but mind the titles: theirs stands out
far less.

We need a finer measure now, since a small random error can even lower the perplexity, by luck. *KL
divergence* compares all the probabilities, $p$ before and $q$ after, as
$\sum p\,(\log p - \log q)$. It is 0 if nothing has changed, and above 0 otherwise.
"""


# %%
def quantised(numbers, bits, per):
    """`numbers` is [heads, tokens, channels]. A group is 32 of one token's, or of one channel's."""
    if per == "channel":
        return quantised(numbers.swapaxes(1, 2), bits, "token").swapaxes(1, 2)
    groups = np.asarray(numbers).reshape(-1, 32)
    least = groups.min(axis=1, keepdims=True)
    step = (groups.max(axis=1, keepdims=True) - least) / (2**bits - 1)
    return (least + step * np.round((groups - least) / step)).reshape(numbers.shape)


def divergence(logs):
    return (np.exp(exact) * (exact - logs)).sum(axis=1).mean()


def rounding(bits, keys_per, values_per):
    def attention(queries, keys, values, now, then):
        keys, values = quantised(keys, bits, keys_per), quantised(values, bits, values_per)
        return causal_attention(queries, keys, values)

    return attention


print(f"{'keys per':9}{'values per':11}{'8 bits':>9}{'4 bits':>9}{'2 bits':>9}")
moved = {}
for scheme in product(("channel", "token"), repeat=2):
    moved[scheme] = [
        divergence(log_chances(model(inputs, attention=rounding(bits, *scheme))))
        for bits in (8, 4, 2)
    ]
    print("{:9}{:11}{:9.5f}{:9.3f}{:9.2f}".format(*scheme, *moved[scheme]))
assert min(moved, key=lambda scheme: moved[scheme][2]) == ("channel", "token")

# %% [markdown]
r"""
At 8 bits any scheme will do. With fewer the choice matters, and the best is keys per channel
and values per token. Values are better per token because attention rests on a few tokens, and each
then has its own range, which no other token's large numbers can stretch.

There is a catch. A channel's range depends on tokens that have not yet come, and our experiment
peeked at them. KIVI, the method that these groups come from, keeps the newest keys exact until
their group is full. The package takes the simple course: 8 bits, with one range for a token's whole
vector, from $-m$ to $m$.
"""

# %%
small = mt.load(kv_dtype="int8")
small_logits, _ = mt.prefill(small, inputs, mt.KVCache.empty(small.config, 512), all_logits=True)
saving = model.config.kv_bytes_per_token / small.config.kv_bytes_per_token
print(f"int8 is {saving:.2f} times smaller; its KL is {divergence(log_chances(small_logits)):.5f}")

# %% [markdown]
r"""
It is a little short of four times, because each vector's $m$ takes four bytes of its own. Its KL is
above the table's, since its groups are larger and its ranges wider.

Servers on recent GPUs more often use *FP8*, a floating-point format of one byte. Its levels are not
evenly spaced: they lie closer together near 0. So one large channel harms the small numbers less,
and a single scale for a whole layer is often enough.

## Exercise

Write the list that `evict` is given: the first `sinks` slots and the last `window`, in rising
order. It must also be right for a cache that is still short.
"""


# %%
def slots_to_keep(length, sinks, window):
    """The slots to keep, of a cache that has `length` tokens."""
    raise NotImplementedError


check(slots_to_keep)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(slots_to_keep)

# %% [markdown]
r"""
## What to remember

- The first token is an attention sink. A model that cannot see it predicts much worse.
- Keys have a few very large channels, so they are best quantised by channel, and values by token.
- 8 bits cost almost nothing. Below that, measure, and use KL rather than perplexity.

**To read.** Xiao and others, [StreamingLLM](https://arxiv.org/abs/2309.17453). Liu and others,
[KIVI](https://arxiv.org/abs/2402.02750). In the package:
[eviction.py](../minitransformer/model/eviction.py) and
[packing.py](../minitransformer/kernels/packing.py).

Next: [12. Why does my new model reprocess everything?](12_other_caches.ipynb) ·
[Written problems](problems.md#11-smaller-caches) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
