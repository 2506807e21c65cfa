"""Where LFM2 differs from Llama: most layers have a short convolution in place of attention.

This is the simplest layer with a state, which is only the last two or so of its inputs.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from minitransformer.model.config import Config
from minitransformer.model.kinds import ConvolutionKind
from minitransformer.model.layers import Linear
from minitransformer.model.states import Convolution, State, StateBlock


class ConvolutionBlock(StateBlock):
    kind: ConvolutionKind

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, layer, rngs)
        width, bias, dtype = config.width, self.kind.bias, config.dtype
        self.into_state = Linear(width, 3 * width, bias, dtype, rngs)
        self.convolution = Convolution(width, self.kind.kernel, bias, dtype, rngs)
        self.out_of_state = Linear(width, width, bias, dtype, rngs)

    def before_state(self, x: Float[Array, "T D"]) -> tuple[list[Array], Array]:
        gate_in, gate_out, value = jnp.split(self.into_state(x), 3, axis=-1)
        return [gate_in * value], gate_out

    def mix(self, inputs: list[Array], state: State, count: Any) -> tuple[Array, State]:
        mixed, recent = self.convolution(inputs[0], state.recent, count)
        return mixed, State(recent)

    def after_state(self, mixed: Array, gate: Array) -> Float[Array, "T D"]:
        return self.out_of_state(gate * mixed)
