# %% [markdown]
r"""
# 1. What does attention compute?

A *tokenizer* cuts a prompt into *tokens*, pieces of words. A language model of the kind called a
*transformer* gives each token a vector of numbers, and passes the vectors through a stack of
*layers*, each of which updates them. Nearly everything that a layer does, it does to each vector
alone. *Attention* is the single exception: the one place where a token can learn about another.
Every cache in this course relies on one rule of attention: a token can look only at earlier ones.

You need Python and a little NumPy, and to know what a dot product and a matrix product are. Allow
25 minutes.

**Predict first.** A model has read "the cat sat on the", and has worked out how much each of those
five tokens attends to each other one. Now " mat" is appended. Of the 25 numbers that it had
already worked out, how many change: all of them, five, or none? Note your answer.
"""

# %%
import numpy as np

import minitransformer as mt
from minitransformer.course import maps
from minitransformer.course.checking import check, solution

# %% [markdown]
r"""
## One head, by hand

From each token's vector, three learned matrices make three shorter vectors, each of width $H$:

- a **query** $q$, which says what the token is looking for;
- a **key** $k$, which says what the token can be found by;
- a **value** $v$, which is what the token hands over once it is found.

One such set of three matrices is a *head*, and *multi-head attention* runs several side by side. We
will use a trained model's soon. For the mechanics, random vectors will do, a row for each token.
"""

# %%
words = ["the", "cat", "sat", "on", "the", "mat"]
head_width = 16
random = np.random.default_rng(0)
queries, keys, values = random.standard_normal((3, len(words), head_width), np.float32)

# %% [markdown]
r"""
Token $i$ gives token $j$ a *score*: the dot product of its query with that token's key. The
*softmax* then turns a row of scores into weights that are positive and add up to 1, and the result
is the average of the values under those weights.

$$s_{ij} = \frac{q_i \cdot k_j}{\sqrt{H}} \qquad
w_{ij} = \frac{e^{s_{ij}}}{\sum_{m \le i} e^{s_{im}}}$$

$$\text{output}_i = \sum_{j \le i} w_{ij}\, v_j$$

Why $\sqrt{H}$? A dot product adds up $H$ terms. If each is about 1 in size, with a random sign,
they partly cancel, and the sum's typical size is $\sqrt{H}$. Without the division, wider heads
would give larger scores, and the softmax would put nearly all of the weight on one token.

This is called *scaled dot-product attention*. Notice that the sums stop at $i$. Here it all is in
code, one token at a time. In NumPy, `@` is the matrix product and `.T` transposes. `axis=-1` works
along each row. `keepdims` leaves the result as a column, which NumPy then repeats across the row.
In an index, `...` stands for all the other axes.
"""


# %%
def softmax(scores):
    # Subtracting the top score cancels in the division, and keeps exp from overflowing.
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def causal_weights(queries, keys):
    weights = np.zeros((len(queries), len(keys)))
    for i, query in enumerate(queries):
        weights[i, : i + 1] = softmax(keys[: i + 1] @ query / np.sqrt(len(query)))
    return weights


outputs = causal_weights(queries, keys) @ values
print(causal_weights(queries, keys).round(2))

# %% [markdown]
r"""
Each row adds up to 1. The first token has only itself to look at, so it gives itself everything.

The package's attention handles many heads at once, so its arrays have an extra axis for heads, and
the queries have two, since heads come in groups that share keys (lesson 2). Indexing with `None`
adds an axis of length 1. It agrees with our lines.
"""

# %%
from minitransformer.model import attention

packaged = attention.causal_attention(queries[None, None], keys[None], values[None])[0, 0]
print(f"largest difference: {np.abs(packaged - outputs).max():.0e}")
assert np.allclose(packaged, outputs, atol=1e-5)

# %% [markdown]
r"""
## Why the sums stop at $i$

A model is trained to predict, at every position, the token that comes next. If a position could
look ahead it would just copy the answer. So the future is hidden, and attention is called *causal*.

A loop is slow, so textbook code computes the whole square of scores in one matrix product and then
hides the upper half with a *mask*. There is a tempting wrong way to do that: multiply the hidden
scores by 0. Compare three versions.
"""


# %%
def three_versions(queries, keys):
    scores = queries @ keys.T / np.sqrt(head_width)
    return {
        "no mask": softmax(scores),
        "future scores multiplied by 0": softmax(scores * np.tri(len(scores))),
        "causal": causal_weights(queries, keys),
    }


maps.weights(three_versions(queries, keys), words, "Only the causal version hides the future")

# %% [markdown]
r"""
`np.tri` is 1 on and below the diagonal, and 0 above. But a score of 0 is an ordinary score, since
$e^0 = 1$. To get a weight of 0 the score must be $-\infty$.

There is a test for this that needs no picture. Replace the last token, and see whether the outputs
of the *earlier* tokens move.
"""

# %%
new_keys, new_values = keys.copy(), values.copy()
new_keys[-1], new_values[-1] = np.random.default_rng(1).standard_normal((2, head_width))

before, after = three_versions(queries, keys), three_versions(queries, new_keys)
for name in before:
    moved = np.abs(after[name] @ new_values - before[name] @ values)[:-1].max()
    print(f"{name:30} earlier outputs move by {moved:.2f}")
    assert (moved == 0) == (name == "causal")

# %% [markdown]
r"""
## A real model's heads

SmolLM2 is a small trained model, with 30 layers, each of which runs 9 heads side by side. The first
run downloads it (270 MB).

The function below does what the model does with a prompt, but stops in each layer to keep the
attention weights. `embed` gives each token its first vector. The package calls a layer a `block`,
and gives it two methods: all that comes before attention, and all that comes after. Neither mixes
tokens. Lesson 2 opens them up.
"""

# %%
model, tokenizer = mt.load(), mt.load_tokenizer()


def all_weights(tokens):
    """Attention weights, as [layer, head, query, key]."""
    positions = np.arange(len(tokens))
    x, layers = model.embed(np.array(tokens), positions), []
    for block in model.blocks:
        queries, keys, values = block.before_attention(x, positions)
        scores = np.asarray(attention.causal_scores(queries, keys, positions, positions))
        layers.append(softmax(scores).reshape(-1, len(tokens), len(tokens)))
        x = block.after_attention(x, attention.causal_attention(queries, keys, values))
    return np.array(layers)


tokens = tokenizer.encode("Say red fox blue owl green elk, red fox blue owl green elk")
pieces = [tokenizer.decode([token]) for token in tokens]
weights = all_weights(tokens)
print(weights.shape)

# %% [markdown]
r"""
That is 270 tables, too many to look at. Let us search them for three habits: looking at the
previous token, looking at the first token, and, in a repeated phrase, looking at what came next
last time.
"""

# %%
rows = np.arange(1, len(tokens))
repeats = np.array([i for i in rows if tokens[i] in tokens[:i]])
habits = {
    "the previous token": (rows, rows - 1),
    "the first token": (rows, 0 * rows),
    "what came next last time": (repeats, [tokens.index(tokens[i]) + 1 for i in repeats]),
}
best = {}
for habit, (looking, looked_at) in habits.items():
    # Pairs looking[i] with looked_at[i], and averages those weights in every head.
    strength = weights[:, :, looking, looked_at].mean(axis=-1)
    layer, head = np.unravel_index(strength.argmax(), strength.shape)
    best[f"{habit}\n(layer {layer}, head {head})"] = weights[layer, head]

maps.weights(best, pieces, "Heads learn different habits, all inside the same triangle")

# %% [markdown]
r"""
The third head helps the model to continue a pattern: at the second " red" it looks at " fox". Such
a head is called an *induction head*. The second head seems to do nothing useful. Weights must add
up to 1, so a head with nothing to find needs somewhere to put them, and the first token is the one
that every row can see. It is called an *attention sink*, and lesson 11 shows how much depends on
it.

## Appending tokens

Now for your prediction. We run the model on the sentence without its last four tokens, and compare
all 270 tables with those of the whole sentence.
"""

# %%
shorter = all_weights(tokens[:-4])
old = len(tokens) - 4
print(f"largest change in an old weight: {np.abs(weights[..., :old, :old] - shorter).max():.0e}")
assert np.allclose(weights[..., :old, :old], shorter, atol=1e-4)
assert not weights[..., :old, old:].any()  # no old token looks at a new one

maps.appended(shorter[-1, 0], weights[-1, 0], pieces)

# %% [markdown]
r"""
None of them changes, rounding aside. You may have read that a new token adds a row and a column to
the table. But the new column is zero in every old row, so only the new row needs computing.
Anything else there would be a new term in the softmax of every old row, so every old output would
change, then every later layer's input, and nothing could be kept.

## Exercise

Write causal attention for one head with no Python loop: one matrix product for the scores, a mask,
a softmax, and one more product. `np.where(condition, a, b)` and `-np.inf` will be useful, and you
may call `softmax` from above. `check` tests your function and gives a hint if it is wrong.
"""


# %%
def causal_attention(queries, keys, values):
    """Each argument has shape [tokens, head width], and so does the result."""
    raise NotImplementedError


check(causal_attention)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(causal_attention)

# %% [markdown]
r"""
## What to remember

- Attention gives each token an average of values, weighted by how well keys match its query.
- A token does not see every other token. It sees itself and those before it.
- So appending tokens adds rows to the triangle of weights, and changes nothing that was computed
  before.

**To read.** Vaswani and others, [Attention Is All You Need](https://arxiv.org/abs/1706.03762),
section 3.2. Olsson and others,
[In-context Learning and Induction Heads](https://arxiv.org/abs/2209.11895), on the third habit.
In the package: [attention.py](../minitransformer/model/attention.py).

Next: [2. What is in a transformer?](02_transformer.ipynb) ·
[Written problems](problems.md#1-attention) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
