"""Which classes each family of model is built from.

Llama is the one to read. The other families' files have only what they do differently.
"""

from collections.abc import Callable

from minitransformer.model import gemma, gemma4, gpt2, lfm2, qwen3_5
from minitransformer.model.block import Block
from minitransformer.model.config import Config
from minitransformer.model.kinds import ConvolutionKind, DeltaKind, GatedKind, Gemma4Kind

_BY_FAMILY: dict[str, type[Block]] = {
    "llama": Block,
    "gemma": gemma.GemmaBlock,
    "gemma4": gemma4.Gemma4Block,
    "gpt2": gpt2.Gpt2Block,
}
_BY_KIND: dict[type, type[Block]] = {
    ConvolutionKind: lfm2.ConvolutionBlock,
    DeltaKind: qwen3_5.DeltaBlock,
    GatedKind: qwen3_5.GatedBlock,
}
INPUT_LAYERS: dict[str, Callable] = {
    "gemma": gemma.ScaledInput,
    "gemma4": gemma4.LayerInputs,
    "gpt2": gpt2.LearnedPositions,
}


def block_type(config: Config, layer: int) -> type[Block]:
    kind = type(config.kind_of(layer))
    if (kind is Gemma4Kind) != (config.family == "gemma4"):
        raise ValueError("a Gemma4Kind goes with the family gemma4, in every layer")
    return _BY_KIND.get(kind) or _BY_FAMILY.get(config.family, Block)
