"""Where GPT-2 differs from Llama: learned positions, LayerNorm, and no gate in the feed-forward."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.products import row_mean
from minitransformer.model.block import Block
from minitransformer.model.config import Config
from minitransformer.model.layers import Linear, RMSNorm, random_matrix


class LearnedPositions(nnx.Module):
    """A vector for each position, which is added to the token's once, before the first layer."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.weight = random_matrix(config.context_length, config.width, config.dtype, rngs)

    def __call__(
        self, x: Float[Array, "T D"], tokens: Int[ArrayLike, "T"], positions: Int[ArrayLike, "T"]
    ) -> Array:
        return x + self.weight[...][positions].astype(x.dtype)


class LayerNorm(RMSNorm):
    """It also removes the mean first, and adds a bias last."""

    def __init__(self, width: int, config: Config) -> None:
        super().__init__(width, config)
        self.bias = nnx.Param(jnp.zeros(width, config.dtype))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        y = x.astype(jnp.float32)
        return (super().__call__(y - row_mean(y)) + self.bias[...]).astype(x.dtype)


class MLP(nnx.Module):
    """Widen, bend, narrow."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.up = Linear(config.width, config.mlp_width, config.mlp_bias, config.dtype, rngs)
        self.down = Linear(config.mlp_width, config.width, config.mlp_bias, config.dtype, rngs)

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        return self.down(jax.nn.gelu(self.up(x)))


class Gpt2Block(Block):
    norm_type = LayerNorm
    mlp_type = MLP

    def with_positions(
        self, heads: Float[Array, "heads T H"], positions: Int[Array, "T"]
    ) -> Float[Array, "heads T H"]:
        """No RoPE: `LearnedPositions` has already said where each token is."""
        return heads
