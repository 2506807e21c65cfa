"""One layer of a Llama, and the cache that it keeps."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.packing import packed  # astype, or for int8 a little more
from minitransformer.model.config import Config, vector_bytes
from minitransformer.model.layers import Linear, RMSNorm, SwiGLU, rotate


class LayerCache(NamedTuple):
    """Two buffers of shape [K, slots, H]. A *slot* is the room for one token."""

    keys: Any
    values: Any

    def with_new(
        self, slots: Int[ArrayLike, "T"], keys: Float[Array, "K T H"], values: Float[Array, "K T H"]
    ) -> "LayerCache":
        # `.at[].set` returns a changed copy. "drop" ignores a slot that is past the end.
        return LayerCache(
            self.keys.at[:, slots].set(packed(keys, self.keys.dtype), mode="drop"),
            self.values.at[:, slots].set(packed(values, self.values.dtype), mode="drop"),
        )


class Step(NamedTuple):
    """What each layer is told about the T new tokens."""

    positions: Int[ArrayLike, "T"]  # where each is in its sequence
    slots: Int[ArrayLike, "T"]  # where its key and value go in the cache
    # attend(queries, keys, values, positions, window=...). With a cache, it is handed the whole
    # buffers, and knows which of their slots to read.
    attend: Callable[..., Float[Array, "K G T H"]]
    num_real: Int[ArrayLike, ""] | None = None  # how many are not padding, for a layer with a state


class Block(nnx.Module):
    """One layer: what comes before attention, attention, and what comes after it.

    Only attention lets one token affect another, and all that it needs of earlier tokens is their
    keys and values. That is why a KV cache is enough.
    """

    norm_type: ClassVar[Any] = RMSNorm  # other families of model change these two
    mlp_type: ClassVar[Any] = SwiGLU

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        query_width = config.num_heads * config.head_width
        kv_width = config.num_kv_heads * config.head_width
        self.config, self.kind = config, config.kind_of(layer)
        self.attention_norm = self.norm_type(width, config)
        self.query = Linear(width, query_width, config.qkv_bias, dtype, rngs)
        self.key = Linear(width, kv_width, config.qkv_bias, dtype, rngs)
        self.value = Linear(width, kv_width, config.qkv_bias, dtype, rngs)
        self.query_norm = self.norm_type(config.head_width, config) if config.qk_norm else None
        self.key_norm = self.norm_type(config.head_width, config) if config.qk_norm else None
        self.output = Linear(query_width, width, config.output_bias, dtype, rngs)
        self.mlp_norm = self.norm_type(width, config)
        self.mlp = self.mlp_type(config, rngs)

    def __call__(
        self, x: Float[Array, "T D"], step: Step, cache: LayerCache | None = None
    ) -> tuple[Float[Array, "T D"], Any]:
        """With no cache, the new tokens see only each other. With one, they see what it holds."""
        queries, keys, values = self.before_attention(x, step.positions)
        if cache is not None:
            cache = cache.with_new(step.slots, keys, values)
            keys, values = cache
        attended = step.attend(queries, keys, values, step.positions, window=self.kind.window)
        return self.after_attention(x, attended), cache

    @jax.jit
    def before_attention(
        self, x: Float[Array, "T D"], positions: Int[Array, "T"]
    ) -> tuple[Float[Array, "K G T H"], Float[Array, "K T H"], Float[Array, "K T H"]]:
        """Each token's queries, keys and values."""
        config = self.config
        x = self.attention_norm(x)
        queries, keys, values = (
            linear(x).reshape(len(x), -1, config.head_width).swapaxes(0, 1)  # [heads, T, H]
            for linear in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries = self.with_positions(queries * self.kind.query_scale, positions)
        keys = self.with_positions(keys, positions)
        # The query heads, in groups of G that share a key/value head.
        return queries.reshape(config.num_kv_heads, -1, len(x), config.head_width), keys, values

    def with_positions(
        self, heads: Float[Array, "heads T H"], positions: Int[Array, "T"]
    ) -> Float[Array, "heads T H"]:
        return rotate(heads, positions, self.kind.rope_base, self.kind.rope_speeds)

    @jax.jit
    def after_attention(
        self, x: Float[Array, "T D"], attended: Float[Array, "K G T H"]
    ) -> Float[Array, "T D"]:
        """Add what the heads found to each token, and then the feed-forward network's result."""
        x = x + self.output(side_by_side(attended).astype(x.dtype))
        return x + self.mlp(self.mlp_norm(x))

    @staticmethod
    def cache_shapes(config: Config, num_slots: int) -> LayerCache:
        """What this kind of layer keeps. Every cache, and the engine's pool, is built from this."""
        dtype = np.dtype(config.kv_dtype or config.dtype)
        slot_width = vector_bytes(config.head_width, dtype.name) // dtype.itemsize  # H, unless int8
        buffer = jax.ShapeDtypeStruct((config.num_kv_heads, num_slots, slot_width), dtype)
        return LayerCache(keys=buffer, values=buffer)


def side_by_side(heads: Float[Array, "K G T H"]) -> Float[Array, "T K*G*H"]:
    return heads.transpose(2, 0, 1, 3).reshape(heads.shape[2], -1)
