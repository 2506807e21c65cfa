# %% [markdown]
r"""
# 8. How does a server share and forget?

A model keeps keys and values (its *KV*) for every token that it has read. A token's KV depends on
all the tokens before it, so a later prompt can reuse it only as part of an identical *prefix*. A
server sees millions of prompts, and has memory for a few hundred. It must find the longest stored
prefix quickly, hold what prompts share only once, and choose what to forget.

In this lesson you build the two structures that real servers use, and then size a cache for some
traffic. Allow 30 minutes. Nothing is downloaded.

**Predict first.** Three customers, A, B and C, each start every prompt with long instructions of
their own. They take turns: A, B, C, A, B, C. The cache has room for the instructions of two. After
each has had one turn, what share of the requests hit?
"""

# %%
import hashlib
import itertools
from dataclasses import replace

import minitransformer as mt
from minitransformer.course.bars import request_bars
from minitransformer.course.checking import check, solution
from minitransformer.course.notebook import Picture
from minitransformer.model.shapes import SHAPES
from minitransformer.traffic.figures import hit_rate_figure
from minitransformer.traffic.replay import replay
from minitransformer.traffic.workloads import workload

model, tokenizer = mt.load("tiny"), mt.load_tokenizer("tiny")  # one token per character
TOKEN_BYTES = model.config.kv_bytes_per_token


def new_engine(**store_options):
    return mt.Engine(model, tokenizer, store=mt.PrefixStore(**store_options), capacity=512)


# %% [markdown]
r"""
## A tree of prefixes

Comparing a prompt with every stored one would get slower as the store grew. A tree does not. Give
each token a node, whose children are the tokens that have followed it. To look a prompt up, walk
down from the root until the path ends. To store it, keep walking, and add the nodes that are
missing. In a server, each node would point to its token's KV.
"""

# %%
prompts = ["Translate to French: cat", "Translate to French: cow", "Translate to Dutch: cat"]
tree = {}


def walk_and_grow(tree, tokens):
    node, reused = tree, 0
    for token in tokens:
        reused += token in node  # once one is missing, the rest are too: the new node is empty
        node = node.setdefault(token, {})
    return reused


by_hand = [walk_and_grow(tree, prompt) for prompt in prompts]
print("tokens reused:", by_hand)

# %% [markdown]
r"""
Most nodes have just one child. A **radix tree** joins each such run into one node, and splits a
node when a new prompt leaves it part-way. SGLang caches like this, and so does our store. Watch it
grow. The number after each piece of text is its length in tokens. `max_new_tokens=0` reads and
stores a prompt, and writes no reply.
"""

# %%
engine = new_engine()
for prompt, expected in zip(prompts, by_hand, strict=True):
    assert engine.generate(prompt, max_new_tokens=0).cached_tokens == expected
    print(f"After {prompt!r}:", engine.show_store(), "", sep="\n")

# %% [markdown]
r"""
The three prompts have 71 tokens, and the store holds 36. Notice that "cat" is *not* shared by the
first prompt and the third. It follows different text there, so its KV is different.

## A table of blocks

vLLM gets the same effect without a tree. It cuts a prompt into blocks of a fixed size, usually 16
tokens, and looks each one up in a flat table. A block cannot be filed under its own tokens alone,
since its KV depends on all that came before. So its name is a hash of its tokens *and of the name
of the block before it*:

$$\text{name}_i = \text{hash}(\text{name}_{i-1},\ \text{tokens}_i).$$

By induction, two blocks have the same name only if their whole prefixes are the same.
"""


# %%
def block_names(text, block_size):
    name, names = "", []
    for end in range(block_size, len(text) + 1, block_size):
        name = hashlib.sha256((name + text[end - block_size : end]).encode()).hexdigest()
        names.append(name)
    return names


for text in ("the cat sat down", "the dog sat down"):
    print(text, [name[:4] for name in block_names(text, 4)])

# %% [markdown]
r"""
Both texts end in the blocks `sat ` and `down`, but after the first difference no name agrees. Now
our three prompts again, in blocks of four. Only full blocks are stored, and a hit is rounded down
to a whole block.
"""

# %%
engine, table = new_engine(index=mt.BlockHashIndex(block_size=4)), set()
for prompt, by_tree in zip(prompts, by_hand, strict=True):
    names = block_names(prompt, 4)
    by_blocks = 4 * sum(name in table for name in names)
    table.update(names)
    assert engine.generate(prompt, max_new_tokens=0).cached_tokens == by_blocks
    print(f"{prompt!r}: the tree reuses {by_tree}, and blocks reuse {by_blocks}")
engine.show_store()

# %% [markdown]
r"""
Blocks lose less than one block per hit, which is nothing beside a prompt of thousands. In return
every piece of memory has one size. Either structure gives the same answers.

## Forgetting

"Once cached, always cached, for everyone" is wrong in three ways.

**For whom.** A hit is fast, and anyone can see how fast. If strangers shared a cache, one could
guess at another's prompt and time the answer. So a server keeps each customer in a *namespace*.

**For how long.** An entry has a *time to live* (TTL), which starts again whenever it is read. We
give the store a clock that we can move, and a TTL of 300 seconds.
"""

# %%
now = 0
engine = new_engine(ttl=300, clock=lambda: now)
hits = []
for seconds, customer in [(0, "A"), (1, "B"), (299, "A"), (598, "A"), (899, "A")]:
    now = seconds  # which is what the store's clock returns
    hits.append(engine.generate(prompts[0], max_new_tokens=0, namespace=customer).cached_tokens)
    print(f"at {now:3} s, {customer} reuses {hits[-1]}")
assert hits == [0, 0, 23, 23, 0]  # of 24: the last token is always run, to get its logits

# %% [markdown]
r"""
At 598 seconds the entry is nearly ten minutes old and still alive, because it was read at 299.

**While there is room.** A full store drops the *least recently used* tokens (LRU). Within one
prompt it drops the tail first: a head is of use without its tail, but a tail without its head can
never be found. This store has room for 30 tokens, and `warm` stores a prefix.
"""

# %%
engine = new_engine(max_bytes=30 * TOKEN_BYTES)
engine.warm("Translate to French: cat")
engine.warm("Summarise this")
engine.show_store()

# %% [markdown]
r"""
## Three customers, and room for two

Now the prediction. `generate_many` serves a queue, either in order of arrival or with the longest
shared prefix first. The replies come back in the queue's order either way.
"""

# %%
turns = [(customer, turn) for turn in (1, 2, 3) for customer in "ABC"]
queue = [f"{customer * 200} question {turn}" for customer, turn in turns]

panels = {}
for order in ("arrival", "longest_prefix"):
    engine = new_engine(max_bytes=2 * len(queue[0]) * TOKEN_BYTES)
    replies = engine.generate_many(queue, max_new_tokens=1, order=order)
    panels[f"order={order!r}"] = [
        (f"{customer}{turn}", (reply.cached_tokens, reply.computed_tokens))
        for (customer, turn), reply in zip(turns, replies, strict=True)
    ]
    assert sum(reply.cached_tokens > 0 for reply in replies) == (0 if order == "arrival" else 6)
request_bars(panels)

# %% [markdown]
r"""
Not two in three: **none**. When C arrives, the least recently used is A, which is needed next. A
then evicts B, and B evicts C. This is called *thrashing*. On the right the rows are still in order
of arrival, but they were served as AAABBBCCC. That way, the same requests on the same memory
compute each prefix once. The price is fairness, since C1 now waits behind requests that came after
it. With several servers, the same cure is to send each customer to one.

## How much memory is enough?

A hit rate depends only on token ids and times, so we can find it with no model at all. `replay`
runs traffic through the store's own index. This made-up traffic asks about 200 documents, of which
a few are far more popular than the rest. We price the memory for a model shaped like Llama 3 8B.
"""

# %%
traffic = workload("documents", requests=1000)
capacities = (10_000, 30_000, 100_000, 300_000, 1_000_000)
outcomes = [replay(traffic, capacity, ttl) for ttl in (None, 300, 60) for capacity in capacities]

bytes_per_token = replace(SHAPES["8B"], dtype="bfloat16").kv_bytes_per_token
figure = hit_rate_figure(outcomes, bytes_per_token, "8B in bfloat16")
Picture(figure, "Hit rate against the store's capacity, for three lifetimes")

# %% [markdown]
r"""
The horizontal axis is logarithmic: each step to the right is three times the memory. And past some
size, the TTL is what forgets, so that more memory buys nothing. To draw this for your own traffic,
use [`minitransformer replay`](../docs/serving.md).

The largest of these stores would not even fit on one accelerator, and that memory has other uses.
Every running request needs KV of its own, so what the store holds is taken from them. And a second
model cannot use the first one's KV: two models that share a budget store the same documents twice,
and push each other out.
"""

# %%
free_bytes = 64e9  # an 80 GB accelerator, less 16 GB of weights
for capacity in (0, 100_000, 300_000):
    running = (free_bytes / bytes_per_token - capacity) // 8000
    print(f"a store of {capacity:7,} tokens leaves room for {running:.0f} requests of 8,000 tokens")

# A trace is a list of arrivals, each with its token ids. Send every other one to a second model:
# a first id that stands for the model keeps the two apart, as the store does.
model_ids = itertools.cycle([-1, -2])
tagged = [replace(each, ids=[next(model_ids), *each.ids]) for each in traffic.arrivals]
one, two = (replay(trace, 100_000) for trace in (traffic, replace(traffic, arrivals=tagged)))
print(f"on 100,000 tokens, one model reuses {one.hit_rate:.0%}, and two reuse {two.hit_rate:.0%}")
assert two.hit_rate < one.hit_rate

# %% [markdown]
r"""
## Exercises

Write a block cache. To keep hashing out of the way, a block's name is its whole prefix, as a tuple.
In blocks of 2, the tokens `[5, 6, 7, 8, 9]` have the names `(5, 6)` and `(5, 6, 7, 8)`.

`table` is a list of names, with the least recently used first. `match` only looks. (Leave aside
that an engine always runs a prompt's last token.)
"""


# %%
def match(table, tokens, block_size):
    """Return how many of `tokens` are stored."""
    raise NotImplementedError


check(match)

# %% [markdown]
r"""
`insert` returns the table as it is after a request. All of the prompt's full blocks are now the
most recently used, whether they were stored already or not, and in an order that will evict its
tail before its head. Then names are dropped from the front, until at most `capacity` blocks are
left. In blocks of 1, `[5, 6]` turns the table `[(5,), (9,)]` into `[(9,), (5, 6), (5,)]`.
"""


# %%
def insert(table, tokens, block_size, capacity):
    """Return the new list of names, least recently used first. `capacity` is at least 1."""
    raise NotImplementedError


check(insert)

# %%
# To see a solution, remove the # from a line and run the cell.
# solution(match)
# solution(insert)

# %% [markdown]
r"""
## What to remember

- A radix tree and a table of chained hashes do one job: they find the longest stored prefix, and
  hold each shared prefix once.
- An entry lasts only while it is used, while there is room, and for the customer who made it.
- LRU can give no hits at all on traffic that takes turns. Order and routing matter as much as size.
- Replay your traffic before you buy memory.

**To read.** Zheng and others, [SGLang](https://arxiv.org/abs/2312.07104), section 3. Kwon and
others, [PagedAttention](https://arxiv.org/abs/2309.06180). Qin and others,
[Mooncake](https://arxiv.org/abs/2407.00079), which publishes real traces. In the package:
[radix.py](../minitransformer/store/radix.py),
[block_hash.py](../minitransformer/store/block_hash.py) and
[ordering.py](../minitransformer/engine/ordering.py).

Next: [9. Why are my reads 0?](09_reads.ipynb) · [All lessons](README.md)
"""
