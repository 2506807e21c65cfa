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
_LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_GEMMA_4 = {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
PUBLISHED = {
    "SmolLM2-135M": _model("llama", 30, 9, 3, 8192, head_dim=64),
    "LFM2-350M": _model(
        "lfm2", 16, 16, 8, 128_000, hidden_size=1024, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
    "Qwen3-0.6B": _model("qwen3", 28, 16, 8, 40_960, head_dim=128),
    "Llama 3.1 8B": _model("llama", 32, 32, 8, 131_072, head_dim=128),
    "Gemma 3 27B": _model("gemma3_text", 62, 32, 16, 131_072, head_dim=128, sliding_window=1024),
    "Qwen3.5-27B": _model(
        "qwen3_5_text", 64, 24, 4, 262_144, head_dim=256, **_STATES | {"linear_num_value_heads": 48}
    ),
    "Gemma 4 31B": _model(
        "gemma4_text", 60, 32, 16, 262_144, head_dim=256, sliding_window=1024, **_GEMMA_4
    ),
    "Qwen3-Next-80B": _model("qwen3_next", 48, 16, 2, 262_144, head_dim=256, **_STATES),
    "gpt-oss-120b": _model("gpt_oss", 36, 64, 8, 131_072, head_dim=64, sliding_window=128),
    "DeepSeek-V3": _model("deepseek_v3", 61, 128, 128, 163_840, **_LATENTS),
    "GLM-5": _model("glm_moe_dsa", 78, 64, 64, 202_752, index_head_dim=128, **_LATENTS),
}
