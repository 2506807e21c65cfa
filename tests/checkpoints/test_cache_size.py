"""What caches weigh. The settings are those of the published models."""

import json
import re

import pytest

import minitransformer as mt
from minitransformer.checkpoints.cache_size import cache_size
from minitransformer.cli.size import run_size
from minitransformer.course.published import PUBLISHED
from minitransformer.model.shapes import SHAPES
from tests.checkpoint_files import write_json
from tests.helpers import python, run

MIB = 2**20


SMALL = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
GEMMA = {"model_type": "gemma3", "text_config": PUBLISHED["Gemma 3 27B"]}
MISTRAL = PUBLISHED["Llama 3.1 8B"] | {"model_type": "mistral", "sliding_window": 4096}
SETTINGS = PUBLISHED | {"Mistral 7B v0.1": MISTRAL}
SETTINGS["GPT-2"] = {"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}
SETTINGS["GLM-4-9B"] = {
    "model_type": "chatglm",
    "num_layers": 40,
    "num_attention_heads": 32,
    "kv_channels": 128,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
}
SETTINGS["MiMo-V2-Flash"] = {
    "model_type": "mimo_v2_flash",
    "num_hidden_layers": 48,
    "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7,
    "num_key_value_heads": 4,
    "swa_num_key_value_heads": 8,
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window": 128,
}
SETTINGS["MiniMax-M3"] = {
    "model_type": "minimax_m3",
    "num_hidden_layers": 60,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sparse_attention_config": {
        "sparse_attention_freq": [0] * 3 + [1] * 57,
        "sparse_index_dim": 128,
    },
}
GEMMA_4 = {"model_type": "gemma4_text", "num_hidden_layers": 30, "sliding_window": 1024}
GEMMA_4 |= {"num_key_value_heads": 8, "head_dim": 256, "attention_k_eq_v": True}
WIDER = {"head_dim": 512, "num_key_value_heads": 2}
SETTINGS["Gemma 4 26B"] = GEMMA_4 | {"global_head_dim": 512, "num_global_key_value_heads": 2}
SETTINGS["Gemma 4 26B, saved again"] = GEMMA_4 | {
    "per_layer_config": {f"{layer:02}": WIDER for layer in range(5, 30, 6)}
}
MODELS = {
    "Llama 3.1 8B": (131_072, 0),
    "Qwen3-0.6B": (114_688, 0),
    "DeepSeek-V3": (70_272, 0),
    "Gemma 3 27B": (81_920, 416 * MIB),
    "gpt-oss-120b": (36_864, 4.5 * MIB),
    "Qwen3-Next-80B": (24_576, 72 * MIB + 36 * 8192 * 3 * 4),  # states, and convolutions' inputs
    "Mistral 7B v0.1": (0, 512 * MIB),
    "GPT-2": (36_864, 0),
    "GLM-4-9B": (40_960, 0),
    "MiMo-V2-Flash": (23_040, 39 * 128 * 5120),
    "MiniMax-M3": (137_472, 0),
    "Gemma 4 26B": (20_480, 200 * MIB),
    "Gemma 4 26B, saved again": (20_480, 200 * MIB),
}


@pytest.mark.parametrize("name", MODELS)
def test_published_models(tmp_path, name):
    per_token, fixed = MODELS[name]
    write_json(tmp_path / "config.json", SETTINGS[name])
    size = cache_size(tmp_path, "bfloat16")
    assert (size.bytes_per_token, size.fixed_bytes) == (per_token, fixed)
    assert size.sequence_bytes(10_000) == 10_000 * per_token + fixed


@pytest.mark.parametrize("kv_dtype", ["float32", "bfloat16", "int8"])
def test_it_is_what_a_real_cache_takes(kv_dtype):
    cache = mt.KVCache.empty(mt.load("tiny", kv_dtype=kv_dtype).config, 100)
    assert cache_size("tiny", kv_dtype).sequence_bytes(100) == cache.nbytes
    assert cache_size("135M", "float32").bytes_per_token == SHAPES["135M"].kv_bytes_per_token


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_types": ["full_attention", "x"]}, "unknown type, 'x'"),
        ({"layer_types": ["full_attention", "mamba"]}, "unknown type, 'linear_attention'"),
        ({"layer_types": ["mlp", "mlp"]}, "no layer that keeps a cache"),
        ({"model_type": "llama9"}, "model type 'llama9' is not known"),
        ({"text_config": SMALL | {"model_type": "llama9"}}, "model type 'llama9' is not known"),
        ({"model_type": None}, "lacks 'model_type'"),
        ({"is_encoder_decoder": True, "text_config": SMALL}, "is_encoder_decoder"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "has no cache"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 2}, "no layer with its own KV"),
        ({"model_type": "lfm2", "full_attn_idxs": 1}, "a list called full_attn_idxs"),
        ({"model_type": "cwm"}, "lacks 'layer_types'"),
        ({"per_layer_config": {"last": {}}}, "by layer number"),
        ({"per_layer_config": {"1": 64}}, "should be a JSON object"),
        ({"sliding_window": 64}, "for which layers"),
        ({"layer_types": ["full_attention"]}, "should list 2 layers"),
        ({"num_hidden_layers": 10**12}, "over the limit"),
        ({"num_attention_heads": None}, "num_attention_heads"),
    ],
)
def test_what_it_cannot_size_is_refused(tmp_path, change, message):
    write_json(tmp_path / "config.json", SMALL | change)
    with pytest.raises(ValueError, match=message):
        cache_size(tmp_path, "bfloat16")


def test_size_and_replay_agree(tmp_path):
    write_json(file := tmp_path / "config.json", GEMMA)
    _, table, _ = run("size", str(file), "--context", "500", "--memory", "1GiB")
    assert "81,920 bytes a token" in table
    assert "holds 4 such sequences" in table  # no window is full yet: 62 layers of 500 tokens
    figures = json.loads(run("size", str(file), "--json")[1])
    assert figures["sequence_bytes"] == 131_072 * 81_920 + 416 * MIB
    replayed = run("replay", "chat", "--model", str(file), "--requests", "20", "--json")[1]
    assert json.loads(replayed)["bytes"] == json.loads(replayed)["peak_tokens"] * 81_920


def test_the_table_says_what_each_kind_keeps(tmp_path, capsys):
    shared = SETTINGS["Gemma 4 26B"] | {"num_kv_shared_layers": 12}
    mamba = {"mamba_d_ssm": 8, "mamba_d_state": 4, "mamba_d_conv": 2, "mamba_n_groups": 1}
    for settings in (shared, SMALL | mamba | {"model_type": "falcon_h1"}):
        write_json(tmp_path / "config.json", settings)
        run_size(str(tmp_path), "2048", "1GB", "bfloat16", as_json=False)
    printed = capsys.readouterr().out
    assert "12,288 bytes a token" in printed  # three of the five full layers are left
    assert re.search(r"shared\W+12\W+0\W+nothing", printed)
    assert re.search(r"hybrid\W+2\W+512\W+every token, and a state of", printed)


def test_weighing_needs_no_jax():
    code = "import sys, minitransformer.cli.size; print('jax' in sys.modules)"
    assert python("-c", code)[1].strip() == "False"
