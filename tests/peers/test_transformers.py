"""The same numbers as transformers. Needs PyTorch and two downloads: `make test-peers`."""

import json
from copy import deepcopy

import jax
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers

import minitransformer as mt
from minitransformer import survey
from tests import oracle
from tests.checkpoint_files import write_json
from tests.helpers import assert_close, random_tokens

TOLERANCE = 1e-3
GPT2 = "openai-community/gpt2"
SMALL = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
GEMMA = SMALL | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 24}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": None}
ORIGINAL = {"original_max_position_embeddings": 64}  # the tests go five times as far


def stretched(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 8.0, **settings}}


LLAMA_3 = stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
ODD = SMALL | {"hidden_size": 60, "intermediate_size": 90, "num_hidden_layers": 5}
ODD |= {"num_attention_heads": 6, "max_position_embeddings": 2048}
QWEN3_5 = ODD | {"head_dim": 24, "full_attention_interval": 3, "linear_conv_kernel_dim": 3}
QWEN3_5 |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
QWEN3_5 |= {"linear_key_head_dim": 10, "linear_value_head_dim": 14}
GEMMA_4 = ODD | {
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": 37,
    "rope_parameters": None,
}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
GEMMA_4 |= {"vocab_size_per_layer_input": 258, "final_logit_softcapping": 3.0}
CHECKPOINTS = {
    "lfm2": ("lfm2", ODD | {"full_attn_idxs": [1, 4], "block_multiple_of": 7}),
    "lfm2 with biases": (
        "lfm2",
        ODD
        | {
            "full_attn_idxs": [0],
            "conv_bias": True,
            "conv_L_cache": 5,
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5 with biases and yarn": (
        "qwen3_5_text",
        QWEN3_5 | {"attention_bias": True, "head_dim": 32} | stretched("yarn", **ORIGINAL),
    ),
    "gemma 4, small": (
        "gemma4_text",
        GEMMA_4
        | {
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
        },
    ),
    "gemma 4, large": (
        "gemma4_text",
        GEMMA_4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "smollm3": ("smollm3", ODD | {"pad_token_id": 0}),
    "smollm3 with a window": (
        "smollm3",
        ODD
        | {
            "pad_token_id": 0,
            "use_sliding_window": True,
            "sliding_window": 37,
            "no_rope_layer_interval": 2,
        },
    ),
    "llama": ("llama", SMALL),
    "llama with biases": (
        "llama",
        SMALL | {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    ),
    "qwen2": ("qwen2", SMALL | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", SMALL | {"head_dim": 32}),
    "llama 3": ("llama", SMALL | LLAMA_3),
    "linear": ("llama", SMALL | stretched("linear")),
    "yarn": ("qwen3", SMALL | stretched("yarn", **ORIGINAL)),
    "yarn, tuned": (
        "llama",
        SMALL | stretched("yarn", beta_fast=4, beta_slow=0.5, truncate=False, **ORIGINAL),
    ),
    "yarn, scaled": ("llama", SMALL | stretched("yarn", mscale=2, mscale_all_dim=1, **ORIGINAL)),
    "mistral": ("mistral", SMALL | {"sliding_window": 24}),
    "mistral with no window": ("mistral", SMALL | {"sliding_window": None}),
    "qwen2 with a window": ("qwen2", SMALL | WINDOW),
    "qwen3 with a window": ("qwen3", SMALL | WINDOW),
    "gemma 3": ("gemma3_text", GEMMA),
    "gpt2": ("gpt2", {"vocab_size": 258, "n_embd": 64, "n_head": 4, "n_layer": 2}),
}
FORM = survey.answers_in_the_blanks(survey.ANSWERS["Ana"])


def save_random(folder, name, dtype=torch.float32, **options):
    model_type, settings = CHECKPOINTS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(settings))
    peer = transformers.AutoModelForCausalLM.from_config(config)
    randomised(peer).to(dtype).save_pretrained(folder, **options)


def randomised(peer):
    for name, weight in peer.state_dict().items():
        weight.normal_(*((0, 1 / 8) if weight.ndim == 2 else (0.7, 0.3)))
        if name.endswith("A_log"):  # so that a state remembers hundreds of tokens
            weight -= 5
        if name.endswith(("q_norm.weight", "k_norm.weight")) and "gemma4" in peer.config.model_type:
            weight /= 2  # its scores are not scaled down
    return peer


def assert_same_as_transformers(name, tokens, tokenizer, plain_pass_as=np.asarray):
    """The plain pass at every position, a store hit, and 16 greedy tokens."""
    model = mt.load(name)
    engine = mt.Engine(model, tokenizer, capacity=1024)
    engine.generate(tokens[:-40], 0)
    reply = engine.generate(tokens, 16)
    assert reply.cached_tokens == len(tokens) - 40

    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.inference_mode():
        expected = peer(torch.tensor([tokens + reply.tokens])).logits[0].numpy()
    assert_close(plain_pass_as(model(tokens)), plain_pass_as(expected[: len(tokens)]), TOLERANCE)
    assert_close(reply.logits, expected[len(tokens) - 1], TOLERANCE)
    assert reply.tokens == expected[len(tokens) - 1 : -1].argmax(-1).tolist()
    return np.abs(reply.logits - expected[len(tokens) - 1]).max()


def assert_folder_matches(folder):
    """The plain pass alone shows how settings were read, and compiles far less than an engine."""
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = peer(torch.tensor([tokens := random_tokens(320)])).logits[0].numpy()
    assert_close(mt.load(folder)(tokens), expected, TOLERANCE)


# Each model type, and the number of tokens. 901 is well past a chunk and a saved state.
IN_THE_ENGINE = dict.fromkeys(["llama", "qwen2", "yarn", "mistral", "gemma 3", "gpt2"], 320)
IN_THE_ENGINE |= dict.fromkeys(["lfm2", "qwen3.5", "gemma 4, small", "smollm3"], 901)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_random_checkpoints(tmp_path, name):
    save_random(tmp_path, name)
    if count := IN_THE_ENGINE.get(name):
        assert_same_as_transformers(tmp_path, random_tokens(count), mt.load_tokenizer("tiny"))
    else:
        assert_folder_matches(tmp_path)


VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
MULTIMODAL = {
    "gemma3": ("gemma 3", VISION | {"image_size": 28, "patch_size": 14}),
    "gemma4": ("gemma 4, small", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "qwen3_5": ("qwen3.5", {"hidden_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 60}),
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, model_type):
    name, vision = MULTIMODAL[model_type]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=deepcopy(CHECKPOINTS[name][1]), vision_config=vision
    )
    peer = randomised(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    peer.save_pretrained(tmp_path)
    with torch.inference_mode():
        expected = peer(torch.tensor([tokens := random_tokens(100)])).logits[0].numpy()
    assert_close(mt.load(tmp_path)(tokens), expected, TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision(tmp_path, dtype):
    save_random(tmp_path, "llama", dtype, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_folder_matches(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 77.0, "rope_parameters": None},
        {"rope_theta": 77.0},
        {"rope_theta": 77.0, "rope_parameters": {"rope_type": "default"}},
        {"tie_word_embeddings": True},
    ],
)
def test_settings_that_disagree_are_read_the_same_way(tmp_path, change):
    save_random(tmp_path, "llama")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert_folder_matches(tmp_path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", {"rope_theta": 77.0, "rope_scaling": LLAMA_3["rope_parameters"]}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}}),
        ("qwen2 with a window", {}),
        ("gemma 3", {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 9e2}),
        (
            "gemma 3",
            {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_settings_as_transformers_4_saved_them(tmp_path, name, change):
    save_random(tmp_path, name)
    saved = json.loads((file := tmp_path / "config.json").read_text())
    newer = ("rope_parameters", "layer_types", "_sliding_window_pattern")
    file.write_text(json.dumps({key: saved[key] for key in saved if key not in newer} | change))
    assert_folder_matches(tmp_path)


# At a few positions, float32 rounding shifts all of GPT-2's logits together by more than 1e-3,
# in transformers too. Log-probabilities ignore such a shift; the next test checks without it.
@pytest.mark.parametrize(
    ("name", "plain_pass_as"), [(mt.DEFAULT_MODEL, np.asarray), (GPT2, jax.nn.log_softmax)]
)
def test_pretrained(name, plain_pass_as):
    tokenizer, text = mt.load_tokenizer(name), f"{survey.INSTRUCTIONS}\n{FORM}\nThe member"
    tokens = tokenizer.encode(text)
    assert len(tokens) > 300
    assert tokens == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    difference = assert_same_as_transformers(name, tokens, tokenizer, plain_pass_as)
    print(f"{name}: {len(tokens)} tokens, largest logit difference {difference:.1e}")


def test_gpt2_in_float64_at_every_position():
    tokens = mt.load_tokenizer(GPT2).encode(f"{survey.INSTRUCTIONS}\n{FORM}")
    peer = transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float64)
    with torch.inference_mode():
        expected = peer(torch.tensor([tokens])).logits[0].numpy()
    assert_close(oracle.run(mt.load(GPT2), tokens)[0], expected, 1e-9)


def test_chat_template():
    messages = [
        {"role": "user", "content": "Héllo 🙂"},
        {"role": "assistant", "content": " Hi.\n"},
        {"role": "user", "content": FORM},
    ]
    peer = transformers.AutoTokenizer.from_pretrained(mt.DEFAULT_MODEL)
    expected = peer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert mt.load_tokenizer().encode_chat(messages) == expected


def test_a_llama_2_tokenizer_over_several_turns(tmp_path):
    """Its tokenizer.json would put a space after each control token."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *"abU:A\n", "▁a", "▁U"]
    merges = [("▁", "a"), ("▁", "U")]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(marking)
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ 'U:' + m.content + eos_token + '\\n' }}{% endfor %}A:"
    messages = [{"role": "user", "content": "a a"}, {"role": "assistant", "content": "b"}]
    for legacy in (False, True):
        settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "legacy": legacy}
        write_json(tmp_path / "tokenizer_config.json", settings | {"chat_template": template})
        peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
        expected = peer.apply_chat_template(messages, return_dict=False)
        assert mt.load_tokenizer(tmp_path).encode_chat(messages) == expected


def test_int8_kv_barely_moves_a_real_models_predictions():
    tokens = mt.load_tokenizer().encode(f"{survey.INSTRUCTIONS}\n{FORM}")
    exact, small = (
        jax.nn.log_softmax(mt.prefill(model, tokens, cache, all_logits=True)[0])
        for model in (mt.load(), mt.load(kv_dtype="int8"))
        for cache in [mt.KVCache.empty(model.config, 512)]
    )
    assert 0 < (np.exp(exact) * (exact - small)).sum(axis=-1).mean() < 2e-3


def test_the_next_turn_computes_only_what_is_new():
    engine = mt.Engine.load(capacity=512)
    history = [{"role": "user", "content": "What is the capital of France?"}]
    first = engine.chat(history)
    assert "Paris" in first.text
    assert first.stop_reason == "end_token"
    history += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Spain?"}]
    assert engine.chat(history).cached_tokens == first.prompt_tokens + len(first.tokens) - 1
