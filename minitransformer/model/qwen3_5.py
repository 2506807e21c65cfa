"""Where Qwen3.5 differs from Llama: most layers are Gated DeltaNet, and attention has a gate.

A DeltaNet head keeps one matrix, which maps keys to values. Each token lets it fade a little, and
then corrects it so that the token's key gives the token's value. That is the *delta rule*.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from minitransformer.kernels.products import FEW_ROWS, inverse_root, on_a_cpu, product, row_mean
from minitransformer.model.block import Block, side_by_side
from minitransformer.model.config import Config
from minitransformer.model.kinds import DeltaKind, GatedKind
from minitransformer.model.layers import Linear
from minitransformer.model.states import Convolution, State, StateBlock


def delta_rule(
    matrix: Float[Array, "I O"], token: tuple[Array, ...]
) -> tuple[Float[Array, "I O"], Float[Array, "O"]]:
    """One token's query and key, of width I, its value, of width O, and two numbers from 0 to 1."""
    query, key, value, fade, strength = token
    # The matrix is large, so it is read once, for the key and the query together.
    for_key, for_query = fade * product("nI,IO->nO", jnp.stack([key, query]), matrix)
    correction = strength * (value - for_key)
    return fade * matrix + jnp.outer(key, correction), for_query + (query * key).sum() * correction


def _heads_together(
    matrices: Float[Array, "heads I O"], tokens: tuple[Float[Array, "T heads ..."], ...]
) -> tuple[Float[Array, "heads I O"], Float[Array, "T heads O"]]:
    """The matrices after the tokens, and what each token's queries found."""
    # `vmap` applies the rule to every head, and `scan` is a compiled `for` loop over the tokens.
    return jax.lax.scan(jax.vmap(delta_rule), matrices, tokens)


def _heads_in_turn(
    matrices: Float[Array, "heads I O"], tokens: tuple[Float[Array, "T heads ..."], ...]
) -> tuple[Float[Array, "heads I O"], Float[Array, "T heads O"]]:
    """The same result, but each head goes through all the tokens before the next head starts.

    A prefill on a CPU can be faster this way, since one head's matrix fits in a core's cache.
    """
    if len(tokens[0]) <= FEW_ROWS:  # a decode has too few tokens to gain from it
        return _heads_together(matrices, tokens)
    heads = matrices, tuple(part.swapaxes(0, 1) for part in tokens)
    matrices, found = jax.lax.map(lambda head: jax.lax.scan(delta_rule, *head), heads)
    return matrices, found.swapaxes(0, 1)


run_heads = on_a_cpu(_heads_in_turn)(_heads_together)  # in turn on a CPU, and together elsewhere


class DeltaBlock(StateBlock):
    kind: DeltaKind

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, layer, rngs)
        kind, width, dtype = self.kind, config.width, config.dtype
        value_width = kind.value_heads * kind.value_width
        self.into_state = Linear(width, kind.channels, False, dtype, rngs)
        self.convolution = Convolution(kind.channels, kind.kernel, False, dtype, rngs)
        self.strength = Linear(width, kind.value_heads, False, dtype, rngs)
        self.duration = Linear(width, kind.value_heads, False, dtype, rngs)
        self.duration_bias = nnx.Param(jnp.zeros(kind.value_heads))
        self.log_fade_rate = nnx.Param(jnp.zeros(kind.value_heads))
        self.state_gate = Linear(width, value_width, False, dtype, rngs)
        self.state_norm = self.norm_type(kind.value_width, config)
        self.out_of_state = Linear(value_width, width, False, dtype, rngs)

    def before_state(self, x: Float[Array, "T D"]) -> tuple[list[Array], Array]:
        duration = jax.nn.softplus(self.duration(x) + self.duration_bias[...])
        fade = jnp.exp(-jnp.exp(self.log_fade_rate[...]) * duration)
        strength = jax.nn.sigmoid(self.strength(x)).astype(jnp.float32)
        return [self.into_state(x), fade, strength], self.state_gate(x)

    def mix(self, inputs: list[Array], state: State, count: Any) -> tuple[Array, State]:
        kind, (channels, fade, strength) = self.kind, inputs
        channels, recent = self.convolution(channels, state.recent, count)
        ends = [kind.key_heads * kind.key_width * n for n in (1, 2)]
        queries, keys, values = jnp.split(jax.nn.silu(channels), ends, axis=-1)
        queries, keys = self._unit_heads(queries) * kind.key_width**-0.5, self._unit_heads(keys)
        values = values.reshape(len(values), kind.value_heads, -1)
        # Padding neither fades the matrix nor corrects it.
        is_real = (jnp.arange(len(values)) < count)[:, None]
        fade, strength = jnp.where(is_real, fade, 1), jnp.where(is_real, strength, 0)
        assert state.matrix is not None
        matrix, found = run_heads(state.matrix, (queries, keys, values, fade, strength))
        return found, State(recent, matrix)

    def after_state(self, mixed: Float[Array, "T heads O"], gate: Array) -> Float[Array, "T D"]:
        normed = self.state_norm(mixed.swapaxes(0, 1)).swapaxes(0, 1)
        return self.out_of_state(normed.reshape(gate.shape) * jax.nn.silu(gate))

    def _unit_heads(self, x: Float[Array, "T key_heads*I"]) -> Float[Array, "T heads I"]:
        """Of length 1, and repeated for each value head that shares one."""
        kind = self.kind
        x = x.reshape(len(x), kind.key_heads, -1).swapaxes(0, 1)
        x = x * inverse_root(row_mean(x * x) * kind.key_width + 1e-6)
        return x.repeat(kind.value_heads // kind.key_heads, axis=0).swapaxes(0, 1)


class GatedBlock(Block):
    kind: GatedKind

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, layer, rngs)
        query_width = config.num_heads * config.head_width
        self.output_gate = Linear(config.width, query_width, config.qkv_bias, config.dtype, rngs)

    @jax.jit
    def before_attention(self, x: Float[Array, "T D"], positions: Int[Array, "T"]) -> tuple:
        queries, keys, values = super().before_attention(x, positions)
        is_turned = jnp.arange(queries.shape[-1]) < self.kind.rope_width
        return jnp.where(is_turned, queries * self.kind.rope_scale, queries), keys, values

    def with_positions(
        self, heads: Float[Array, "heads T H"], positions: Int[Array, "T"]
    ) -> Float[Array, "heads T H"]:
        turned, rest = jnp.split(heads, [self.kind.rope_width], axis=-1)
        return jnp.concatenate([super().with_positions(turned, positions), rest], axis=-1)

    @jax.jit
    def after_attention(
        self, x: Float[Array, "T D"], attended: Float[Array, "K G T H"]
    ) -> Float[Array, "T D"]:
        """Each token decides how much to let through of what its heads found."""
        gate = jax.nn.sigmoid(self.output_gate(self.attention_norm(x)))
        x = x + self.output(side_by_side(attended).astype(x.dtype) * gate)
        return x + self.mlp(self.mlp_norm(x))
