"""What the settings of LFM2, Qwen3.5, Gemma 4 and SmolLM3 add to a Llama's. Needs no JAX.

Each function takes the settings, and the config of a Llama of the same sizes.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from minitransformer.checkpoints.files import CheckpointError
from minitransformer.checkpoints.rope import rope_kind, rope_settings
from minitransformer.checkpoints.settings import (
    FULL,
    WINDOWED,
    Settings,
    layer_types,
    number,
    require,
    size,
)
from minitransformer.model.config import Config
from minitransformer.model.kinds import ConvolutionKind, DeltaKind, GatedKind, Gemma4Kind

_PER_LAYER = ("head_dim", "num_key_value_heads")  # what Gemma 4's per_layer_config may set


def lfm2(settings: Settings, config: Config) -> Config:
    require(settings, "conv_bias", True, False)
    layers = range(config.num_layers)
    full = layers if settings.get("full_attn_idxs") is None else settings["full_attn_idxs"]
    if not isinstance(full, list | range):
        raise CheckpointError("config.json's full_attn_idxs should list layers")
    mlp_width = size(settings, "block_ff_dim") if "block_ff_dim" in settings else config.mlp_width
    if settings["block_auto_adjust_ff_dim"]:
        mlp_width = int(2 * mlp_width / 3)
        if settings["block_ffn_dim_multiplier"] is not None:
            mlp_width = int(number(settings, "block_ffn_dim_multiplier") * mlp_width)
            mlp_width += -mlp_width % size(settings, "block_multiple_of")
    kinds = {
        FULL: rope_kind(rope_settings(settings), config.head_width),
        "conv": ConvolutionKind(
            kernel=size(settings, "conv_L_cache"), bias=bool(settings["conv_bias"])
        ),
    }
    return replace(
        config,
        family="lfm2",
        mlp_width=mlp_width,
        norm_epsilon=number(settings, "norm_eps"),
        qk_norm=True,
        tied_embeddings=bool(settings.get("tie_embedding", config.tied_embeddings)),
        layer_kinds=_chosen(
            kinds, _types(settings, [FULL if n in full else "conv" for n in layers])
        ),
    )


def qwen3_5(settings: Settings, config: Config) -> Config:
    require(settings, "attn_output_gate", True)
    rope = rope_settings(settings)
    rope_width = int(config.head_width * number(rope, "partial_rotary_factor"))
    if rope_width % 2 or not 0 < rope_width <= config.head_width:
        raise CheckpointError(
            f"RoPE turns pairs, so it cannot turn {rope_width} of a head's numbers"
        )
    delta = DeltaKind(
        kernel=size(settings, "linear_conv_kernel_dim"),
        key_heads=size(settings, "linear_num_key_heads"),
        value_heads=size(settings, "linear_num_value_heads"),
        key_width=size(settings, "linear_key_head_dim"),
        value_width=size(settings, "linear_value_head_dim"),
    )
    turning = rope_kind(rope, rope_width)
    gated = GatedKind(
        **asdict(replace(turning, query_scale=1.0)),
        rope_width=rope_width,
        rope_scale=turning.query_scale,
    )
    every, linear = size(settings, "full_attention_interval"), "linear_attention"
    usual = [linear if (layer + 1) % every else FULL for layer in range(config.num_layers)]
    kinds = _chosen({FULL: gated, linear: delta}, _types(settings, usual))
    return replace(config, family="qwen3_5", qk_norm=True, layer_kinds=kinds)


def gemma4(settings: Settings, config: Config) -> Config:
    if settings.get("enable_moe_block"):
        raise CheckpointError(
            "config.json sets enable_moe_block: a mixture of experts is not implemented"
        )
    require(settings, "hidden_activation", "gelu_pytorch_tanh")
    require(settings, "use_bidirectional_attention", "vision")  # which leaves text as it is
    count, input_width = config.num_layers, size(settings, "hidden_size_per_layer_input", minimum=0)
    types = _types(settings, [WINDOWED if (layer + 1) % 6 else FULL for layer in range(count)])
    types[-1] = FULL  # as in transformers, whatever the list says
    first_reader = count - size(settings, "num_kv_shared_layers", minimum=0)
    keepers = {name: layer for layer, name in enumerate(types[: max(first_reader, 0)])}
    if keepers.keys() != set(types):
        raise CheckpointError(
            "config.json's num_kv_shared_layers leaves a layer with no KV to read"
        )

    def kind(layer: int, name: str) -> Gemma4Kind:
        require({"layer_types": name}, "layer_types", FULL, WINDOWED)
        own, is_a_reader = settings | _gemma4_sizes(settings, layer, name), layer >= first_reader
        head_width = size(own, "head_dim")
        rope = rope_kind(rope_settings(settings, is_windowed=name == WINDOWED), head_width)
        window = size(settings, "sliding_window") if name == WINDOWED else None
        return Gemma4Kind(
            # Its scores are not divided by the root of the head's width.
            **asdict(replace(rope, window=window, query_scale=rope.query_scale * head_width**0.5)),
            head_width=head_width,
            num_kv_heads=size(own, "num_key_value_heads"),
            mlp_width=config.mlp_width
            * (2 if is_a_reader and settings.get("use_double_wide_mlp") else 1),
            reads=keepers[name] if is_a_reader else None,
            values_from_keys=bool(settings.get("attention_k_eq_v")) and name == FULL,
        )

    return replace(
        config,
        family="gemma4",
        qk_norm=True,
        layer_kinds=tuple(map(kind, range(count), types)),
        logit_cap=settings.get("final_logit_softcapping"),
        layer_input_width=input_width,
    )


def _gemma4_sizes(settings: Settings, layer: int, name: str) -> Settings:
    """The published files have sizes for all the full layers, and transformers saves each one's."""
    if "per_layer_config" not in settings:
        heads = settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads")
        sizes = {"head_dim": settings["global_head_dim"], "num_key_value_heads": heads}
        return {key: value for key, value in sizes.items() if value and name == FULL}
    listed = settings["per_layer_config"] or {}
    if not isinstance(listed, dict) or not all(
        k.isdigit() and isinstance(listed[k], dict) for k in listed
    ):
        raise CheckpointError("config.json's per_layer_config should have settings by layer number")
    own: Settings = next((listed[key] for key in listed if int(key) == layer), {})
    for key in own.keys() - _PER_LAYER:
        require(own, key, within="per_layer_config's ")
    return own


def smollm3(settings: Settings, config: Config) -> Config:
    layers, every = range(config.num_layers), size(settings, "no_rope_layer_interval")
    has_rope = settings.get("no_rope_layers") or [(layer + 1) % every for layer in layers]
    if not isinstance(has_rope, list) or len(has_rope) < len(layers):
        raise CheckpointError(f"config.json's no_rope_layers should list {len(layers)} layers")
    window = settings.get("sliding_window") if settings.get("use_sliding_window") else None
    types = _types(settings, [WINDOWED if window and not has_rope[n] else FULL for n in layers])
    full = rope_kind(rope_settings(settings), config.head_width)
    kinds = _chosen(
        {FULL: full} | ({WINDOWED: replace(full, window=window)} if window else {}), types
    )
    without = (replace(kind, rope_speeds=(0.0,), query_scale=1.0) for kind in kinds)
    chosen = (pair[not rope] for *pair, rope in zip(kinds, without, has_rope, strict=False))
    return replace(config, layer_kinds=tuple(chosen))


def _types(settings: Settings, otherwise: list[str]) -> list[str]:
    is_listed = settings.get("layer_types") is not None
    return layer_types(settings, len(otherwise)) if is_listed else otherwise


def _chosen(kinds: dict[str, Any], types: list[str]) -> tuple[Any, ...]:
    for name in set(types):
        require({"layer_types": name}, "layer_types", *kinds)
    return tuple(kinds[name] for name in types)


BY_MODEL_TYPE: dict[str, Callable[[Settings, Config], Config]] = {
    "lfm2": lfm2,
    "qwen3_5_text": qwen3_5,
    "gemma4_text": gemma4,
    "smollm3": smollm3,
}
