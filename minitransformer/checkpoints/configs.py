"""From a checkpoint's config.json to a Config.

A setting that changes the maths and is not implemented is refused by name: ignoring it would
give fluent, wrong output. A setting that is left out takes the default that transformers gives it.
"""

from pathlib import Path
from typing import Any

from minitransformer.checkpoints.files import (
    SETTINGS_FILES,
    CheckpointError,
    checkpoint_folder,
    read_json,
)
from minitransformer.model.checks import check_integer
from minitransformer.model.config import Config

Settings = dict[str, Any]

_LLAMA_FAMILY_DEFAULTS: dict[str, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32_768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128},
}
_MODEL_TYPES = ("gpt2", *_LLAMA_FAMILY_DEFAULTS)


def load_config(name: str | Path, dtype: str) -> Config:
    return parse_config(read_json(checkpoint_folder(name, SETTINGS_FILES) / "config.json"), dtype)


def parse_config(settings: Settings, dtype: str) -> Config:
    model_type = settings.get("model_type")
    if model_type not in _MODEL_TYPES:
        raise CheckpointError(
            f"model_type {model_type!r} is not supported; these are: {', '.join(_MODEL_TYPES)}"
        )
    _require(settings, "quantization_config", None)
    _require(settings, "auto_map", None)  # the checkpoint brings model code of its own
    _require(settings, "is_causal", True)
    for flag in ("tie_word_embeddings", "attention_bias", "mlp_bias"):
        _require(settings, flag, True, False)
    try:
        if model_type == "gpt2":
            return _gpt2_config(settings, dtype)
        return _llama_family_config(_LLAMA_FAMILY_DEFAULTS[model_type] | settings, dtype)
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}") from error


def _gpt2_config(settings: Settings, dtype: str) -> Config:
    _require(settings, "architectures", ["GPT2LMHeadModel"])
    _require(settings, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    _require(settings, "scale_attn_weights", True)
    _require(settings, "scale_attn_by_inverse_layer_idx", False)
    _require(settings, "add_cross_attention", False)
    width, num_heads = _size(settings, "n_embd"), _size(settings, "n_head")
    return Config(
        family="gpt2",
        vocab_size=_size(settings, "vocab_size"),
        context_length=settings.get("n_positions", 1024),
        num_layers=_size(settings, "n_layer"),
        width=width,
        mlp_width=settings.get("n_inner") or 4 * width,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_width=width // num_heads,
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        tied_embeddings=settings.get("tie_word_embeddings", True),
        dtype=dtype,
    )


def _llama_family_config(settings: Settings, dtype: str) -> Config:
    model_type = settings["model_type"]
    width, num_heads = _size(settings, "hidden_size"), _size(settings, "num_attention_heads")
    num_layers = _size(settings, "num_hidden_layers")
    _require(settings, "architectures", [f"{model_type.capitalize()}ForCausalLM"])
    _require(settings, "hidden_act", "silu", "swish")
    _require(settings, "rope_interleaved", False)
    _require(settings, "use_sliding_window", False)
    _require(settings, "layer_types", ["full_attention"] * num_layers)
    if model_type == "llama":  # Qwen names a window even when it is switched off
        _require(settings, "sliding_window", None)
    attention_bias = model_type != "qwen2" and settings.get("attention_bias", False)
    return Config(
        family="llama",
        vocab_size=_size(settings, "vocab_size"),
        context_length=_size(settings, "max_position_embeddings"),
        num_layers=num_layers,
        width=width,
        mlp_width=_size(settings, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=settings.get("num_key_value_heads") or num_heads,
        head_width=settings.get("head_dim") or width // num_heads,
        rope_base=_rope_base(settings),
        norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        qkv_bias=model_type == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=model_type == "llama" and settings.get("mlp_bias", False),
        qk_norm=model_type == "qwen3",
        tied_embeddings=settings.get("tie_word_embeddings", False),
        dtype=dtype,
    )


def _rope_base(settings: Settings) -> float:
    """transformers 4 saves RoPE's settings at the top level; 5 in `rope_parameters`, which wins."""
    _require(settings, "partial_rotary_factor", 1)
    base = settings.get("rope_theta", 10_000.0)
    for name in ("rope_parameters", "rope_scaling"):
        rope = settings.get(name) or {}
        if not isinstance(rope, dict):
            raise CheckpointError(f"config.json: {name} should be an object, not {rope!r}")
        plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
        for key in [*plain, *rope]:
            if key != "rope_theta":
                _require(rope, key, plain.get(key), within=f"{name}.")
        base = rope.get("rope_theta", base)
    return base


def _size(settings: Settings, name: str) -> int:
    check_integer(f"config.json's {name}", settings[name], minimum=1)
    return settings[name]


def _require(settings: Settings, name: str, *implemented: Any, within: str = "") -> None:
    value = settings.get(name)
    if value is not None and value not in implemented:
        raise CheckpointError(f"config.json sets {within}{name} to {value!r}: not implemented")
