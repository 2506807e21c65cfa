"""The kinds of layer that newer families mix with Llama's. Needs no JAX."""

from dataclasses import dataclass, fields

from minitransformer.model.checks import check_integer
from minitransformer.model.config import Kind, LayerKind


@dataclass(frozen=True, kw_only=True)
class StateKind(Kind):
    """A layer with no attention. It keeps a state of a fixed size, in place of KV."""

    keeps_kv = False
    kernel: int  # how many of the latest tokens its convolution mixes, the new one included

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.type is int:
                check_integer(each.name, getattr(self, each.name), minimum=1)


@dataclass(frozen=True, kw_only=True)
class ConvolutionKind(StateKind):
    """LFM2's: see lfm2.py."""

    bias: bool = False

    def state_shapes(self, width: int) -> tuple[tuple[int, ...], ...]:
        return ((self.kernel - 1, width),)


@dataclass(frozen=True, kw_only=True)
class DeltaKind(StateKind):
    """Qwen3.5's Gated DeltaNet: see qwen3_5.py."""

    key_heads: int
    value_heads: int  # a multiple of those
    key_width: int
    value_width: int

    @property
    def channels(self) -> int:
        """Of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    def state_shapes(self, width: int) -> tuple[tuple[int, ...], ...]:
        matrix = self.value_heads, self.key_width, self.value_width
        return (self.kernel - 1, self.channels), matrix

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_heads % self.key_heads:
            raise ValueError("a delta layer's value heads must be a multiple of its key heads")


@dataclass(frozen=True, kw_only=True)
class GatedKind(LayerKind):
    """Qwen3.5's attention."""

    rope_width: int  # RoPE turns only this many of a head's numbers
    rope_scale: float = 1.0  # multiplies their part of the scores


@dataclass(frozen=True, kw_only=True)
class Gemma4Kind(LayerKind):
    head_width: int
    num_kv_heads: int
    mlp_width: int
    reads: int | None = None  # the earlier layer whose KV it attends to, if it has none of its own
    values_from_keys: bool = False  # one matrix makes both

    @property
    def keeps_kv(self) -> bool:  # type: ignore[override]
        return self.reads is None

    def sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("head_width", "num_kv_heads", "mlp_width")}
