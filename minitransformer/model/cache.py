"""The KV cache of one sequence: every layer's keys and values for the tokens seen so far."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from minitransformer.model.array_checks import checked_shorter_length
from minitransformer.model.block import LayerCache
from minitransformer.model.checks import check_integer, check_type
from minitransformer.model.config import Config
from minitransformer.model.families import block_type
from minitransformer.model.states import States, state_shapes, zeros_like

# One for each layer, or None if it keeps no KV. A slot holds one token.
Buffers = tuple[Float[Array, "K slots H"], ...]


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
    states: States = ()  # of a hybrid model's other layers, after `length` tokens
    unmoved: Any = None  # see eviction.py

    @classmethod
    def empty(cls, config: Config, capacity: int) -> "KVCache":
        check_type("config", config, Config)
        check_integer("capacity", capacity, minimum=1)
        shapes = [
            block_type(config, layer).cache_shapes(config.of_layer(layer), capacity)
            if config.kind_of(layer).keeps_kv
            else None
            for layer in range(config.num_layers)
        ]
        layers = jax.tree.map(lambda buffer: jnp.zeros(buffer.shape, buffer.dtype), shapes)
        return cls.of(layers, jnp.zeros((), jnp.int32), zeros_like(state_shapes(config)))

    @classmethod
    def of(
        cls, layers: Sequence[LayerCache | None], length: Int[Array, ""], states: States = ()
    ) -> "KVCache":
        keys, values = zip(*(layer or (None, None) for layer in layers), strict=True)
        return cls(keys, values, length, states)

    @property
    def layers(self) -> list[Any]:
        pairs = zip(self.keys, self.values, strict=True)
        return [None if keys is None else LayerCache(keys, values) for keys, values in pairs]

    @property
    def capacity(self) -> int:
        return next(keys for keys in self.keys if keys is not None).shape[-2]

    @property
    def nbytes(self) -> int:
        arrays = self.keys, self.values, self.states, self.unmoved
        return sum(array.nbytes for array in jax.tree.leaves(arrays))

    def truncated(self, length: int | Int[Array, ""]) -> "KVCache":
        """The cache of the first `length` tokens. To forget the others, nothing need be erased."""
        if self.states:
            raise ValueError(
                "this model has layers that keep a state, which cannot be cut back to an earlier "
                "token: keep the cache as it was at that token instead"
            )
        length = checked_shorter_length(self, length)
        return replace(self, length=length, unmoved=self.unmoved and self.unmoved.truncated(length))
