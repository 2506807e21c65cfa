"""The numbers that define a model. Needs no JAX."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from minitransformer.model.checks import check_choice, check_integer, check_number, check_type

Family = Literal["llama", "gemma", "gemma4", "gpt2", "lfm2", "qwen3_5"]
BYTES_PER_NUMBER = {"float32": 4, "bfloat16": 2}
KV_DTYPES = (*BYTES_PER_NUMBER, "int8")
SCALE_BYTES = 4  # an int8 vector is whole numbers, and one float32 to multiply them by


class Kind:
    """What a layer keeps. These are Llama's answers, and kinds.py has the kinds that differ."""

    keeps_kv = True
    window: int | None = None
    reads: int | None = None  # the layer whose KV it attends to, if that is not its own

    def state_shapes(self, width: int) -> tuple[tuple[int, ...], ...]:
        return ()

    def sizes(self) -> dict[str, int]:
        """Those of the config's that are different in this layer."""
        return {}


@dataclass(frozen=True, kw_only=True)
class LayerKind(Kind):
    """The settings of attention that can differ from one layer to the next."""

    rope_base: float
    # A model is stretched to a longer context by turning some of RoPE's pairs more slowly.
    rope_speeds: tuple[float, ...] = (1.0,)  # one for all the pairs, or one for each. 0 is no RoPE
    window: int | None = None  # how many of the latest tokens a token sees, itself included
    query_scale: float = 1.0  # multiplies the scores

    def __post_init__(self) -> None:
        for number in (self.rope_base, self.query_scale):
            check_number("each of RoPE's settings", number)
        for speed in self.rope_speeds:
            check_number("each of RoPE's settings", speed, allow_zero=True)
        if self.window is not None:
            check_integer("a window", self.window, minimum=1)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's shape. The defaults describe the built-in `tiny`, a small Llama like SmolLM2."""

    family: Family = "llama"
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
    activation_dtype: str | None = None  # of the tokens' vectors, if it is not the weights'
    kv_dtype: str | None = None  # of the cache, if it is not the weights'
    layer_kinds: tuple[Kind, ...] = ()  # one for each layer, if any is not the plain kind
    logit_cap: float | None = None  # Gemma 4 bends its logits to stay within this
    layer_input_width: int = 0  # and gives each layer an input of its own

    def kind_of(self, layer: int) -> Any:
        return self.layer_kinds[layer] if self.layer_kinds else LayerKind(rope_base=self.rope_base)

    def of_layer(self, layer: int) -> "Config":
        sizes = self.kind_of(layer).sizes()
        return replace(self, **sizes) if sizes else self

    @property
    def kv_bytes_per_token(self) -> int:
        """One key and one value, for each key/value head of each layer that keeps them."""
        layers = (self.of_layer(n) for n in range(self.num_layers) if self.kind_of(n).keeps_kv)
        dtype = self.kv_dtype or self.dtype
        return sum(2 * each.num_kv_heads * vector_bytes(each.head_width, dtype) for each in layers)

    @property
    def state_bytes(self) -> int:
        """What a sequence has whatever its length, if some layers keep a state in place of KV."""
        shapes = (shape for kind in self.layer_kinds for shape in kind.state_shapes(self.width))
        return BYTES_PER_NUMBER["float32"] * sum(map(math.prod, shapes))

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context_length", "num_layers", "width", "mlp_width"):
            check_integer(name, getattr(self, name), minimum=1)
        for name in ("num_heads", "num_kv_heads", "head_width"):
            check_integer(name, getattr(self, name), minimum=1)
        check_number("rope_base", self.rope_base)
        check_number("norm_epsilon", self.norm_epsilon)
        check_choice("family", self.family, get_args(Family))
        check_choice("dtype", self.dtype, BYTES_PER_NUMBER)
        if self.activation_dtype is not None:
            check_choice("activation_dtype", self.activation_dtype, BYTES_PER_NUMBER)
        if self.kv_dtype is not None:
            check_choice("the KV's dtype", self.kv_dtype, KV_DTYPES)
        check_type("layer_kinds", self.layer_kinds, tuple)
        if len(self.layer_kinds) not in (0, self.num_layers):
            raise ValueError(f"layer_kinds must be empty, or have all {self.num_layers} layers")
        if self.layer_kinds and not any(kind.keeps_kv for kind in self.layer_kinds):
            raise ValueError("at least one layer must have attention, and keep its KV")
        if self.logit_cap is not None:
            check_number("logit_cap", self.logit_cap)
        check_integer("layer_input_width", self.layer_input_width, minimum=0)
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of "
                f"num_kv_heads ({self.num_kv_heads})"
            )
        if self.family != "gpt2" and self.head_width % 2:
            raise ValueError(f"RoPE turns pairs, so head_width must be even, not {self.head_width}")


def vector_bytes(numbers: int, kv_dtype: Any) -> int:
    """The size of one head's key, or of its value, in a cache."""
    check_choice("the KV's dtype", kv_dtype, KV_DTYPES)
    return numbers + SCALE_BYTES if kv_dtype == "int8" else numbers * BYTES_PER_NUMBER[kv_dtype]
