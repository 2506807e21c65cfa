# %% [markdown]
r"""
# 5. How is a KV cache written in JAX?

Lesson 4's cache was a list that grew by one row for each token. No fast engine works that way. This
package is written in JAX, a library like NumPy that *compiles* a Python function into one fast
program, for a CPU, a GPU or a TPU. Compiled code has rules of its own, and they decide what a KV
cache looks like.

In this lesson you meet those rules one at a time, on a single attention head. Then you write
`prefill` and `decode` for a whole model, and find your lines in the package. You need lesson 4 and
NumPy. You do not need to know JAX. Allow 75 minutes, of which half are for the exercises.

**Predict first.** You compile a decode step whose cache grows by one row for each token, and write
a reply of 100 tokens. How many times does JAX compile it: once, about seven times, or 100 times?
"""

# %%
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import minitransformer as mt
from minitransformer.bench.timing import Timer
from minitransformer.course import charts
from minitransformer.course.checking import check, solution
from minitransformer.course.notebook import show_source

# %% [markdown]
r"""
## Arrays that never change

`jax.numpy`, or `jnp`, has nearly all of NumPy's functions under the same names. The main difference
is that a JAX array cannot be changed. In place of `x[i] = y` you write `x.at[i].set(y)`, which
returns a new array and leaves `x` as it was.
"""

# %%
zeros = jnp.zeros(4)
changed = zeros.at[1].set(7.0)
print(zeros, changed)

# %% [markdown]
r"""
## Tracing and `jit`

`jax.jit` takes a function and returns a compiled version of it. The name is short for "just in
time", because it compiles at the first call. It does so by *tracing*: it runs your Python once with
stand-ins for the arguments, called *tracers*, and records each operation that is done to them. A
tracer has a shape and a *dtype* (the format of its numbers, such as float32), but no values.

The compiler, XLA, turns that record into a program. Later calls run the program, and none of your
Python. Watch when the `print` happens.
"""


# %%
@jax.jit
def scores_of(query, keys):
    print(f"  tracing, with keys of shape {keys.shape}")
    return keys @ query / len(query) ** 0.5


for rows, value in [(3, 1.0), (3, 2.0), (4, 2.0), (3, 5.0)]:
    print(f"calling with {rows} keys that hold {value}")
    scores_of(np.ones(16), np.full((rows, 16), value))

# %% [markdown]
r"""
New *values* reuse the program. A new *shape* needs a new one, because the compiler has planned
every loop and every piece of memory for exact sizes. That is where much of its speed comes from.

It also means that Python cannot depend on a tracer's value. An `if` on a tracer fails. So does a
slice that ends at a tracer, since the result's shape would be unknown.
"""

# %%
for name, function in {
    "if length > 2": lambda x, length: x if length > 2 else -x,
    "x[:length]": lambda x, length: x[:length],
    "a mask": lambda x, length: jnp.where(jnp.arange(len(x)) < length, x, 0),
}.items():
    try:
        print(f"{name:14} gives {jax.jit(function)(jnp.ones(4), 3)}")
    except (TypeError, IndexError) as error:
        print(f"{name:14} raises {type(error).__name__}")

# %% [markdown]
r"""
The third line is the way out. Keep the shape fixed, and use `jnp.where` to choose number by number.
`len(x)` is fine, since it comes from the shape.

You can also mark an argument as *static*, with `jax.jit(function, static_argnames="length")`. It is
then an ordinary Python value, and all three lines work. But each new value of it compiles a new
program, so that suits settings that seldom change.

## Why the cache cannot grow

Here is lesson 4's step for one head, compiled. To stay short, the head has no weights: a token's
vector serves as its query, its key and its value. `traces` gets an entry each time that the
function is traced.
"""

# %%
WIDTH = 64
vectors = np.random.default_rng(0).standard_normal((10, WIDTH), np.float32)  # ten tokens
traces = []


@jax.jit
def growing_step(x, keys, values):
    traces.append("growing")
    keys, values = jnp.vstack([keys, x]), jnp.vstack([values, x])
    return jax.nn.softmax(keys @ x / WIDTH**0.5) @ values, keys, values


# %%
def run_growing():
    keys = values = jnp.zeros((0, WIDTH))
    for x in vectors:
        output, keys, values = growing_step(x, keys, values)
    return output


traces.clear()
growing_step.clear_cache()  # forget its programs, so that this cell shows the same when run again
last_output = run_growing()
print(f"{len(vectors)} tokens, and {len(traces)} traces")
assert len(traces) == len(vectors)

# %% [markdown]
r"""
So the answer to the prediction is 100 times, once for every token. For a real model, compiling
takes seconds and a step takes milliseconds, so this would be far slower than no compiler at all.

## A cache of a fixed size

So we *preallocate*: we make each array, or *buffer*, at its full `capacity` from the start, with a
*slot* for every token that it may come to hold. A separate number, `length`, says how many slots
are in use. It is a value and not a shape, so it can change with no new program.

The two buffers and the length make up the cache, and we pass them around as one value. JAX takes
any *pytree* as an argument or a result: arrays nested in tuples, lists, dictionaries, or classes
that it knows, such as a `NamedTuple`. It takes the pytree apart into its arrays, which are called
*leaves*, and puts it together again afterwards.
"""


# %%
class HeadCache(NamedTuple):
    keys: jax.Array  # [capacity, WIDTH]
    values: jax.Array
    length: jax.Array  # a single integer


def empty_head(capacity):
    return HeadCache(jnp.zeros((capacity, WIDTH)), jnp.zeros((capacity, WIDTH)), jnp.int32(0))


print(jax.tree.map(jnp.shape, empty_head(16)))  # calls jnp.shape on each leaf

# %% [markdown]
r"""
The step changes in two places. It **writes into a slot** where it used to append. And since it
cannot slice off the slots in use, it scores all of them and **masks the unused ones**. Slot $i$
holds the token at position $i$, so the unused slots all lie in the query's future, and lesson 1's
causal mask hides them.

Nothing is changed in place. The step takes a cache and returns a new one, so, apart from our
counting of traces, it is a *pure function*: its results depend only on its arguments. That is what
lets JAX replace it with a recording.
"""


# %%
def step(x, cache):
    traces.append("fixed")
    position = cache.length
    keys = cache.keys.at[position].set(x)  # the write into a slot
    values = cache.values.at[position].set(x)
    visible = jnp.arange(len(keys)) <= position  # the mask over unused slots
    scores = jnp.where(visible, keys @ x / WIDTH**0.5, -jnp.inf)
    return jax.nn.softmax(scores) @ values, HeadCache(keys, values, position + 1)


traces.clear()
compiled_step, head = jax.jit(step), empty_head(16)
for x in vectors:
    output, head = compiled_step(x, head)
print(f"{head.length} tokens, and {len(traces)} trace")
assert len(traces) == 1
assert np.allclose(output, last_output, atol=1e-2)  # a GPU's products round coarsely by default

# %% [markdown]
r"""
The same answer, from one program. There is a price: compiled code cannot raise an error. A write
past the last slot is silently dropped, so Python must check that there is room before it calls the
step.

## Donation

`.at[].set` returns a new buffer, and the caller may still want the old one. So each step copies the
whole cache, to change one slot. *Donating* an argument promises that you will not use it again. XLA
can then write into its memory, and JAX marks the old array as deleted.
"""

# %%
donating_step = jax.jit(step, donate_argnames="cache")

for name, function in [("copying", compiled_step), ("donating", donating_step)]:
    old = empty_head(16)
    address = old.keys.unsafe_buffer_pointer()  # where it is in memory
    _, new = function(vectors[0], old)
    is_in_place = new.keys.unsafe_buffer_pointer() == address
    print(f"{name:8} same memory: {is_in_place!s:5}  old cache deleted: {old.keys.is_deleted()}")
assert is_in_place

# %% [markdown]
r"""
Here is what the copy costs. We time only the write, in buffers of three sizes. Lesson 3 explains
the `Timer`.
"""


# %% tags=["timed"]
def write(buffer, x):
    return buffer.at[0].set(x)


writes = {False: jax.jit(write), True: jax.jit(write, donate_argnames="buffer")}
buffers = {
    (is_donated, capacity): jnp.zeros((capacity, WIDTH))
    for is_donated in writes
    for capacity in (2**20, 2**16, 2**12)
}


def one_write(is_donated, capacity):
    buffers[is_donated, capacity] = writes[is_donated](buffers[is_donated, capacity], vectors[0])
    return buffers[is_donated, capacity]


charts.donation(Timer().compare({key: partial(one_write, *key) for key in buffers}))

# %% [markdown]
r"""
A donated write does not depend on the buffer's size, and a copy grows with it. The largest buffer
here is 268 MB, which is about SmolLM2's whole cache for 6,000 tokens, in float32.

## A reply as one loop

Between two steps we still go back to Python. Putting a `for` loop inside `jit` is no cure: tracing
would record the step again for each turn, and the program would grow with the reply. A *scan*,
`jax.lax.scan`, traces the step once, and runs the loop in compiled code. It means the same as this:

```python
def scan(function, carry, inputs):
    outputs = []
    for each in inputs:
        carry, output = function(carry, each)
        outputs.append(output)
    return carry, np.stack(outputs)
```

The *carry* is a pytree that each turn hands to the next. It must keep its shapes, as our cache
does. A model is *autoregressive*: each output becomes the next input. So the newest vector goes in
the carry too. There are then no `inputs`, so we tell `scan` the number of turns, with `length=6`.
Each turn's second argument is then `None`.
"""


# %%
def feed_back(carry, _):
    output, cache = step(*carry)
    return (output, cache), output


traces.clear()
(_, longer), outputs = jax.lax.scan(feed_back, (vectors[0], head), length=6)
print(f"outputs of shape {outputs.shape}, a cache of {longer.length}, and {len(traces)} trace")
assert len(traces) == 1

# %% [markdown]
r"""
The number of turns is fixed when the scan is compiled. So it cannot stop early when a reply ends,
and it shows nothing until it is done. That suits a benchmark or a batch job. A server, which
streams tokens and admits newcomers, calls a compiled step from Python.

## Exercises

Now write these for a whole model. The package's `mt.KVCache(keys, values, length)` is a pytree with
the same three fields as `HeadCache`. To change one, make a new `mt.KVCache`. It has a buffer for
each layer: `keys` and `values` are tuples of `config.num_layers` buffers. Each buffer has the shape
`(config.num_kv_heads, capacity, config.head_width)`.

Start with an empty one. Make each buffer with a call of its own, because one array cannot be
donated twice.
"""


# %%
def empty_cache(config, capacity):
    """Return an `mt.KVCache` of zeros, whose length is `jnp.int32(0)`."""
    raise NotImplementedError


check(empty_cache)

# %% [markdown]
r"""
Next is `prefill`, which runs T tokens after those in the cache. A model is a pytree too, so it can
be an argument. These are its parts, with lesson 4's letters for shapes. S is now the cache's
`capacity`. D is the length of a token's vector, and V the size of the vocabulary.

| Call | Gives |
|---|---|
| `model.embed(tokens, positions)` | `x`, of shape `[T, D]` |
| `model.blocks` | The layers. A Python loop over them is fine, since their number is fixed |
| `block.before_attention(x, positions)` | Queries `[K, G, T, H]`; new keys and values `[K, T, H]` |
| `block.after_attention(x, attended)` | The next `x`. `attended` has the queries' shape |
| `model.unembed(x)` | Logits `[T, V]`. For the last row alone, pass `x[-1:]` |

Follow `step` above, with three changes.

1. There are T positions, which start at `cache.length`. `jnp.arange` cannot start at a tracer, so
   add `cache.length` to `jnp.arange(T)`.
2. The slots are the buffer's second axis, so write with `buffer.at[:, positions].set(new)`.
3. The mask has a row for each query, so its shape is `[T, S]`. Compare `jnp.arange(S)` with
   `positions[:, None]`.

The two products are lesson 4's: `queries @ keys[:, None].swapaxes(2, 3)` gives the scores before
they are divided by $\sqrt{H}$, and `weights @ values[:, None]` gives `attended`. Put `@jax.jit`
above your function.
"""


# %%
def prefill(model, tokens, cache):
    """Return the last token's logits, of shape [V], and the cache with `tokens` added."""
    raise NotImplementedError


check(prefill)

# %% [markdown]
r"""
A decode is a prefill of one token, so `decode` can call your `prefill`, with `jnp.array([token])`.
One jitted function may call another, and they become one program. Compile it, and donate the cache.
To give `jax.jit` options in a decorator, write `@partial(jax.jit, donate_argnames=...)`.
"""


# %%
def decode(model, token, cache):
    """`token` is a single id. Return its logits, and the cache, updated in place."""
    raise NotImplementedError


check(decode)

# %% [markdown]
r"""
Last, write a reply as one scan. It needs no `jax.jit`, since a scan is always compiled.
`step(token, cache)` is a decode with its model filled in, and returns the logits and a new cache.
Run `token`, choose the highest logit, run that token, and so on.
"""


# %%
def greedy_reply(step, token, cache, count):
    """Return an array of the `count` token ids that follow `token`."""
    raise NotImplementedError


check(greedy_reply)

# %%
# To see a solution, remove the # from a line and run the cell.
# solution(empty_cache)
# solution(prefill)
# solution(decode)
# solution(greedy_reply)

# %% [markdown]
r"""
In a running notebook, once all four pass, this cell runs them on a trained model. It downloads
SmolLM2 (270 MB), and takes some seconds to compile.
"""

# %%
if all(check(each).outcome == "passed" for each in (empty_cache, prefill, decode, greedy_reply)):
    smol, tokenizer = mt.load(), mt.load_tokenizer()
    prompt = tokenizer.encode("The capital of France is")
    _, started = prefill(smol, jnp.array(prompt[:-1]), empty_cache(smol.config, 64))
    reply = greedy_reply(partial(decode, smol), jnp.int32(prompt[-1]), started, 12)
    print(tokenizer.decode(prompt + reply.tolist()))
else:
    print("This runs once the four exercises pass.")

# %% [markdown]
r"""
## The same lines in the package

Here are the package's positions, its write, its mask and its donation.
"""

# %%
from minitransformer.kernels import tiled
from minitransformer.model import block, flat, inference

show_source(inference._place, "return start")
show_source(block.LayerCache.with_new, ".at[:, slots]")
show_source(tiled.can_see, "is_past =")
show_source(tiled.attend_in_tiles, "scores = jnp.where")
show_source(flat, "donate_argnames")

# %% [markdown]
r"""
It differs from yours in four ways, each for speed or safety.

- Your `prefill` compiles for every new T. The package *pads* a prompt up to one of a few lengths,
  and passes the real count as a value.
- Yours compiles all 30 layers. The package compiles one, and calls it with each layer's weights.
- Yours scores every slot, used or not. The package goes through the keys a tile at a time, and
  stops at the last one in use. Lesson 15 shows how.
- `mt.prefill` and `mt.decode` donate only if you pass `donate=True`, so that you can run a notebook
  cell twice.

## What to remember

- `jit` traces a function once for each set of shapes. Values may change, and shapes may not.
- So a KV cache is preallocated. Write into a slot, mask the unused ones, and keep `length` in an
  array.
- The cache is a pytree that goes in and comes out. Donate it, or every step copies it.
- `lax.scan` is a loop that is compiled once.

**To read.** JAX's own guides to
[just-in-time compilation](https://docs.jax.dev/en/latest/jit-compilation.html) and
[buffer donation](https://docs.jax.dev/en/latest/buffer_donation.html). In the package:
[cache.py](../minitransformer/model/cache.py) and [block.py](../minitransformer/model/block.py).

Next: [6. Why only prefixes?](06_prefixes.ipynb) ·
[Written problems](problems.md#5-jax) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
