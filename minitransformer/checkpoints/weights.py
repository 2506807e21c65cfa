"""From a checkpoint's safetensors files to a Transformer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open

from minitransformer.checkpoints.files import CheckpointError, read_json
from minitransformer.model.config import Config
from minitransformer.model.sharding import head_mesh, parameters, placement
from minitransformer.model.transformer import Transformer, blank_model

Tensors = dict[str, np.ndarray]

# For each part of our parameters' names, the checkpoint's word for it.
_THEIR_WORDS = {
    "llama": {
        "token_embedding": "embed_tokens.weight",
        "blocks": "layers",
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "gate_proj",
        "up": "up_proj",
        "down": "down_proj",
        "final_norm": "norm",
        "unembedding": "lm_head.weight",
    },
    "gpt2": {
        "token_embedding": "wte.weight",
        "input_layer": "wpe",
        "blocks": "h",
        "attention_norm": "ln_1",
        "query": "attn.c_attn.query",
        "key": "attn.c_attn.key",
        "value": "attn.c_attn.value",
        "output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "c_fc",
        "down": "c_proj",
        "final_norm": "ln_f",
        "unembedding": "lm_head.weight",
    },
}
_THEIR_WORDS["gemma"] = _THEIR_WORDS["llama"] | {
    "output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
}
_THEIR_WORDS["gemma4"] = _THEIR_WORDS["gemma"] | {
    "input_layer": "",
    "table": "embed_tokens_per_layer.weight",
    "projection": "per_layer_model_projection",
    "projection_norm": "per_layer_projection_norm",
    "input_gate": "per_layer_input_gate",
    "input_projection": "per_layer_projection",
    "input_norm": "post_per_layer_input_norm",
    "scale": "layer_scalar",
}
_THEIR_WORDS["lfm2"] = _THEIR_WORDS["llama"] | {
    "attention_norm": "operator_norm",
    "query_norm": "self_attn.q_layernorm",
    "key_norm": "self_attn.k_layernorm",
    "output": "self_attn.out_proj",
    "into_state": "conv.in_proj",
    "convolution": "conv.conv",
    "out_of_state": "conv.out_proj",
    "mlp_norm": "ffn_norm",
    "mlp": "feed_forward",
    "gate": "w1",
    "up": "w3",
    "down": "w2",
    "final_norm": "embedding_norm",
}
_THEIR_WORDS["qwen3_5"] = _THEIR_WORDS["llama"] | {
    "output_gate": "self_attn.gate",  # which `_unpack_qwen3_5` makes
    "into_state": "linear_attn.in_proj_qkv",
    "convolution": "linear_attn.conv1d",
    "strength": "linear_attn.in_proj_b",
    "duration": "linear_attn.in_proj_a",
    "duration_bias": "linear_attn.dt_bias",
    "log_fade_rate": "linear_attn.A_log",
    "state_gate": "linear_attn.in_proj_z",
    "state_norm": "linear_attn.norm",
    "out_of_state": "linear_attn.out_proj",
}
# Older checkpoints also saved the causal mask and RoPE's frequencies, which we compute.
_NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
# A multimodal checkpoint also sees or hears. `mtp` guesses further tokens, for speculation.
_NOT_THE_TEXT_MODEL = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|mtp)\."
)
_WITHIN = re.compile(r"^(model\.|language_model\.|transformer\.)+")


def load_weights(folder: Path, config: Config, mesh: Mesh | None = None) -> Transformer:
    """Every parameter must find its tensor, and every tensor its parameter."""
    words = _THEIR_WORDS[config.family]
    mesh = None if mesh is None else head_mesh(mesh, config)
    tensors = _read_tensors(folder)
    if config.family == "gpt2":
        tensors = _unpack_gpt2(tensors)
    if config.family == "qwen3_5":
        tensors = _unpack_qwen3_5(tensors, config)
    for layer in (n for n, kind in enumerate(config.layer_kinds) if kind.reads is not None):
        for name in ("k_proj", "v_proj", "k_norm"):  # published files have them, unused
            tensors.pop(f"layers.{layer}.self_attn.{name}.weight", None)
    if config.tied_embeddings and "lm_head.weight" in tensors:
        if np.array_equal(tensors["lm_head.weight"], tensors.get(words["token_embedding"], [])):
            del tensors["lm_head.weight"]
        else:  # as in transformers, a head that differs is used whatever the config says
            config = replace(config, tied_embeddings=False)
    if config.num_layers > len(tensors):
        raise CheckpointError(f"{folder} has too few tensors for {config.num_layers:,} layers")

    model = blank_model(config)
    for path, parameter in parameters(model):
        name = their_name(path, config)
        if name not in tensors:
            raise CheckpointError(f"{folder} lacks the tensor {name}")
        tensor = tensors.pop(name)
        if "convolution" in path and tensor.ndim == 3 and tensor.shape[1] == 1:
            tensor = tensor[:, 0]
        if tensor.shape != parameter.shape:
            raise CheckpointError(
                f"{name} has shape {tensor.shape}, but config.json implies {parameter.shape}"
            )
        if config.family in ("gemma", "qwen3_5") and "norm" in name and "state_norm" not in path:
            tensor = tensor.astype(np.float32) + 1  # they save a norm's weight less 1
        place = None if mesh is None else placement(path, tensor.shape, mesh)
        parameter.set_value(jax.device_put(tensor.astype(parameter.dtype, copy=False), place))
    if tensors:
        raise CheckpointError(
            f"{folder} has a tensor that its config has no use for: {min(tensors)}"
        )
    return model


def named_parameters(model: Transformer) -> dict[str, nnx.Param]:
    """The model's parameters, by the names that a checkpoint has for them."""
    return {their_name(path, model.config): parameter for path, parameter in parameters(model)}


def their_name(path: Sequence[object], config: Config) -> str:
    words = _THEIR_WORDS[config.family]
    return ".".join(filter(None, (words.get(str(part), str(part)) for part in path)))


def _read_tensors(folder: Path) -> Tensors:
    tensors = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if name.endswith(_NOT_WEIGHTS) or _NOT_THE_TEXT_MODEL.match(name):
                        continue
                    if (dtype := file.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
                        raise CheckpointError(f"{name} is stored as {dtype}: not implemented")
                    tensors[_WITHIN.sub("", name)] = file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise CheckpointError(f"{folder} has neither {single.name} nor {index.name}")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index} lacks a weight_map")
    return sorted({folder / Path(str(shard)).name for shard in weight_map.values()})


def _unpack_gpt2(tensors: Tensors) -> Tensors:
    """GPT-2 stores its matrices [in, out], and the query, key and value ones as one."""
    unpacked = {}
    for name, tensor in tensors.items():
        tensor = tensor.T if ".c_" in name else tensor
        if ".c_attn." in name:
            for part, third in zip(
                ("query", "key", "value"), np.array_split(tensor, 3), strict=True
            ):
                unpacked[name.replace("c_attn", f"c_attn.{part}")] = third
        else:
            unpacked[name] = tensor
    return unpacked


def _unpack_qwen3_5(tensors: Tensors, config: Config) -> Tensors:
    """Each head's queries are followed by its gate, in one matrix."""
    unpacked = dict(tensors)
    for name, tensor in tensors.items():
        if ".q_proj." in name and len(tensor) == 2 * config.num_heads * config.head_width:
            by_head = tensor.reshape(config.num_heads, 2, -1, *tensor.shape[1:])
            halves = (by_head[:, n].reshape(-1, *tensor.shape[1:]) for n in (0, 1))
            unpacked[name], unpacked[name.replace("q_proj", "gate")] = halves
    return unpacked
