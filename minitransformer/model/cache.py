"""The KV cache: every layer's keys and values for the tokens seen so far."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.packing import packed  # astype, or for int8 a little more
from minitransformer.model.array_checks import buffer_layout, checked_shorter_length
from minitransformer.model.attention import Attention, causal_attention
from minitransformer.model.config import Config
from minitransformer.model.transformer import Transformer

Buffers = tuple[Float[Array, "K slots H"], ...]  # one for each layer; a slot holds one token


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """A pytree of fixed-size buffers. Slot i belongs to the token at position i.

    The buffers never grow, because a new shape would mean a new compilation. `length` says how
    many slots are in use, and what the others hold does not matter.
    """

    keys: Buffers
    values: Buffers
    length: Int[Array, ""]

    @classmethod
    def empty(cls, config: Config, capacity: int) -> "KVCache":
        shape, dtype = buffer_layout(config, capacity)  # [K, capacity, H]
        return cls(
            keys=tuple(jnp.zeros(shape, dtype) for _ in range(config.num_layers)),
            values=tuple(jnp.zeros(shape, dtype) for _ in range(config.num_layers)),
            length=jnp.zeros((), jnp.int32),
        )

    @property
    def capacity(self) -> int:
        return self.keys[0].shape[-2]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.keys + self.values)

    def truncated(self, length: int | Int[Array, ""]) -> "KVCache":
        """The cache of the first `length` tokens. To forget the others, nothing need be erased."""
        return replace(self, length=checked_shorter_length(self, length))


class Step(NamedTuple):
    """New tokens to run, where each is in its sequence, and the slot that its KV goes in."""

    tokens: Int[ArrayLike, "T"]
    positions: Int[ArrayLike, "T"]
    slots: Int[ArrayLike, "T"]


def run_step(
    model: Transformer, step: Step, keys: Buffers, values: Buffers, read: Callable[..., Array]
) -> tuple[Float[Array, "T D"], Buffers, Buffers]:
    """Each layer calls `attend`, which writes its new KV, and then has `read` attend to it all."""
    all_keys, all_values = list(keys), list(values)

    def attend(layer: int, queries: Array, new_keys: Array, new_values: Array) -> Array:
        new_keys, new_values = (packed(new, keys[layer].dtype) for new in (new_keys, new_values))
        # `.at[].set` returns a changed copy. "drop" ignores a slot that is past the end.
        all_keys[layer] = keys[layer].at[:, step.slots].set(new_keys, mode="drop")
        all_values[layer] = values[layer].at[:, step.slots].set(new_values, mode="drop")
        windowed = model.config.kind_of(layer).windowed(read)
        return windowed(queries, all_keys[layer], all_values[layer])

    return model.run_layers(step.tokens, step.positions, attend), tuple(all_keys), tuple(all_values)


def extend(
    model: Transformer,
    tokens: Int[Array, "T"],
    cache: KVCache,
    attention: Attention = causal_attention,
) -> tuple[Float[Array, "T D"], KVCache]:
    """Run new tokens on top of a cache. With many that is a *prefill*, and with one a *decode*."""
    positions = cache.length + jnp.arange(len(tokens))

    def read(queries: Array, keys: Array, values: Array, **window: int) -> Array:
        # The unused slots lie in every query's future, so the causal mask hides them too.
        return attention(queries, keys, values, positions, jnp.arange(cache.capacity), **window)

    step = Step(tokens, positions, slots=positions)
    x, keys, values = run_step(model, step, cache.keys, cache.values, read)
    return x, KVCache(keys, values, cache.length + len(tokens))
