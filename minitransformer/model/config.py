"""The numbers that define a model. Needs no JAX."""

from dataclasses import dataclass
from typing import Literal

from minitransformer.model.checks import check_integer, check_number

BYTES_PER_NUMBER = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's shape. The defaults describe the built-in `tiny`.

    family    norm       positions        feed-forward
    "llama"   RMSNorm    rotary (RoPE)    gated SiLU (SwiGLU)
    "gpt2"    LayerNorm  a learned table  GELU
    """

    family: Literal["llama", "gpt2"] = "llama"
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
    dtype: str = "float32"  # of weights and KV

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context_length", "num_layers", "width", "mlp_width"):
            check_integer(name, getattr(self, name), minimum=1)
        for name in ("num_heads", "num_kv_heads", "head_width"):
            check_integer(name, getattr(self, name), minimum=1)
        check_number("rope_base", self.rope_base)
        check_number("norm_epsilon", self.norm_epsilon)
        if self.family not in ("llama", "gpt2"):
            raise ValueError(f"family must be 'llama' or 'gpt2', not {self.family!r}")
        if self.dtype not in BYTES_PER_NUMBER:
            raise ValueError(
                f"dtype must be the string 'float32' or 'bfloat16', not {self.dtype!r}"
            )
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        if self.family == "llama" and self.head_width % 2:
            raise ValueError(f"RoPE turns pairs, so head_width must be even, not {self.head_width}")

    @property
    def kv_layout(self) -> tuple[int, int, int, str]:
        """All that a cache's shape depends on, its capacity aside."""
        return self.num_layers, self.num_kv_heads, self.head_width, self.dtype

    @property
    def kv_bytes_per_token(self) -> int:
        """One key and one value, for each key/value head of each layer."""
        numbers = 2 * self.num_layers * self.num_kv_heads * self.head_width
        return numbers * BYTES_PER_NUMBER[self.dtype]
