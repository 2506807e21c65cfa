"""The model types that `size` knows, and how to read the config.json of each.

To add one, give it a line here and run tests/peers/test_cache_size.py, which checks it against the
cache that transformers fills.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from minitransformer.checkpoints import cache_contents as contents
from minitransformer.checkpoints import cache_layouts as layouts
from minitransformer.checkpoints import cache_spellings as spellings
from minitransformer.checkpoints.cache_layouts import HYBRID, INDEXED, RECURRENT
from minitransformer.checkpoints.settings import Settings


@dataclass(frozen=True)
class ModelType:
    """How to read one type's config.json. With no arguments, it is read as Llama's."""

    layout: layouts.Layout = layouts.all_full
    attention: Callable[[Settings], contents.Vectors] = contents.grouped
    state: Callable[[Settings], int] | None = None
    spelling: spellings.Spelling = spellings.as_usual
    # What transformers takes these settings to be when a file leaves them out.
    kv_heads: int | None = None
    head_dim: int | None = None
    others: Settings = field(default_factory=dict)

    @property
    def defaults(self) -> Settings:
        heads = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_dim}
        return {name: value for name, value in heads.items() if value} | self.others


_MAMBA = {"expand": 2, "conv_kernel": 4}
_DELTA_NET = {"linear_num_key_heads": 16, "linear_conv_kernel_dim": 4}
_QWEN_HYBRID = layouts.one_full_in(4, "full_attention_interval", others=RECURRENT)

_FULL = {
    "apertus": ModelType(),
    "apertus1p5_text": ModelType(),
    "arcee": ModelType(),
    "aria_text": ModelType(),
    "biogpt": ModelType(attention=contents.ungrouped),
    "bitnet": ModelType(kv_heads=5),
    "bloom": ModelType(attention=contents.ungrouped, spelling=spellings.gpt2),
    "chameleon": ModelType(kv_heads=32),
    "codegen": ModelType(attention=contents.ungrouped, spelling=spellings.gpt2),
    "cohere": ModelType(),
    "cosmos3_edge_text": ModelType(kv_heads=8, head_dim=128),
    "ctrl": ModelType(attention=contents.ungrouped, spelling=spellings.gpt2),
    "deepseek_ocr2_text": ModelType(attention=contents.grouped_evenly),
    "diffllama": ModelType(),
    "emu3_text_model": ModelType(kv_heads=8),
    "ernie4_5": ModelType(kv_heads=2, head_dim=128),
    "ernie4_5_moe": ModelType(kv_heads=4),
    "ernie4_5_vl_moe_text": ModelType(kv_heads=4),
    "exaone": ModelType(spelling=spellings.exaone, kv_heads=8),
    "falcon": ModelType(attention=contents.falcon, spelling=spellings.gpt2),
    "flex_olmo": ModelType(),
    "gemma": ModelType(kv_heads=16, head_dim=256),
    "git": ModelType(attention=contents.ungrouped),
    "glm": ModelType(kv_heads=2, head_dim=128),
    "glm4": ModelType(kv_heads=2, head_dim=128),
    "glm4_moe": ModelType(kv_heads=8),
    "glm4v_moe_text": ModelType(kv_heads=8),
    "glm4v_text": ModelType(kv_heads=2),
    "glm_ocr_text": ModelType(kv_heads=8),
    "gpt-sw3": ModelType(attention=contents.ungrouped, spelling=spellings.gpt2),
    "gpt2": ModelType(attention=contents.ungrouped, spelling=spellings.gpt2),
    "gpt_bigcode": ModelType(attention=contents.multi_query, spelling=spellings.gpt2),
    "gpt_neox": ModelType(attention=contents.ungrouped),
    "gpt_neox_japanese": ModelType(attention=contents.ungrouped),
    "gptj": ModelType(attention=contents.ungrouped, spelling=spellings.gpt2),
    "granite": ModelType(),
    "granite4_vision_text": ModelType(),
    "granite_docling_text": ModelType(kv_heads=4),
    "granitemoe": ModelType(),
    "granitemoeshared": ModelType(),
    "helium": ModelType(kv_heads=20, head_dim=128),
    "hrm_text": ModelType(layouts.hrm, attention=contents.ungrouped_any_width, head_dim=128),
    "hunyuan_v1_dense": ModelType(),
    "hunyuan_v1_moe": ModelType(),
    "hunyuan_vl_text": ModelType(),
    "hy_v3": ModelType(kv_heads=8, head_dim=128),
    "hyperclovax": ModelType(),
    "internlm3": ModelType(kv_heads=2, head_dim=128),
    "iquestcoder": ModelType(kv_heads=8, head_dim=128),
    "jais2": ModelType(),
    "jetmoe": ModelType(spelling=spellings.jetmoe, kv_heads=16, others={"kv_channels": 128}),
    "laguna": ModelType(kv_heads=8, head_dim=128),
    "llama": ModelType(),
    "mellum": ModelType(kv_heads=4, head_dim=128),
    "minicpm5_moe": ModelType(kv_heads=2, head_dim=128),
    "minimax_m2": ModelType(kv_heads=8, head_dim=128),
    "minimax_m3_vl_text": ModelType(
        layouts.minimax_m3, spelling=spellings.minimax_m3, kv_heads=4, head_dim=128
    ),
    "molmo2_text": ModelType(kv_heads=8, head_dim=128),
    "molmo3_text": ModelType(kv_heads=8, head_dim=128),
    "nanochat": ModelType(),
    "nemotron": ModelType(),
    "olmo": ModelType(),
    "olmo2": ModelType(),
    "olmoe": ModelType(),
    "opt": ModelType(attention=contents.ungrouped),
    "paddleocr_vl_text": ModelType(kv_heads=2, head_dim=128),
    "param2moe": ModelType(kv_heads=8, head_dim=64),
    "persimmon": ModelType(attention=contents.ungrouped),
    "phi": ModelType(),
    "qwen3_vl_text": ModelType(kv_heads=32, head_dim=128),
    "sarvam_moe": ModelType(kv_heads=4, head_dim=64),
    "seed_oss": ModelType(kv_heads=8, head_dim=128),
    "solar_open": ModelType(kv_heads=8, head_dim=128),
    "stablelm": ModelType(kv_heads=32),
    "xglm": ModelType(attention=contents.ungrouped, spelling=spellings.xglm),
}

_WINDOWED = {
    "afmoe": ModelType(layouts.one_full_in(4, "global_attn_every_n_layers"), head_dim=128),
    "beam": ModelType(layouts.always_listed, kv_heads=8, head_dim=128),
    "cohere2": ModelType(layouts.one_full_in(4, "sliding_window_pattern")),
    "cohere2_moe": ModelType(layouts.always_listed, head_dim=128),
    "cohere_compass_text": ModelType(layouts.always_listed),
    "cwm": ModelType(layouts.always_listed, kv_heads=8, head_dim=128),
    "doge": ModelType(layouts.mistral),
    "dots1": ModelType(
        layouts.dots1, kv_heads=32, others={"sliding_window": 4096, "max_window_layers": 62}
    ),
    "ergo": ModelType(layouts.always_listed, kv_heads=8),
    "exaone4": ModelType(layouts.one_full_in(4, "sliding_window_pattern"), kv_heads=32),
    "exaone_moe": ModelType(layouts.one_full_in(4, "sliding_window_pattern"), kv_heads=32),
    "flint": ModelType(layouts.always_listed, kv_heads=4, head_dim=128),
    "gemma2": ModelType(layouts.one_full_in(2), kv_heads=4, head_dim=256),
    "gemma3_text": ModelType(layouts.gemma3, kv_heads=4, head_dim=256),
    "gemma3n_text": ModelType(
        layouts.gemma3n, kv_heads=2, head_dim=256, others={"num_kv_shared_layers": 15}
    ),
    "gemma4_text": ModelType(
        layouts.gemma4,
        spelling=spellings.gemma4,
        kv_heads=4,
        head_dim=256,
        others={"num_kv_shared_layers": 0},
    ),
    "gemma4_unified_text": ModelType(
        layouts.gemma4,
        spelling=spellings.gemma4,
        kv_heads=4,
        head_dim=256,
        others={"num_kv_shared_layers": 0},
    ),
    "gpt_oss": ModelType(layouts.one_full_in(2), kv_heads=8, head_dim=64),
    "granite_swa": ModelType(layouts.always_listed, kv_heads=4),
    "granitemoe_swa": ModelType(layouts.always_listed),
    "kolibri1": ModelType(layouts.always_listed, kv_heads=4, head_dim=128),
    "llama4_text": ModelType(
        layouts.llama4, kv_heads=8, head_dim=128, others={"attention_chunk_size": 8192}
    ),
    "mimo_v2_flash": ModelType(
        layouts.mimo,
        attention=contents.narrow_values,
        spelling=spellings.mimo,
        kv_heads=4,
        head_dim=192,
    ),
    "ministral": ModelType(layouts.mistral, kv_heads=8, others={"sliding_window": 4096}),
    "ministral3": ModelType(layouts.mistral, kv_heads=8, head_dim=128),
    "mistral": ModelType(layouts.mistral, kv_heads=8),
    "mixtral": ModelType(layouts.mistral, kv_heads=8),
    "modernbert-decoder": ModelType(
        layouts.always_listed, attention=contents.ungrouped, spelling=spellings.modernbert
    ),
    "muse_glimmer_text": ModelType(layouts.always_listed, kv_heads=2, head_dim=128),
    "muse_spark_text": ModelType(layouts.always_listed, kv_heads=16, head_dim=64),
    "olmo3": ModelType(layouts.one_full_in(4)),
    "phi3": ModelType(layouts.mistral),
    "phi4_multimodal": ModelType(layouts.mistral, kv_heads=8),
    "phimoe": ModelType(layouts.mistral, kv_heads=8),
    "qwen2": ModelType(layouts.qwen2, kv_heads=32),
    "qwen2_5_omni_text": ModelType(layouts.qwen2, kv_heads=4),
    "qwen2_5_vl_text": ModelType(layouts.qwen2, kv_heads=8),
    "qwen2_moe": ModelType(layouts.qwen2_moe, kv_heads=16, others={"sliding_window": 4096}),
    "qwen2_vl_text": ModelType(layouts.qwen2, kv_heads=8),
    "qwen3": ModelType(layouts.qwen2, kv_heads=32, head_dim=128),
    "qwen3_moe": ModelType(layouts.qwen3_moe, kv_heads=4, others={"sliding_window": 4096}),
    "qwen3_omni_moe_text": ModelType(layouts.mistral, kv_heads=4),
    "qwen3_vl_moe_text": ModelType(layouts.mistral, kv_heads=16),
    "smollm3": ModelType(layouts.smollm3, kv_heads=4),
    "starcoder2": ModelType(layouts.mistral, kv_heads=2),
    "step3p5": ModelType(layouts.always_listed, kv_heads=8, head_dim=128),
    "vaultgemma": ModelType(layouts.one_full_in(2), kv_heads=4, head_dim=256),
}

_LATENT = {
    "axk1": ModelType(attention=contents.latent),
    "axk2": ModelType(layouts.all_of(INDEXED), attention=contents.latent),
    "deepseek_v2": ModelType(attention=contents.latent),
    "deepseek_v3": ModelType(attention=contents.latent),
    "deepseek_v32": ModelType(layouts.all_of(INDEXED), attention=contents.latent),
    "glm4_moe_lite": ModelType(attention=contents.latent),
    "glm_moe_dsa": ModelType(layouts.glm_dsa, attention=contents.latent),
    "hy_v4": ModelType(layouts.shared_indexes, attention=contents.latent),
    "longcat_flash": ModelType(layouts.longcat, attention=contents.latent),
    "minicpm3": ModelType(attention=contents.latent),
    "mistral4": ModelType(attention=contents.latent),
    "sarvam_mla": ModelType(attention=contents.latent),
    "youtu": ModelType(attention=contents.latent),
}

_RECURRENT = {
    "bamba": ModelType(
        layouts.bamba, state=contents.mamba2, spelling=spellings.mamba_hybrid, kv_heads=8
    ),
    "falcon_h1": ModelType(
        layouts.all_of(HYBRID),
        state=contents.mamba2,
        spelling=spellings.mamba_hybrid,
        kv_heads=8,
        others={"mamba_d_ssm": 1024},
    ),
    "falcon_mamba": ModelType(layouts.all_of(RECURRENT), state=contents.mamba, others=_MAMBA),
    "granitemoehybrid": ModelType(
        layouts.always_listed, state=contents.mamba2, spelling=spellings.mamba_hybrid
    ),
    "jamba": ModelType(
        layouts.jamba, state=contents.mamba, spelling=spellings.mamba_hybrid, kv_heads=8
    ),
    "kimi_linear": ModelType(
        layouts.kimi_linear,
        attention=contents.latent,
        state=contents.kimi_delta,
        spelling=spellings.kimi_linear,
    ),
    "lara_mini": ModelType(
        layouts.always_listed, state=contents.delta_net, kv_heads=4, head_dim=128
    ),
    "lfm2": ModelType(layouts.lfm2, state=contents.convolution, kv_heads=8),
    "lfm2_moe": ModelType(layouts.always_listed, state=contents.convolution, kv_heads=8),
    "lfm3": ModelType(layouts.always_listed, state=contents.convolution, kv_heads=4, head_dim=128),
    "mamba": ModelType(layouts.all_of(RECURRENT), state=contents.mamba, others=_MAMBA),
    "mamba2": ModelType(
        layouts.all_of(RECURRENT), state=contents.mamba2, others=_MAMBA | {"n_groups": 8}
    ),
    "nemotron_h": ModelType(
        layouts.nemotron_h,
        state=contents.nemotron_mamba,
        spelling=spellings.mamba_hybrid,
        kv_heads=8,
        head_dim=128,
    ),
    "olmo_hybrid": ModelType(layouts.always_listed, state=contents.delta_net),
    "qwen3_5_moe_text": ModelType(
        _QWEN_HYBRID, state=contents.delta_net, kv_heads=2, head_dim=256, others=_DELTA_NET
    ),
    "qwen3_5_text": ModelType(
        _QWEN_HYBRID, state=contents.delta_net, kv_heads=4, head_dim=256, others=_DELTA_NET
    ),
    "qwen3_next": ModelType(
        _QWEN_HYBRID, state=contents.delta_net, kv_heads=2, head_dim=256, others=_DELTA_NET
    ),
}

CHECKED = _FULL | _WINDOWED | _LATENT | _RECURRENT

# transformers has no model under these names, so they were checked only by reading vLLM's code.
BY_READING = {
    "baichuan": ModelType(attention=contents.ungrouped),
    "chatglm": ModelType(attention=contents.chatglm, spelling=spellings.chatglm),
    "deepseek": ModelType(attention=contents.grouped_evenly),
    "internlm2": ModelType(attention=contents.grouped_evenly),
    "kimi_k2": CHECKED["deepseek_v3"],
    "minicpm": ModelType(attention=contents.grouped_evenly),
    "minimax_m3": CHECKED["minimax_m3_vl_text"],
    "qwen": ModelType(attention=contents.ungrouped),
}

MODEL_TYPES = CHECKED | BY_READING
