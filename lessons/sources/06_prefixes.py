# %% [markdown]
r"""
# 6. Why only prefixes?

Within one reply, a model keeps every layer's keys and values (its *KV*) for the tokens so far. The
same KV could serve a later request too, and that is *prompt caching*. But providers generally
attach the same condition: only a *prefix* is reused, an unbroken run from the very first token. A
long document in the middle of two prompts is not reused if one word before it differs.

In this lesson you see why it has to be so. Allow 25 minutes. The first run downloads SmolLM2 (270
MB).

**Predict first.** You change one word in the middle of a prompt. Whose keys and values change: that
token's alone, those of its near neighbours, all those after it, or all of them?
"""

# %%
from dataclasses import replace

import jax
import numpy as np

import minitransformer as mt
from minitransformer.course import maps
from minitransformer.course.checking import check, solution

model, tokenizer = mt.load(), mt.load_tokenizer()
empty = mt.KVCache.empty(model.config, capacity=512)

# %% [markdown]
r"""
## Reasoning it out

Three facts about a transformer settle the question.

1. In layer 0, a token's key and value are made from that token and its position alone.
2. Attention in any layer mixes into each token something of every token before it, and nothing of
   those after it.
3. The next layer makes its keys and values from those mixtures.

So follow an edit upwards. By hand, we need only track which positions it has *touched*.
"""


# %%
def touched_by(edited, num_layers):
    """From which tokens were edited, which KV entries may change, as [layer, position]."""
    layers = [edited]
    for _ in range(num_layers - 1):
        layers.append(np.cumsum(layers[-1]) > 0)  # touched, if it or anything before it was
    return np.array(layers)


print(touched_by(np.arange(8) == 3, num_layers=3).astype(int))

# %% [markdown]
r"""
The first row is layer 0, where only the edited token is touched. From the second row on, so is
everything after it. Nothing before it ever is.

## The map

That says what *may* change. Let us see what does, in a trained model. If you are running the
notebook, **put in your own prompt and edit**, and run the next two cells again. The map has room
for the first 512 tokens. A token that is only a part of a character, as of an emoji, is labelled by
its id.
"""

# %% tags=["yours"]
prompt = (
    "The library opens at nine on Monday and closes at five. Members may borrow ten books "
    "for three weeks, and renew them twice."
)
edited = prompt.replace("Monday", "Friday")


# %% tags=["uses yours"]
def kv_of(tokens):
    """Each token's keys and values as one vector: [layer, position, numbers]."""
    _, cache = mt.prefill(model, tokens, empty)
    both = np.concatenate([cache.keys, cache.values], axis=1)[:, :, : len(tokens)]
    return both.transpose(0, 2, 1, 3).reshape(len(both), len(tokens), -1)


def show_edit(first, second):
    if not first or not second:
        return print("Both texts need at least one token, so there is no map.")
    whole_length, first, second = len(second), first[:512], second[:512]
    both = min(len(first), len(second))  # the positions that both texts have
    old_kv, new_kv = kv_of(first[:both]), kv_of(second[:both])
    change = np.ones((model.config.num_layers, len(second)))  # appended tokens are wholly new
    change[:, :both] = np.linalg.norm(new_kv - old_kv, axis=-1) / np.linalg.norm(old_kv, axis=-1)

    edits = np.array([first[at : at + 1] != [token] for at, token in enumerate(second)])
    may_change = touched_by(edits, model.config.num_layers)
    print(f"we said {may_change.sum()} entries may change, and {(change > 1e-4).sum()} did")
    assert (change[~may_change] < 1e-4).all()
    return maps.changed_kv(change, maps.pieces(tokenizer, second), whole_length)


show_edit(tokenizer.encode(prompt), tokenizer.encode(edited))

# %% [markdown]
r"""
Left of the edit nothing changes, in any layer. Right of it everything does, however far away,
except in the bottom row. That row is a trap: test this on a one-layer model, and you would conclude
that only the edited token needs computing again. (In a long prompt, some changes far from the edit
fall below our threshold of 1e-4, and are drawn as unchanged.)

If an edit adds a word, then even the bottom row changes, since each later position now holds
another token. That row could be repaired, by sliding the old KV along and rotating each key to its
new position (lesson 2). The rows above it cannot, because their KV has the old text mixed into it.

## Using the middle anyway

Many of those changes are small. What if we ignored them? Below, two prompts differ in one early
word and then share a passage at the very same positions. We give the second prompt its own opening,
splice in the *first* prompt's KV for the passage, and see which word comes next. (`x.at[i].set(y)`
is how JAX, the array library here, spells `x[i] = y`; it returns a copy.)
"""

# %%
passage = tokenizer.encode(
    " Everyone saw the result, and when they heard that news they all felt very"
)
success, failure = (tokenizer.encode(f"The test was a {word}.") for word in ("success", "failure"))
assert len(success) == len(failure)

_, success_cache = mt.prefill(model, success + passage[:-1], empty)
_, failure_cache = mt.prefill(model, failure + passage[:-1], empty)


def splice(own, borrowed):
    return own.at[:, len(failure) :].set(borrowed[:, len(failure) :])


spliced_cache = replace(
    failure_cache,
    keys=tuple(map(splice, failure_cache.keys, success_cache.keys)),
    values=tuple(map(splice, failure_cache.values, success_cache.values)),
)

for name, cache in [
    ("success", success_cache),
    ("failure", failure_cache),
    ("spliced", spliced_cache),
]:
    logits, _ = mt.prefill(model, passage[-1:], cache)
    chance = jax.nn.softmax(logits)
    happy, sad = (chance[tokenizer.encode(word)[0]] for word in (" happy", " sad"))
    print(f"{name:8} next token: happy {happy:4.0%}, sad {sad:4.0%}")

assert happy > sad  # for the spliced cache

# %% [markdown]
r"""
The spliced prompt says that the test was a failure, and yet everyone is happy. The other prompt has
leaked in, because the passage's KV was computed by tokens that had read "success". KV does not
describe a piece of text. It describes that text *after everything before it*. There are research
systems that reuse middles and repair some of the damage, but their output is only approximate.

## The same tokens, not the same text

The model never sees text, only token ids. A tokenizer merges characters into larger pieces, so
adding text can change the token *before* the join.
"""

# %%
for start, rest in [("Say Hel", "lo"), ("It is a ", "cat"), ("It is a", " cat")]:
    alone, joined = tokenizer.encode(start), tokenizer.encode(start + rest)
    pieces = [[tokenizer.decode([token]) for token in ids] for ids in (alone, joined)]
    print(f"{pieces[0]!s:26} -> {pieces[1]!s:29} still a prefix: {joined[: len(alone)] == alone}")

# %% [markdown]
r"""
This costs only a token or two. But it is why a cache compares ids, and why a prompt must be encoded
whole: encoding its parts separately would give the model other tokens.

## What a real store reuses

An `Engine` keeps the KV of its requests in a prefix store, and reports how many tokens each request
reused. For each variation below, we start from a store that holds only the original.
`max_new_tokens=0` reads a prompt and writes nothing. Guess each count before you look.
"""

# %%
engine = mt.Engine(model, tokenizer, capacity=512)
rules = "You are a librarian. Answer in one short sentence, and never guess."
original = f"{rules} When do you open?"
variations = {
    "the same again": original,
    "another question": f"{rules} Can I renew a book?",
    "the same meaning": original.replace("You are", "You're"),
    "one extra space": original.replace(". Answer", ".  Answer"),
    "the time, at the top": f"It is 09:41. {original}",
    "the time, at the end": f"{original} It is 09:41.",
}
reused = {}
for name, text in variations.items():
    engine.store.clear()
    engine.generate(original, max_new_tokens=0)
    reply = engine.generate(text, max_new_tokens=0)
    reused[name] = reply.cached_tokens
    print(f"{name:21} {reply.cached_tokens:2} of {reply.prompt_tokens} tokens reused")

assert reused["the time, at the top"] == 0
assert reused["the time, at the end"] == reused["the same again"] + 1

# %% [markdown]
r"""
The store compares tokens in order, and takes no account of meaning. The last two prompts carry the
same information, and only one of them is cheap. So put what is fixed first (tools, instructions,
documents) and what varies last. `minitransformer demo` shows this on a survey.

Even "the same again" is one token short. To pick the next token we need the *logits* of the
prompt's last token, its scores for what follows. The store holds only KV, so that token is always
run again.

## Edits that a chat template makes

A chat seems only to add messages. But a *chat template*, the small program that lays the messages
out as one prompt, may change earlier ones. Models that think before they answer commonly have
templates that leave the thinking of earlier turns out. Here is one turn as it was written, and two
ways to go on.
"""

# %%
asked, thought = "User: Is 91 prime?\nAssistant: ", "<think>7 times 13 is 91.</think> "
answered = "No. It is 7 times 13, so it has divisors other than 1 and itself.\n"
for name, history in [("kept", asked + thought + answered), ("dropped", asked + answered)]:
    engine.store.clear()
    engine.generate(asked + thought + answered, max_new_tokens=0)
    reply = engine.generate(f"{history}User: And 97?\nAssistant:", max_new_tokens=0)
    print(f"thinking {name:7}: {reply.cached_tokens} reused, {reply.computed_tokens} computed")

# %% [markdown]
r"""
Without the thinking the prompt is shorter, and yet there is more to compute. The answer's KV was
made after the thinking, so the whole answer must be read again. An agent that trims its old tool
results pays in the same way.

## Exercise

Write the rule that the engine has been applying.
"""


# %%
def reusable_length(stored, prompt):
    """How many of the prompt's tokens need not be run, given the KV of `stored`.

    Both are lists of token ids. `stored` may be empty, or longer than `prompt`.
    """
    raise NotImplementedError


check(reusable_length)

# %%
# To see a solution, remove the # from the next line and run the cell.
# solution(reusable_length)

# %% [markdown]
r"""
## What to remember

- Above the first layer, a token's KV depends on every token before it.
- So reuse ends at the first token id that differs. A shared middle cannot be reused exactly, and
  similar wording is a miss.
- Put what changes last.

**To read.** Su and others, [RoFormer](https://arxiv.org/abs/2104.09864), on how position gets into
a key. Yao and others, [CacheBlend](https://arxiv.org/abs/2405.16444), on reusing middles
approximately. In the package: [radix.py](../minitransformer/store/radix.py).

Next: [7. What does a hit save?](07_hits.ipynb) ·
[Written problems](problems.md#6-prefixes) · [Glossary](glossary.md) ·
[All lessons](README.md)
"""
