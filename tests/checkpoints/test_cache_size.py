"""What caches weigh. The settings are those of the published models."""

import json

import pytest

import minitransformer as mt
from minitransformer.checkpoints.cache_size import cache_size
from minitransformer.course.published import PUBLISHED
from minitransformer.model.shapes import SHAPES
from tests.checkpoint_files import write_json
from tests.helpers import run

MIB = 2**20


SMALL = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
GEMMA = {"model_type": "gemma3", "text_config": PUBLISHED["Gemma 3 27B"]}
MISTRAL = PUBLISHED["Llama 3.1 8B"] | {"model_type": "mistral", "sliding_window": 4096}
SETTINGS = PUBLISHED | {"Mistral 7B v0.1": MISTRAL}
SETTINGS["GPT-2"] = {"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}
MODELS = {
    "Llama 3.1 8B": (131_072, 0),
    "Qwen3-0.6B": (114_688, 0),
    "DeepSeek-V3": (70_272, 0),
    "Gemma 3 27B": (81_920, 416 * MIB),
    "gpt-oss-120b": (36_864, 4.5 * MIB),
    "Qwen3-Next-80B": (24_576, 72 * MIB),
    "Mistral 7B v0.1": (0, 512 * MIB),
    "GPT-2": (36_864, 0),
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
        ({"layer_types": ["full_attention", "conv"]}, "unknown type, 'conv'"),
        ({"attn_layer_period": 8}, "attn_layer_period"),
        ({"full_attn_idxs": [1]}, "full_attn_idxs"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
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
