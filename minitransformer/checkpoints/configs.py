"""From a checkpoint's config.json to a Config.

A setting that changes the maths and is not implemented is refused by name: ignoring it would
give fluent, wrong output. A setting that is left out takes the default that transformers gives it.
"""

from dataclasses import replace
from pathlib import Path

from minitransformer.checkpoints import families
from minitransformer.checkpoints.files import (
    SETTINGS_FILES,
    CheckpointError,
    checkpoint_folder,
    read_json,
)
from minitransformer.checkpoints.rope import rope_kind, rope_settings, stretched_context
from minitransformer.checkpoints.settings import (
    DEFAULTS,
    FULL,
    WINDOWED,
    Settings,
    has_a_window,
    layer_types,
    num_layers,
    number,
    require,
    size,
    with_defaults,
)
from minitransformer.model.config import Config, LayerKind

_MULTIMODAL = ("gemma3", "gemma4", "qwen3_5")  # of these we load the text model
_MODEL_TYPES = ("gpt2", *DEFAULTS, *_MULTIMODAL)


def load_config(name: str | Path, dtype: str) -> Config:
    return parse_config(read_json(checkpoint_folder(name, SETTINGS_FILES) / "config.json"), dtype)


def parse_config(settings: Settings, dtype: str) -> Config:
    model_type = settings.get("model_type")
    if model_type not in _MODEL_TYPES:
        what = "is a mixture of experts, which is" if "moe" in str(model_type) else "is"
        raise CheckpointError(
            f"model_type {model_type!r} {what} not supported; these are: {', '.join(_MODEL_TYPES)}"
        )
    require(settings, "quantization_config", None)
    require(settings, "auto_map", None)  # the checkpoint brings model code of its own
    require(settings, "is_causal", True)
    for flag in ("tie_word_embeddings", "attention_bias", "mlp_bias"):
        require(settings, flag, True, False)
    if model_type in _MULTIMODAL:
        return parse_config(_text_settings(settings), dtype)
    if model_type == "gpt2":
        return _gpt2_config(settings, dtype)
    return _llama_family_config(with_defaults(settings), dtype)


def _text_settings(settings: Settings) -> Settings:
    if not isinstance(text := settings.get("text_config"), dict):
        raise CheckpointError("config.json lacks text_config")
    require(
        text, "model_type", model_type := f"{settings['model_type']}_text", within="text_config."
    )
    # As in transformers, it is the whole model that says whether its embeddings are tied.
    tied = {name: settings[name] for name in settings.keys() & {"tie_word_embeddings"}}
    return text | tied | {"model_type": model_type, "architectures": None}


def _gpt2_config(settings: Settings, dtype: str) -> Config:
    require(settings, "architectures", ["GPT2LMHeadModel"])
    require(settings, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    require(settings, "scale_attn_weights", True)
    require(settings, "scale_attn_by_inverse_layer_idx", False)
    require(settings, "add_cross_attention", False)
    width, num_heads = size(settings, "n_embd"), size(settings, "n_head")
    return Config(
        family="gpt2",
        vocab_size=size(settings, "vocab_size"),
        context_length=settings.get("n_positions", 1024),
        num_layers=num_layers(settings, "n_layer"),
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
    width, num_heads = size(settings, "hidden_size"), size(settings, "num_attention_heads")
    name = "SmolLM3" if model_type == "smollm3" else model_type.removesuffix("_text").capitalize()
    require(settings, "architectures", [f"{name}ForCausalLM"])
    if is_gemma := model_type == "gemma3_text":
        require(settings, "hidden_activation", "gelu_pytorch_tanh")
        require(settings, "use_bidirectional_attention", False)
        require(settings, "attn_logit_softcapping")
        require(settings, "final_logit_softcapping")
    else:
        require(settings, "hidden_act", "silu", "swish")
    require(settings, "rope_interleaved", False)
    attention_bias = model_type not in ("qwen2", "mistral", "lfm2") and settings.get(
        "attention_bias", False
    )
    rope = rope_settings(settings, is_windowed=False)
    config = Config(
        family="gemma" if is_gemma else "llama",
        vocab_size=size(settings, "vocab_size"),
        context_length=max(size(settings, "max_position_embeddings"), stretched_context(rope)),
        num_layers=num_layers(settings),
        width=width,
        mlp_width=size(settings, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=settings.get("num_key_value_heads") or num_heads,
        head_width=settings.get("head_dim") or width // num_heads,
        rope_base=rope["rope_theta"],
        norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        qkv_bias=model_type == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=model_type in ("llama", "smollm3") and settings.get("mlp_bias", False),
        qk_norm=model_type in ("qwen3", "gemma3_text"),
        tied_embeddings=settings.get("tie_word_embeddings", False),
        dtype=dtype,
    )
    if config.head_width > config.width * 64:
        raise CheckpointError(f"config.json's head_dim, {config.head_width:,}, is absurd")
    if model_type in families.BY_MODEL_TYPE:
        return families.BY_MODEL_TYPE[model_type](settings, config)
    kinds = _layer_kinds(settings, config)
    return config if set(kinds) == {config.kind_of(0)} else replace(config, layer_kinds=kinds)


def _layer_kinds(settings: Settings, config: Config) -> tuple[LayerKind, ...]:
    if settings["model_type"] == "llama":
        require(settings, "sliding_window")
    if settings["model_type"] == "mistral":  # transformers would ignore them
        require(
            settings,
            "layer_types",
            layer_types(settings | {"layer_types": None}, config.num_layers),
        )
    types, kinds = layer_types(settings, config.num_layers), {}
    allowed = [FULL, WINDOWED] if has_a_window(settings) else [FULL]
    for name in set(types):
        require({"layer_types": name}, "layer_types", *allowed)
        kind = rope_kind(rope_settings(settings, name == WINDOWED), config.head_width)
        scalar = number(settings, "query_pre_attn_scalar") if config.family == "gemma" else None
        scale = kind.query_scale * (config.head_width / (scalar or config.head_width)) ** 0.5
        window = size(settings, "sliding_window") if name == WINDOWED else None
        kinds[name] = replace(kind, window=window, query_scale=scale)
    return tuple(kinds[name] for name in types)
