"""Writes a small Llama checkpoint as Hugging Face lays it out, without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file

import minitransformer as mt

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 258,
    "max_position_embeddings": 1024,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}


def tensors_of(model):
    parameters = {
        "model.embed_tokens": model.token_embedding,
        "model.norm": model.final_norm.weight,
    }
    if model.unembedding is not None:
        parameters["lm_head"] = model.unembedding
    for i, block in enumerate(model.blocks):
        layers = {
            "input_layernorm": block.attention_norm,
            "self_attn.q_proj": block.query,
            "self_attn.k_proj": block.key,
            "self_attn.v_proj": block.value,
            "self_attn.o_proj": block.output,
            "post_attention_layernorm": block.mlp_norm,
            "mlp.gate_proj": block.mlp.gate,
            "mlp.up_proj": block.mlp.up,
            "mlp.down_proj": block.mlp.down,
        }
        parameters |= {f"model.layers.{i}.{name}": layer.weight for name, layer in layers.items()}
    return {f"{name}.weight": np.asarray(value[...]) for name, value in parameters.items()}


def write_json(path, content):
    path.write_text(json.dumps(content))


def write_checkpoint(folder, tensors, *, sharded=False, **settings):
    write_json(folder / "config.json", SETTINGS | settings)
    mt.load_tokenizer("tiny").backend.save(str(folder / "tokenizer.json"))
    if not sharded:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    return folder
