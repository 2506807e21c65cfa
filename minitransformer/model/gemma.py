"""Where Gemma 3 differs from Llama: its input is scaled, it bends with GELU, and has more norms."""

import jax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.model.block import Block, side_by_side
from minitransformer.model.config import Config
from minitransformer.model.layers import RMSNorm, SwiGLU


class ScaledInput(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.scale = config.width**0.5

    def __call__(
        self, x: Float[Array, "T D"], tokens: Int[ArrayLike, "T"], positions: Int[ArrayLike, "T"]
    ) -> Array:
        return x * self.scale


class GeGLU(SwiGLU):
    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        return self.down(jax.nn.gelu(self.gate(x)) * self.up(x))


class GemmaBlock(Block):
    mlp_type = GeGLU

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, layer, rngs)
        self.output_norm = RMSNorm(config.width, config)
        self.down_norm = RMSNorm(config.width, config)

    @jax.jit
    def after_attention(
        self, x: Float[Array, "T D"], attended: Float[Array, "K G T H"]
    ) -> Float[Array, "T D"]:
        """It also normalises what each of the two parts adds to a token."""
        x = x + self.output_norm(self.output(side_by_side(attended).astype(x.dtype)))
        return x + self.down_norm(self.mlp(self.mlp_norm(x)))
