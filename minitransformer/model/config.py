"""The numbers that define a model. Needs no JAX."""

from dataclasses import dataclass
from typing import Literal

from minitransformer.model.checks import check_config
from minitransformer.model.dtypes import vector_bytes
from minitransformer.model.layer_kinds import LayerKind


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's shape. The defaults describe the built-in `tiny`.

    family    norm       positions        feed-forward
    "llama"   RMSNorm    rotary (RoPE)    gated SiLU (SwiGLU)
    "gemma"   RMSNorm    rotary (RoPE)    gated GELU
    "gpt2"    LayerNorm  a learned table  GELU

    SmolLM2 is a "llama", which is the one to follow. GELU is a bend much like SiLU.
    """

    family: Literal["llama", "gemma", "gpt2"] = "llama"
    vocab_size: int = 258
    context_length: int = 32_768
    num_layers: int = 2
    width: int = 64
    mlp_width: int = 192
    num_heads: int = 4
    num_kv_heads: int = 2  # fewer than num_heads is grouped-query attention
    head_width: int = 16
    rope_base: float = 10_000.0
    norm_epsilon: float = 1e-5
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # Qwen3 normalises each head's queries and keys
    tied_embeddings: bool = False  # the embedding table also scores the next token
    dtype: str = "float32"  # of the weights
    kv_dtype: str | None = None  # of the cache, if it is not the weights'
    layer_kinds: tuple[LayerKind, ...] = ()  # one for each layer, if any is not the plain kind

    def __post_init__(self) -> None:
        check_config(self)

    def kind_of(self, layer: int) -> LayerKind:
        return self.layer_kinds[layer] if self.layer_kinds else LayerKind(rope_base=self.rope_base)

    @property
    def kv_bytes_per_token(self) -> int:
        """One key and one value, for each key/value head of each layer."""
        vectors = 2 * self.num_layers * self.num_kv_heads
        return vectors * vector_bytes(self.head_width, self.kv_dtype or self.dtype)
