"""Where Gemma 4 differs from Gemma 3: later layers reuse an earlier one's KV, and keep none.

In its small models, each layer also has an input of its own for every token. Those inputs travel
behind the token's vector, in the same array. Each layer uses the first, and moves it to the back.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.products import add  # a + b
from minitransformer.model.block import LayerCache, Step
from minitransformer.model.config import Config
from minitransformer.model.gemma import GemmaBlock
from minitransformer.model.kinds import Gemma4Kind
from minitransformer.model.layers import Linear, RMSNorm, normalised, random_matrix


class LayerInputs(nnx.Module):
    """Each is looked up by the token's id, and mixed with a projection of the token's vector."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.width, self.each = config.width, config.layer_input_width
        if total := config.num_layers * self.each:
            self.table = random_matrix(config.vocab_size, total, config.dtype, rngs)
            self.projection = Linear(self.width, total, False, config.dtype, rngs)
            self.projection_norm = RMSNorm(self.each, config)

    def __call__(
        self, x: Float[Array, "T D"], tokens: Int[ArrayLike, "T"], positions: Int[ArrayLike, "T"]
    ) -> Float[Array, "T D+inputs"]:
        x = x * self.width**0.5
        if not self.each:
            return x
        by_layer = (self.projection(x) * self.width**-0.5).reshape(len(x), -1, self.each)
        projected = self.projection_norm(by_layer.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(x), -1)
        looked_up = self.table[...][tokens].astype(x.dtype) * self.each**0.5
        return jnp.concatenate([x, add(projected, looked_up) * 0.5**0.5], axis=-1)


class VectorNorm(RMSNorm):
    def __call__(self, x: Float[Array, "... D+inputs"]) -> Float[Array, "... D"]:
        """It leaves out the layers' inputs."""
        return super().__call__(x[..., : self.weight.shape[0]])


class Gemma4Block(GemmaBlock):
    norm_type = VectorNorm
    kind: Gemma4Kind
    query_norm: RMSNorm
    key_norm: RMSNorm

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, layer, rngs)
        width, each, dtype = config.width, config.layer_input_width, config.dtype
        if not self.kind.keeps_kv:
            del self.key, self.key_norm
        if not self.kind.keeps_kv or self.kind.values_from_keys:
            del self.value
        if each:
            self.input_gate = Linear(width, each, False, dtype, rngs)
            self.input_projection = Linear(each, width, False, dtype, rngs)
            self.input_norm = RMSNorm(width, config)
        self.scale = nnx.Param(jnp.ones(1, dtype))

    def __call__(
        self, x: Float[Array, "T D"], step: Step, cache: LayerCache | None = None
    ) -> tuple[Float[Array, "T D"], LayerCache | None]:
        """Its KV is returned even if no cache came, since a later layer may read it."""
        queries, keys, values = self.before_attention(x, step.positions)
        if self.kind.keeps_kv:
            cache = cache.with_new(step.slots, keys, values) if cache else LayerCache(keys, values)
        assert cache is not None
        attended = step.attend(queries, *cache, step.positions, window=self.kind.window)
        return self.after_attention(x, attended), cache if self.kind.keeps_kv else None

    @jax.jit
    def before_attention(self, x: Float[Array, "T D"], positions: Int[Array, "T"]) -> tuple:
        config, x = self.config, self.attention_norm(x)

        def heads(linear: Linear) -> Float[Array, "heads T H"]:
            return linear(x).reshape(len(x), -1, config.head_width).swapaxes(0, 1)

        queries = self.query_norm(heads(self.query)) * self.kind.query_scale
        queries = self.with_positions(queries, positions)
        queries = queries.reshape(config.num_kv_heads, -1, len(x), config.head_width)
        if not self.kind.keeps_kv:
            return queries, None, None
        keys = heads(self.key)
        values = normalised(
            keys if self.kind.values_from_keys else heads(self.value), config.norm_epsilon
        )
        return queries, self.with_positions(self.key_norm(keys), positions), values

    @jax.jit
    def after_attention(
        self, x: Float[Array, "T D"], attended: Float[Array, "K G T H"]
    ) -> Float[Array, "T D"]:
        width, each = self.config.width, self.config.layer_input_width
        x, own, later = jnp.split(x, [width, width + each], axis=-1)
        x = super().after_attention(x, attended)
        if each:
            gated = jax.nn.gelu(self.input_gate(x)) * own
            x = x + self.input_norm(self.input_projection(gated))
        return jnp.concatenate([x * self.scale[...].astype(x.dtype), later, own], axis=-1)
