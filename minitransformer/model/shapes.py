"""Named shapes: `tiny`, SmolLM2-135M, Llama 3.2 1B and Llama 3 8B. Needs no JAX."""

from dataclasses import replace

from minitransformer.model.config import Config

_SMOLLM2 = Config(
    vocab_size=49_152,
    num_layers=30,
    width=576,
    mlp_width=1536,
    num_heads=9,
    num_kv_heads=3,
    head_width=64,
    tied_embeddings=True,
)
_LLAMA3 = Config(vocab_size=128_256, num_heads=32, num_kv_heads=8)
SHAPES = {
    "tiny": Config(),
    "15M": replace(_SMOLLM2, num_layers=4, vocab_size=2048),  # four of 135M's layers
    "135M": _SMOLLM2,
    "1B": replace(
        _LLAMA3, num_layers=16, width=2048, mlp_width=8192, head_width=64, tied_embeddings=True
    ),
    "8B": replace(_LLAMA3, num_layers=32, width=4096, mlp_width=14_336, head_width=128),
}
