# %% [markdown]
r"""
# 3. Is twice the prompt four times the work?

"Attention costs $O(n^2 d)$" is the best-known fact about transformers, for a prompt of $n$ tokens
and a model of *width* $d$, the length of the vector that it holds for each token. It is often
shortened to "transformers are quadratic". In this lesson you count the work, time it on your own
device, and find out where the short version goes wrong.

All that you need of lesson 1 is this: in attention, each token's *query* meets the *key* of each
token up to itself, and the resulting scores set how much it takes of those tokens' *values*. Allow
35 minutes. If you run it, close other busy programs first, since it takes timings.

**Predict first.** A large model, with $d = 4{,}096$, reads a prompt of 1,024 tokens and then one of
2,048. Is the second about 2, 3 or 4 times the work?
"""

# %%
import time

import jax
import numpy as np

import minitransformer as mt
from minitransformer.bench import scaling
from minitransformer.bench.fits import fitted_crossover
from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import random_model
from minitransformer.course import charts
from minitransformer.course.checking import check, solution
from minitransformer.course.experiments import lesson_plan
from minitransformer.model import costs

# %% [markdown]
r"""
## Counting

Work is counted in *FLOPs*, floating-point operations. A dot product of two vectors of length $m$
is $m$ multiplies and about $m$ adds: $2m$ FLOPs. That one rule is enough for a whole layer.

**Attention.** Take one pair of tokens. In a head of width $H$ their score is a dot product, $2H$
FLOPs, and adding the weighted value to the output is $2H$ more. The heads' widths add up to $d$, so
a pair costs $4d$. Textbook code computes all $n^2$ pairs before it masks half, for $4 n^2 d$.

**The matrices.** The rest of a layer multiplies each token's vector by learned matrices. The
numbers in them are the model's *weights* (not to be confused with attention weights). Every weight
meets every token in one multiply and one add, so $W$ weights cost $2nW$. A classic layer has four
$d \times d$ matrices (three to make queries, keys and values, and one to combine the heads'
outputs). Then comes its *feed-forward network*, which widens each vector to $4d$ with one matrix,
puts each number through an activation function, and narrows it again with another matrix. The
activation is too few FLOPs to count. That makes $W = 4d^2 + 8d^2 = 12 d^2$.

$$\text{FLOPs per layer} = 24\, n\, d^2 + 4\, n^2 d$$

The first term is the matrices', and the second is attention's.
"""


# %%
def textbook_layer(n, d):
    return 24 * n * d**2 + 4 * n**2 * d


# %% [markdown]
r"""
Let us check that against the package's count for a one-layer model of the classic shape, and
against a compiler's. The package is written in JAX, a library like NumPy that *compiles* a function
into a fast program on first use. Its compiler, XLA, can count a program's operations. A model also
ends with one more matrix, which scores every token that it knows (its *vocabulary*) as the possible
next one, so we add that.
"""

# %%
classic = mt.Config(
    family="gpt2",
    num_layers=1,
    width=512,
    mlp_width=2048,
    num_heads=8,
    num_kv_heads=8,
    head_width=64,
)
n = 2048
by_hand = textbook_layer(n, classic.width) + 2 * n * classic.width * classic.vocab_size
by_xla = scaling.xla_flops(classic, n)
print(
    f"by hand  {by_hand:,}\npackage  {costs.plain_pass_flops(classic, n):,}\nXLA      {by_xla:,.0f}"
)
assert by_hand == costs.plain_pass_flops(classic, n)
assert 1 <= by_xla / by_hand < 1.03  # XLA also counts the softmax and other small steps

# %% [markdown]
r"""
Now the prediction. Doubling $n$ doubles the first term and quadruples the second, so the answer
depends on which is larger.
"""

# %%
for d in (64, 512, 4096):
    ratio = textbook_layer(2048, d) / textbook_layer(1024, d)
    share = 4 * 1024**2 * d / textbook_layer(1024, d)
    print(f"d = {d:5,}: attention is {share:3.0%} at first; the total grows {ratio:.2f} times")

# %% [markdown]
r"""
For the large model it is barely more than twice. The two terms are equal when
$4 n^2 d = 24 n d^2$, that is, at $n = 6d$. We call that length the **crossover**. Well below it a
model is nearly linear in $n$, and only well above it nearly quadratic.

## A timer of your own

Counts are not times, so let us measure. For that we need a timer, and you will write it. `function`
is some work in JAX, which takes no arguments and returns an array. `clock()` gives the time in
seconds, as `time.perf_counter()` does.

Write it in the obvious way first: read the clock, call the function, and read the clock again.
`check` will tell you what went wrong. It uses a pretend device, whose clock has no noise. If you
are running the notebook, follow its hints until you pass before you read on.
"""


# %%
def seconds_per_call(function, clock):
    """Return the seconds that one call of `function()` takes."""
    raise NotImplementedError


check(seconds_per_call)

# %% [markdown]
r"""
Here are the two traps, on your real device. We time a product of two large matrices in three ways,
and work out the speed that each time would imply. `jax.jit` compiles a function, as lesson 5
explains.
"""

# %% tags=["timed"]
size = 2048 if jax.default_backend() == "cpu" else 8192
matrix = jax.block_until_ready(jax.device_put(np.ones((size, size), np.float32)))
square = jax.jit(lambda x: jax.nn.softmax(x @ x))

for name, waits in [("the first call", True), ("not waiting", False), ("waiting", True)]:
    started = time.perf_counter()
    result = square(matrix)
    if waits:
        jax.block_until_ready(result)
    seconds = time.perf_counter() - started
    jax.block_until_ready(result)  # so that the next call finds the device idle
    print(f"{name:15}{1000 * seconds:8.2f} ms, or {2 * size**3 / seconds / 1e9:9,.0f} GFLOP/s")

# %% [markdown]
r"""
Only the last line is right.

1. **The first call compiles.** Its time includes the compiler's, which for a whole model is
   seconds. So make one call before you start the clock. That is called a *warm-up*.
2. **A call returns before its work is done.** JAX hands the work to the device, and lets Python go
   on. That is called *asynchronous dispatch*, and it can make any computation look almost free. So
   wait for the result, with `jax.block_until_ready`.

From here on we use the package's `Timer`, which avoids both. It also repeats each case, and lets
the cases take turns, so that a busy moment does not spoil just one of them.

## Timing attention alone

If time is $c \cdot n^p$, then
$\log(\text{time}) = \log c + p \log n$. On log-log axes that is a straight line, and its slope is
the exponent $p$.

The model here is four of SmolLM2's layers with random weights, since time does not depend on what
the weights say. The sizes are chosen to suit your device. Each point is a median, with a bar from
the fastest run to the slowest.

The attention that we time is the one that the package's engine runs. It gives the textbook's
answer, but goes through the keys in tiles, as FlashAttention does, so that it never holds all $n^2$
scores. Lesson 15 shows how.
"""

# %% tags=["timed"]
plan, timer = lesson_plan(), Timer()
config, length = plan.config, plan.width_sweep_length
patient = Timer(rounds=11)  # a slope is sensitive to noise, and these runs are short

against_n = scaling.attention_against_n(config, plan.attention_lengths, patient)
against_d = scaling.attention_against_heads(config, plan.kv_head_counts, length, patient)
charts.attention_growth(against_n, against_d)

# %% [markdown]
r"""
A grey line is the same experiment on a device recorded in the repository. A faster device shifts
a line down, but does not change where its slope is heading. Slopes in $n$ are fitted to the three
largest sizes, because at small ones the fixed cost of starting a computation flattens the line.

**In the first panel**, the slope in $n$ approaches 2 once the prompt is long enough to keep your
device busy. Attention really is quadratic.

**In the second**, the prompt stays at 2,048 tokens, and $d$ grows as it does in real models: by
more heads of the same width. Each head does the same work as the next, so the slope in $d$ is close
to 1. Those are the two halves of $O(n^2 d)$. (On a CPU the line may steepen a little where the
scores no longer fit in the processor's cache.)

**Predict again.** There is another way to double $d$: keep the number of heads, and make each twice
as wide. The FLOPs double as before. Does the time?
"""

# %% tags=["timed"]
wider = scaling.attention_against_head_width(config, plan.head_widths, length, patient)
charts.wider_heads(wider, against_d)

# %% [markdown]
r"""
It grows more slowly. The two matrix products grow with a head's width. The softmax does not: it
works on one score per pair and head, however wide the vectors behind that score were. Our count
left it out, because it is few FLOPs. But an exponential is slow, and the scores have to be written
to memory and read back. So with a fixed number of heads, time is more like $n^2 (a + b\,d)$, whose
slope in $d$ nears 1 only when $b\,d$ is much larger than $a$.

## Timing the whole model

Next is a full *prefill*: the pass that reads a prompt, through every layer. This cell is the
slowest of the lesson.
"""

# %% tags=["timed"]
whole = scaling.model_against_n(random_model(config), plan.model_lengths, timer)
charts.model_growth(whole, config)

# %% [markdown]
r"""
The line in the first panel bends. The second shows its slope between each size and the next. The
dotted curve is the slope that the counts predict, out to much longer prompts: nearly linear at
first, and on its way to quadratic. On an accelerator (a GPU or TPU), fixed costs can bend the
measured slopes away from it.

We can also find the crossover from the times, by fitting $a\,n + b\,n^2$ and asking where the two
terms are equal.
"""

# %% tags=["timed"]
by_time = fitted_crossover(plan.model_lengths, [point.timing.median for point in whole])
print(f"crossover by FLOPs: {costs.crossover(config):,.0f} tokens")
print(f"crossover by time:  {by_time:,.0f} tokens" if by_time else "these times show no crossover")

# %% [markdown]
r"""
Where the two are close, attention gets about as many FLOPs per second out of your device as the
matrices do. The second comes from a fit to noisy times, so do not read much into a few hundred
tokens either way.

The first is not $6d$, which would be 3,456 for this model's $d = 576$. Two things differ from the
textbook layer. This layer does not have exactly $12 d^2$ weights. And a prefill skips the masked
half of the square, where textbook code computes it and throws it away.

## Exercises

Count the layer as a prefill runs it. It has `weights` numbers in its matrices, and attention is
computed only for the pairs that are needed: the first token meets one key, the second two, and the
last $n$.
"""


# %%
def flops(n, d, weights):
    """The FLOPs of one layer for n tokens: its matrices, plus causal attention."""
    raise NotImplementedError


check(flops)

# %% [markdown]
r"""
Now set your two terms equal and solve for $n$. With `d=576` and `weights=3_538_944` you should get
the crossover by FLOPs that was printed above.
"""


# %%
def crossover(d, weights):
    """The n at which causal attention takes as many FLOPs as the matrices."""
    raise NotImplementedError


check(crossover)

# %%
# To see the solutions, remove the # from the next lines and run the cell.
# solution(seconds_per_call)
# solution(flops)
# solution(crossover)

# %% [markdown]
r"""
## What to remember

- Attention is quadratic in the prompt's length. The rest of the model is linear in it.
- Which one dominates depends on $n$ against $d$. The crossover is several times the model's width.
- FLOPs predict slopes well and times roughly.
- To time JAX, warm up first, and wait for the result.

**To read.** Kaplan and others,
[Scaling Laws for Neural Language Models](https://arxiv.org/abs/2001.08361), section 2.1, for the
count. Dao and others, [FlashAttention](https://arxiv.org/abs/2205.14135), on why attention's time
goes to memory. In the package: [costs.py](../minitransformer/model/costs.py).

Next: [4. What can be kept between tokens?](04_kv_cache.ipynb) ·
[Written problems](problems.md#3-scaling) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
