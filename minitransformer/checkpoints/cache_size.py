"""What a model's cache weighs, from its config.json alone. It need not be a model that we can run.

full       keeps a key and a value for every token, in each key/value head
windowed   the same, for the latest so many tokens only
latent     keeps one short vector for every token, from which all heads' KV is worked out
recurrent  keeps one state of a fixed size, however many tokens went into it
hybrid     is full and recurrent at once
shared     reads an earlier layer's KV, and keeps nothing

A setting can mean different things to different models, so we go by the file's `model_type`, and
refuse one that is not in cache_types.py.
"""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from minitransformer.checkpoints.cache_contents import Vectors
from minitransformer.checkpoints.cache_layouts import (
    CHUNKED,
    HYBRID,
    INDEXED,
    MLP,
    RECURRENT,
    SHARED,
)
from minitransformer.checkpoints.cache_spellings import changes_by_layer
from minitransformer.checkpoints.cache_types import MODEL_TYPES, ModelType
from minitransformer.checkpoints.files import CheckpointError, checkpoint_folder, read_json
from minitransformer.checkpoints.settings import FULL, WINDOWED, Settings, size, with_defaults
from minitransformer.model.config import vector_bytes
from minitransformer.model.shapes import SHAPES

STATE_BYTES_PER_NUMBER = 4  # a state is added to at every token, so it stays float32
_WINDOW_SETTINGS = {WINDOWED: "sliding_window", CHUNKED: "attention_chunk_size"}


@dataclass(frozen=True)
class Layer:
    kind: str
    token_bytes: int = 0  # for each token that it keeps
    window: int | None = None
    state_bytes: int = 0
    heads: int = 0  # what `token_bytes` is made of: in each head, a vector of each width
    widths: tuple[int, ...] = ()
    index_width: int = 0  # and one index key, if it has one


@dataclass(frozen=True)
class CacheSize:
    layers: Counter[Layer]
    context_length: int | None

    @property
    def bytes_per_token(self) -> int:
        """What each further token adds, once every window is full."""
        return sum(n * each.token_bytes for each, n in self.layers.items() if each.window is None)

    @property
    def fixed_bytes(self) -> int:
        """The full windows and the states, which a sequence has whatever its length."""
        return sum(
            n * (each.state_bytes + each.token_bytes * (each.window or 0))
            for each, n in self.layers.items()
        )

    def sequence_bytes(self, tokens: int) -> int:
        return sum(
            count * (each.state_bytes + each.token_bytes * min(tokens, each.window or tokens))
            for each, count in self.layers.items()
        )


def cache_size(name: str | Path, kv_dtype: str) -> CacheSize:
    """Of a named shape, a hub id, a folder, or a config.json."""
    if isinstance(name, str) and (config := SHAPES.get(name)):
        layer = _keeping(Vectors(config.num_kv_heads, (config.head_width,) * 2), kv_dtype)
        return CacheSize(Counter({layer: config.num_layers}), None)
    if not os.path.isfile(name):
        name = checkpoint_folder(name, ["config.json"]) / "config.json"
    return cache_size_from(read_json(Path(name)), kv_dtype)


def cache_size_from(settings: Settings, kv_dtype: str) -> CacheSize:
    settings = _language_model(settings)
    model = MODEL_TYPES[settings["model_type"]]
    settings = model.spelling(with_defaults(model.defaults | settings))
    changes = changes_by_layer(settings)
    layers = Counter(
        _layer(model, settings | changes.get(number, {}), layer_type, kv_dtype)
        for number, layer_type in enumerate(model.layout(settings))
        if layer_type != MLP
    )
    if not any(layer.token_bytes or layer.state_bytes for layer in layers):
        raise CheckpointError("config.json has no layer that keeps a cache")
    has_a_limit = settings.get("max_position_embeddings") is not None
    return CacheSize(layers, size(settings, "max_position_embeddings") if has_a_limit else None)


def _language_model(settings: Settings) -> Settings:
    """The settings of the part that writes text, which must be of a type that we know."""
    text = settings.get("text_config")  # in a model that also sees or hears
    text = text if isinstance(text, dict) else settings
    for encoder_setting in ("is_encoder_decoder", "add_cross_attention"):
        if settings.get(encoder_setting) or text.get(encoder_setting):
            raise CheckpointError(f"config.json sets {encoder_setting}, so its cache is not known")
    name = text.get("model_type", settings.get("model_type"))
    if not isinstance(name, str):
        raise CheckpointError("config.json lacks 'model_type', which says how to read it")
    for known in (name, f"{name}_text"):  # older files have no separate type for the text part
        if known in MODEL_TYPES:
            return text | {"model_type": known}
    raise CheckpointError(
        f"the cache of model type {name[:40]!r} is not known, so any figure would be a guess"
    )


def _layer(model: ModelType, settings: Settings, layer_type: str, kv_dtype: str) -> Layer:
    if layer_type in (FULL, INDEXED, WINDOWED, CHUNKED):
        return _attention_layer(model, settings, layer_type, kv_dtype)
    if layer_type == SHARED:
        return Layer("shared")
    if layer_type not in (RECURRENT, HYBRID) or model.state is None:
        raise CheckpointError(f"config.json has layers of an unknown type, {layer_type[:40]!r}")
    state_bytes = STATE_BYTES_PER_NUMBER * model.state(settings)
    if layer_type == RECURRENT:
        return Layer("recurrent", state_bytes=state_bytes)
    full = _attention_layer(model, settings, FULL, kv_dtype)
    return replace(full, kind="hybrid", state_bytes=state_bytes)


def _attention_layer(model: ModelType, settings: Settings, layer_type: str, kv_dtype: str) -> Layer:
    index_width = size(settings, "index_head_dim") if layer_type == INDEXED else 0
    has_a_window = layer_type in _WINDOW_SETTINGS
    window = size(settings, _WINDOW_SETTINGS[layer_type]) if has_a_window else None
    return _keeping(model.attention(settings), kv_dtype, window, index_width)


def _keeping(
    vectors: Vectors, kv_dtype: str, window: int | None = None, index_width: int = 0
) -> Layer:
    heads, widths = vectors.heads, vectors.widths
    token_bytes = heads * sum(vector_bytes(width, kv_dtype) for width in widths)
    token_bytes += vector_bytes(index_width, kv_dtype) if index_width else 0
    kind = "latent" if vectors.is_latent else "windowed" if window else "full"
    return Layer(kind, token_bytes, window, heads=heads, widths=widths, index_width=index_width)
