# %% [markdown]
r"""
# 9. How does a server share and forget?

A model keeps keys and values (its *KV*) for every token that it has read. A token's KV depends on
all the tokens before it, so a later prompt can reuse it only as part of an identical *prefix*. A
server sees millions of prompts, and has memory for a few hundred. It must find the longest stored
prefix quickly, hold what prompts share only once, and choose what to forget.

In this lesson you see the two structures that real servers use, size a store for some traffic, and
write a block cache of your own. Allow 35 minutes. Nothing is downloaded.

**Predict first.** Three customers, A, B and C, each start every prompt with long instructions of
their own. They take turns: A, B, C, A, B, C. The cache has room for the instructions of two. After
each has had one turn, what share of the requests hit?
"""

# %%
import hashlib
from dataclasses import replace

import minitransformer as mt
from minitransformer.bench.workloads import random_model
from minitransformer.course.bars import request_bars
from minitransformer.course.checking import check, solution
from minitransformer.course.notebook import Clock, Picture
from minitransformer.model.shapes import SHAPES
from minitransformer.traffic.figures import hit_rate_figure
from minitransformer.traffic.replay import replay
from minitransformer.traffic.workloads import workload

model, tokenizer = mt.load("tiny"), mt.load_tokenizer("tiny")
TOKEN_BYTES = model.config.kv_bytes_per_token


def new_engine(model=model, **store_options):
    return mt.Engine(model, tokenizer, store=mt.PrefixStore(**store_options), capacity=2048)


# %% [markdown]
r"""
## A tree of prefixes

Comparing a prompt with every stored one would get slower as the store grew. A tree does not. Give
each token a node, whose children are the tokens that have followed it. To look a prompt up, walk
down from the root until the path ends. To store it, keep walking, and add the nodes that are
missing. In a server, each node would point to its token's KV.

If you are running the notebook, you can **put in prompts of your own**. We use up to 500 tokens of
each. This lesson's model, `tiny`, has a token for each byte, so a letter such as "é" is two.
"""

# %% tags=["yours"]
prompts = ["Translate to French: cat", "Translate to French: cow", "Translate to Dutch: cat"]


# %% tags=["uses yours"]
def walk_and_grow(tree, tokens):
    node, reused = tree, 0
    for token in tokens:
        reused += token in node  # once one is missing, the rest are too: the new node is empty
        node = node.setdefault(token, {})
    return min(reused, len(tokens) - 1)  # the last token is always run, to get its logits


tree, encoded = {}, [tokenizer.encode(prompt[:500] or " ")[:500] for prompt in prompts]
by_hand = [walk_and_grow(tree, tokens) for tokens in encoded]
print("tokens reused:", by_hand)

# %% [markdown]
r"""
Most nodes have just one child. A **radix tree** joins each such run into one node, and splits a
node when a new prompt leaves it part-way. SGLang caches like this, and so does our store. Watch it
grow. The number after each piece of text is its length in tokens. `max_new_tokens=0` reads and
stores a prompt, and writes no reply.
"""

# %% tags=["uses yours"]
engine = new_engine()
for number, (tokens, expected) in enumerate(zip(encoded, by_hand, strict=True), start=1):
    assert engine.generate(tokens, max_new_tokens=0).cached_tokens == expected
    print(f"After prompt {number}:", engine.show_store(), "", sep="\n")

# %% [markdown]
r"""
The three prompts that we began with have 71 tokens, and the store holds 36. Notice that "cat" is
*not* shared by the first and the third. It follows different text there, so its KV is different.
Where prompts part in the middle of a letter, its pieces are shown as ids, in square brackets.

## A table of blocks

vLLM gets the same effect with no tree to walk. It cuts a prompt into *blocks* of a fixed size,
usually 16 tokens, and looks each one up in a flat table. A block cannot be filed under its own
tokens alone, since its KV depends on all that came before. So its name is a hash of its tokens *and
of the name of the block before it*:

$$\text{name}_i = \text{hash}(\text{name}_{i-1},\ \text{tokens}_i).$$

A *hash* is a short fingerprint of some data, which in practice no other data has. So two blocks
have the same name only if their whole prefixes are the same.
"""


# %%
def block_names(tokens, block_size):
    name, names = "", []
    for end in range(block_size, len(tokens) + 1, block_size):
        name = hashlib.sha256(f"{name} {tokens[end - block_size : end]}".encode()).hexdigest()
        names.append(name)
    return names


for text in ("the cat sat down", "the dog sat down"):
    print(text, [name[:4] for name in block_names(tokenizer.encode(text), 4)])

# %% [markdown]
r"""
Both texts end in the blocks `sat ` and `down`, but after the first difference no name agrees. Now
our prompts again, in blocks of four. Only full blocks are stored, and a hit is rounded down to a
whole block. The table itself is flat. It is drawn below as a tree only to show which block's name
went into which.
"""

# %% tags=["uses yours"]
engine, table = new_engine(index=mt.BlockHashIndex(block_size=4)), set()
for number, (tokens, by_tree) in enumerate(zip(encoded, by_hand, strict=True), start=1):
    by_blocks = 4 * sum(name in table for name in block_names(tokens[:-1], 4))
    table.update(block_names(tokens, 4))
    assert engine.generate(tokens, max_new_tokens=0).cached_tokens == by_blocks
    print(f"prompt {number}: the tree reuses {by_tree}, and blocks reuse {by_blocks}")
engine.show_store()

# %% [markdown]
r"""
Blocks lose less than one block per hit, which is nothing beside a prompt of thousands. In return
every piece of memory has one size. The model's reply is the same with either.

## Eviction

A store is always full before long, so it must choose what to drop, or *evict*. Ours, like vLLM and
SGLang, drops the *least recently used* tokens (LRU). Within one prompt it drops the last tokens
first. The first tokens can still be reused without them, but the last tokens could never be found
without the first. This store has room for 30 tokens, and `warm` stores a prefix.
"""

# %%
engine = new_engine(max_bytes=30 * TOKEN_BYTES)
engine.warm("Translate to French: cat")
engine.warm("Summarise this")
engine.show_store()

# %% [markdown]
r"""
By default, those two servers forget in no other way. The providers who sell their models by the
token also give each entry a *time to live* (TTL), which starts again whenever it is read. Our store
can do the same. We give it a clock that we can move, and a TTL of 300 seconds.
"""

# %%
clock, hits = Clock(), []
engine = new_engine(ttl=300, clock=clock)
for clock.now in (0, 299, 598, 899):
    hits.append(engine.generate("Translate to French: cat", max_new_tokens=0).cached_tokens)
    print(f"at {clock.now:3} s, it reuses {hits[-1]}")
assert hits == [0, 23, 23, 0]

# %% [markdown]
r"""
At 598 seconds the entry is nearly ten minutes old and still alive, because it was read at 299.

## A hit's speed can leak a prompt

A hit is fast, and anyone can see how fast. Suppose that a clinic's program sends a diagnosis
followed by a long, well-known form. A stranger on the same server tries each diagnosis in turn.
They see only their own requests' times. `max_stored=0` keeps their tries from finding one another.
"""

# %% tags=["timed"]
form, diagnoses = " Please answer in full." * 60, ["asthma", "diabetes", "migraine"]
engine = new_engine(random_model(SHAPES["15M"]))
engine.warm_up(batches=False)
engine.generate("diabetes" + form, max_new_tokens=0, namespace="clinic")

for case, namespace in [("one shared cache", "clinic"), ("a namespace each", "stranger")]:
    tries = [engine.generate(d + form, 1, namespace=namespace, max_stored=0) for d in diagnoses]
    times = (f"{1000 * reply.time_to_first_token:.0f} ms" for reply in tries)
    print(f"{case}:", dict(zip(diagnoses, times, strict=True)))
    assert (tries[1].cached_tokens > 1000) == (namespace == "clinic")

# %% [markdown]
r"""
The quick one shows which diagnosis was sent. This is called a *timing side channel*. To close it,
providers keep each customer's entries in a *namespace* of their own. vLLM shares among all its
users unless each request has a `cache_salt`, which does the same.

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
then evicts B, and B evicts C. This is called *thrashing*. In the lower panel the rows are still in
order of arrival, but they were served as AAABBBCCC. That way, the same requests on the same memory
compute each prefix once. The price is fairness, since C1 now waits behind requests that came after
it.

## How much memory is enough?

A hit rate depends only on token ids and times, so we can find it with no model at all. `replay`
runs traffic through the store's own index. In this made-up traffic, each request is a question on
one of 200 documents, of which a few are far more popular than the rest. We price the memory for a
model shaped like Llama 3 8B.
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
size, entries expire before they are evicted, so more memory gains nothing. To draw this for your
own traffic, use [`minitransformer replay`](../docs/serving.md).

Lesson 17 goes on to several servers, and to KV that is kept on a disk.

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
end before its start. Then names are dropped from the front, until at most `capacity` blocks are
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
- An entry lasts until it is evicted or its TTL runs out.
- A hit's speed can be seen, so customers who do not trust each other need separate namespaces.
- LRU can give no hits at all on traffic that takes turns. The order of requests matters as much as
  the store's size.
- A replay of your traffic tells you how much memory is worth having.

**To read.** Zheng and others, [SGLang](https://arxiv.org/abs/2312.07104), section 3. Kwon and
others, [PagedAttention](https://arxiv.org/abs/2309.06180). Qin and others,
[Mooncake](https://arxiv.org/abs/2407.00079), which publishes real traces. Gu and others,
[Auditing Prompt Caching](https://arxiv.org/abs/2502.07776), on timing. In the package:
[radix.py](../minitransformer/store/radix.py),
[block_hash.py](../minitransformer/store/block_hash.py) and
[queues.py](../minitransformer/engine/queues.py).

Next: [10. How does one device serve many people?](10_batches.ipynb) ·
[Written problems](problems.md#9-sharing) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
