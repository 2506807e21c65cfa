"""The KV cache: every layer's keys and values for the tokens seen so far."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from minitransformer.model.checks import check_integer
from minitransformer.model.config import Config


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

    def with_length(self, length: int) -> "KVCache":
        """The same buffers with another length. To forget the last tokens, nothing is erased."""
        check_integer("length", length, minimum=0)
        return replace(self, length=jnp.asarray(length, jnp.int32))

    def check_made_for(self, config: Config) -> None:
        buffer = self.keys[0]
        found = (len(self.keys), *buffer.shape[:-2], buffer.shape[-1], buffer.dtype.name)
        if found != config.kv_layout:
            raise ValueError(
                f"this cache has (layers, heads, head width, dtype) = {found}, "
                f"but the model needs {config.kv_layout}"
            )


def write_slots(
    buffer: Float[Array, "K capacity H"], slots: Int[Array, "T"], rows: Float[Array, "K T H"]
) -> Float[Array, "K capacity H"]:
    """Put row i in slots[i], and drop each row whose slot is past the end.

    lax.dynamic_update_slice would not do: it moves a write that overflows back onto live slots.
    """
    return buffer.at[:, slots].set(rows, mode="drop")
