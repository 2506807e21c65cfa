"""Lesson 7's subjects: one right way to resume a prefill, and four planted bugs."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from minitransformer.model.array_checks import checked_tokens
from minitransformer.model.attention import causal_attention
from minitransformer.model.cache import KVCache
from minitransformer.model.inference import prefill
from minitransformer.model.transformer import Transformer

MOST_TOKENS = 60
CAPACITY = 64  # everything is padded to this, so that it compiles once
Resume = Callable[[Sequence[int], int], Float[Array, "V"]]


def plain(model: Transformer, tokens: Sequence[int]) -> Float[Array, "V"]:
    """The last token's logits from `model(tokens)`."""
    return _plain_pass(model, _padded(model, tokens))[len(tokens) - 1]


def resume(model: Transformer, tokens: Sequence[int], split: int) -> Float[Array, "V"]:
    """Prefill `tokens[:split]`, then the rest, with the package's own code."""
    cache = _prefix_cache(model, tokens, split)
    return prefill(model, tokens[split:], cache, donate=True)[0]


def planted(model: Transformer) -> dict[str, Resume]:
    """Versions of `resume` for this model, each with one mistake."""
    return {
        "position": partial(_resume_wrongly, model, model, restart=True),
        "mask": partial(_resume_wrongly, model, model, look_ahead=1),
        "stale slots": partial(_resume_wrongly, model, model, stale=4),
        "other weights": partial(_resume_wrongly, model, _lightly_tuned(model)),
    }


def _resume_wrongly(
    model: Transformer,
    prefix_model: Transformer,
    tokens: Sequence[int],
    split: int,
    *,
    restart: bool = False,
    look_ahead: int = 0,
    stale: int = 0,
) -> Float[Array, "V"]:
    cache = _prefix_cache(prefix_model, tokens, split)
    return _suffix_pass(
        model, _padded(model, tokens), len(tokens), cache, restart, look_ahead, stale
    )


@jax.jit
def _suffix_pass(
    model: Transformer,
    tokens: Int[Array, "S"],
    count: int,
    cache: KVCache,
    restart: bool,
    look_ahead: int,
    stale: int,
) -> Float[Array, "V"]:
    slots = jnp.arange(CAPACITY)
    is_new = ((slots >= cache.length) & (slots < count))[:, None]
    positions = jnp.where(restart, slots - cache.length, slots)  # the bug: counting from 0 again
    seen_from = jnp.where(slots < count + stale, 0, 2 * CAPACITY)  # the bug: leftovers are visible
    seen_from = jnp.where(slots < count, slots, seen_from)

    def attend(layer: int, queries: Array, keys: Array, values: Array) -> Array:
        keys = jnp.where(is_new, keys, cache.keys[layer])
        values = jnp.where(is_new, values, cache.values[layer])
        return causal_attention(queries, keys, values, slots + look_ahead, seen_from)  # one ahead

    x = model.run_layers(tokens, positions, attend)
    return model.unembed(x[count - 1][None])[0]


def _prefix_cache(model: Transformer, tokens: Sequence[int], split: int) -> KVCache:
    """The prefix's KV, in a buffer whose other slots hold an earlier request's."""
    if not 0 <= split < len(tokens):
        raise ValueError(f"split must be from 0 to {len(tokens) - 1}, not {split}")
    filler = [100 + slot for slot in range(split, CAPACITY)]
    empty = KVCache.empty(model.config, CAPACITY)
    return prefill(model, [*tokens[:split], *filler], empty, donate=True)[1].truncated(split)


def _lightly_tuned(model: Transformer) -> Transformer:
    """A copy whose value weights have each moved by about 2%."""
    tuned, random = nnx.clone(model), np.random.default_rng(0)
    for block in tuned.blocks:
        weight = block.value.weight
        weight[...] = weight[...] * random.normal(1, 0.02, weight.shape).astype(weight.dtype)
    return tuned


def _padded(model: Transformer, tokens: Sequence[int]) -> Int[np.ndarray, "S"]:
    if len(tokens) > MOST_TOKENS:
        raise ValueError(f"use at most {MOST_TOKENS} tokens here, not {len(tokens)}")
    return np.pad(checked_tokens(tokens, model.config), (0, CAPACITY - len(tokens)))


_plain_pass = jax.jit(Transformer.__call__)
