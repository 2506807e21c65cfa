"""What the layers that keep a state have in common.

Attention keeps every token's KV, so its cache can be cut back to any token. These layers fold each
token into a *state* of a fixed size, which cannot be undone. To resume at some token, the state
must have been saved just there. A state is never changed in place, so to save one is to keep it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Sharding
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.products import add  # a + b
from minitransformer.model.block import Block, Step
from minitransformer.model.config import Config, Kind
from minitransformer.model.layers import random_matrix


class State(NamedTuple):
    """One layer's, for one sequence. It is added to at every token, so it stays in float32."""

    recent: Float[Array, "kernel-1 C"]  # the latest inputs of its convolution
    matrix: Float[Array, "heads key_width value_width"] | None = None  # the delta rule's


States = tuple[State | None, ...]  # one for each layer. Empty if no layer of the model has one


def state_shapes(config: Config, placement: Sharding | None = None) -> Any:
    def array(shape: tuple[int, ...]) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=placement)

    def of(kind: Kind) -> State | None:
        shapes = kind.state_shapes(config.width)
        return State(*map(array, shapes)) if shapes else None

    return tuple(map(of, config.layer_kinds)) if config.state_bytes else ()


def zeros_like(shapes: Any) -> States:
    """The states before the first token."""
    return jax.tree.map(lambda each: jnp.zeros(each.shape, device=each.sharding), shapes)


class StateBlock(Block):
    """One layer: what comes before the state, the part that reads and updates it, and the rest."""

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        self.config, self.kind = config, config.kind_of(layer)
        self.attention_norm = self.norm_type(config.width, config)
        self.mlp_norm = self.norm_type(config.width, config)
        self.mlp = self.mlp_type(config, rngs)

    def __call__(
        self, x: Float[Array, "T D"], step: Step, states: Sequence[State] | None = None
    ) -> tuple[Float[Array, "T D"], list[State]]:
        """Each sequence in the step has a state: one in a prefill, and several in a batch."""
        if states is None:
            states = [State(*map(jnp.zeros, self.kind.state_shapes(self.config.width)))]
        return self._run(x, list(states), step.num_real)

    @jax.jit
    def _run(
        self, x: Float[Array, "T D"], states: list[State], count: Int[ArrayLike, ""] | None
    ) -> tuple[Float[Array, "T D"], list[State]]:
        inputs, gate = self.before_state(self.attention_norm(x))
        each = len(x) // len(states)  # tokens
        count = each if count is None else jnp.clip(count, 0, each)
        results = [
            self.mix([part[n * each : (n + 1) * each] for part in inputs], state, count)
            for n, state in enumerate(states)
        ]
        mixed = jnp.concatenate([own for own, _ in results]).astype(x.dtype)
        x = x + self.after_state(mixed, gate)
        return x + self.mlp(self.mlp_norm(x)), [state for _, state in results]

    def before_state(self, x: Float[Array, "T D"]) -> tuple[list[Array], Array]:
        """What each token gives to `mix`, and a gate for what comes out of it."""
        raise NotImplementedError

    def mix(self, inputs: list[Array], state: State, count: Any) -> tuple[Array, State]:
        """For one sequence. The first `count` tokens go into the state. The rest are padding."""
        raise NotImplementedError

    def after_state(self, mixed: Array, gate: Array) -> Float[Array, "T D"]:
        raise NotImplementedError


class Convolution(nnx.Module):
    """Each of C channels becomes a weighted sum of its own latest few inputs."""

    def __init__(self, channels: int, kernel: int, bias: bool, dtype: str, rngs: nnx.Rngs) -> None:
        self.weight = random_matrix(channels, kernel, dtype, rngs)
        self.bias = nnx.Param(jnp.zeros(channels, dtype)) if bias else None

    def __call__(
        self, x: Float[Array, "T C"], recent: Float[Array, "kernel-1 C"], count: Any
    ) -> tuple[Float[Array, "T C"], Float[Array, "kernel-1 C"]]:
        """The sums, and the inputs that are the latest after `count` more."""
        inputs = jnp.concatenate([recent, x.astype(jnp.float32)])
        total = jnp.zeros(x.shape) + (0 if self.bias is None else self.bias[...])
        for start, weight in enumerate(self.weight[...].T):
            total = add(total, inputs[start : start + len(x)] * weight)
        return total, jax.lax.dynamic_slice_in_dim(inputs, count, len(recent))
