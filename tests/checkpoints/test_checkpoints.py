"""Loading from folders. tests/peers compares every model type with transformers."""

import jax
import numpy as np
import pytest

import minitransformer as mt
from minitransformer.checkpoints.configs import parse_config
from tests import oracle
from tests.checkpoint_files import SETTINGS, tensors_of, write_checkpoint, write_json
from tests.helpers import assert_close, random_tokens, small_model

GPT2 = {"model_type": "gpt2", "vocab_size": 258, "n_embd": 64, "n_head": 4, "n_layer": 2}


@pytest.fixture
def tensors():
    return tensors_of(small_model())


def assert_loads_as(folder, original, length=12):
    model, tokens = mt.load(folder), random_tokens(length)
    logits, _ = mt.prefill(model, tokens, mt.KVCache.empty(model.config, 1000))
    assert model.config == original.config
    assert_close(logits, oracle.run(original, tokens)[0][-1])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_file_dtypes_and_shards(tmp_path, dtype, sharded):
    saved = jax.tree.map(lambda weight: np.asarray(weight).astype(dtype), small_model())
    assert_loads_as(write_checkpoint(tmp_path, tensors_of(saved), sharded=sharded), saved)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 500},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500}},
        {"rope_theta": 500, "rope_parameters": {"rope_type": "default"}},
        {"rope_theta": 9, "rope_parameters": {"rope_theta": 500}, "rope_scaling": None},
    ],
)
def test_rope_base_wherever_it_is_saved(tmp_path, tensors, settings):
    folder = write_checkpoint(tmp_path, tensors, **settings)
    assert_loads_as(folder, small_model(rope_base=500), length=320)


def test_head_width_of_its_own(tmp_path):
    model = small_model(head_width=24)
    assert_loads_as(write_checkpoint(tmp_path, tensors_of(model), head_dim=24), model)


def test_tied_embeddings(tmp_path, tensors):
    tied = small_model(tied_embeddings=True)
    headless = tensors_of(tied)
    assert_loads_as(write_checkpoint(tmp_path, headless, tie_word_embeddings=True), tied)
    with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
        mt.load(write_checkpoint(tmp_path, headless))
    copied = headless | {"lm_head.weight": headless["model.embed_tokens.weight"]}
    assert_loads_as(write_checkpoint(tmp_path, copied, tie_word_embeddings=True), tied)
    assert_loads_as(write_checkpoint(tmp_path, tensors, tie_word_embeddings=True), small_model())


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (SETTINGS, {"model_type": "mixtral"}),
        (SETTINGS, {"architectures": ["LlamaForSequenceClassification"]}),
        (SETTINGS | {"model_type": "gemma3_text"}, {"final_logit_softcapping": 30.0}),
        (SETTINGS | {"model_type": "gemma3_text"}, {"use_bidirectional_attention": True}),
        (SETTINGS, {"rope_scaling": {"type": "dynamic", "factor": 2}}),
        (SETTINGS, {"rope_scaling": {"type": "longrope"}}),
        (SETTINGS, {"rope_parameters": {"rope_type": "yarn"}}),
        (SETTINGS, {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        (SETTINGS, {"rope_parameters": {"full_attention": {"rope_theta": 500}}}),
        (SETTINGS, {"rope_scaling": {"factor": 4}}),
        (SETTINGS, {"rope_interleaved": True}),
        (SETTINGS, {"quantization_config": {"bits": 4}}),
        (SETTINGS, {"hidden_act": "gelu"}),
        (SETTINGS, {"sliding_window": 16}),
        (SETTINGS, {"hidden_size": "64"}),
        (SETTINGS, {"tie_word_embeddings": "false"}),
        (SETTINGS, {"num_hidden_layers": 10**12}),
        (SETTINGS | {"model_type": "qwen3"}, {"layer_types": ["sliding_attention"] * 2}),
        (GPT2, {"activation_function": "relu"}),
        (GPT2, {"scale_attn_weights": False}),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(base, change):
    parse_config(base, "float32")
    with pytest.raises(ValueError, match=next(iter(change))):
        parse_config(base | change, "float32")


def test_rope_that_changes_with_the_length_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="Keys that were cached earlier would then be wrong"):
        parse_config(SETTINGS | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "float32")


def test_a_named_token_that_is_a_number(tmp_path, tensors):
    settings = {"eos_token": {"content": 7}}
    write_json(write_checkpoint(tmp_path, tensors) / "tokenizer_config.json", settings)
    with pytest.raises(ValueError, match="eos_token"):
        mt.load_tokenizer(tmp_path)


def test_a_window_that_is_switched_off_is_accepted():
    qwen = SETTINGS | {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": False}
    assert parse_config(qwen, "float32").qkv_bias


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", np.ones(64, np.int8), "stored as I8"),
        ("model.norm.weight", np.ones(65, np.float32), r"shape \(65,\)"),
        ("model.layers.0.mlp.up_proj.bias", np.ones(192, np.float32), "no use for.*up_proj.bias"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, tensors, name, tensor, message):
    with pytest.raises(ValueError, match=message):
        mt.load(write_checkpoint(tmp_path, tensors | {name: tensor}))


@pytest.mark.parametrize("damage", ["missing", "cut short"])
@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
        "model-00002-of-00002.safetensors",
    ],
)
def test_a_damaged_file_is_named(tmp_path, tensors, file, damage):
    path = write_checkpoint(tmp_path, tensors, sharded=True) / file
    content = path.read_bytes()
    path.unlink()
    if damage == "cut short":
        path.write_bytes(content[:-20])
    with pytest.raises(ValueError, match=file):
        mt.Engine.load(tmp_path)


def test_files_saved_on_windows(tmp_path, tensors):
    write_checkpoint(tmp_path, tensors)
    (tmp_path / "chat_template.jinja").write_text("é\n{{ messages[0].content }}", encoding="utf-8")
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_loads_as(tmp_path, small_model())
    ids = mt.load_tokenizer(tmp_path).encode_chat([{"role": "user", "content": "a"}])
    assert ids == list("é\na".encode())


def test_template_and_named_tokens_from_the_tokenizer_config(tmp_path, tensors):
    template = [{"name": "default", "template": "{{ bos_token }}{{ messages[0].content }}"}]
    settings = {"chat_template": template, "bos_token": {"content": "<|im_start|>"}}
    write_json(write_checkpoint(tmp_path, tensors) / "tokenizer_config.json", settings)
    assert mt.load_tokenizer(tmp_path).encode_chat([{"role": "user", "content": "a"}]) == [256, 97]


@pytest.mark.parametrize("special", [True, False])
def test_an_end_token_known_only_to_the_tokenizer_config(tmp_path, tensors, special):
    settings = {
        "added_tokens_decoder": {"258": {"content": "<end>", "special": special}},
        "eos_token": "<end>",
        "chat_template": "{{ messages[0].content + eos_token }}",
    }
    write_json(write_checkpoint(tmp_path, tensors) / "tokenizer_config.json", settings)
    tokenizer = mt.load_tokenizer(tmp_path)
    assert tokenizer.end_tokens == {258}
    assert tokenizer.encode_chat([{"role": "user", "content": "<end>"}]) == [*b"<end>", 258]


def test_either_end_token_stops(tmp_path, tensors):
    write_checkpoint(tmp_path, tensors)
    free = [mt.Engine.load(tmp_path).generate(prompt, 1).tokens for prompt in ("one", "two")]
    assert free[0] != free[1]
    write_json(tmp_path / "generation_config.json", {"eos_token_id": free[0] + free[1]})
    replies = [mt.Engine.load(tmp_path).generate(prompt, 9) for prompt in ("one", "two")]
    assert [reply.tokens for reply in replies] == free
    assert {reply.stop_reason for reply in replies} == {"end_token"}


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ValueError, match="is not a folder"):
        mt.load(str(tmp_path / "absent"))
    for name in ("~nobody-at-all/model", "./" + "x" * 300):
        with pytest.raises(ValueError, match="is not a folder"):
            mt.load(name)
