"""`size` against the cache that transformers fills. The meta device has shapes, and no numbers."""

import copy
import json
from collections import Counter
from contextlib import suppress
from importlib import import_module

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from minitransformer.checkpoints.cache_size import cache_size_from
from minitransformer.checkpoints.cache_types import CHECKED
from minitransformer.checkpoints.files import CheckpointError

TOKENS, LAYERS = 3, 7  # fewer tokens than any window; enough layers for every pattern to repeat
FULL, WINDOWED, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
WINDOWS = [WINDOWED, FULL, WINDOWED, WINDOWED, FULL, WINDOWED, FULL]
STATES = [RECURRENT, FULL, RECURRENT, RECURRENT, FULL, RECURRENT, FULL]
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
TINY = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 8, "num_attention_heads": 8}
ROPE = {"rope_type": "default", "rope_theta": 1e4}

# What some types need before they can be built.
NEEDED = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass_text": {"rope_parameters": {FULL: ROPE}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * LAYERS},
    "deepseek_v2": EXPERTS | {"moe_intermediate_size": 64},
    "dots1": EXPERTS,
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"hidden_size": 2048},
    "granite4_vision_text": TINY,
    "granitemoehybrid": {"layer_types": STATES},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 96, "rope_parameters": ROPE | {"mrope_section": [16] * 3}},
    "jetmoe": TINY,
    "lfm2_moe": {"layer_types": ["conv", FULL, "conv", "conv", FULL, "conv", FULL]},
    "longcat_flash": {"num_layers": 3, "num_hidden_layers": 6},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "step3p5": {"sliding_window": 512},
}
NEED_REAL_NUMBERS = {"granite4_vision_text", "jetmoe"}  # so these run on the CPU
# These keep their language model's settings under text_config.
WRAPPERS = {
    *("emu3", "fuyu", "gemma3", "gemma3n", "gemma4", "gemma4_unified", "got_ocr2", "llama4"),
    *("moss_transcribe_diarize", "qwen3_5", "qwen3_5_moe"),
}
TEXT_MODELS = {
    "qwen2_5_omni_text": "Qwen2_5OmniThinkerTextModel",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
}
# These cannot be built with a head_dim other than their usual one.
FIXED_WIDTH = {
    *("bitnet", "ergo", "falcon", "glm4v_moe_text", "glm4v_text", "glm_ocr_text", "helium"),
    *("gpt_neox_japanese", "olmoe", "persimmon", "qwen2_5_vl_text", "qwen2_vl_text", "stablelm"),
    *("cohere_compass_text", "cosmos3_edge_text", "ernie4_5_vl_moe_text", "modernbert-decoder"),
    *("chameleon", "paddleocr_vl_text", "qwen2_5_omni_text"),
}
# Each type gets those of these that it has. No two sizes are alike, so a mix-up shows.
UNUSUAL = {
    "sliding_window": 11,
    "use_sliding_window": True,
    "max_window_layers": 3,
    "attention_chunk_size": 13,
    "local_attention": 22,
    "kv_lora_rank": 40,
    "index_head_dim": 96,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "linear_conv_kernel_dim": 5,
    "linear_num_heads": 9,
    "linear_head_dim": 18,
    "conv_L_cache": 6,
    "conv_kernel": 7,
    "mamba_d_conv": 8,
    "state_size": 12,
    "ssm_state_size": 20,
    "mamba_d_state": 22,
    "mamba_n_groups": 2,
    "n_groups": 4,
}


def default_file(model_type):
    """The sizes of transformers' default model, cut down to a few layers."""
    usual = transformers.CONFIG_MAPPING[model_type]
    layers = usual.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    file = {"model_type": model_type, layers: LAYERS}
    for name in ("hidden_size", "num_attention_heads"):
        name = usual.attribute_map.get(name, name)
        if isinstance(value := getattr(usual, name, None), int):
            file[name] = value
    return file | NEEDED.get(model_type, {})


def config_of(file):
    return transformers.AutoConfig.for_model(**copy.deepcopy(file))


def saved(config):
    return json.loads(config.to_json_string())


def built(config):
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # The text part of a model that also sees. The Auto classes do not list all of these.
    module = import_module(type(config).__module__.replace("configuration_", "modeling_"))
    name = TEXT_MODELS.get(config.model_type, type(config).__name__.replace("Config", "Model"))
    return getattr(module, name)(config).to(torch.bfloat16)


def filled_cache(config):
    device = "cpu" if config.model_type in NEED_REAL_NUMBERS else "meta"
    with torch.device(device), torch.no_grad():
        tokens = torch.zeros(1, TOKENS, dtype=torch.long)
        cache = transformers.DynamicCache(config=config)
        built(config).eval()(input_ids=tokens, cache=cache, use_cache=True)
    return cache


def weighed(layer):
    """Bytes a token in bfloat16, the window, and bytes of state in float32."""

    def tensors(name):
        found = getattr(layer, name, None)
        found = found.values() if isinstance(found, dict) else [found]
        return [each for each in found if each is not None]

    by_token = tensors("keys") + tensors("values") + tensors("compressed_states")
    # transformers keeps all of a convolution's inputs, though it never reads the oldest again.
    states = tensors("recurrent_states") + [each[..., 1:] for each in tensors("conv_states")]
    token_bytes = 2 * sum(each.numel() for each in by_token) // TOKENS
    window = getattr(layer, "sliding_window", None)
    return token_bytes, window, 4 * sum(each.numel() for each in states)


def real_layers(config):
    layers = map(weighed, filled_cache(config).layers)
    return Counter(layer for layer in layers if any(layer))


def our_layers(file):
    layers = cache_size_from(file, "bfloat16").layers.elements()
    figures = ((each.token_bytes, each.window, each.state_bytes) for each in layers)
    return Counter(layer for layer in figures if any(layer))


def assert_agrees(file):
    """The file that transformers saves must be weighed. A shorter one may be refused instead."""
    config = config_of(file)
    whole_file, real = saved(config), real_layers(config)
    assert our_layers(whole_file) == real
    left_to_default = {"layer_types", "num_key_value_heads", "head_dim"} - file.keys()
    shorter_files = [without(whole_file, name) for name in sorted(left_to_default)]
    for shorter in [file, *shorter_files]:
        with suppress(CheckpointError):
            assert our_layers(shorter) == real


def without(file, name):
    return {other: value for other, value in file.items() if other != name}


@pytest.mark.parametrize("model_type", CHECKED)
def test_usual_settings(model_type):
    assert_agrees(default_file(model_type))


@pytest.mark.parametrize("model_type", CHECKED)
def test_unusual_settings(model_type):
    file = default_file(model_type)
    usual = saved(config_of(file))
    file |= {name: value for name, value in UNUSUAL.items() if name in usual}
    if "kv_lora_rank" not in usual and model_type != "mamba2":
        file["num_key_value_heads"] = 2  # even for the types that take no notice of it
        file |= {} if model_type in FIXED_WIDTH else {"head_dim": 96}
    assert_agrees(file)


@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - CHECKED))
def test_any_other_type_is_refused_or_holds_a_known_one(model_type):
    if model_type not in WRAPPERS:
        with pytest.raises(CheckpointError, match=f"model type '{model_type}' is not known"):
            cache_size_from({"model_type": model_type}, "bfloat16")
        return
    config = config_of({"model_type": model_type})
    assert our_layers(saved(config)) == real_layers(config.get_text_config())


SPARSE = {"sparse_attention_freq": [0, 0, 1, 1, 0, 1, 1], "sparse_index_dim": 64}
GLOBAL_HEADS = {"global_head_dim": 320, "num_global_key_value_heads": 1}
KIMI = {"full_attn_layers": [3, 7], "kda_layers": [1, 2, 4, 5, 6]}
KIMI |= {"num_heads": 3, "head_dim": 32, "short_conv_kernel_size": 5}
NEMOTRON = {"conv_kernel": 4, "n_groups": 2, "ssm_state_size": 16}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 10}
LATENT = {"kv_lora_rank": 48, "qk_rope_head_dim": 16}
INDEXES = LATENT | {"index_head_dim": 32, "indexer_types": ["full", "shared"] * 3 + ["full"]}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("falcon", {"multi_query": False}),
        ("falcon", {"new_decoder_architecture": True, "num_attention_heads": 8, "num_kv_heads": 2}),
        ("gpt_bigcode", {"multi_query": False}),
        ("gemma3_text", {"sliding_window": 9, "sliding_window_pattern": 3}),
        ("gemma4_text", GLOBAL_HEADS | {"sliding_window": 9, "attention_k_eq_v": False}),
        ("gemma4_text", GLOBAL_HEADS | {"sliding_window": 9, "attention_k_eq_v": True}),
        ("gemma4_text", {"sliding_window": 9, "layer_types": WINDOWS, "num_kv_shared_layers": 3}),
        ("glm_moe_dsa", INDEXES),
        ("kimi_linear", LATENT | {"linear_attn_config": KIMI}),
        ("laguna", {"sliding_window": 9, "layer_types": WINDOWS}),
        ("lfm2", {"full_attn_idxs": [2, 5], "conv_L_cache": 3}),
        ("llama4_text", {"no_rope_layers": [1, 0, 0, 1, 1, 0, 1]}),
        ("mellum", {"sliding_window": 9, "layer_types": WINDOWS}),
        ("mimo_v2_flash", {"v_head_dim": 64, "sliding_window_size": 9, "layer_types": WINDOWS}),
        ("minimax_m3_vl_text", {"sparse_attention_config": SPARSE}),
        ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M*EM*"}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 2}),
    ],
)
def test_settings_as_makers_write_them(model_type, settings):
    file = default_file(model_type) | settings
    config = config_of(file)
    assert our_layers(file) == our_layers(saved(config)) == real_layers(config)
