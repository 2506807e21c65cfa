# %% [markdown]
r"""
# 10. How does one device serve many people?

So far, one request has had the device to itself. A server has hundreds at once. Each needs memory
for its keys and values (its *KV*), and each wants its next token now. In this lesson you see the
page table that fits them into memory, and the scheduler that shares out the time. You write both in
[the capstone](README.md#the-capstone). These are the ideas behind servers such as vLLM and SGLang.

You need *prefill*, which reads a prompt, and *decode*, which writes one token (lesson 4), and why
only a prefix can be shared (lesson 6). Allow 35 minutes. Nothing is downloaded.

**Predict first.** A decode step for one person takes 20 ms. How long does a step take that writes a
token for each of 16 people: about 320 ms, about 160, or much less?
"""

# %%
from collections import Counter
from copy import deepcopy
from functools import partial

import numpy as np

from minitransformer.bench.timing import Timer
from minitransformer.bench.workloads import bench_engine, random_model, random_tokens
from minitransformer.course import cache_charts, diagrams, timeline
from minitransformer.course.checking import check, solution
from minitransformer.course.experiments import batch_step, lesson_plan
from minitransformer.course.notebook import show_source
from minitransformer.course.timeline import Arrival
from minitransformer.engine.scheduler import Scheduler
from minitransformer.kernels.tuning import default_tuning
from minitransformer.model.attention import causal_attention

# %% [markdown]
r"""
## What a cache for each request wastes

A `KVCache` is made at its full capacity, since nobody knows how long a reply will be. Say that we
allow 8,192 tokens, and that most requests turn out far shorter. The alternative is to hand memory
out as it is needed, in small *pages* of 16 tokens each.
"""

# %%
lengths = np.random.default_rng(0).lognormal(np.log(600), 1, 1000).clip(1, 8192).astype(int)
print(f"1,000 made-up requests, with a median of {np.median(lengths):.0f} tokens")
for name, unit in [("a cache each", 8192), ("pages of 16", 16)]:
    taken = np.ceil(lengths / unit) * unit
    print(f"{name}: {lengths.sum() / taken.sum():.1%} of the memory holds a token")

# %% [markdown]
r"""
Memory that is set aside and never used is called *fragmentation*. With pages, a request wastes at
most a part of its last one, so several times as many requests fit. vLLM introduced this design,
under the name *PagedAttention*.

## A page table, by hand

All the KV goes in one large buffer, the *pool*. A *slot* holds one token's, and page $p$ is the
slots from $p \times \text{size}$ on. A sequence takes whichever pages are free, so they need not be
neighbours. Its *page table* lists them in order. (vLLM says *block* and *block table*.)

Pages also let two sequences hold the very same memory. A hit on a stored prefix then copies nothing
but some page numbers. To know when a page is free again, we count its holders. That is its
*reference count*.
"""

# %%
PAGE = 4  # tokens


class Pages:
    def __init__(self, free):
        self.free, self.holders = list(free), Counter()

    def grown(self, table, length):
        """The table, with enough pages added for so many tokens."""
        while len(table) * PAGE < length:
            table = [*table, self.free.pop(0)]
            self.holders[table[-1]] = 1
        return table

    def shared(self, table):
        self.holders.update(table)  # adds 1 to the count of each
        return table

    def release(self, table):
        self.holders.subtract(table)
        self.free += [page for page in table if self.holders[page] == 0]


pages = Pages(free=[2, 0, 5, 7, 4, 1, 6, 3])  # in no order, as after a day's use
table_a = pages.grown([], length=10)
table_b = pages.grown(pages.shared(table_a[:2]), length=13)  # its first 8 tokens are A's too
print(f"A holds {table_a}, and B holds {table_b}. Holders: {dict(pages.holders)}")
diagrams.page_table({"A": table_a, "B": table_b}, total=8)

# %%
later = deepcopy(pages)  # so that this cell can be run again
later.release(table_a)
print(f"the free pages were {pages.free}, and once A has ended they are {later.free}")
assert not set(later.free) & set(table_b)

# %% [markdown]
r"""
When A ends, only its own page is freed. The prefix store is just one more holder, which is how a
prompt's KV outlives its request.

Only *full* pages can be shared. If B's tokens had parted from A's in the middle of a page, each
would want to write its own next token into the same slot. vLLM therefore rounds a hit down to whole
pages. Our store gives the newcomer a copy of that one page to write in, so that a hit can end at
any token. Sharing memory until someone needs to change it is called *copy-on-write*.

## Attention through the table

A token's position no longer says which slot it is in. The table does. Attention needs only to fetch
each sequence's keys and values from the right slots, and its answer is the same.
"""


# %%
def slots_of(table, length):
    return [table[position // PAGE] * PAGE + position % PAGE for position in range(length)]


queries, keys, values = np.random.default_rng(0).standard_normal((3, 1, 13, 16), np.float32)
slots = slots_of(table_b, length=13)
pool_keys, pool_values = np.full((2, 1, 8 * PAGE, 16), np.nan)  # NaN would show a wrong read
pool_keys[:, slots], pool_values[:, slots] = keys, values

paged = causal_attention(queries[None], pool_keys[:, slots], pool_values[:, slots])
assert np.allclose(paged, causal_attention(queries[None], keys, values), atol=1e-5)
print("B's tokens are in the slots", slots)

# %% [markdown]
r"""
The package's engine does this. Here sixteen replies are under way at once, on one prefix of 1,000
tokens. The model is four of SmolLM2's layers, with random weights.
"""

# %%
model = random_model(lesson_plan().config)
engine = bench_engine(model, capacity=4096)
engine.warm_up()  # compiles everything

# %%
engine.store.clear()
streams, used = [engine.stream([*random_tokens(1000), n], 200) for n in range(16)], []
for stream in streams:
    next(stream)  # it has now been prefilled, and holds its pages
    used.append(engine.store.stats().used_bytes)
for stream in streams:
    stream.close()
print(f"one request uses {used[0] / 1e6:.1f} MB of pages, and sixteen use {used[-1] / 1e6:.1f} MB")
assert used[-1] < 3 * used[0]

# %% [markdown]
r"""
## A batch

Now the time. A decode step is *memory-bound* (lesson 4): it fetches every weight, uses it for one
token, and leaves the arithmetic mostly idle. A *batch* runs one token from each of several
sequences through the same step, so each weight is fetched once for all of them. Only attention has
to treat them apart. The engine pads a batch up to one of a few sizes, so those are the sizes that
we time.
"""

# %% tags=["timed"]
sizes = default_tuning().batch_sizes
cache_charts.batch_steps(Timer().compare({n: partial(batch_step, model, n) for n in sizes}))

# %% [markdown]
r"""
A batch takes much less time than its sequences would one after another. So the *throughput*, the
tokens written in a second for all users together, is several times higher. On a GPU the line is
flatter still (lesson 16). The more sequences' KV fits in memory, the cheaper each token is. But
these sequences are short. Each must still fetch its own KV, so with long contexts a batch saves
less.

## Who runs next

Requests arrive at any time, and their replies differ in length. *Static* batching takes those that
are waiting, and runs them until the last has ended. *Continuous* batching lets a request join or
leave between any two steps.

Below, the package's real scheduler runs on a pretend device, so that nothing is noisy. A step takes
one *tick* for up to 20 tokens, and proportionally longer for more. An `Arrival` is a time, the
prompt's tokens and the reply's. The wait until the reply begins is known as *TTFT*, the time to
first token.
"""

# %%
arrivals = [Arrival(0, 40, 30), Arrival(0, 40, 6), Arrival(6, 60, 10), Arrival(12, 40, 8)]
batching = {}
for name, static in [("Static", True), ("Continuous", False)]:
    served = timeline.serve(arrivals, static=static)
    wait = max(job.token_times[0] - job.arrival.time for job in served)
    batching[f"{name}: the longest wait for a first token is {wait:.0f}"] = served
timeline.draw(batching)

# %% [markdown]
r"""
Under static batching, C and D wait for A's long reply, although there is room for them. Under
continuous batching they start at once. But look at A's row: it now has more gaps. While a newcomer
is prefilled, A's reply stands still.

With a long prompt that gap would be seconds long. *Chunked prefill* shortens it. A prefill can
resume from its own KV, just as a hit does, so we cut it into chunks and let the decodes run in
between.
"""

# %%
long_prompt = [Arrival(0, 20, 30), Arrival(5, 600, 4)]
chunking = {}
for name, chunk in [("In one piece", None), ("In chunks of 60", 60)]:
    served = timeline.serve(long_prompt, chunk=chunk)
    pause = np.diff(served[0].token_times).max(initial=0)
    chunking[f"{name}: A's longest pause is {pause:.0f}"] = served
timeline.draw(chunking)

# %% [markdown]
r"""
A's reply keeps flowing, and B pays with a somewhat later first token. Our engine has chunks and
decodes take turns, so that a prompt's numbers never depend on who else is running. vLLM puts both
in one step, which wastes less.

One thing remains. Replies grow, so the pages can run out. The scheduler then *preempts* the request
that came last: it takes its pages away, and prefills it again from its tokens when there is room.

Here is the function that made the choices in those figures. It gives each decoding request a slot
for its next token, preempting if it must. It admits a waiting request. Then it returns either one
chunk of a prompt or one token for every decoding request, and takes turns if there are both.
"""

# %%
show_source(Scheduler.schedule)

# %% [markdown]
r"""
## Exercise

Count the pages that some sequences need between them, if they share all that they can. Remember
which pages can be shared, and from lesson 6, what has to be equal for KV to be equal.
"""


# %%
def pages_needed(prompts, page_size):
    """`prompts` is a list of lists of token ids."""
    raise NotImplementedError


check(pages_needed)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(pages_needed)

# %% [markdown]
r"""
## What to remember

- Pages waste almost no memory, and let sequences share a prefix without copying it.
- A batch costs far less than its members would apart, because the weights are fetched once.
- Continuous batching shortens the wait for a first token. Chunked prefill keeps replies flowing.
- When the pages run out, the scheduler preempts a request, and computes its KV again later.

You now know all that you need for [the capstone](README.md#the-capstone), in which you write an
engine of your own.

**To read.** Kwon and others, [PagedAttention](https://arxiv.org/abs/2309.06180). Agrawal and
others, [Sarathi-Serve](https://arxiv.org/abs/2403.02310), on chunked prefill. In the package:
[pages.py](../minitransformer/store/pages.py) and
[scheduler.py](../minitransformer/engine/scheduler.py).

Next: [11. Can the cache be smaller?](11_smaller.ipynb) ·
[Written problems](problems.md#10-batches) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
