"""Values from a config.json, for running a model and for sizing its cache. Needs no JAX."""

from typing import Any

from minitransformer.checkpoints.files import CheckpointError
from minitransformer.model.checks import check_integer, check_number

Settings = dict[str, Any]
MOST_LAYERS = 10_000
FULL, WINDOWED = "full_attention", "sliding_attention"

# What transformers takes a setting to be when it is left out.
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}
_QWEN |= {"sliding_window": 4096, "max_window_layers": 28}
DEFAULTS: dict[str, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": {
        **{"max_position_embeddings": 131_072, "vocab_size": 262_208, "tie_word_embeddings": True},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
        **{"rope_theta": 1e6, "rope_local_base_freq": 10_000.0, "query_pre_attn_scalar": 256},
        "sliding_window": 4096,
    },
    "lfm2": {
        **{"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6},
        **{"intermediate_size": 12_288, "norm_eps": 1e-5, "tie_word_embeddings": True},
        **{"conv_L_cache": 3, "conv_bias": False, "block_multiple_of": 256},
        **{"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True},
    },
    "qwen3_5_text": {
        **{"max_position_embeddings": 32_768, "num_key_value_heads": 4, "head_dim": 256},
        **{"full_attention_interval": 4, "partial_rotary_factor": 0.25},
        **{"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    },
    "gemma4_text": {
        **{"max_position_embeddings": 131_072, "vocab_size": 262_144, "tie_word_embeddings": True},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
        **{"global_head_dim": 512, "sliding_window": 512, "num_kv_shared_layers": 0},
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            WINDOWED: {"rope_theta": 10_000.0},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    "smollm3": {
        **{"max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6},
        **{"no_rope_layer_interval": 4, "tie_word_embeddings": True},
    },
}
# Where `layer_types` does not say: one layer in so many is full, and the others have the window.
_FULL_EVERY = {"gemma3_text": 6, "gemma2": 2, "gpt_oss": 2, "cohere2": 4}
_ALL_WINDOWED = ("mistral", "mixtral", "phi3", "starcoder2")


def with_defaults(settings: Settings) -> Settings:
    return DEFAULTS.get(str(settings.get("model_type")), {}) | settings


def num_layers(settings: Settings, name: str = "num_hidden_layers") -> int:
    if (count := size(settings, name)) > MOST_LAYERS:
        raise CheckpointError(f"config.json's {name} is over the limit of {MOST_LAYERS:,}")
    return count


def layer_types(settings: Settings, count: int) -> list[str]:
    """FULL, WINDOWED or whatever else the file says, for each layer."""
    model_type, listed = str(settings.get("model_type")), settings.get("layer_types")
    if listed is not None:
        if not isinstance(listed, list) or len(listed) != count:
            raise CheckpointError(f"config.json's layer_types should list {count} layers")
        return list(map(str, listed))
    if not has_a_window(settings):
        return [FULL] * count
    if model_type in _ALL_WINDOWED:
        return [WINDOWED] * count
    if "max_window_layers" in settings:  # Qwen's name for how many come before the windowed ones
        full = min(size(settings, "max_window_layers", minimum=0), count)
        return [FULL] * full + [WINDOWED] * (count - full)
    if model_type not in _FULL_EVERY:
        raise CheckpointError("config.json sets sliding_window, but does not say for which layers")
    every = size(
        {"sliding_window_pattern": _FULL_EVERY[model_type]} | settings, "sliding_window_pattern"
    )
    return [WINDOWED if (layer + 1) % every else FULL for layer in range(count)]


def has_a_window(settings: Settings) -> bool:
    """Qwen names a window even when it is switched off."""
    is_on = settings.get(
        "use_sliding_window", not str(settings.get("model_type")).startswith("qwen")
    )
    return bool(is_on) and settings.get("sliding_window") is not None


def size(settings: Settings, name: str, minimum: int = 1) -> int:
    if name not in settings:
        raise CheckpointError(f"config.json lacks {name!r}")
    check_integer(f"config.json's {name}", settings[name], minimum)
    return settings[name]


def number(settings: Settings, name: str, otherwise: float | None = None) -> float:
    value: Any = otherwise if settings.get(name) is None else settings[name]
    check_number(f"config.json's {name}", value)
    return value


def require(settings: Settings, name: str, *implemented: Any, within: str = "") -> None:
    value = settings.get(name)
    if value is not None and value not in implemented:
        raise CheckpointError(f"config.json sets {within}{name} to {value!r}: not implemented")
