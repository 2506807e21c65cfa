"""The KV cache: every layer's keys and values for the tokens seen so far."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minitransformer.model.checks import check_integer, check_type
from minitransformer.model.config import Config
from minitransformer.model.transformer import is_traced

NOWHERE = 2**31 - 1  # a slot past the end of any buffer: what is written there is dropped


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """A pytree of fixed-size buffers. Slot i belongs to the token at position i.

    The buffers never grow, because a new shape would mean a new compilation. `length` says how
    many slots are in use, and what the others hold does not matter. Each layer has buffers of
    its own so that XLA can update them in place; it would copy one stacked array.
    """

    keys: tuple[Float[Array, "K capacity H"], ...]
    values: tuple[Float[Array, "K capacity H"], ...]
    length: Int[Array, ""]

    @classmethod
    def empty(cls, config: Config, capacity: int) -> "KVCache":
        check_type("config", config, Config)
        check_integer("capacity", capacity, minimum=1)
        shape = (config.num_kv_heads, capacity, config.head_width)
        return cls(
            keys=tuple(jnp.zeros(shape, config.dtype) for _ in range(config.num_layers)),
            values=tuple(jnp.zeros(shape, config.dtype) for _ in range(config.num_layers)),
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
        check_integer("length", np.asarray(length).tolist(), minimum=0)  # it may be a JAX scalar
        if int(length) > min(int(self.length), self.capacity):
            raise ValueError(f"a cache of {int(self.length):,} tokens cannot be cut to {length}")
        return self.with_length(int(length))

    def with_length(self, length: int) -> "KVCache":
        """Unchecked: for code that has filled those slots itself."""
        return replace(self, length=jnp.full_like(self.length, np.int32(length)))


def check_cache(cache: KVCache, config: Config) -> None:
    check_type("cache", cache, KVCache)
    buffer = cache.keys[0]
    found = (len(cache.keys), *buffer.shape[:-2], buffer.shape[-1], buffer.dtype.name)
    if found != config.kv_layout:
        raise ValueError(
            f"this cache has (layers, heads, head width, dtype) = {found}, "
            f"but the model needs {config.kv_layout}"
        )
    if isinstance(buffer, jax.Array) and not is_traced(buffer) and buffer.is_deleted():
        raise ValueError("this cache was consumed by donate=True: use the one that call returned")


def write_slots(
    buffer: Float[Array, "K capacity H"], slots: Int[Array, "T"], rows: Float[Array, "K T H"]
) -> Float[Array, "K capacity H"]:
    """Put row i in slots[i], and drop each row whose slot is past the end.

    lax.dynamic_update_slice would not do: it moves a write that overflows back onto live slots.
    """
    return buffer.at[:, slots].set(rows, mode="drop")
