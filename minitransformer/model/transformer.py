"""The whole model: a table of token vectors, the layers, and the scores of the next token."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.products import project
from minitransformer.model.array_checks import checked_attention, checked_tokens
from minitransformer.model.attention import Attention, causal_attention
from minitransformer.model.block import Step
from minitransformer.model.checks import check_type
from minitransformer.model.config import Config
from minitransformer.model.families import INPUT_LAYERS, block_type
from minitransformer.model.layers import random_matrix

Tokens = Sequence[int] | Int[np.ndarray, "T"] | Int[Array, "T"]


class Transformer(nnx.Module):
    """A decoder-only language model."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        def table() -> nnx.Param:
            return random_matrix(config.vocab_size, config.width, config.dtype, rngs)

        check_type("config", config, Config)
        input_layer, layers = INPUT_LAYERS.get(config.family), range(config.num_layers)
        self.config = config
        self.token_embedding = table()
        self.input_layer = input_layer(config, rngs) if input_layer else None
        self.blocks = nnx.List([block_type(config, n)(config.of_layer(n), n, rngs) for n in layers])
        self.final_norm = block_type(config, 0).norm_type(config.width, config)
        self.unembedding = None if config.tied_embeddings else table()

    def __call__(
        self, tokens: Tokens, *, attention: Attention = causal_attention
    ) -> Float[Array, "T V"]:
        """The *forward pass*, with no cache. It is the reference that caches must match.

        For every position, it gives the logits (scores before a softmax) of the token that follows.
        """
        ids = checked_tokens(tokens, self.config)
        positions = jnp.arange(len(ids))
        x, kept = self.embed(ids, positions), dict[int | None, Any]()
        for layer, block in enumerate(self.blocks):
            step = Step(positions, positions, _among_themselves(attention, layer))
            x, kept[layer] = block(x, step, kept.get(block.kind.reads))  # None, but in Gemma 4
        return self.unembed(x)

    def embed(
        self, tokens: Int[ArrayLike, "T"], positions: Int[ArrayLike, "T"]
    ) -> Float[Array, "T D"]:
        """`table[tokens]`, except that a bad id reads NaN, where JAX would pick some other row."""
        x = self.token_embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        x = x.astype(self.config.activation_dtype or self.config.dtype)
        return x if self.input_layer is None else self.input_layer(x, tokens, positions)

    def unembed(self, x: Float[Array, "T D"]) -> Float[Array, "T V"]:
        table = self.token_embedding if self.unembedding is None else self.unembedding
        logits, cap = project(self.final_norm(x), table[...]), self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)


def _among_themselves(attention: Attention, layer: int) -> Callable[..., Array]:
    """With no cache, the keys are at the same positions as the queries."""

    def attend(queries: Array, keys: Array, values: Array, at: Array, window: int | None) -> Array:
        return checked_attention(attention, layer)(queries, keys, values, at, at, window=window)

    return attend


def blank_model(config: Config) -> Transformer:
    """A model whose weights have shapes, but no numbers yet."""

    def build() -> Transformer:
        key = jax.random.key(0)  # nothing is drawn, so one will do, which is far quicker to trace
        rngs: Any = SimpleNamespace(params=lambda: key)
        return Transformer(config, rngs=rngs)

    return jax.eval_shape(build)
