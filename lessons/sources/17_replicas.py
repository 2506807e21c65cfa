# %% [markdown]
r"""
# 17. How do many servers share prefixes?

A popular model runs on many servers, called *replicas*, and each has a prefix store of its own. A
stored prefix helps only if the next request that needs it comes to the same replica, or if the KV
can be brought to the request. In this lesson you try both: you route requests to their prefixes,
and work out when KV is worth moving.

You need the prefix store and its eviction (lesson 9), and the scheduler (lesson 10). Allow 45
minutes. Nothing is downloaded.

**Predict first.** One server reuses about a fifth of its traffic's tokens. You add seven more like
it, and deal the requests out in turn. There is now eight times the memory. Is the share that is
reused about 65%, 40% or still a fifth?
"""

# %%
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np

import minitransformer as mt
from minitransformer.bench.timing import Seconds, Timer
from minitransformer.bench.workloads import random_model, random_tokens
from minitransformer.course import cache_charts, timeline
from minitransformer.course.checking import check, solution
from minitransformer.model import costs
from minitransformer.model.shapes import SHAPES
from minitransformer.traffic.replay import replay
from minitransformer.traffic.workloads import workload

# %% [markdown]
r"""
## Round robin

Something must choose a replica for each request. It is called a *router*, or a load balancer. Here
a router is a function that is given the request, `arrival`, and the replicas, and returns one of
them. `replay` runs traffic through it with no model, as in lesson 9. Each request is a question on
one of 200 documents, of which a few are far more popular than the rest.

The simplest rule is *round robin*, which takes the replicas in turn.
"""


# %%
def round_robin(arrival, replicas):
    so_far = sum(replica.requests for replica in replicas)
    return replicas[so_far % len(replicas)]


documents = workload("documents")
one, eight = (replay(documents, 20_000, replicas=count, route=round_robin) for count in (1, 8))
pooled = replay(documents, 8 * 20_000)
print(f"one store of 20,000 tokens:        {one.hit_rate:.0%} reused")
print(f"eight of them, by round robin:     {eight.hit_rate:.0%}")
print(f"one store as large as all of them: {pooled.hit_rate:.0%}")

# %% [markdown]
r"""
The seven new stores add nothing. Every replica sees the same mix of requests, so all eight fill up
with the same few popular documents. The last line shows what the same memory could reuse if no two
stores held the same document.

## Sending a request to its prefix

There are two obvious ways to do better. *Hashing* turns the start of a prompt into a number, and
takes the replica with that number. Prompts that start alike then go to the same replica, and the
router needs to remember nothing. Or the router can keep track of what each store holds, and choose
the *longest match*.

A router must also spread the work. We measure that as the tokens that the busiest replica computes,
over the mean: 1 is even, and 8 means that one replica does it all. We add a second kind of traffic,
in which every prompt starts with the same long instructions.
"""


# %%
def by_hash(arrival, replicas):
    return replicas[hash(tuple(arrival.ids[:16])) % len(replicas)]


def longest_match(arrival, replicas):
    # Among equal matches, the replica that has had the fewest requests.
    return max(replicas, key=lambda replica: (replica.cached_tokens(arrival), -replica.requests))


routes = {
    "round robin": round_robin,
    "hashing": by_hash,
    "longest match": longest_match,
    "cache-aware": "cache-aware",  # the package's own, explained below
}
outcomes = {
    name: {label: replay(traffic, 20_000, replicas=8, route=each) for label, each in routes.items()}
    for name, traffic in [("many documents", documents), ("one prefix", workload("system-prompt"))]
}
assert outcomes["one prefix"]["hashing"].busiest_over_mean == 8
cache_charts.routes(outcomes)

# %% [markdown]
r"""
With many documents, both ways make the stores' memories add up. With one prefix, both send every
request to the same replica, and leave seven idle. A high hit rate is no use to people who wait in
that one queue.

So a *cache-aware* router weighs a replica's match against its load. It gives each replica a cost:
the tokens that it would have to compute for this request, plus some share of the work that it has
had lately. A request then follows its prefix until that replica is clearly busier than another.
From there on the prefix is stored on a second replica too, so popular prefixes spread and rare ones
stay in one place.

### Exercise

Write such a router. `replica.cached_tokens(arrival)` is how much of the prompt that replica has
stored, and `arrival.input_tokens` is the prompt's length. `replica.recent_work` is about the tokens
that it computed for its last 100 requests. Choose the share yourself. On both kinds of traffic,
your router must reuse nearly as much as the package's, and keep the busiest replica within 1.25
times the mean.
"""


# %%
def choose_replica(arrival, replicas):
    """Return one of `replicas`."""
    raise NotImplementedError


check(choose_replica)

# %% [markdown]
r"""
To compare routers on your own traffic, use
[`minitransformer replay --replicas`](../docs/serving.md#several-servers).

A replica's store is also smaller than it looks. Running requests need KV of their own, and servers
such as vLLM evict stored prefixes to make room for it. So the busier a replica is, the less it
remembers. And KV belongs to one model, so two models on one device store the same documents twice.

## Bringing the KV to the request

What does not fit on a GPU can be kept further away: in the machine's RAM, on its disk, or
on another machine. That is called *offloading*. It is worth it only if loading a token's KV is
faster than computing it again.

Computing it takes about 2 FLOPs for each weight. Loading it takes its size over the link's
bandwidth. Here are both for a model shaped like Llama 3 8B. The GPU is an H100, which we take to
reach half of its published 989 TFLOP/s. **These times are worked out from round figures, and not
measured.**
"""

# %%
llama, prompt_length = replace(SHAPES["8B"], dtype="bfloat16"), 10_000
kv_bytes = prompt_length * llama.kv_bytes_per_token
computing = costs.step_flops(llama, prompt_length) / (989e12 / 2)
links = {  # in bytes a second
    "the machine's RAM": 50e9,
    "a network of 100 Gbit/s": 12.5e9,
    "a fast SSD": 7e9,
    "a network of 10 Gbit/s": 1.25e9,
    "a hard disk": 0.2e9,
}
print(f"{prompt_length:,} tokens have {kv_bytes / 1e9:.1f} GB of KV")
print(f"{'computing it':37}{1000 * computing:6,.0f} ms")
for name, bandwidth in links.items():
    loading = kv_bytes / bandwidth
    verdict = "wins" if loading < computing else "loses"
    print(f"loading from {name:24}{1000 * loading:6,.0f} ms, which {verdict}")

# %% [markdown]
r"""
Even against a large GPU, a fast drive wins. Loading also leaves the GPU free for other requests. It
gains more with a larger model, since the weights grow faster than the KV, and with a longer prompt,
since attention's work grows as $n^2$ and the KV as $n$.

A CPU computes so slowly that almost any drive wins. We time that on four of SmolLM2's layers. Each
request gets a new engine, with nothing in memory.
"""

# %% tags=["timed"]
model, tokenizer = random_model(SHAPES["15M"]), mt.load_tokenizer("tiny")


def first_token(**store_options):
    engine = mt.Engine(model, tokenizer, store=mt.PrefixStore(**store_options), capacity=2048)
    return Seconds(engine.generate(random_tokens(2000), max_new_tokens=1).time_to_first_token)


with tempfile.TemporaryDirectory() as folder:
    first_token(directory=folder)  # which writes it
    ways = {"computed": first_token, "from disk": partial(first_token, directory=folder)}
    for way, timing in Timer().compare(ways).items():
        print(f"2,000 tokens, {way}: {1000 * timing.median:,.0f} ms")

# %% [markdown]
r"""
Your system probably still had those new files in memory, so a cold drive would be somewhat slower.

### Exercise

Find the bandwidth at which loading takes just as long as computing. Leave attention out, so that a
token costs 2 FLOPs for each weight.
"""


# %%
def break_even_bandwidth(weights, bytes_per_token, rate):
    """`rate` is the device's FLOPs a second. Return bytes a second."""
    raise NotImplementedError


check(break_even_bandwidth)

# %%
# To see a solution, remove the # from a line and run the cell.
# solution(choose_replica)
# solution(break_even_bandwidth)

# %% [markdown]
r"""
## Separate servers for prefill and decode

If KV can move, a request need not stay on one server. In lesson 10, replies paused whenever a
newcomer was prefilled. Chunks shortened the pauses, and made the first token later.
*Disaggregation* removes them: some servers only prefill, and send each prompt's KV to others that
only decode.

Here are two servers, used in each way, on lesson 10's pretend device. To the decode server, a
request arrives once its prefill is done and its KV has been sent, which we say takes 2 ticks. It
has only its newest token left to run.
"""

# %%
arrivals = [timeline.Arrival(time, prompt=200, reply=35) for time in (0, 11, 22, 33)]

(a, c), (b, d) = timeline.serve(arrivals[0::2]), timeline.serve(arrivals[1::2])
mixed = [a, b, c, d]

prefilled = timeline.serve([each._replace(reply=1) for each in arrivals])
sent = [timeline.Arrival(job.token_times[0] + 2, 1, 34) for job in prefilled]
separate = list(map(timeline.joined, prefilled, timeline.serve(sent)))

panels = {}
for name, jobs in [("Each server does both", mixed), ("One prefills, and one decodes", separate)]:
    pause = max(np.diff(job.token_times).max() for job in jobs)
    panels[f"{name}: the longest pause is {pause:.0f}"] = jobs
timeline.draw(panels)

# %% [markdown]
r"""
In the upper panel, A and C share one server and B and D the other. A and B each stop for a whole
prefill. In the lower panel, no reply waits for another's prompt. Each pauses once while its own KV
is sent, and for one tick whenever our scheduler takes a newcomer in. Each kind of server can also
be set up for its own job, since prefill needs arithmetic and decode needs bandwidth and memory
(lesson 16). And only the prefill servers need a prefix store, so they are the ones to route by
prefix.

The price is a fast link between the servers, and the need to have the right number of each kind.
These requests were spaced to suit one prefill server. Had they come in a burst, they would have
queued for it while the decode server stood idle. That balance is easier to keep with many servers
than with two.

## What to remember

- Round robin gives every replica the same prefixes, so more replicas add no hits.
- Routing by prefix alone overloads a replica. A cache-aware router weighs the match against the
  load.
- Load KV if the link delivers tokens faster than the device computes them. A fast drive can.
- Separate prefill and decode servers keep replies flowing, at the price of moving the KV.

**To read.** Srivatsa and others, [Preble](https://arxiv.org/abs/2407.00023), on routing. Qin and
others, [Mooncake](https://arxiv.org/abs/2407.00079), on a store that spans machines. Zhong and
others, [DistServe](https://arxiv.org/abs/2401.09670), on disaggregation. In the package:
[routing.py](../minitransformer/traffic/routing.py) and
[disk_store.py](../minitransformer/store/disk_store.py).

That is the last lesson. [Written problems](problems.md#17-replicas) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
