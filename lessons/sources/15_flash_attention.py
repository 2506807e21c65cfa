# %% [markdown]
r"""
# 15. Why does attention need no n² memory?

Attention scores every pair of tokens, so its *work* grows as $n^2$. Textbook code also holds all
those scores at once, and then its *memory* grows as $n^2$ too. That part can be avoided, with no
approximation. The method is the *online softmax*, and *FlashAttention* is the well-known GPU code
that is built on it.

In this lesson you measure the problem, write the online softmax, use it to share a prefix among a
batch, and run it as a kernel. You need attention (lesson 1), and for the last section `jit` (lesson
5). Allow 50 minutes. Nothing is downloaded.

**Predict first.** A model has 32 heads, and its weights take 16 GB. It reads a prompt of 32,768
tokens. In float32, how much memory do one layer's scores take: about 130 MB, 4 GB or 140 GB?
"""

# %%
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas

from minitransformer.course import diagrams, speed_charts
from minitransformer.course.checking import check, solution
from minitransformer.course.memory import memory_of
from minitransformer.course.notebook import show_source

HEAD_WIDTH = 64


def random_head(length, seed=0):
    """Queries, keys and values."""
    return np.random.default_rng(seed).standard_normal((3, length, HEAD_WIDTH), np.float32)


# %% [markdown]
r"""
## The memory of textbook attention

Here is one head. We leave the causal mask out until the last section, since it changes nothing
about memory. `memory_of` runs a function and reports the most bytes that it had in use at once.
"""


# %%
def textbook(queries, keys, values):
    scores = queries @ keys.T / HEAD_WIDTH**0.5  # [n, n]
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ values / weights.sum(axis=1, keepdims=True)


lengths = (512, 1024, 2048, 4096, 8192)
textbook_bytes = [memory_of(partial(textbook, *random_head(n))).peak for n in lengths]
for n, taken in zip(lengths, textbook_bytes, strict=True):
    kv_bytes = 2 * n * HEAD_WIDTH * 4
    print(f"{n:5,} tokens: {taken / 1e6:3.0f} MB, for {kv_bytes / 1e6:.1f} MB of keys and values")
print(f"\n32 heads' scores at 32,768 tokens: {32 * 32_768**2 * 4 / 1e9:.0f} GB")

# %% [markdown]
r"""
Twice the tokens take four times the memory. There are three $n \times n$ arrays here: the scores,
the scores less their maximum, and the weights. Careful code could manage with one, but at the size
in your prediction even one is larger than most GPUs' memory.

## Two sums

For one query with scores $s_j$, the output is a fraction:

$$\text{output} = \frac{\sum_j e^{s_j}\, v_j}{\sum_j e^{s_j}}.$$

The numerator and the denominator are both plain sums over the keys. A sum can be added up a piece
at a time. So take the keys a few hundred at a time, in *tiles*. Add each tile's terms to the two
sums, throw its scores away, and divide once at the end.
"""

# %%
diagrams.tiles()


# %%
def tiles_of(keys, values, size=256):
    for start in range(0, len(keys), size):
        yield keys[start : start + size], values[start : start + size]


def by_tiles(queries, keys, values):
    numerator, denominator = 0, 0
    for tile_keys, tile_values in tiles_of(keys, values):
        weights = np.exp(queries @ tile_keys.T / HEAD_WIDTH**0.5)  # [n, 256]
        numerator += weights @ tile_values
        denominator += weights.sum(axis=1, keepdims=True)
    return numerator / denominator


queries, keys, values = random_head(1000)
assert np.allclose(by_tiles(queries, keys, values), textbook(queries, keys, values), atol=1e-5)

tiled_bytes = [memory_of(partial(by_tiles, *random_head(n))).peak for n in lengths]
speed_charts.attention_memory(lengths, textbook_bytes, tiled_bytes)

# %% [markdown]
r"""
The answer is the same, and the memory now grows only as $n$. The work is still $n^2$: every pair is
scored, just not all at once.

## The online softmax

`by_tiles` has a flaw. A float32 overflows at about $e^{89}$, and real models can have larger scores
than that.
"""

# %%
with np.errstate(all="ignore"):
    for function in (textbook, by_tiles):
        output = function(30 * queries, keys, values)
        print(f"{function.__name__}: {np.isnan(output).any(axis=1).mean():.0%} of the rows are NaN")

# %% [markdown]
r"""
The textbook is safe because it subtracts each row's highest score, its *peak*. That multiplies both
sums by $e^{-\text{peak}}$, which cancels in the division. But with tiles, we do not know the peak
until we have seen the last one.

So use the peak *so far*, $m$. When a tile raises it to $m'$, the old sums were made with the wrong
peak. One multiplication corrects all their terms at once, because

$$e^{s - m} \cdot e^{m - m'} = e^{s - m'}.$$

Here is the denominator of one query, with one score to a tile. The peak starts at $-\infty$, so the
first factor is $e^{-\infty} = 0$, which does no harm to a sum of 0.
"""

# %%
scores = np.array([100.0, 101, 99, 103])
peak, total = -np.inf, 0
for score in scores:
    new_peak = max(peak, score)
    shrink = np.exp(peak - new_peak)
    peak, total = new_peak, total * shrink + np.exp(score - new_peak)
    print(f"score {score:3.0f}: the old sum is multiplied by {shrink:.3f}, and becomes {total:.3f}")

print(f"with the peak known in advance: {np.exp(scores - scores.max()).sum():.3f}")
assert np.isclose(total, np.exp(scores - scores.max()).sum())

# %% [markdown]
r"""
No exponent is ever above 0, so nothing overflows. The numerator needs the same factor.

### Exercise

Write the online softmax for T queries at once. Keep three arrays from one tile to the next: the
peak and the denominator, each of shape `[T, 1]`, and the numerator, `[T, H]`. `np.maximum` takes
the larger of two arrays, number by number. Take H from the queries' shape.
"""


# %%
def online_attention(queries, tiles):
    """`queries` is [T, H]. `tiles` gives pairs of keys and values, each [any number, H].

    Return the outputs, [T, H]. There is no mask. Go through `tiles` once, and keep none of them.
    """
    raise NotImplementedError


check(online_attention)

# %% [markdown]
r"""
## Reading a shared prefix once

The pieces need not be done in order, or even in the same place. Attention over any set of keys can
be described by two things: its output, and the logarithm of its denominator, which we call its *log
total*. (Libraries call it the *log-sum-exp*, or LSE.) Unlike the total itself, its logarithm cannot
overflow.

Two such results can be *merged* into the result for both sets of keys. It is the average of the two
outputs, weighted by their totals $Z$:

$$\text{output} = \frac{Z_1\, \text{output}_1 + Z_2\, \text{output}_2}{Z_1 + Z_2}.$$

That helps a batch whose sequences share a long prefix. Done plainly, each sequence reads the
prefix's keys and values for itself, and reading is what a decode step waits for (lesson 4). So put
all the sequences' queries through the prefix *together*, in one matrix product. Then let each
attend to its own few tokens, and merge.
"""


# %%
def partial_result(queries, keys, values):
    """The outputs [T, H] over these keys alone, and their log totals [T, 1]."""
    scores = queries @ keys.T / HEAD_WIDTH**0.5
    log_total = np.logaddexp.reduce(scores, axis=1, keepdims=True)
    return np.exp(scores - log_total) @ values, log_total


batch_queries = random_head(16, seed=1)[0]  # one for each of 16 sequences
prefix = random_head(4000, seed=2)[1:]  # keys and values
suffixes = [random_head(50, seed=10 + row)[1:] for row in range(16)]

shared_outputs, shared_logs = partial_result(batch_queries, *prefix)  # once, for all 16
for row, suffix in enumerate(suffixes):
    own_output, own_log = partial_result(batch_queries[[row]], *suffix)
    shared_total, own_total = np.exp(shared_logs[row]), np.exp(own_log)
    merged = (shared_total * shared_outputs[row] + own_total * own_output) / (
        shared_total + own_total
    )
    whole = np.concatenate([prefix, suffix], axis=1)
    assert np.allclose(merged, textbook(batch_queries[[row]], *whole), atol=1e-4)

print(f"keys read: {16 * (4000 + 50):,} apart, and {4000 + 16 * 50:,} together")

# %% [markdown]
r"""
The package's engine does this for every batch. The same merge lets a GPU split one long context
among its many cores, which is known as *flash decoding*.

### Exercise

The cell above turned the log totals back into totals, which would overflow on large scores. Write a
`merge` that does not. `np.logaddexp(a, b)` gives $\log(e^a + e^b)$ safely. A part's share of the
whole, $Z_1 / (Z_1 + Z_2)$, is then the exponential of a difference.
"""


# %%
def merge(first, second):
    """Each is a pair from `partial_result`. Return such a pair for all of their keys together."""
    raise NotImplementedError


check(merge)

# %%
# To see a solution, remove the # from a line and run the cell. The next section also shows one.
# solution(online_attention)
# solution(merge)

# %% [markdown]
r"""
## As a kernel

On an accelerator, tiles save time as well as memory. Its own memory, the *HBM*, is large, but
cannot deliver numbers as fast as they can be used (lesson 16). Next to the arithmetic units is a
small memory that is much faster. Textbook code writes all $n^2$ scores to the HBM and reads them
back. FlashAttention picks tiles that fit in the fast one, so the scores never leave it.

To control that, you write a *kernel*: a small program that the accelerator runs on one tile at a
time. *Pallas* is JAX's way to write one. The kernel is called once for each point of a *grid*,
which here is each tile of queries (a row) with each tile of keys (a column). Its arguments are
*references* to tiles in the fast memory: `x[...]` reads one, and `x[...] = y` writes it.
`pallas.when` is its `if`.

The causal mask is back. Tiles wholly above the diagonal are skipped, which saves nearly half of the
arithmetic.
"""

# %% tags=["kernel"]
TILE = 128
full_dot = partial(jnp.dot, precision="highest")  # by default, accelerators round to fewer bits


def kernel(queries, keys, values, peak, numerator, denominator):
    row, column = pallas.program_id(0), pallas.program_id(1)

    @pallas.when(column == 0)
    def start():
        peak[...] = jnp.full(peak.shape, -jnp.inf)
        numerator[...], denominator[...] = jnp.zeros(numerator.shape), jnp.zeros(peak.shape)

    @pallas.when(column <= row)
    def add_tile():
        scores = full_dot(queries[...], keys[...].T) / queries.shape[1] ** 0.5
        down, across = (jax.lax.broadcasted_iota(int, scores.shape, axis) for axis in (0, 1))
        scores = jnp.where(column * TILE + across <= row * TILE + down, scores, -jnp.inf)
        new_peak = jnp.maximum(peak[...], scores.max(axis=1, keepdims=True))
        shrink, weights = jnp.exp(peak[...] - new_peak), jnp.exp(scores - new_peak)
        numerator[...] = numerator[...] * shrink + full_dot(weights, values[...])
        denominator[...] = denominator[...] * shrink + weights.sum(axis=1, keepdims=True)
        peak[...] = new_peak


@partial(jax.jit, static_argnames="interpret")
def flash_attention(queries, keys, values, interpret=True):
    """One causal head. The number of tokens must be a multiple of TILE."""
    n, width = queries.shape

    def by_row(columns):  # a BlockSpec says which tile of an array goes with a point of the grid
        return pallas.BlockSpec((TILE, columns), lambda row, column: (row, 0))

    by_column = pallas.BlockSpec((TILE, width), lambda row, column: (column, 0))
    _, numerator, denominator = pallas.pallas_call(
        kernel,
        grid=(n // TILE, n // TILE),
        in_specs=[by_row(width), by_column, by_column],
        out_specs=[by_row(columns) for columns in (1, width, 1)],
        out_shape=[jax.ShapeDtypeStruct((n, columns), jnp.float32) for columns in (1, width, 1)],
        interpret=interpret,
    )(queries, keys, values)
    return numerator / denominator


# %% [markdown]
r"""
The last five lines of `add_tile` are the online softmax. (`down` and `across` number a tile's rows
and columns.) Each row of the grid has one tile of each of the three outputs. Those stay in the fast
memory, and are updated as the column moves along. That relies on the grid being run in order, as a
TPU runs it. A GPU runs its points side by side, so there the loop over columns goes inside the
kernel.

`interpret=True` runs the kernel as ordinary JAX, on any device. That checks its answer, and says
nothing of its speed.
"""

# %%
from minitransformer.model.attention import causal_attention

head = random_head(512) * np.array([30, 1, 1], np.float32)[:, None, None]  # with large scores
expected = causal_attention(head[0][None, None], head[1][None], head[2][None])[0, 0]
print(f"largest difference from the package: {np.abs(flash_attention(*head) - expected).max():.0e}")
assert np.allclose(flash_attention(*head), expected, atol=1e-3)

# %% [markdown]
r"""
With `interpret=False`, JAX turns the kernel into code for a TPU's compiler. The project's tests
check that this succeeds, but the kernel has not been run on a TPU.

The package uses no kernel, so that one piece of code serves every device. Its attention is the same
loop in plain JAX, and it is what lesson 3 timed.
"""

# %%
from minitransformer.kernels.tiled import attend_in_tiles

show_source(attend_in_tiles, "new_peak", "* shrink", "numerator / denominator")

# %% [markdown]
r"""
## What to remember

- Attention's work grows as $n^2$, and its memory need not. Its output is one sum over another, and
  both can be added up in tiles.
- The online softmax keeps the highest score so far, and rescales the sums when that rises. The
  result is exact, but for rounding.
- Results over separate keys can be merged. So a batch can read its shared prefix once.
- FlashAttention is faster because it moves fewer bytes. It does no less arithmetic for each pair.

**To read.** Milakov and Gimelshein,
[Online normalizer calculation for softmax](https://arxiv.org/abs/1805.02867). Dao and others,
[FlashAttention](https://arxiv.org/abs/2205.14135). Juravsky and others,
[Hydragen](https://arxiv.org/abs/2402.05099), on shared prefixes. In the package:
[tiled.py](../minitransformer/kernels/tiled.py) and
[batched.py](../minitransformer/kernels/batched.py).

Next: [16. What does a GPU change?](16_gpu.ipynb) ·
[Written problems](problems.md#15-flashattention) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
