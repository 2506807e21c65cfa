"""The model, and its plain pass with no cache."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.products import project
from minitransformer.model.array_checks import checked_attention, checked_tokens
from minitransformer.model.attention import Attention, causal_attention
from minitransformer.model.checks import check_type
from minitransformer.model.config import Config
from minitransformer.model.layers import FeedForward, Linear, Norm, random_matrix, rotate

Tokens = Sequence[int] | Int[np.ndarray, "T"] | Int[Array, "T"]


class Block(nnx.Module):
    """One layer, as what comes before attention and what comes after it.

    Neither part lets one token affect another. Only attention does, and all that it needs of
    earlier tokens is their keys and values: that is why a KV cache is enough.
    """

    def __init__(self, config: Config, layer: int, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        query_width = config.num_heads * config.head_width
        kv_width = config.num_kv_heads * config.head_width
        self.config, self.kind = config, config.kind_of(layer)
        self.attention_norm = Norm(width, config)
        self.query = Linear(width, query_width, config.qkv_bias, dtype, rngs)
        self.key = Linear(width, kv_width, config.qkv_bias, dtype, rngs)
        self.value = Linear(width, kv_width, config.qkv_bias, dtype, rngs)
        self.query_norm = Norm(config.head_width, config) if config.qk_norm else None
        self.key_norm = Norm(config.head_width, config) if config.qk_norm else None
        self.output = Linear(query_width, width, config.output_bias, dtype, rngs)
        self.mlp_norm = Norm(width, config)
        self.mlp = FeedForward(config, rngs)
        is_gemma = config.family == "gemma"  # it also normalises what each part adds to a token
        self.output_norm = Norm(width, config) if is_gemma else nnx.identity
        self.down_norm = Norm(width, config) if is_gemma else nnx.identity

    @jax.jit
    def before_attention(
        self, x: Float[Array, "T D"], positions: Int[Array, "T"]
    ) -> tuple[Float[Array, "K G T H"], Float[Array, "K T H"], Float[Array, "K T H"]]:
        """Each token's queries, keys and values."""
        config, kind = self.config, self.kind
        x = self.attention_norm(x)
        queries, keys, values = (
            linear(x).reshape(len(x), -1, config.head_width).swapaxes(0, 1)  # [heads, T, H]
            for linear in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if config.family != "gpt2":  # in a plain layer, the scale and RoPE's speeds are 1
            queries = rotate(queries * kind.query_scale, positions, *kind.rope)
            keys = rotate(keys, positions, *kind.rope)
        # The query heads, in groups of G that share a key/value head.
        return queries.reshape(config.num_kv_heads, -1, len(x), config.head_width), keys, values

    @jax.jit
    def after_attention(
        self, x: Float[Array, "T D"], attended: Float[Array, "K G T H"]
    ) -> Float[Array, "T D"]:
        """Add what the heads found to each token, then run the feed-forward network."""
        heads_side_by_side = attended.transpose(2, 0, 1, 3).reshape(len(x), -1)  # [T, K·G·H]
        x = x + self.output_norm(self.output(heads_side_by_side.astype(x.dtype)))
        return x + self.down_norm(self.mlp(self.mlp_norm(x)))


class Transformer(nnx.Module):
    """A decoder-only language model. `model(tokens)` is the reference that caches must match."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs) -> None:
        def table(rows: int) -> nnx.Param:
            return random_matrix(rows, config.width, config.dtype, rngs)

        check_type("config", config, Config)
        self.config = config
        self.token_embedding = table(config.vocab_size)
        self.position_embedding = table(config.context_length) if config.family == "gpt2" else None
        self.blocks = nnx.List([Block(config, layer, rngs) for layer in range(config.num_layers)])
        self.final_norm = Norm(config.width, config)
        self.unembedding = None if config.tied_embeddings else table(config.vocab_size)

    def __call__(
        self, tokens: Tokens, *, attention: Attention = causal_attention
    ) -> Float[Array, "T V"]:
        """For every position, the logits (scores before a softmax) of the token that follows."""
        ids, attention = checked_tokens(tokens, self.config), checked_attention(attention)
        positions = jnp.arange(len(ids))

        def attend(layer: int, queries: Array, keys: Array, values: Array) -> Array:
            windowed = self.config.kind_of(layer).windowed(attention)  # a plain layer's is the same
            return windowed(queries, keys, values, positions, positions)

        return self.unembed(self.run_layers(ids, positions, attend))

    def run_layers(
        self,
        tokens: Int[ArrayLike, "T"],
        positions: Int[ArrayLike, "T"],
        attend: Callable[[int, Array, Array, Array], Array],
    ) -> Float[Array, "T D"]:
        """The plain pass, the cache and the pages all run this. They differ only in `attend`."""
        x = self.embed(tokens, positions)
        for layer, block in enumerate(self.blocks):
            queries, keys, values = block.before_attention(x, positions)
            x = block.after_attention(x, attend(layer, queries, keys, values))
        return x

    def embed(
        self, tokens: Int[ArrayLike, "T"], positions: Int[ArrayLike, "T"]
    ) -> Float[Array, "T D"]:
        """`table[tokens]`, except that a bad id reads NaN, where JAX would pick some other row."""
        x = self.token_embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        if self.position_embedding is not None:
            x = x + self.position_embedding[...][positions]
        return x * self.config.width**0.5 if self.config.family == "gemma" else x

    def unembed(self, x: Float[Array, "T D"]) -> Float[Array, "T V"]:
        table = self.token_embedding if self.unembedding is None else self.unembedding
        return project(self.final_norm(x), table[...])
