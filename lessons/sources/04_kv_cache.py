# %% [markdown]
r"""
# 4. What can be kept between tokens?

A model writes one token at a time. It reads the text so far and gives every token in its
vocabulary a score, called a *logit*. One token is picked and appended, and the model goes again.
Done naively, that reads the whole text anew for every token written.

Lesson 1 showed a way out: attention is causal, so appending a token changes nothing that was
computed for earlier ones. In this lesson you find out exactly what is worth keeping, see a cache
that keeps it, and weigh that cache. Allow 40 minutes.

**Predict first.** Attention makes a query, a key and a value for every token. Which of the three
must be kept for later steps? And with those kept, does writing token 10,000 take as long as writing
token 200, or longer?
"""

# %%
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import minitransformer as mt
from minitransformer.bench.decode import step_against_context
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import random_model
from minitransformer.course import charts, diagrams
from minitransformer.course.checking import check, solution
from minitransformer.course.experiments import lesson_plan
from minitransformer.model import costs
from minitransformer.model.attention import causal_attention
from minitransformer.model.shapes import SHAPES

# %% [markdown]
r"""
## Without a cache

`tiny` is a two-layer model with random weights, whose tokens are bytes. Its text is noise, but its
arithmetic is the real thing. `model(tokens)` is one *forward pass*, with no cache. It gives a row
of logits for every position. We need only the last row, and we pick its highest entry, which is
called *greedy* decoding.
"""

# %%
model = mt.load("tiny")
prompt = list(b"cache")

tokens, rows_computed = list(prompt), 0
for _ in range(3):
    logits = model(tokens)
    rows_computed += len(logits)
    tokens.append(int(logits[-1].argmax()))

print(f"wrote {tokens[len(prompt) :]}, and computed {rows_computed} rows to use 3")

# %% [markdown]
r"""
Writing $m$ tokens after a prompt of $n$ runs $n + (n + 1) + \dots + (n + m - 1)$ tokens through
the model. For a 1,000-token prompt and a 500-token reply that is about 625,000, of which only 1,499
are different.

## What does the newest token need?

Here is a way to find out what a computation reads. NaN, "not a number", spoils any arithmetic that
touches it. So we overwrite the *old* tokens' queries, keys or values with NaN, and see whether the
*newest* token's output survives. The arrays are JAX's, a library like NumPy (`jnp` is its `np`)
whose arrays never change: `x.at[i].set(y)` is its `x[i] = y`, and returns a copy.
"""

# %%
positions = np.arange(len(prompt))
x = model.embed(np.array(prompt), positions)
queries, keys, values = model.blocks[0].before_attention(x, positions)
clean = {"queries": queries, "keys": keys, "values": values}

for name in clean:
    poisoned = clean | {name: clean[name].at[..., :-1, :].set(jnp.nan)}  # all but the last token
    newest = causal_attention(**poisoned)[..., -1, :]
    survived = np.allclose(newest, causal_attention(**clean)[..., -1, :])
    print(f"old {name:7} poisoned: the newest output is {'unchanged' if survived else 'ruined'}")
    assert survived == (name == "queries")

# %% [markdown]
r"""
The formula says why. For the newest token, $t$,

$$\text{output}_t = \sum_{j \le t} \operatorname{softmax}_j\!\left(
\frac{q_t \cdot k_j}{\sqrt{H}}\right) v_j .$$

It has every key and every value in it, and one query: its own. A query is used once, in its own
row, and never again. That is why the thing is called a **KV cache**.

## A cache by hand

Attention is the only part of a layer that looks at other tokens. So to run one new token, we run
the layer on that token alone, and let its attention read the kept keys and values. Each layer
makes keys and values of its own, so each has its own lists.

`embed` gives a token its first vector, and `unembed` turns its last one into logits. A `block` is a
layer. Its heads come in groups that share their keys and values (lesson 2), so its arrays have
these axes. The package uses the same letters throughout.

| Array | Shape | Letters |
|---|---|---|
| queries | `[K, G, T, H]` | K groups, of G heads each; T new tokens, which here is 1 |
| keys, values | `[K, S, H]` | One set for each group; S tokens so far; H numbers in a head |

`@` multiplies over the last two axes, and repeats that for each of the others. So the two lines
with it below are lesson 1's attention, for all the heads at once. `[:, None]` gives the keys an
axis of length 1 where the queries have G, so that each head of a group gets the same ones.
"""


# %%
def step(token, position, kept):
    """Run one token, add its keys and values to `kept`, and return its logits."""
    positions = np.array([position])
    x = model.embed(np.array([token]), positions)
    for block, (old_keys, old_values) in zip(model.blocks, kept, strict=True):
        query, key, value = block.before_attention(x, positions)
        old_keys.append(key)
        old_values.append(value)
        keys, values = np.concatenate(old_keys, axis=1), np.concatenate(old_values, axis=1)
        scores = np.array(query) @ keys[:, None].swapaxes(2, 3) / np.sqrt(keys.shape[-1])
        x = block.after_attention(x, np.array(jax.nn.softmax(scores)) @ values[:, None])
    return model.unembed(x)[0]


kept = [([], []) for _ in model.blocks]
by_hand = [step(token, position, kept) for position, token in enumerate(tokens[:-1])]

print(f"largest difference from the uncached pass: {np.abs(np.array(by_hand) - logits).max():.0e}")
assert np.allclose(by_hand, logits, atol=1e-4)

# %% [markdown]
r"""
There is no mask in `step`. The future is not in the lists yet, so there is nothing to hide. But
there is a `position`: a token's query and key depend on where it stands, and the token alone does
not say. Getting that number wrong is a classic cache bug, as lesson 8 shows.

## The package's two steps

A prompt's tokens are all known at the start, so it is faster to run them together. That is
**prefill**. Running one new token is **decode**. Each takes a cache, and returns the last token's
logits and a cache that holds more tokens. Its `capacity` is the most that it has room for. What
they keep is what our lists kept, with a *slot* for each token.
"""

# %%
diagrams.cache_filling()

# %%
cache = mt.KVCache.empty(model.config, capacity=16)
_, cache = mt.prefill(model, prompt, cache)
for token in tokens[len(prompt) : -1]:
    last, cache = mt.decode(model, token, cache)

our_keys = np.concatenate(kept[-1][0], axis=1)  # of the last layer
assert np.allclose(cache.keys[-1][:, : int(cache.length)], our_keys, atol=1e-4)
assert np.allclose(last, by_hand[-1], atol=1e-4)
print(f"the cache holds {cache.length} tokens, and its keys equal ours")

# %% [markdown]
r"""
The same two calls run a trained model; the first run downloads it (270 MB). We write a few tokens
with the cache. Then, as a check, one uncached forward pass reads the finished text, and must choose
the same token at every step.
"""

# %%
smol, tokenizer = mt.load(), mt.load_tokenizer()
opening = tokenizer.encode("The capital of France is")

newest, growing = mt.prefill(smol, opening, mt.KVCache.empty(smol.config, capacity=64))
reply = []
for _ in range(8):
    reply.append(int(newest.argmax()))
    newest, growing = mt.decode(smol, reply[-1], growing)

assert smol(opening + reply)[len(opening) - 1 : -1].argmax(axis=-1).tolist() == reply
print(tokenizer.decode(opening + reply))

# %% [markdown]
r"""
## What a step costs

Let $n$ be the number of tokens so far (the *context*), $d$ the model's width and $W$ the weights in
a layer. Each weight costs a token 2 FLOPs (a multiply and an add), and each pair of tokens costs
$4d$, as lesson 3 derives. So one step costs, per layer,

$$\text{without a cache: } 2nW + 4d\,\frac{n(n+1)}{2}$$

$$\text{with one: } 2W + 4dn .$$

The cache removes one factor of $n$, and not both. The new query must still meet every old key. Let
us time it, on four of SmolLM2's layers.
"""

# %% tags=["timed"]
plan = lesson_plan()
charts.decode_steps(step_against_context(random_model(plan.config), plan.contexts, Timer()))

# %% [markdown]
r"""
In the first panel, the gap widens as the context grows. The second has the lower line alone, on
ordinary axes. A cached step is cheap, but it is not constant: long conversations slow down. The
faster the device, the longer the context that it takes to show this.

The line has the shape that the count predicts, but the FLOPs explain only a small part of its
height and its climb. Each step must also *fetch* from memory every weight, and every cached key and
value, and it does very little arithmetic with each. The fetching takes longer than the arithmetic,
so a decode step is called *memory-bound*. Lesson 16 measures both.

## What the cache weighs

The cache saves time by using memory. Each layer keeps a key and a value for each of its key/value
heads, so one token takes

$$2 \times \text{layers} \times \text{KV heads} \times H$$

numbers, times the bytes that each number takes.

**Predict again.** A model has 8 billion weights, which take 16 GB. How many conversations of 8,192
tokens does it take for their caches to outweigh it: about 15, 1,500 or 150,000?

Here are three real models in *bfloat16*, the 2-byte number format that servers commonly use. The
third column is what a token would take without grouped-query attention, if every head had keys and
values of its own.
"""

# %%
print("model  weights   KV per token  if not grouped   8,192 tokens")
for name in ("135M", "1B", "8B"):
    shape = replace(SHAPES[name], dtype="bfloat16")
    ungrouped = replace(shape, num_kv_heads=shape.num_heads)
    print(
        f"{name:5} {costs.weight_bytes(shape) / 1e9:5.1f} GB"
        f"{shape.kv_bytes_per_token / 1e3:12.0f} kB{ungrouped.kv_bytes_per_token / 1e3:13.0f} kB"
        f"{8192 * shape.kv_bytes_per_token / 1e9:12.2f} GB"
    )

weights, conversation = costs.weight_bytes(shape), 8192 * shape.kv_bytes_per_token
print(f"\n8B: {weights / conversation:.0f} conversations weigh as much as the model")
for kept_gb in (0, 32):
    running = (80e9 - weights - kept_gb * 1e9) // conversation
    print(f"on an 80 GB device, with {kept_gb} GB of old prompts kept, {running:.0f} can run")

# %% [markdown]
r"""
About 15. A token is a few bytes of text, and over a hundred thousand bytes of cache. The last two
lines show that old prompts, which a server keeps in the hope of reusing them (lesson 6), draw on
the same memory as running requests.

## Exercises

Write one cached step for a single head, in NumPy. `np.vstack([matrix, row])` appends a row, and you
may use `jax.nn.softmax`. Mind the order: does the new token attend to itself?
"""


# %%
def decode_step(query, key, value, keys, values):
    """`query`, `key` and `value` have shape [H]; the kept `keys` and `values`, [S, H].

    Return the new token's output [H], and the keys and values to keep, [S + 1, H] each.
    """
    raise NotImplementedError


check(decode_step)

# %% [markdown]
r"""
Now write the size of a cache, from the config's fields alone. They include `num_layers`, `width`,
`num_heads`, `num_kv_heads`, `head_width` and `dtype`, which is `"float32"` (4 bytes) or
`"bfloat16"`. You do not need them all.
"""


# %%
def kv_bytes(config, tokens):
    """The bytes of keys and values for this many tokens."""
    raise NotImplementedError


check(kv_bytes)

# %%
# To see a solution, remove the # from a line and run the cell.
# solution(decode_step)
# solution(kv_bytes)

# %% [markdown]
r"""
## What to remember

- Keep every layer's keys and values. Old queries are never read again.
- Prefill runs the prompt's tokens together; decode runs one. Both append to the same cache.
- With a cache, a step is linear in the context. It is not constant.
- The cache is large. About fifteen long conversations can outweigh the model.

**To read.** Shazeer, [Fast Transformer Decoding](https://arxiv.org/abs/1911.02150), section 2.4.
Ainslie and others, [GQA](https://arxiv.org/abs/2305.13245). In the package: `Block.__call__` in
[block.py](../minitransformer/model/block.py).

Next: [5. How is a KV cache written in JAX?](05_jax.ipynb) ·
[Written problems](problems.md#4-the-kv-cache) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
