"""Model types spell the same settings in different ways. These give `size` the usual spelling."""

from collections.abc import Callable
from typing import Any

from minitransformer.checkpoints import cache_layouts
from minitransformer.checkpoints.files import CheckpointError
from minitransformer.checkpoints.settings import FULL, WINDOWED, Settings, size

Spelling = Callable[[Settings], Settings]


def renamed(**usual_names: str) -> Spelling:
    """Each keyword is a name in the file, and its value is the usual name."""
    return lambda settings: (
        settings | {usual: settings[own] for own, usual in usual_names.items() if own in settings}
    )


as_usual = renamed()
gpt2 = renamed(
    n_layer="num_hidden_layers",
    n_head="num_attention_heads",
    n_embd="hidden_size",
    n_embed="hidden_size",
    n_positions="max_position_embeddings",
)
xglm = renamed(
    num_layers="num_hidden_layers", attention_heads="num_attention_heads", d_model="hidden_size"
)
exaone = renamed(num_layers="num_hidden_layers")
chatglm = renamed(num_layers="num_hidden_layers", seq_length="max_position_embeddings")
mamba_hybrid = renamed(
    mamba_d_state="state_size",
    ssm_state_size="state_size",
    mamba_d_conv="conv_kernel",
    mamba_expand="expand",
    mamba_n_groups="n_groups",
)


def jetmoe(settings: Settings) -> Settings:
    return {"head_dim": size(settings, "kv_channels")} | settings


def modernbert(settings: Settings) -> Settings:
    """`local_attention` counts the tokens on both sides, and a decoder sees only one side."""
    return settings | {"sliding_window": size(settings, "local_attention") // 2}


def kimi_linear(settings: Settings) -> Settings:
    nested = _nested(settings, "linear_attn_config")
    names = {
        "num_heads": "linear_num_heads",
        "head_dim": "linear_head_dim",
        "short_conv_kernel_size": "linear_conv_kernel_dim",
        "full_attn_layers": "full_attn_layers",
    }
    settings = renamed(model_max_length="max_position_embeddings")(settings)
    return settings | {usual: nested[own] for own, usual in names.items() if own in nested}


def minimax_m3(settings: Settings) -> Settings:
    nested = _nested(settings, "sparse_attention_config")
    return renamed(sparse_index_dim="index_head_dim")(settings | nested)


def gemma4(settings: Settings) -> Settings:
    """Its full layers have wider heads. transformers saves that as `per_layer_config`."""
    if "per_layer_config" in settings:
        return settings
    changes = {"head_dim": settings.get("global_head_dim", 512)}
    if settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads"):
        changes["num_key_value_heads"] = settings["num_global_key_value_heads"]
    return _changed_in(settings, cache_layouts.gemma4(settings), FULL, changes)


def mimo(settings: Settings) -> Settings:
    """Its windowed layers have more KV heads: twice as many, unless the file says."""
    changes = {"num_key_value_heads": 2 * size(settings, "num_key_value_heads")}
    for name in ("num_key_value_heads", "head_dim", "v_head_dim"):
        if f"swa_{name}" in settings:
            changes[name] = settings[f"swa_{name}"]
    if settings.get("sliding_window_size"):  # to transformers, that leaves out the newest token
        changes["sliding_window"] = size(settings, "sliding_window_size") + 1
    return _changed_in(settings, cache_layouts.mimo(settings), WINDOWED, changes)


def changes_by_layer(settings: Settings) -> dict[int, Settings]:
    """`per_layer_config`, which has the settings that differ in some layers, by layer number."""
    changes = _nested(settings, "per_layer_config")
    if not all(str(layer).isdecimal() for layer in changes):
        raise CheckpointError("config.json's per_layer_config should go by layer number")
    return {int(layer): _nested(changes, layer) for layer in changes}


def _changed_in(settings: Settings, types: list[str], which: str, changes: Settings) -> Settings:
    by_layer = {layer: changes for layer, each in enumerate(types) if each == which}
    return settings | {"per_layer_config": by_layer}


def _nested(settings: Settings, name: str) -> dict[str, Any]:
    if not isinstance(nested := settings.get(name) or {}, dict):
        raise CheckpointError(f"config.json's {name} should be a JSON object")
    return nested
