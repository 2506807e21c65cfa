"""The parts of a transformer that treat each token on its own."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

# In plain terms, these are a + b, x itself, 1 / √x, x @ W.T and x.mean(-1).
from minitransformer.kernels.products import add, computed_once, inverse_root, project, row_mean
from minitransformer.model.config import Config


def random_matrix(rows: int, columns: int, dtype: str, rngs: nnx.Rngs) -> nnx.Param:
    """Of size about 1/√columns. Much smaller weights would hide a cache's bugs from tests."""
    numbers = jax.random.normal(rngs.params(), (rows, columns), jnp.float32) * columns**-0.5
    return nnx.Param(numbers.astype(dtype))


class Linear(nnx.Module):
    """x Wᵀ + b, for a weight W of shape [outputs, inputs]."""

    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: str, rngs: nnx.Rngs) -> None:
        self.weight = random_matrix(outputs, inputs, dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        y = project(x, self.weight[...]).astype(x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class RMSNorm(nnx.Module):
    """Divides a vector by the root of its mean square, and scales each number by a weight."""

    def __init__(self, width: int, config: Config) -> None:
        self.epsilon = config.norm_epsilon
        self.weight = nnx.Param(jnp.ones(width, config.dtype))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return normalised(x, self.epsilon) * self.weight[...].astype(x.dtype)


def normalised(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    y = x.astype(jnp.float32)
    return (y * inverse_root(row_mean(y * y) + epsilon)).astype(x.dtype)


class SwiGLU(nnx.Module):
    """The feed-forward network: widen twice, gate one copy by the other's SiLU, and narrow."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        narrow, wide, bias, dtype = config.width, config.mlp_width, config.mlp_bias, config.dtype
        self.gate = Linear(narrow, wide, bias, dtype, rngs)
        self.up = Linear(narrow, wide, bias, dtype, rngs)
        self.down = Linear(wide, narrow, bias, dtype, rngs)

    def __call__(self, x: Float[Array, "T D"]) -> Float[Array, "T D"]:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def rotate(
    x: Float[Array, "... T H"], positions: Int[Array, "T"], base: float, speeds: tuple = (1.0,)
) -> Float[Array, "... T H"]:
    """RoPE: rotate each pair (x[i], x[i + H/2]) by an angle that grows with the position.

    A cached key has been rotated by its position, so it is only good at that position.
    """
    head_width = x.shape[-1]
    # Always float32: bfloat16 cannot tell position 4,000 from 4,001.
    frequencies = 1 / base ** (jnp.arange(0, head_width, 2, dtype=jnp.float32) / head_width)
    angles = positions[:, None].astype(jnp.float32) * (frequencies * jnp.array(speeds))
    cos, sin = computed_once(jnp.cos(angles)), computed_once(jnp.sin(angles))
    first, second = jnp.split(x, 2, axis=-1)
    # (a, b) turns into (a cos - b sin, b cos + a sin).
    along = jnp.concatenate([first * cos, second * cos], axis=-1)
    across = jnp.concatenate([-second * sin, first * sin], axis=-1)
    return add(along, across).astype(x.dtype)
