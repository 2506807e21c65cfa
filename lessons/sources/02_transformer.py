# %% [markdown]
r"""
# 2. What is in a transformer?

A language model can seem too large a thing to write yourself. It is large because of its *weights*,
the numbers that training has set. (They are not lesson 1's attention weights, which are worked out
anew for each text.) The program that uses them is short. In this lesson you read all of it, as a
few functions in NumPy, and run it on a real model's weights. (In
[the capstone](README.md#the-capstone) you write it yourself.)

You need attention, from lesson 1. Allow 40 minutes. The first run downloads SmolLM2 (270 MB).

**Predict first.** SmolLM2 has 135 million weights. What share of them belongs to attention: nearly
all, about half, or about a fifth?
"""

# %%
import numpy as np

import minitransformer as mt
from minitransformer.course import diagrams
from minitransformer.course.checking import check, solution
from minitransformer.course.weights import numpy_weights

model, tokenizer = mt.load(), mt.load_tokenizer()
config, weights = model.config, numpy_weights(model)
first_layer = weights["layers"][0]

print(f"{config.num_layers} layers, and each has these arrays:")
for name, array in first_layer.items():
    print(f"  {name:15} {array.shape}")

# %% [markdown]
r"""
That is everything in a layer: seven matrices and two vectors. We will meet them in order.

## From text to vectors

The *tokenizer* cuts text into tokens, and gives each its *id*: its place in the *vocabulary*, the
list of all the tokens that the model knows. The *embedding* is a table with a row for each id. To
embed a token is just to look its row up. The length of a row is the model's *width*.
"""

# %%
ids = tokenizer.encode("The capital of France is")
embedded = weights["embedding"][ids]

print([(tokenizer.decode([token]), token) for token in ids])
print(f"the table is {weights['embedding'].shape}, and these five rows of it are {embedded.shape}")

# %% [markdown]
r"""
From here on, the text is a matrix $x$ with a row for each token. A layer takes such a matrix and
returns another of the same shape. It has two halves. Each reads $x$, works something out, and
*adds* the result to $x$. That is called a *residual connection*: a layer need only write its
corrections, and what earlier layers found is still there afterwards.
"""

# %%
diagrams.layer()

# %% [markdown]
r"""
## Norms and matrices

As layers keep adding to a vector, it grows. So each half begins with a *norm*, which rescales its
own copy of each row to a standard size. It divides the row by the root of its mean square, and then
multiplies each number by a learned weight. A tiny $\epsilon$ keeps it from dividing by 0. This kind
is called *RMSNorm*, for root mean square.

Nearly all the rest is `x @ W`, for some matrix `W` of weights. Row $t$ of that product depends on
row $t$ of `x` alone, so it never mixes one token with another.
"""


# %%
def norm(x, weight):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + config.norm_epsilon) * weight


normed = norm(embedded, first_layer["attention_norm"])
assert np.allclose((normed @ first_layer["query"])[2], normed[2] @ first_layer["query"], atol=1e-4)

# %% [markdown]
r"""
## Heads

Lesson 1 gave each head three matrices of its own. In practice the heads' matrices stand side by
side in one wide matrix, and we cut the product into slices of 64 columns, one for each head.
"""


# %%
def heads(x, matrix):
    """From [tokens, width] to [heads, tokens, head width]."""
    return (x @ matrix).reshape(len(x), -1, config.head_width).swapaxes(0, 1)


for name in ("query", "key", "value"):
    print(f"{name:5} {heads(normed, first_layer[name]).shape}")
diagrams.grouped_heads(config.num_heads, config.num_kv_heads)

# %% [markdown]
r"""
There are nine heads of queries, and only three of keys and values. Each *group* of three heads asks
its own questions of the same keys and values. This is *grouped-query attention*, or GQA. With a
single group for all the heads, it is called *multi-query attention*. Both exist to make the cache
smaller, as lesson 4 shows.

## Position, as a rotation

So far, nothing says *where* a token stands. A dot product of a query and a key is the same whether
the key's token came just before, or a page before. *RoPE*, for rotary position embedding, adds that
information.

Take two of a vector's numbers as a point $(a, b)$ in a plane. Rotate that point about the origin,
by an angle that is proportional to the token's position:

$$a \;\to\; a\, \cos(\theta) - b\, \sin(\theta)$$

$$b \;\to\; b\, \cos(\theta) + a\, \sin(\theta)$$

$$\theta = \text{position} \times \text{speed}.$$

Do that to both queries and keys. A dot product depends on the angle *between* two vectors, so a
score now depends on how far apart the two tokens are, and not on where the two of them stand.
"""

# %%
diagrams.rotations()

# %% [markdown]
r"""
A head has 64 numbers, so it has 32 such planes: number $i$ is paired with number $i + 32$. Each
plane rotates at a speed of its own, like the hands of a clock. Papers call that its *frequency*.
The fast ones tell neighbours apart, and the slow ones tell near from far. The config's `rope_base`,
here 100,000, is about how many times slower the slowest is.
"""


# %%
def rotate(x, positions):
    half = config.head_width // 2
    speeds = config.rope_base ** (-np.arange(half) / half)  # from 1 down to nearly 0
    angles = np.outer(positions, speeds).astype(np.float32)
    a, b, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


a_query, a_key = np.random.default_rng(0).standard_normal((2, 1, config.head_width))
for key_at, query_at in [(1, 3), (5, 7), (100, 102), (1, 30)]:
    score = (rotate(a_query, [query_at]) * rotate(a_key, [key_at])).sum()
    print(f"key at {key_at:3}, query at {query_at:3}: the score is {score:.3f}")

# %% [markdown]
r"""
The first three pairs are each two apart, and have the same score.

## The attention half

Now we can put lesson 1's attention in its place. Each head gives every token 64 numbers. We lay the
nine heads' results side by side, and the `output` matrix turns those into what is added to $x$.
"""


# %%
def one_head(queries, keys, values):
    scores = queries @ keys.T / config.head_width**0.5
    scores = np.where(np.tri(len(scores)) == 1, scores, -np.inf)  # hide the future
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True) @ values


def attention_half(x, layer):
    x, positions = norm(x, layer["attention_norm"]), np.arange(len(x))
    queries = rotate(heads(x, layer["query"]), positions)
    keys = rotate(heads(x, layer["key"]), positions)
    values = heads(x, layer["value"])
    group = config.num_heads // config.num_kv_heads
    found = [
        one_head(queries[n], keys[n // group], values[n // group]) for n in range(len(queries))
    ]
    return np.hstack(found) @ layer["output"]


# %% [markdown]
r"""
## The feed-forward half

Attention fetches information from other tokens. The *feed-forward network* then works on it, one
token at a time. It widens the vector, and narrows it again.

If that were only two matrices, it would be no better than one, since
$(x\,W_1)\,W_2 = x\,(W_1 W_2)$. So there must be a nonlinear function between them, which is called
the *activation function*. SmolLM2's is SiLU. It lets a large positive number through, and turns a
large negative one into nearly 0. One widened copy of the vector goes through it, and then acts as a
*gate*: it is multiplied, number by number, with a second copy. A feed-forward network of this
design is called *SwiGLU*.
"""


# %%
def silu(z):
    return z * (1 + np.tanh(z / 2)) / 2  # which is z / (1 + exp(-z)), but cannot overflow


def feed_forward_half(x, layer):
    x = norm(x, layer["mlp_norm"])  # "MLP" is another name for this network
    return (silu(x @ layer["gate"]) * (x @ layer["up"])) @ layer["down"]


print(silu(np.array([-10.0, -1, 0, 1, 10])).round(2))

# %% [markdown]
r"""
## The whole model

After the last layer come one more norm and one more matrix, the *unembedding*, which has a column
for each token of the vocabulary. The result is the *logits*: at each position, a score for every
token that might come next. SmolLM2's embeddings are *tied*: its unembedding is the embedding table
again, transposed.
"""


# %%
def transformer(ids):
    x = weights["embedding"][ids]
    for layer in weights["layers"]:
        x = x + attention_half(x, layer)
        x = x + feed_forward_half(x, layer)
    return norm(x, weights["final_norm"]) @ weights["unembedding"]


logits = transformer(ids)
print(f"logits: {logits.shape}; largest difference: {np.abs(logits - model(ids)).max():.0e}")
assert np.allclose(logits, model(ids), atol=1e-3)

# %% [markdown]
r"""
One such run from ids to logits is called a *forward pass*, and ours gives the package's answer, but
for rounding. To write text, take the last row's highest logit, append that token, and go again. A
model that is fed its own output in this way is *autoregressive*.
"""

# %%
written = list(ids)
for _ in range(8):
    written.append(int(transformer(written)[-1].argmax()))
print(tokenizer.decode(written))

# %% [markdown]
r"""
Notice that the loop reads the whole text again for every token. Lesson 4 is about avoiding that.

## Where the weights are

Now your prediction.
"""

# %%
parts = {
    "attention": ("query", "key", "value", "output"),
    "feed-forward": ("gate", "up", "down"),
}
counts = {
    part: sum(layer[name].size for layer in weights["layers"] for name in names)
    for part, names in parts.items()
}
counts["embedding"] = weights["embedding"].size
for part, count in counts.items():
    print(f"{part:12} {count / 1e6:4.0f} million, {count / sum(counts.values()):.0%}")

# %% [markdown]
r"""
About a fifth. And those four matrices only prepare for attention and collect its results. The step
that mixes tokens has no weights at all.

The package is this same program. It calls a layer a `Block`, and cuts it at the one step that mixes
tokens: `before_attention` is the two green boxes above the pink one in the first drawing, and
`after_attention` is all those below it.

## Exercise

Count a model's weights from its config alone, the norms' included. The fields that you need are
`num_layers`, `width`, `mlp_width` (the widened vector's length), `num_heads`, `num_kv_heads`,
`head_width`, `vocab_size` and `tied_embeddings`. The query heads' widths happen to add up to
`width` in SmolLM2, but need not. For `config` you should get 134,515,008.
"""


# %%
def count_weights(config):
    """The number of weights in a model like SmolLM2, of any sizes."""
    raise NotImplementedError


check(count_weights)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(count_weights)

# %% [markdown]
r"""
## What to remember

- A transformer is an embedding, a stack of layers of the same design, and an unembedding.
- A layer adds to each token's vector twice: once from attention, and once from the feed-forward
  network. Everything but attention treats each token alone.
- RoPE rotates each query and key by its position, so that a score depends on the distance.

**To read.** Touvron and others, [LLaMA](https://arxiv.org/abs/2302.13971), section 2.2. Su and
others, [RoFormer](https://arxiv.org/abs/2104.09864). In the package:
[layers.py](../minitransformer/model/layers.py), [block.py](../minitransformer/model/block.py) and
[transformer.py](../minitransformer/model/transformer.py).

Next: [3. Is twice the prompt four times the work?](03_scaling.ipynb) ·
[Written problems](problems.md#2-the-transformer) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
