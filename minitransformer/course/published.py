"""Some well-known models: those settings of each config.json that decide the size of its cache."""

from typing import Any

from minitransformer.checkpoints.settings import Settings


def _model(
    model_type: str, layers: int, heads: int, kv_heads: int, context: int, **others: Any
) -> Settings:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        **others,
    }


_STATES = {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
PUBLISHED = {
    "SmolLM2-135M": _model("llama", 30, 9, 3, 8192, head_dim=64),
    "Qwen3-0.6B": _model("qwen3", 28, 16, 8, 40_960, head_dim=128),
    "Llama 3.1 8B": _model("llama", 32, 32, 8, 131_072, head_dim=128),
    "Gemma 3 27B": _model("gemma3_text", 62, 32, 16, 131_072, head_dim=128, sliding_window=1024),
    "Qwen3-Next-80B": _model("qwen3_next", 48, 16, 2, 262_144, head_dim=256, **_STATES),
    "gpt-oss-120b": _model("gpt_oss", 36, 64, 8, 131_072, head_dim=64, sliding_window=128),
    "DeepSeek-V3": _model(
        "deepseek_v3", 61, 128, 128, 163_840, kv_lora_rank=512, qk_rope_head_dim=64
    ),
}
