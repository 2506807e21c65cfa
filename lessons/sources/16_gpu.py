# %% [markdown]
r"""
# 16. What does a GPU change?

A large GPU does about a thousand times as much arithmetic in a second as a laptop. It does not
write a reply a thousand times as fast. This lesson shows why, with one formula for a step's time
that holds on any device. Large batches, splitting a model among GPUs and speculative decoding all
follow from it.

You need FLOPs (lesson 3), the KV cache (lesson 4) and batches (lesson 10). You need no GPU. The
lesson times the device that you have, and works out a GPU's case from its published rates. Allow 60
minutes, and close other busy programs. The first run downloads SmolLM2 (270 MB).

**Predict first.** An NVIDIA H100 writes a reply for one person, with a model of 8 billion weights.
What share of its arithmetic does that use, at best: about 90%, 30% or 0.3%?
"""

# %%
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import minitransformer as mt
from minitransformer import survey
from minitransformer.bench import roofline
from minitransformer.bench.plans import plan_for
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import random_model, random_tokens
from minitransformer.course import speed_charts
from minitransformer.course.checking import check, solution
from minitransformer.course.experiments import batch_step
from minitransformer.course.weights import numpy_weights
from minitransformer.kernels.tuning import default_tuning
from minitransformer.model import costs
from minitransformer.model.shapes import SHAPES

# %% [markdown]
r"""
## Two limits

A GPU keeps the weights and the KV cache in memory of its own, called *HBM*, for high-bandwidth
memory. Each step must fetch them from there to the arithmetic units. So a device has two limits:
its *rate*, the FLOPs that it can do in a second, and its *bandwidth*, the bytes that it can fetch
in a second. A step can beat neither:

$$\text{time} \ge \max\left(\frac{\text{FLOPs}}{\text{rate}},\;
\frac{\text{bytes}}{\text{bandwidth}}\right).$$

This bound is called the *roofline*. If the first term is the larger, the step is *compute-bound*,
and if the second is, it is *memory-bound*. Each token does 2 FLOPs with each weight, but a weight
is fetched once, however many tokens use it. So the FLOPs for each byte, called the *arithmetic
intensity*, grow with the tokens in a step.

Here is a model shaped like Llama 3 8B, in bfloat16, on an H100 (its faster version, the SXM). **The
H100's times in this lesson are worked out from NVIDIA's published rates. None is measured.** Real
steps take longer.
"""

# %%
H100_RATE, H100_BANDWIDTH, H100_MEMORY = 989e12, 3.35e12, 80e9
llama = replace(SHAPES["8B"], dtype="bfloat16")


def limits(config, rate, bandwidth, new, cached=0):
    """The seconds that a step needs for its arithmetic, and for its fetching."""
    flops, fetched = costs.step_flops(config, new, cached), costs.step_bytes(config, new, cached)
    return flops / rate, fetched / bandwidth


print("tokens in a step   arithmetic   fetching   share of arithmetic used")
for tokens in (1, 16, 256, 512, 4096):
    computing, fetching = limits(llama, H100_RATE, H100_BANDWIDTH, tokens)
    used = computing / max(computing, fetching)
    print(f"{tokens:16,}{1000 * computing:10.2f} ms{1000 * fetching:8.2f} ms{used:13.1%}")
print(f"\nthe limits meet at {H100_RATE / H100_BANDWIDTH:.0f} FLOPs for each byte")

# %% [markdown]
r"""
So the answer is 0.3%. A decode step fetches 15 GB of weights (all but the embedding table, of which
it needs one row) to use each one once, so it is memory-bound, and the arithmetic is almost idle. A
long prefill is compute-bound. With 2-byte weights, a step of $T$ tokens does $T$ FLOPs for each
byte, so the change comes at about 300 tokens. Up to there, more tokens in a step are nearly free.
That is one reason why providers charge more for output than for input.

## On your device

We measure your two limits, with a large matrix product and by reading a large array. Then we time
real steps. On a CPU the model has SmolLM2's shape, in float32. On an accelerator it has Llama 3.2
1B's, in bfloat16, unless the device is too small or too old for that.
"""

# %% tags=["timed"]
device, timer = jax.devices()[0], Timer(rounds=5)
plan = plan_for(device, full=device.platform == "cpu")
model = random_model(plan.config)

rate = roofline.matrix_rate(plan.matrix_size, plan.dtype, timer)
bandwidth = roofline.memory_bandwidth(plan.stream_bytes, timer)
print(f"the {plan.shape} shape, in {plan.dtype}")
print(f"{rate / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s")
weight_bytes = jnp.dtype(plan.dtype).itemsize
print(f"the limits meet at {weight_bytes / 2 * rate / bandwidth:.0f} tokens in a step")

# %% [markdown]
r"""
First we time a simple stand-in: one matrix with as many weights as the whole model, times the
vectors of $T$ tokens. Then we time the whole model's step. The package pads a prefill up to one of
a few sizes, which would spoil the figure, so we give it a `tuning` whose sizes are the ones that we
time.
"""

# %% tags=["timed"]
sizes = (1, 4, 8, 32, 128, 512) if device.platform == "cpu" else (1, 8, 64, 256, 1024, 4096)
unpadded = replace(default_tuning(), chunk_sizes=sizes)
held = {"cache": mt.KVCache.empty(model.config, 8192)}


def one_step(new, cached=0):
    cache = replace(held["cache"], length=jnp.int32(cached))  # time does not depend on the KV
    tokens = random_tokens(new)
    logits, held["cache"] = mt.prefill(model, tokens, cache, donate=True, tuning=unpadded)
    return logits


def time_one_matrix():
    """Its timings, and its two limits, by the number of tokens."""
    side = int(sum(weights.size for weights in jax.tree.leaves(model)) ** 0.5) // 128 * 128
    matrix = jnp.ones((side, side), plan.dtype)
    multiply = jax.jit(lambda weights, x: jnp.matmul(weights, x.T, precision="highest"))
    cases = {new: partial(multiply, matrix, jnp.ones((new, side), plan.dtype)) for new in sizes}
    return timer.compare(cases), lambda new: (2 * new * side**2 / rate, matrix.nbytes / bandwidth)


model_limits = partial(limits, model.config, rate, bandwidth)
step_timings = timer.compare({new: partial(one_step, new) for new in sizes})
speed_charts.roofline({"One matrix": time_one_matrix(), "The model": (step_timings, model_limits)})

# %% [markdown]
r"""
The first panel has the roofline's shape. With one token the product is memory-bound, and a few more
tokens add little time. Past the corner it is compute-bound, and its time grows in step with the
tokens. Near the corner it is above both limits, since a device seldom fetches and computes at full
speed at once.

The whole model has the same shape, further above the limits. Its weights are in some hundreds of
small matrices, each of which has a fixed cost to start, and Python takes time between them. On a
fast GPU, those fixed costs can be most of a small model's time.

Lesson 4 found that a decode slows as its context grows. Each step must fetch the whole KV cache,
along with the weights, and does very little arithmetic with it.
"""

# %% tags=["timed"]
contexts = (0, 2000, 4000, 6000, 8000)
decodes = timer.compare({cached: partial(one_step, 1, cached) for cached in contexts})
speed_charts.decode_limits(decodes, partial(model_limits, 1))

# %% [markdown]
r"""
The arithmetic explains almost none of the time, at any context. The measured line climbs faster
than the memory's limit, because the limit counts each byte once. The package's attention copies
each tile of KV before it uses it, and so moves it several times.

## Throughput against latency

A batch runs one token from each of several sequences, and fetches the weights once for all. But
every sequence has KV of its own to fetch. So there are two measures of speed, and a larger batch
helps one and harms the other. *Latency* is the time that each user waits for a token. *Throughput*
is the tokens that the device writes in a second, for all its users together, and it sets the cost
of a token.
"""


# %% tags=["timed"]
def h100_batches(context):
    """The seconds for a step, by the size of the batch, until the HBM is full."""
    own_bytes = context * llama.kv_bytes_per_token
    most = int((H100_MEMORY - costs.weight_bytes(llama)) // own_bytes)
    return {
        size: max(
            size * costs.step_flops(llama, 1, context) / H100_RATE,
            (costs.step_bytes(llama, 0) + size * own_bytes) / H100_BANDWIDTH,
        )
        for size in (1, 16, 64, 256, most)
        if size <= most
    }


measured = Timer().compare(
    {size: partial(batch_step, model, size, steps=6) for size in default_tuning().batch_sizes}
)
speed_charts.throughput_against_latency(
    {size: timing.median for size, timing in measured.items()},
    {context: h100_batches(context) for context in (1000, 8000)},
)

# %% [markdown]
r"""
The number at each point is the batch's size. The first panel is your device, with short contexts.
Throughput grows much faster than latency does. On a CPU the line is uneven, since some sizes of
batch suit its matrix code better than others.

The second panel goes on to far larger batches, on the H100. At first the latency hardly moves.
Later the KV outweighs the weights, and each new sequence slows everyone down for a small gain. The
lines end where its memory is full, and with long contexts that comes early. So on a GPU, the size
of the KV cache decides what a token costs. That is why pages, shared prefixes and smaller caches
matter (lessons 10 to 12).

### Exercise

A server promises a token every so many `seconds`. Find the largest batch that fits in its memory
and keeps that promise. Take the step to be memory-bound: it fetches the weights once, and every
sequence's KV.
"""


# %%
def largest_batch(weight_bytes, sequence_bytes, memory, bandwidth, seconds):
    """`sequence_bytes` is one sequence's KV. Return a whole number, which may be 0."""
    raise NotImplementedError


check(largest_batch)

# %% [markdown]
r"""
## Splitting a model by heads

A batch cannot make one user's step faster than the time to fetch the weights. But if two GPUs each
hold half of the weights, they can fetch their halves at the same time. Splitting every layer among
devices is called *tensor parallelism*. It also makes room for a model that is too large for one
device.

Heads never need each other. So give each device some of the heads: their columns of the query, key
and value matrices, their rows of the output matrix, and their KV. Each device then has one part of
a sum. Here is `tiny`'s first layer on two pretend devices, with its norm and RoPE left out.
"""

# %%
tiny = mt.load("tiny")
layer = numpy_weights(tiny)["layers"][0]
x = np.random.default_rng(0).standard_normal((5, tiny.config.width), np.float32)


def attention_with(query, key, value, output):
    queries, keys, values = (
        (x @ matrix).reshape(len(x), -1, tiny.config.head_width).swapaxes(0, 1)
        for matrix in (query, key, value)
    )
    group = len(queries) // len(keys)  # the query heads that share a key/value head
    scores = queries @ keys.repeat(group, axis=0).swapaxes(1, 2) / tiny.config.head_width**0.5
    weights = np.exp(scores) * np.tri(len(x))
    attended = weights / weights.sum(axis=-1, keepdims=True) @ values.repeat(group, axis=0)
    return np.hstack(attended) @ output


by_columns = [np.split(layer[name], 2, axis=1) for name in ("query", "key", "value")]
by_rows = np.split(layer["output"], 2, axis=0)
on_each_device = [attention_with(*halves) for halves in zip(*by_columns, by_rows, strict=True)]

on_one_device = attention_with(*(layer[name] for name in ("query", "key", "value", "output")))
assert np.allclose(sum(on_each_device), on_one_device, atol=1e-5)
print(f"each device sends {on_each_device[0].shape[1]} numbers for each token, and no KV")

# %% [markdown]
r"""
Adding up the parts, so that every device has the total, is called an *all-reduce*. The feed-forward
network splits in the same way, so each layer has two all-reduces. They send little data, but each
device must wait for the others, and that wait does not shrink as devices are added. Suppose that an
all-reduce takes 10 microseconds.
"""

# %%
alone, waiting = max(limits(llama, H100_RATE, H100_BANDWIDTH, 1)), 2 * llama.num_layers * 10e-6
for count in (1, 2, 4, 8):
    shared = alone / count + waiting * (count > 1)
    print(f"on {count} of them: {1000 * shared:.1f} ms a token, {alone / shared:.1f} times as fast")

# %% [markdown]
r"""
This model has eight key/value heads, so past eight devices they would have to hold copies of the
same KV. In the package, [`mt.shard`](../docs/accelerators.md) splits a model in this way.

## Speculative decoding

If you are the only user, there is nobody to share a step with. But the roofline says that a step of
a few tokens costs little more than a step of one. So *guess* the next few tokens, and run the
guesses together. The step gives the model's own choice after each. Keep the guesses up to the first
wrong one, add the model's choice there, and cut the rest out of the cache.

Guesses can come from a small *draft model*, or from the text itself. In *prompt lookup*, we search
the text for an earlier copy of its last few tokens, and guess whatever followed that copy.
`all_logits=True` gives a row of logits for every token that is run.
"""

# %%
smol, tokenizer = mt.load(), mt.load_tokenizer()
short_steps = replace(default_tuning(), chunk_sizes=(1, 8))


def look_up(text):
    for count in (3, 2, 1):
        for end in range(len(text) - 1, count - 1, -1):
            if text[end - count : end] == text[-count:]:
                return text[end : end + 7]
    return []


def write(text, cache, guess, count=40):
    """`cache` holds all of `text` but its last token. Returns the longer text, and the steps."""
    end, steps, cache = len(text) + count, 0, jax.tree.map(jnp.copy, cache)
    while len(text) < end:
        guesses = guess(text)
        logits, cache = mt.prefill(
            smol, [text[-1], *guesses], cache, all_logits=True, donate=True, tuning=short_steps
        )
        chosen = np.asarray(logits).argmax(axis=-1).tolist()
        right = 0
        while right < len(guesses) and guesses[right] == chosen[right]:
            right += 1
        text, steps = text + chosen[: right + 1], steps + 1
        cache = cache.truncated(len(text) - 1)
    return text[:end], steps


# %% tags=["timed"]
# The handbook is a page of unrelated text, which gives the search something to find.
code = """def describe(numbers):
    total, count = sum(numbers), len(numbers)
    smallest, largest = min(numbers), max(numbers)
    middle = sorted(numbers)[count // 2]
    return total / count, middle, largest - smallest
"""
prompts = {
    "editing code": f"# Before:\n{code}\n# After, renamed:\ndef summary(numbers):\n    total",
    "new prose": f"{survey.HANDBOOK}\n\nThe history of the telescope begins in",
}
for task, prompt in prompts.items():
    text = tokenizer.encode(prompt)
    _, cache = mt.prefill(smol, text[:-1], mt.KVCache.empty(smol.config, 512))
    ways = {
        "plain": partial(write, text, cache, lambda text: []),
        "guessing": partial(write, text, cache, look_up),
    }
    (slowly, _), (quickly, steps) = (way() for way in ways.values())
    assert quickly == slowly
    plain, guessing = (timing.median for timing in Timer().compare(ways).values())
    print(f"{task}: {steps} steps in place of 40, and {guessing / plain:.2f} times the time")

# %% [markdown]
r"""
The text is the same both ways, since a wrong guess is never kept. But fewer steps need not mean
less time. A step with guesses costs more than one without, so speculation wins only if it saves
enough steps to pay for that. It does where the model copies, as in editing code. In new prose
nearly every guess is wrong, and it loses.

A GPU has far more idle arithmetic than a CPU, so wrong guesses cost it less. On a busy server the
gain shrinks again, because the batch has already used that arithmetic.

### The acceptance rule

That was greedy decoding. When tokens are *sampled*, no guess is simply right or wrong, and the
reply must still have the model's own probabilities, $p$. Say that the draft model drew its guess
$x$ from probabilities $q$.

1. Keep $x$ with probability $\min(1,\ p(x) / q(x))$.
2. Otherwise, draw a token from what is left over, $\max(p - q,\ 0)$, scaled to add up to 1.

Step 1 yields each token with probability $\min(p, q)$. Step 2 adds just what is missing from that,
so the total is $p$. Here it is for a vocabulary of three, and a poor draft.
"""

# %%
p, q = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.3, 0.5])
left_over = np.maximum(p - q, 0)
random, trials = np.random.default_rng(0), 200_000

guessed = random.choice(3, trials, p=q)
is_kept = random.random(trials) < p[guessed] / q[guessed]
for name, second_try in [("what is left over", left_over / left_over.sum()), ("p itself", p)]:
    written = np.where(is_kept, guessed, random.choice(3, trials, p=second_try))
    print(f"after a rejection, draw from {name:17}: {(np.bincount(written) / trials).round(2)}")
print(f"{is_kept.mean():.0%} of the guesses are kept")

# %% [markdown]
r"""
Only the first line gives $p$. A poor draft makes a reply slower, but does not change the
probability of any reply.

### Exercise

Apply the rule to a run of guesses. Row $i$ of `draft` has the probabilities that guess $i$ was
drawn from, and row $i$ of `target` has the model's own at that place. `target` has one more row,
for the token after the last guess. Guess $i$ is kept if `draws[i]`, a random number from 0 to 1, is
less than the rule's ratio. Stop at the first that is not. There may be no guesses at all.
"""


# %%
def verify(guesses, draft, target, draws):
    """Return how many guesses are kept, and the probabilities to draw the next token from."""
    raise NotImplementedError


check(verify)

# %%
# To see a solution, remove the # from a line and run the cell.
# solution(largest_batch)
# solution(verify)

# %% [markdown]
r"""
## What to remember

- A step waits for its arithmetic or for its bytes. Decode is memory-bound, and a long prefill is
  compute-bound.
- A batch trades a little latency for much throughput, until the KV outweighs the weights or fills
  the memory.
- Tensor parallelism adds devices' bandwidth together. They exchange small sums, and no KV.
- Speculation spends idle arithmetic on guesses. Judge it by time, and not by steps.

**To read.** Pope and others,
[Efficiently Scaling Transformer Inference](https://arxiv.org/abs/2211.05102), section 2. Shoeybi
and others, [Megatron-LM](https://arxiv.org/abs/1909.08053), section 3. Leviathan and others,
[Speculative Decoding](https://arxiv.org/abs/2211.17192). In the package:
[costs.py](../minitransformer/model/costs.py) and
[sharding.py](../minitransformer/model/sharding.py).

Next: [17. How do many servers share prefixes?](17_replicas.ipynb) ·
[Written problems](problems.md#16-gpus) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
