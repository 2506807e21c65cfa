# %% [markdown]
r"""
# 12. Why does my new model reprocess everything?

You edit your last message, and a model that used to answer at once reads the whole conversation
again. Nothing is broken. So far, every cache has grown by the token and could be cut back to any
token. Many recent models are trained with layers whose caches are smaller, and some of those
cannot. In this lesson you read three such layers, of a few lines each, weigh them, and find what
each can reuse. Then you watch the engine reuse prefixes on a model that has such layers.

You need the KV cache (lesson 4), and why only a prefix can be reused (lesson 6). Allow 45 minutes.
Nothing is downloaded.

**Predict first.** Qwen3-0.6B has 0.6 billion weights, and DeepSeek-V3 has over a thousand times as
many. For each token, does the large one's cache take about 1,000 times the memory, about 30 times,
or less than the small one's?
"""

# %%
from dataclasses import replace

import numpy as np
from flax import nnx

import minitransformer as mt
from minitransformer.checkpoints.cache_size import cache_size_from
from minitransformer.course import cache_charts, diagrams
from minitransformer.course.checking import check, solution
from minitransformer.course.published import PUBLISHED
from minitransformer.model.kinds import DeltaKind, GatedKind

diagrams.kinds_of_cache()

# %% [markdown]
r"""
## Four layers, by hand

Each layer below is one function. It takes a token's vector `x` and what it has `kept`, and returns
its output and what it keeps now. To stay short, they have random weights and no positions.

The first is the *full* layer that you know, with 4 heads that are 8 wide. With only one vector at a
time, we write the matrix first: `query_matrices @ x` gives all the heads' queries at once.
"""

# %%
WIDTH, HEADS, HEAD_WIDTH = 32, 4, 8
random = np.random.default_rng(0)
matrices = random.standard_normal((3, HEADS, HEAD_WIDTH, WIDTH)) / WIDTH**0.5
query_matrices, key_matrices, value_matrices = matrices
text = random.standard_normal((100, WIDTH))  # a vector for each of 100 tokens


def attend(x, pairs):
    """`pairs` is [tokens, key or value, heads, head width]."""
    keys, values = np.array(pairs).swapaxes(0, 1)
    weights = np.exp((keys * (query_matrices @ x)).sum(axis=-1, keepdims=True) / HEAD_WIDTH**0.5)
    return (weights * values).sum(axis=0) / weights.sum(axis=0)


def full(x, kept):
    kept = [*kept, (key_matrices @ x, value_matrices @ x)]
    return attend(x, kept), kept


# %% [markdown]
r"""
A **windowed** layer is the same, but keeps only the latest few tokens, which are its *sliding
window*. Lesson 11 showed that such a window harms a model that was trained without one. These
models are trained with it, and most also have some full layers, to carry what lies further back.
"""

# %%
WINDOW = 16


def windowed(x, kept):
    oldest = max(len(kept) + 1 - WINDOW, 0)  # the window includes the new token
    return full(x, kept[oldest:])


# %% [markdown]
r"""
A **latent** layer first squeezes each token's vector into a short one, the *latent*. All the heads'
keys and values are made from that. So it need keep only the latents. DeepSeek calls this multi-head
latent attention, or MLA. (Real ones avoid widening them again at each step, by folding those
matrices into the query's and the output's. They also keep a small extra key, which carries the
position.)
"""

# %%
LATENT = 12
squeeze = np.random.default_rng(1).standard_normal((LATENT, WIDTH)) / WIDTH**0.5
widen = np.random.default_rng(2).standard_normal((2, HEADS, HEAD_WIDTH, LATENT)) / LATENT**0.5


def latent(x, kept):
    kept = [*kept, squeeze @ x]
    return attend(x, [widen @ each for each in kept]), kept


# %% [markdown]
r"""
A **recurrent** layer starts from attention with its softmax taken out. The output is then

$$\sum_j (q \cdot k_j)\, v_j \;=\; q \Big( \sum_j k_j\, v_j^\top \Big),$$

where $k_j\, v_j^\top$ is the matrix of every number of the key times every number of the value. The
sum in brackets does not depend on the query. So keep that one matrix, the *state*, and add each new
token to it. The old state is also made to fade: here by 0.95 at each token, and in real ones by an
amount that they learn. Mamba and linear attention are layers of this kind. A *hybrid* model has
some of them, and some full layers.
"""


# %%
def recurrent(x, kept):
    query, key, value = matrices @ x
    state = 0.95 * (kept[0] if kept else 0) + key[:, :, None] * value[:, None, :]
    return (query[:, :, None] * state).sum(axis=1), [state]


def run(layer, vectors, kept=()):
    """The last token's output, and what the layer has kept."""
    for x in vectors:
        output, kept = layer(x, list(kept))
    return output, kept


layers = full, windowed, latent, recurrent
print(f"{'numbers kept':13}{'10 tokens':>10}{'20':>7}{'100':>7}")
for layer in layers:
    counts = [np.size(run(layer, text[:length])[1]) for length in (10, 20, 100)]
    print("{:13}{:10,}{:7,}{:7,}".format(layer.__name__, *counts))

# %% [markdown]
r"""
The full and the latent layer keep more with every token. The windowed and the recurrent one never
pass a fixed size.

Two more designs are common today:

- **The delta rule** is a better way to update a state $S$. Our layer adds $k\, v^\top$, so if one
  key comes twice, its two values are mixed. The delta rule first asks what the state already gives
  for that key, and adds only the difference: $k\, (v - S^\top k)^\top$. For a key of length 1, the
  new value then replaces the old. With fading too, this is the *Gated DeltaNet* layer of Qwen3.5.
- **Sparse attention,** as in DeepSeek-V3.2, keeps every token's KV, but each query picks a few
  thousand of the tokens to read. That saves time and no memory, so for reuse it is like a full
  layer.

## Real models

Here is the same count for some published models, from their settings, with 2 bytes to a number and
4 in a state. `minitransformer size MODEL` does this for most models.
"""

# %%
sizes = {name: cache_size_from(settings, "bfloat16") for name, settings in PUBLISHED.items()}
print(f"{'':15}{'bytes a token':>14}{'fixed MB':>10}  layers")
for name, size in sizes.items():
    kinds = ", ".join(f"{count} {each.kind}" for each, count in size.layers.items())
    print(f"{name:15}{size.bytes_per_token:14,}{size.fixed_bytes / 1e6:10.0f}  {kinds}")
assert sizes["DeepSeek-V3"].bytes_per_token < sizes["Qwen3-0.6B"].bytes_per_token

shown = ("Qwen3-0.6B", "DeepSeek-V3", "Gemma 3 27B", "Qwen3-Next-80B")
cache_charts.sequence_sizes({name: sizes[name] for name in shown}, [128, 1024, 8192, 32_768])

# %% [markdown]
r"""
The large model takes *less*. A cache's size is a choice of design, and has little to do with the
number of weights.

## After an edit

A request has run 100 tokens, and its cache is stored. The next request has the same first tokens,
and then differs. To resume, a layer needs what it *would have kept* after just those shared tokens.
Is that still there, somewhere in what it kept after 100?
"""


# %%
def can_be_cut_back(layer, shared):
    stored, needed = run(layer, text)[1], run(layer, text[:shared])[1]
    needed = needed[1:] if layer is windowed else needed  # its oldest is about to be dropped anyway
    return all(any(np.array_equal(part, each) for each in stored) for part in needed)


print(f"{'tokens shared':13}{'100':>6}{'99':>6}{'90':>6}{'50':>6}")
for layer in layers:
    answers = ["yes" if can_be_cut_back(layer, shared) else "no" for shared in (100, 99, 90, 50)]
    print("{:13}{:>6}{:>6}{:>6}{:>6}".format(layer.__name__, *answers))

# %% [markdown]
r"""
All four can go on from the very end, so a conversation that only grows is fine. After an edit, the
full and the latent layer still can, since they keep a row for every token.

The windowed layer can go back one token, and after that it has thrown away some of the window that
it needs. Nor can we cheaply make it again: in a deep model, those tokens' KV depends on the window
before, in the layer below, and so on back. The recurrent layer is worse. The tokens that we want
gone are mixed into its state, and even one is too many. A model can resume only where *all* its
layers can, so one such layer is enough to make it start from nothing.

A user's edit is not the only cause. A chat template that drops the last reply's thinking is an edit
too, at every turn (lesson 6).

## Checkpoints

An engine can save copies along the way. A *checkpoint* is a copy of the windows and states at some
token. After an edit, go back to the last checkpoint before it, and run the tokens from there.
"""

# %%
checkpoints = {length: run(recurrent, text[:length])[1] for length in (32, 64, 96)}
edited = np.vstack([text[:90], -text[90:]])  # the first 90 tokens are shared

resumed, _ = run(recurrent, edited[64:], checkpoints[64])
assert np.allclose(resumed, run(recurrent, edited)[0])
print(f"resumed at 64: {len(edited) - 64} tokens run, where a full layer would run 10")

hybrid = sizes["Qwen3-Next-80B"]
(full_count,) = (count for each, count in hybrid.layers.items() if each.kind == "full")
all_full = 32_768 * hybrid.bytes_per_token * sum(hybrid.layers.values()) / full_count
print(f"\nQwen3-Next-80B at 32,768 tokens takes {hybrid.sequence_bytes(32_768) / 1e9:.1f} GB")
print(f"if all its layers were full ones, it would take {all_full / 1e9:.1f} GB")
for gap in (16, 512, 2048, 8192):
    total = 32_768 * hybrid.bytes_per_token + 32_768 // gap * hybrid.fixed_bytes
    print(f"with a checkpoint every {gap:5,}: {total / 1e9:5.1f} GB", end="")
    print(f", and an edit reruns {gap // 2:,} more tokens on average")

# %% [markdown]
r"""
So an engine must choose between memory and work. With a checkpoint every 16 tokens, or even every
512, this model's cache would be larger than the full one that its design set out to avoid.
Checkpoints save memory only if they are thousands of tokens apart, or are kept just where an edit
is likely, such as at the end of each prompt.

For windows there is a second way, which this package takes: keep every token's KV anyway, and only
skip *reading* what is behind the window. A hit can then end at any token. The window saves time,
and no memory.

## The engine on a hybrid

Here is a small model with Qwen3.5's layers: three of Gated DeltaNet, and one of attention. Its
weights are random, and it runs on the same code as the real one. Each recurrent layer's state has
two parts. One is the matrix that you know. The other is its last three inputs, which it mixes with
each new one.
"""

# %%
delta = DeltaKind(kernel=4, key_heads=2, value_heads=2, key_width=16, value_width=16)
kinds_of_layer = delta, delta, delta, GatedKind(rope_base=10_000.0, rope_width=8)
config = mt.Config(family="qwen3_5", num_layers=4, qk_norm=True, layer_kinds=kinds_of_layer)
model, tokenizer = mt.Transformer(config, rngs=nnx.Rngs(0)), mt.load_tokenizer("tiny")

empty = mt.KVCache.empty(config, capacity=256)
for number, (keys, state) in enumerate(zip(empty.keys, empty.states, strict=True)):
    if state is None:
        print(f"layer {number}: keys and values, each {keys.shape}")
    else:
        print(f"layer {number}: a matrix {state.matrix.shape}, and inputs {state.recent.shape}")

# %% [markdown]
r"""
The engine's store keeps that one layer's KV for every token. It keeps a checkpoint of the states in
three kinds of place:

1. At the end of each prompt and reply, so that a conversation can go on.
2. Every 512 tokens, so that an edit never runs more than that again. Real states are large, so they
   may take only half of the store, and those that have never been used go first.
3. Where a prompt parts from an earlier one, since a third is likely to part there too.

**Predict first.** Three prompts share their first 1,200 tokens, and each has 100 of its own. How
many tokens will the second reuse, and the third?
"""

# %%
engine = mt.Engine(model, tokenizer, capacity=2048)
shared = np.random.default_rng(3).integers(0, 256, 1200).tolist()


def checkpoints_along(tokens):
    """`peek` gives the last place that a prompt could resume from, so we work backwards."""
    length = engine.store.peek(model, tokens) if tokens else 0
    return [*checkpoints_along(tokens[: length - 1]), length] if length else []


for own in range(3):
    prompt = shared + [own] * 100
    reused = engine.generate(prompt, 0).cached_tokens
    print(
        f"prompt {own + 1} reuses {reused:5,}, and has checkpoints at {checkpoints_along(prompt)}"
    )
assert reused == len(shared)

# %% [markdown]
r"""
The first prompt could not know where the next would part from it. So the second goes back to 1,024,
although the KV of all 1,200 tokens is stored. As it passes token 1,200 it saves a checkpoint, and
every later prompt resumes there. An engine with checkpoints only at fixed places would run those
176 tokens again for ever.

## A state under the wrong token

A state does not say how many tokens went into it, and it has the same shape after any number. So if
an engine files it in the wrong place, nothing fails. SGLang once had that bug: the state after
token 192 was stored as that of token 96. We plant the same one, and compare a hit with a cold run.
"""

# %%
_, after_96 = mt.prefill(model, shared[:96], empty)
_, after_192 = mt.prefill(model, shared[96:192], after_96)
stored_caches = {"right": after_96, "wrong": replace(after_96, states=after_192.states)}

print(f"{'state':7}{'new tokens':>11}{'reused':>8}{'largest error in the logits':>29}")
for label, stored_cache in stored_caches.items():
    engine.store.write(model, shared[:96], stored_cache, namespace=label)
    for new in (1, 100):
        hit = engine.generate(shared[: 96 + new], 1, namespace=label, max_stored=0)
        cold = engine.generate(shared[: 96 + new], 1, use_cache=False)
        error = abs(hit.logits - cold.logits).max()
        print(f"{label:7}{new:11}{hit.cached_tokens:8}{error:29.2g}")
        assert (error > 1e-3) == (label == "wrong")

# %% [markdown]
r"""
The hit has the same size either way, so no counter would show this bug. Only the logits do, as in
lesson 8. The error also shrinks as new tokens come, because the state fades. So test a hit with a
short suffix as well as a long one.

## Exercise

Find where a model with recurrent layers can resume. `checkpoints` lists the numbers of tokens after
which a state was saved, in any order. The new prompt has `length` tokens, of which the first
`shared` are the same as before. As always, its last token has to be run.
"""


# %%
def resume_point(checkpoints, shared, length):
    """How many of the prompt's tokens need not be run."""
    raise NotImplementedError


check(resume_point)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(resume_point)

# %% [markdown]
r"""
## What to remember

- A latent layer keeps less for each token. A windowed or recurrent one keeps a fixed amount in all.
- A cache of a fixed size can be continued, but not cut back. After an edit it needs a checkpoint.
- A good engine saves checkpoints at the ends of requests, at intervals, and where prompts part.
- With such a model, it matters even more that you only append to a conversation.

**To read.** DeepSeek-AI, [DeepSeek-V2](https://arxiv.org/abs/2405.04434), section 2.1, on latents.
Katharopoulos and others, [Transformers are RNNs](https://arxiv.org/abs/2006.16236). Yang and
others, [Gated Delta Networks](https://arxiv.org/abs/2412.06464). Pan and others,
[Marconi](https://arxiv.org/abs/2411.19379), on where to keep checkpoints. In the package:
[qwen3_5.py](../minitransformer/model/qwen3_5.py),
[saved_states.py](../minitransformer/store/saved_states.py) and
[cache_size.py](../minitransformer/checkpoints/cache_size.py).

Next: [13. Why are my reads 0?](13_reads.ipynb) ·
[Written problems](problems.md#12-other-caches) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
