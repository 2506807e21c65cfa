"""Load a model or its tokenizer by name: a Hugging Face id, a folder, or "tiny"."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from jax.sharding import Mesh

from minitransformer import DEFAULT_MODEL
from minitransformer.checkpoints.chat_template import ChatTemplate
from minitransformer.checkpoints.configs import load_config
from minitransformer.checkpoints.files import (
    SETTINGS_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    CheckpointError,
    checkpoint_folder,
    read_json,
    read_text,
)
from minitransformer.checkpoints.outliers import shrink_key_biases
from minitransformer.checkpoints.tiny import tiny_model, tiny_tokenizer
from minitransformer.checkpoints.tokenizer import Tokenizer
from minitransformer.checkpoints.weights import load_weights
from minitransformer.model.checks import check_integer, check_type
from minitransformer.model.config import Config
from minitransformer.model.sharding import shard
from minitransformer.model.transformer import Transformer


def load(
    name: str | Path = DEFAULT_MODEL,
    *,
    dtype: str = "float32",
    activation_dtype: str | None = None,
    kv_dtype: str | None = None,
    mesh: Mesh | None = None,
) -> Transformer:
    """Load a model's weights, as `dtype` whatever they were saved as.

    It computes in `activation_dtype`, and its caches hold `kv_dtype`. Both default to `dtype`.
    With a `mesh`, each device is sent its share only, so the model need not fit on any one.
    """
    # The config comes first, so that a model we cannot run is refused before a long download.
    config = Config(dtype=dtype) if name == "tiny" else load_config(name, dtype)
    config = replace(
        config,
        activation_dtype=None if activation_dtype == dtype else activation_dtype,
        kv_dtype=None if kv_dtype == dtype else kv_dtype,
    )
    if name == "tiny":
        return tiny_model(config) if mesh is None else shard(tiny_model(config), mesh)
    model = load_weights(checkpoint_folder(name, WEIGHT_FILES), config, mesh)
    if kv_dtype == "int8":
        shrink_key_biases(model)
    return model


def load_tokenizer(name: str | Path = DEFAULT_MODEL) -> Tokenizer:
    """Load a model's tokenizer, with its chat template and end tokens."""
    if name == "tiny":
        return tiny_tokenizer()
    folder = checkpoint_folder(name, SETTINGS_FILES + TOKENIZER_FILES)
    text = read_text(folder / "tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise CheckpointError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
    settings = read_json(folder / "special_tokens_map.json", required=False)
    settings |= read_json(folder / "tokenizer_config.json", required=False)
    _add_listed_tokens(backend, settings.get("added_tokens_decoder") or {})
    named_tokens = {
        name: token.get("content", "") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    for token_name, content in named_tokens.items():
        check_type(f"the tokenizer's {token_name}", content, str)
    if settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        _mark_spaces_as_llama_does(backend, settings)
    named_end = backend.token_to_id(named_tokens.get("eos_token", ""))
    end_tokens = _end_tokens(folder) or ([] if named_end is None else [named_end])
    source = _template_source(folder, settings)
    return Tokenizer(backend, end_tokens, ChatTemplate(source, named_tokens) if source else None)


def _mark_spaces_as_llama_does(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Llama 2's tokenizer.json puts a space after each control token. transformers does not."""
    if '"Prepend"' in json.dumps(json.loads(backend.to_str())["normalizer"]):
        where = "always" if settings.get("legacy") else "first"
        where = "never" if settings.get("add_prefix_space") is False else where
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme=where, split=False
        )


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: dict[str, Any]) -> None:
    """tokenizer_config.json may list added tokens that tokenizer.json lacks."""
    try:
        for token_id in sorted(listed, key=int):
            token = tokenizers.AddedToken(**listed[token_id])
            backend.add_tokens([token])
            if backend.token_to_id(token.content) != int(token_id):
                raise ValueError(f"tokenizer.json has another id for {token.content}")
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"tokenizer_config.json's added_tokens_decoder: {error}") from error


def _end_tokens(folder: Path) -> list[int]:
    for file in ("generation_config.json", "config.json"):
        found = read_json(folder / file, required=False).get("eos_token_id")
        if found is not None:
            tokens = found if isinstance(found, list) else [found]
            for token in tokens:
                check_integer(f"{file}'s eos_token_id", token, minimum=0)
            return tokens
    return []


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    file = folder / "chat_template.jinja"
    source = read_text(file) if file.exists() else settings.get("chat_template")
    if isinstance(source, list):  # several, by name
        named = {
            each.get("name"): each.get("template") for each in source if isinstance(each, dict)
        }
        source = named.get("default")
    return source if isinstance(source, str) else None
