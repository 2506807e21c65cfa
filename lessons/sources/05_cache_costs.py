# %% [markdown]
r"""
# 5. What does the cache cost to hold and compile?

A KV cache keeps each layer's keys and values for the tokens so far, so that *decode*, the step
that writes one token, need not recompute what *prefill* made of the prompt. It buys time with
memory. In this lesson you weigh that memory, and meet two ways to lose the time again. Allow 30
minutes, and close other busy programs, since cells here take timings.

**Predict first.** A model has 8 billion weights, which take 16 GB. It serves conversations of
8,192 tokens each. How many of them does it take for their caches to outweigh the model: about 15,
1,500 or 150,000?
"""

# %%
import time
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

import minitransformer as mt
from minitransformer.bench import roofline
from minitransformer.bench.timing import Timer, compilations
from minitransformer.bench.workloads import Steps, random_model
from minitransformer.course import charts
from minitransformer.course.checking import check, solution
from minitransformer.kernels.tuning import default_tuning
from minitransformer.model import costs
from minitransformer.model.shapes import SHAPES

# %% [markdown]
r"""
## The cache laid open

The package's cache is a *pytree*: JAX's word for arrays in nested containers. Nothing else is in
it, and nothing is hidden in the model. Here is every array, after five tokens of the two-layer
model `tiny`.
"""

# %%
model = mt.load("tiny")
_, cache = mt.prefill(model, list(b"hello"), mt.KVCache.empty(model.config, capacity=32))

for path, array in jax.tree.leaves_with_path(cache):
    print(f"cache{jax.tree_util.keystr(path):11} {array.dtype!s:8} {array.shape}")
print(f"length {cache.length} of capacity {cache.capacity}")

# %% [markdown]
r"""
Each of these arrays, or *buffers*, has the shape (key/value heads, capacity, head width): a *slot*
for every token that it has room for. There is one for keys and one for values in each layer. So a
token takes

$$2 \times \text{layers} \times \text{key/value heads} \times \text{head width}
\times \text{bytes per number}.$$
"""

# %%
per_token = 2 * 2 * 2 * 16 * 4  # a float32 takes 4 bytes
print(f"{per_token} bytes a token")
assert per_token == model.config.kv_bytes_per_token
assert per_token * cache.capacity == cache.nbytes

# %% [markdown]
r"""
`tiny` has four heads, yet the cache has only two. In *grouped-query attention*, several heads ask
their own queries of one shared set of keys and values. It was invented to shrink this very cache.
Here are three real models, with 135 million, 1 billion and 8 billion weights, in bfloat16, the
2-byte number format that servers commonly use, each beside what it would take if every head had
keys and values of its own.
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
    print(
        f"on an 80 GB device, with {kept_gb} GB of old prompts kept, {running:.0f} can run at once"
    )

# %% [markdown]
r"""
About 15. A token is a few bytes of text, and over a hundred thousand bytes of cache. The last two
lines show that old prompts, kept in the hope of reuse, draw on the same memory as running requests.
Servers such as vLLM let the running ones win, so the busier a server is, the less it remembers.

## Why the buffers do not grow

Our cache has room for 32 tokens and uses 5. Why not grow it as we go? Because JAX *compiles*: it
turns a function into a fast program for one exact set of array shapes. A new shape needs a new
program. Let us decode eight tokens both ways, and count the compilations. JAX computes in the
background, so the timer waits with `block_until_ready`.
"""


# %% tags=["timed"]
def one_slot_longer(cache):
    def grow(buffer):
        return jnp.pad(buffer, ((0, 0), (0, 1), (0, 0)))

    return mt.KVCache(tuple(map(grow, cache.keys)), tuple(map(grow, cache.values)), cache.length)


def time_steps(cache, prepare):
    seconds, steps_that_compiled = [], 0
    for token in range(8):
        started = time.perf_counter()
        with compilations() as compiled:
            _, cache = jax.block_until_ready(mt.decode(model, token, prepare(cache)))
        seconds.append(time.perf_counter() - started)
        steps_that_compiled += bool(compiled)
    return seconds, steps_that_compiled


jax.clear_caches()  # forget compiled programs, so that this cell shows the same when run again
growing, growing_compiled = time_steps(mt.KVCache.empty(model.config, 1), one_slot_longer)
fixed, fixed_compiled = time_steps(mt.KVCache.empty(model.config, 32), lambda cache: cache)

print(f"steps that compiled: {growing_compiled} when growing, {fixed_compiled} when preallocated")
assert (growing_compiled, fixed_compiled) == (8, 1)
charts.compile_spikes(growing, fixed)

# %% [markdown]
r"""
The preallocated cache pays once. Its `length` is a number inside an array, not a shape, so one
program serves every step. For the same reason `prefill` pads prompts to a few fixed sizes.

## Why the buffers are donated

JAX arrays never change. To "write" one token's keys, `decode` returns a new buffer that differs in
one slot, and since you may still want the old buffer, that means copying all of it. *Donating* the
cache promises that you will not use the old one, so the write can happen in place.
"""

# %%
_, newer = mt.decode(model, 1, cache)
print("after an ordinary step, the old cache is gone:", cache.keys[0].is_deleted())
_, newest = mt.decode(model, 2, newer, donate=True)
print("after a donating step, the old cache is gone: ", newer.keys[0].is_deleted())
assert newer.keys[0].is_deleted()
assert not cache.keys[0].is_deleted()

# %% [markdown]
r"""
The package does not donate unless asked, so that you can run a notebook cell twice. Here is the
price, on four of SmolLM2's layers. The context stays short, since `truncated(0)` cuts the cache
back to no tokens. Only the empty space grows.
"""

# %% tags=["timed"]
config, timer = SHAPES["15M"], Timer()
larger = random_model(config)
caches = {
    (donate, capacity): mt.KVCache.empty(config, capacity)
    for donate in (False, True)
    for capacity in (512, 4096, 32_768)
}


def one_step(donate, capacity):
    cache = caches[donate, capacity].truncated(0)
    logits, caches[donate, capacity] = mt.decode(larger, 1, cache, donate=donate)
    return logits, caches[donate, capacity]


charts.donation(timer.compare({key: partial(one_step, *key) for key in caches}))

# %% [markdown]
r"""
With donation a step costs what the context costs. Without it, a step also pays to copy the whole
buffer, which matters more the slower your device's memory is.

## Waiting for arithmetic, or for memory

A device has two limits: the FLOPs (multiplies and adds) that it can do in a second, and the bytes
that it can fetch from memory in a second. A step can beat neither:

$$\text{time} \ge \max\left(\frac{\text{FLOPs}}{\text{rate}},\
\frac{\text{bytes}}{\text{bandwidth}}\right).$$

A step that runs $T$ tokens through $W$ weights of $b$ bytes each does $2TW$ FLOPs and fetches $bW$
bytes. The weights are fetched once, however many tokens use them. So the two limits meet at

$$T = \frac{b}{2} \cdot \frac{\text{rate}}{\text{bandwidth}},$$

whatever the size of the model. Let us measure your device's two numbers, and then steps of several
sizes on a model of SmolLM2's full size.
"""

# %% tags=["timed"]
rate = roofline.matrix_rate(2048, "float32", timer)
bandwidth = roofline.memory_bandwidth(2**29, timer)
print(f"{rate / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s")
print(f"in float32 the limits meet at about {4 / 2 * rate / bandwidth:.0f} tokens a step")

# A prefill is padded up to one of a few sizes. These are such sizes, so all their work is real.
chunks = default_tuning().chunk_sizes
sizes = (1, chunks[0], chunks[len(chunks) // 2], chunks[-1])
steps = Steps(random_model(SHAPES["135M"]), capacity=sizes[-1])
timings = timer.compare({size: partial(steps.run, 0, size) for size in sizes})
charts.two_limits(timings, SHAPES["135M"], rate, bandwidth)

# %% [markdown]
r"""
Decode is the point on the far left. It fetches every weight to use it once, so it is
*memory-bound*: more arithmetic power would not help it. Prefill lives on the right, where it is
*compute-bound*, and each token costs far less. The FLOPs that a step does for each byte that it
fetches are called its *arithmetic intensity*, and a figure like this one a *roofline*.

The two limits make a flat stretch and then a corner. Do not expect the measured line to. A device
seldom fetches and computes at full speed at once, so near the corner it pays for some of both. The
last token's logits and the fixed cost of a call come on top. On a fast GPU, that fixed cost can be
most of so small a model's time.

This is one reason why providers charge more for output tokens than for input. It also shows a
second cost of the cache: each decode step must fetch all of it, as well as the weights.

## Exercise

Write the size of a cache, from the config's fields alone. They include `num_layers`, `width`,
`num_heads`, `num_kv_heads`, `head_width` and `dtype`, which is `"float32"` or `"bfloat16"`. You do
not need them all.
"""


# %%
def kv_bytes(config, tokens):
    """The bytes of keys and values for this many tokens."""
    raise NotImplementedError


check(kv_bytes)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(kv_bytes)

# %% [markdown]
r"""
## What to remember

- The cache is not free. About fifteen long conversations can outweigh the model.
- Grouped-query attention and 2-byte numbers shrink it.
- Under a compiler, preallocate the buffers, and donate them.
- Overhead aside, prefill waits for arithmetic, and decode waits for memory.

**To read.** Ainslie and others, [GQA](https://arxiv.org/abs/2305.13245). Pope and others,
[Efficiently Scaling Transformer Inference](https://arxiv.org/abs/2211.05102), section 2. In the
package: [cache.py](../minitransformer/model/cache.py).

Next: [6. Why only prefixes?](06_prefixes.ipynb) · [All lessons](README.md)
"""
