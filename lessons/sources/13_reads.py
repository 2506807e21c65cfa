# %% [markdown]
r"""
# 13. Why are my reads 0?

You turned on prompt caching, and `cache_read_input_tokens` is 0. No error says why. In this lesson
you get that 0 in eight ways with the official SDK, and then repair a program until it reads 90%.
Allow 30 minutes. You need no API key, no download and no earlier lesson.

One fact explains most of it. A model reads a prompt as *tokens*, which are pieces of words, and you
pay by the token. For each one it computes some numbers, called its keys and values, or *KV*. A
prompt cache keeps the KV, not the answer. Each token's KV depends on every token before it, so it
can be reused only within an identical **prefix**: an unbroken run from the very first token.

**Predict first.** A library sends a model the same instructions and the same six-question survey
for each member, with that member's answers. One program leaves each answer in its blank, and puts a
cache marker at the end. Another moves the answers to the bottom, and has no marker. Which of the
two gets reads?
"""

# %% [markdown]
r"""
## A provider on your own machine

This starts a server that speaks Anthropic's and OpenAI's APIs and follows their published caching
rules. The tokens that it reports as read are tokens whose computation it really skipped. Behind it
is `tiny`, a toy model that writes noise and has **one token per character**, where a real model has
one for about four. So a short text passes a provider's minimum length here, and would not on the
real API. We use texts that are long enough for both, except where a repeated letter stands for so
many tokens. We also give the server a clock that we can move.
"""

# %%
import json
import random

import anthropic
import openai

import minitransformer as mt
from minitransformer import survey
from minitransformer.course import diagrams
from minitransformer.course.bars import request_bars
from minitransformer.course.checking import check, solution
from minitransformer.course.notebook import Clock
from minitransformer.server.running import LocalServer
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain
from minitransformer.traffic.explain.text import as_text

clock = Clock()
engine = mt.Engine.load("tiny", store=mt.PrefixStore(ttl=None), capacity=8192)
server = LocalServer(engine, clock=clock)
client = anthropic.Anthropic(base_url=server.url, api_key="any")  # only the address is unusual

MODEL = "claude-sonnet-5-5"
MARKER = {"cache_control": {"type": "ephemeral"}}


def send(**request):
    usage = client.messages.create(**{"model": MODEL, "max_tokens": 1, **request}).usage
    return usage.cache_read_input_tokens, usage.cache_creation_input_tokens, usage.input_tokens


def start_afresh():
    """Let over a day pass, so that every entry expires."""
    clock.now += 25 * 3600


def text(words, **marker):
    return {"type": "text", "text": words, **marker}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


# %% [markdown]
r"""
Every token of a prompt is billed in one of three ways. We start with Anthropic's. It is **read**
from the cache, at a tenth of the price or less (a twentieth, on this lesson's model). It is
**written** to the cache, at 1.25 times the price. Or it is **plain**. A response's *usage* counts
each kind. Note that its `input_tokens` counts only the plain ones.

A request is laid out as *tools* (descriptions of functions that the model may call), then *system*
text (your instructions), then the messages of the conversation. Each is made of *blocks*, such as a
piece of text or a picture. A *marker* on a block says "cache everything up to the end of this
block". The providers' guides call it a *cache breakpoint*.
"""

# %%
diagrams.markers()

# %%
timetable = [f"In week {n}, the mobile van starts from village {n % 11 + 1}." for n in range(1, 53)]
LONG_TEXT = "\n".join([survey.HANDBOOK, *timetable])  # over 1,000 tokens for a real model too

start_afresh()
for question in ("When do you open?", "Do you lend tools?"):
    usage = send(system=[text(LONG_TEXT, **MARKER)], messages=[user(text(question))])
    print("read {}, written {}, plain {}".format(*usage))
assert usage[0] > 0

# %% [markdown]
r"""
## The rule, by hand

Anthropic does not search for the longest common prefix. It keeps a ledger of whole prefixes. An
entry is **written only at a marker**. To find one, it tries the marker's own block and the 19
before it. Here is that rule for a request with one marker, and a check that it agrees with the
server.
"""


# %%
def blocks_read(ledger, blocks, marked):
    prefixes = [tuple(blocks[: end + 1]) for end in range(marked + 1)]
    found = max((len(prefix) for prefix in prefixes[-20:] if prefix in ledger), default=0)
    ledger.add(prefixes[-1])
    return found


A, B, C, D = (letter * 600 for letter in "ABCD")  # each stands for a block of 600 tokens
start_afresh()
ledger = set()
for blocks, marked in [([A, B], 1), ([A, C], 1), ([A, B, D], 2), ([A, D], 0), ([A, C, D], 0)]:
    content = [text(b, **MARKER) if n == marked else text(b) for n, b in enumerate(blocks)]
    read, _, _ = send(messages=[user(*content)])
    assert read // 600 == blocks_read(ledger, blocks, marked)
    picture = " ".join(block[0] + "*" * (n == marked) for n, block in enumerate(blocks))
    print(f"{picture:7} reads {read // 600} blocks")

# %% [markdown]
r"""
The star is the marker. Look at the second request. It shares all of A with the first, and reads
nothing, because no entry ends at A. The fourth is the first to write one there.

## The survey

`survey.FORM` is a `PromptTemplate`: one text with blanks, which it lays out in either of two ways.
`filled_in` puts each answer in its blank. `fixed_first` gives all of the fixed text as one marked
block, and the answers as another.
"""

# %%
for block in survey.FORM.fixed_first(survey.ANSWERS["Ana"]):
    print({**block, "text": block["text"].strip()[:95] + "..."})

# %%
layouts = {
    "In the blanks, marked at the end": lambda a: [text(survey.answers_in_the_blanks(a), **MARKER)],
    "At the bottom, no marker": lambda a: survey.FORM.fixed_first(a, marker=None),
    "At the bottom, fixed text marked": lambda a: survey.FORM.fixed_first(a),
}
panels = {}
for title, layout in layouts.items():
    start_afresh()
    panels[title] = [
        (
            member,
            send(tools=survey.TOOLS, system=survey.HANDBOOK, messages=[user(*layout(answers))]),
        )
        for member, answers in survey.ANSWERS.items()
    ]
assert [rows[-1][1][0] > 0 for rows in panels.values()] == [False, False, True]
for title, rows in panels.items():
    read, written, plain = rows[-1][1]
    print(f"{title}: the last costs {0.05 * read + 1.25 * written + plain:,.0f} plain tokens")
request_bars(panels)

# %% [markdown]
r"""
Neither of the two in your prediction gets reads. A marker after text that changes writes an entry
that nobody asks for again, so the first layout costs *more* than the second, though its prompt is a
little shorter. Reordering alone caches nothing. It takes both: **fixed text first, and a marker
where it ends**. The model does see a different prompt now, so check that its replies are still
good.

## Six more ways to read 0

Take the good request, send it once, and then send it again with one thing changed. A *workspace* is
a division of your account with the provider.
"""

# %%
good = {
    "tools": survey.TOOLS,
    "system": survey.HANDBOOK,
    "messages": [user(*survey.FORM.fixed_first(survey.ANSWERS["Ana"]))],
}
short = {"system": [text(survey.INSTRUCTIONS, **MARKER)], "messages": [user(text("Hello"))]}
stamped = [good | {"system": f"It is {t}.\n{survey.HANDBOOK}"} for t in ("10:01", "10:02")]
trials = {  # the first request, the seconds between, and the second request
    "nothing": (good, 60, good),
    "a timestamp at the top": (stamped[0], 60, stamped[1]),
    "the order of the tools": (good, 60, good | {"tools": survey.TOOLS[::-1]}),
    "nothing, but the prefix is short": (short, 60, short),
    "20 minutes pass": (good, 1200, good),
    "the workspace": (good, 60, good | {"extra_headers": {"anthropic-workspace-id": "other"}}),
    "the model": (good, 60, good | {"model": "claude-opus-5-5"}),
}
rows = []
for change, (first, gap, second) in trials.items():
    start_afresh()
    send(**first)
    clock.now += gap
    rows.append((change, send(**second)))
assert [usage[0] > 0 for _, usage in rows] == [True] + 6 * [False]
request_bars({"The second request, by what changed": rows}, with_shares=False)

# %% [markdown]
r"""
The usage tells you which of two kinds of fault you have.

- **Written every time, never read.** The prefix changes, or the entry is gone or is someone else's.
  Tools come first, so even two swapped fields in the JSON that describes one lose everything. An
  entry lives five minutes from its last use, or an hour with `"ttl": "1h"` in the marker, for twice
  the price to write.
- **Neither written nor read.** There is no marker, or the marked prefix is under the model's
  minimum. That is 512 tokens for this model, and up to 4,096 for others.

## Several markers, and conversations

A request may have four markers. They do not cache sections independently, since each covers
*everything* before it. Below, the instructions change by one character and the documents do not.
The hit falls back to the last marker before the change.
"""

# %%
start_afresh()
nested = []
for change, blocks in {
    "first": [A, B, C],
    "documents": [A, B, D],
    "instructions": [A, B + "!", C],
}.items():
    system = [text(block, **MARKER) for block in blocks]  # rules, instructions, documents
    nested.append((change, send(system=system, messages=[user(text("Hello"))])))
assert [usage[0] // 600 for _, usage in nested] == [0, 2, 1]
request_bars({"Three markers, by what changed": nested}, with_shares=False)

# %% [markdown]
r"""
A conversation is not cached by itself either. A `cache_control` at the top level of the request
puts a marker on the last block, and each turn then finds the previous turn's entry by looking back.
"""

# %%
panels = {}
for title, marker in {"Ten turns, no marker": {}, "Ten turns, top-level marker": MARKER}.items():
    start_afresh()
    messages, panels[title] = [], []
    for turn in range(1, 11):  # each stands for 200 more tokens
        messages.append({"role": "user", "content": "?" * 90})
        panels[title].append((f"turn {turn}", send(messages=messages, **marker)))
        messages.append({"role": "assistant", "content": "!" * 89})
request_bars(panels)

# %% [markdown]
r"""
The first turns are under the minimum. From then on, each turn reads all that the last one sent.

## OpenAI

Before GPT-5.6 there are no markers and no fee for writing: any prefix of 1,024 tokens or more is
cached, in steps of 128. From GPT-5.6 on it is much like Anthropic's, except that the end of the
last message is marked for you. That suits a conversation, and is no use for our survey. Here
`prompt_tokens` is the whole prompt, reads and writes included.
"""

# %%
gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
reads = []
for model, marker in [("gpt-4o", None), ("gpt-5.6", None), ("gpt-5.6", "openai")]:
    start_afresh()
    for answers in survey.ANSWERS.values():
        instructions = {"role": "system", "content": LONG_TEXT}
        messages = [instructions, user(*survey.FORM.fixed_first(answers, marker))]
        usage = gpt.chat.completions.create(model=model, messages=messages, max_tokens=1).usage
    reads.append(usage.prompt_tokens_details.cached_tokens)
    print(f"{model}, marker={marker}: {reads[-1]} of {usage.prompt_tokens} read")
assert [read > 0 for read in reads] == [True, False, True]

# %% [markdown]
r"""
## Exercise

Here is the library's program. It is called every eight minutes, with its tools in whatever order
its plug-ins happened to load. It has more than one fault.

`minitransformer explain` takes a log of requests, replays it under the provider's rules, and names
what went wrong. It needs no server, so its token counts are estimates, at four characters each.
"""


# %%
def broken_request(answers, time, tools):
    return {
        "model": MODEL,
        "max_tokens": 100,
        "tools": tools,
        "system": f"It is {time}.\n{survey.HANDBOOK}",
        "messages": [user(text(survey.answers_in_the_blanks(answers), **MARKER))],
    }


log = []
for n in range(60):
    answers = survey.ANSWERS["Bo"] | {"Email": f"{n}@example.org"}
    request = broken_request(answers, f"minute {8 * n}", random.Random(n).sample(survey.TOOLS, 2))
    log.append({"timestamp": 480 * n, "request": request})
print(as_text(explain(parse_log(json.dumps(log)))))

# %% [markdown]
r"""
One fault can hide another, so in the notebook `check` runs `explain` again on each of your
attempts. (Two tools have only two orders, so their shuffling shows as one miss.) Copy the body of
`broken_request` into the function below, and change it until 90% of its tokens are read and its
tools always come in one order. The model must still be given the tools, the handbook, the
questions, the answers and the time. `fixed_first` takes `marker="5m"` or `"1h"`.
"""


# %%
def build_request(answers, time, tools):
    """Return the arguments for client.messages.create."""
    raise NotImplementedError


check(build_request)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(build_request)

# %% [markdown]
r"""
## What to remember

- Reuse ends at the first difference. Put what is fixed first, byte for byte the same each time.
- On Claude, and on GPT-5.6 and later, an entry ends only at a marker. Mark the end of what is
  shared, not the end of the prompt. Older GPT models cache any long prefix by themselves.
- Written and never read costs more than no caching. Both counters at 0 means no marker, or too
  short.
- An entry belongs to one model and one workspace, and lives only while it is used.

The server stops with this notebook's kernel. To try your own program on a real model, run
`minitransformer serve`.

**To read.** The guides to prompt caching by
[Anthropic](https://platform.claude.com/docs/en/build-with-claude/prompt-caching) and
[OpenAI](https://developers.openai.com/api/docs/guides/prompt-caching). Here:
[what is modelled](../docs/providers.md), [rules.py](../minitransformer/providers/rules.py), and
[lesson 6](06_prefixes.ipynb) for why only a prefix will do.

Next: [14. When does caching lose money?](14_money.ipynb) ·
[Written problems](problems.md#13-reads) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
