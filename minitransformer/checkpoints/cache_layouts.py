"""Which of a model's layers are of which type, for `size`.

Newer files list that as `layer_types`. For the others, each model type has a rule of its own.
A layout is a function from the settings to the type of each layer.
"""

from collections.abc import Callable, Container
from typing import Any

from minitransformer.checkpoints.files import CheckpointError
from minitransformer.checkpoints.settings import FULL, WINDOWED, Settings, num_layers, size

CHUNKED = "chunked_attention"  # reads back to the start of a chunk, so it keeps a window at most
INDEXED = "indexed_attention"  # full, with one more small key by which it picks tokens to read
RECURRENT = "linear_attention"
HYBRID = "hybrid"  # full and recurrent, side by side
SHARED = "shared"  # reads an earlier layer's KV
MLP = "mlp"  # looks at no other token

_SYNONYMS = {
    "attention": FULL,
    "mamba": RECURRENT,
    "conv": RECURRENT,
    "moe": MLP,
    "deepseek_sparse_attention": INDEXED,
    "minimax_m3_sparse": INDEXED,
}

Layout = Callable[[Settings], list[str]]


def listed(settings: Settings, name: str = "layer_types") -> list[str]:
    """The file's own list, or an empty one if it has none."""
    if settings.get(name) is None:
        return []
    return [_SYNONYMS.get(str(each), str(each)) for each in _one_for_each_layer(settings, name)]


def always_listed(settings: Settings) -> list[str]:
    if not (types := listed(settings)):
        raise CheckpointError("config.json lacks 'layer_types'")
    return types


def all_full(settings: Settings) -> list[str]:
    if types := listed(settings):
        return types
    if settings.get("sliding_window") and settings.get("use_sliding_window", True):
        raise CheckpointError("config.json sets sliding_window, but does not say for which layers")
    return [FULL] * num_layers(settings)


def all_of(layer_type: str) -> Layout:
    return lambda settings: [layer_type] * num_layers(settings)


def one_full_in(period: int, setting: str = "", others: str = WINDOWED) -> Layout:
    """The last of every `period` layers is full. The file may change that number by a `setting`."""

    def layout(settings: Settings) -> list[str]:
        if types := listed(settings):
            return types
        every = size(settings, setting) if setting in settings else period
        return [others if (layer + 1) % every else FULL for layer in range(num_layers(settings))]

    return layout


def mistral(settings: Settings) -> list[str]:
    """If there is a window, every layer has it."""
    layer_type = WINDOWED if settings.get("sliding_window") else FULL
    return listed(settings) or [layer_type] * num_layers(settings)


def qwen2(settings: Settings) -> list[str]:
    """The first `max_window_layers` are full, and the rest have the window if it is switched on."""
    if not _window_is_on(settings):
        return listed(settings) or [FULL] * num_layers(settings)
    return listed(settings) or _full_at(
        settings, range(size(settings, "max_window_layers", minimum=0)), WINDOWED
    )


def dots1(settings: Settings) -> list[str]:
    """As Qwen2, with no switch."""
    return qwen2(settings | {"use_sliding_window": True})


def qwen2_moe(settings: Settings) -> list[str]:
    """Windows are in every other one of the first `max_window_layers`."""
    end = size(settings, "max_window_layers", minimum=0) if _window_is_on(settings) else 0
    layers = range(num_layers(settings))
    return listed(settings) or [WINDOWED if n < end and n % 2 == 0 else FULL for n in layers]


def qwen3_moe(settings: Settings) -> list[str]:
    layer_type = WINDOWED if _window_is_on(settings) else FULL
    return listed(settings) or [layer_type] * num_layers(settings)


def smollm3(settings: Settings) -> list[str]:
    """The layers without RoPE have the window, if it is switched on."""
    without_rope = WINDOWED if _window_is_on(settings) else FULL
    return listed(settings) or [FULL if rope else without_rope for rope in _has_rope(settings)]


def llama4(settings: Settings) -> list[str]:
    """The layers with RoPE read only their own chunk."""
    with_rope = CHUNKED if settings.get("attention_chunk_size") else FULL
    return listed(settings) or [with_rope if rope else FULL for rope in _has_rope(settings)]


def gemma3(settings: Settings) -> list[str]:
    _refuse_reading_ahead(settings)
    return one_full_in(6, "sliding_window_pattern")(settings)


def gemma3n(settings: Settings) -> list[str]:
    return _with_shared_layers(settings, one_full_in(5)(settings))


def gemma4(settings: Settings) -> list[str]:
    """The last layer is full, wherever the pattern ends."""
    _refuse_reading_ahead(settings)
    return _with_shared_layers(settings, [*one_full_in(6)(settings)[:-1], FULL])


def mimo(settings: Settings) -> list[str]:
    if settings.get("hybrid_layer_pattern") is None:
        return listed(settings) or [FULL, *one_full_in(6)(settings)[1:]]
    has_window = _one_for_each_layer(settings, "hybrid_layer_pattern")
    return listed(settings) or [WINDOWED if each else FULL for each in has_window]


def minimax_m3(settings: Settings) -> list[str]:
    if "sparse_attention_freq" not in settings:
        return all_full(settings)
    is_sparse = _one_for_each_layer(settings, "sparse_attention_freq")
    return listed(settings) or [INDEXED if each else FULL for each in is_sparse]


def shared_indexes(settings: Settings) -> list[str]:
    """A layer that reads the tokens that an earlier one picked needs no index keys of its own."""
    owners = _one_for_each_layer(settings, "indexer_types")
    return [FULL if each == "shared" else INDEXED for each in owners]


def glm_dsa(settings: Settings) -> list[str]:
    """Every layer has index keys, unless one of these settings says otherwise."""
    names = ("indexer_types", "index_topk_pattern", "index_topk_freq")
    if any(settings.get(name) not in (None, 1) for name in names):
        return shared_indexes(settings)
    return [INDEXED] * num_layers(settings)


def lfm2(settings: Settings) -> list[str]:
    if settings.get("full_attn_idxs") is None:
        return listed(settings) or [FULL] * num_layers(settings)
    return listed(settings) or _full_at(settings, _list(settings, "full_attn_idxs"), RECURRENT)


def jamba(settings: Settings) -> list[str]:
    first, every = size(settings, "attn_layer_offset", 0), size(settings, "attn_layer_period")
    return _full_at(settings, range(first, num_layers(settings), every), RECURRENT)


def bamba(settings: Settings) -> list[str]:
    return _full_at(settings, _list(settings, "attn_layer_indices"), RECURRENT)


def kimi_linear(settings: Settings) -> list[str]:
    if types := listed(settings):
        return types
    full = _list(settings, "full_attn_layers")  # counted from 1
    return [FULL if n + 1 in full else RECURRENT for n in range(num_layers(settings))]


def nemotron_h(settings: Settings) -> list[str]:
    """A list of names, or a letter for each layer. The file need not say how many there are."""
    if settings.get("layers_block_type") is not None:
        return [_SYNONYMS.get(str(n), str(n)) for n in _list(settings, "layers_block_type")]
    if not isinstance(pattern := settings.get("hybrid_override_pattern"), str):
        return always_listed(settings)
    meanings = {"M": RECURRENT, "*": FULL, "-": MLP, "E": MLP}
    return [meanings.get(letter, letter) for letter in pattern]


def hrm(settings: Settings) -> list[str]:
    """It runs its layers several times, and each run has a cache. A saved file counts the runs."""
    if settings.get("num_layers_per_stack") is None:
        raise CheckpointError("config.json lacks 'num_layers_per_stack'")
    return all_full(settings)


def longcat(settings: Settings) -> list[str]:
    """Each of its blocks has two attention layers."""
    return [FULL] * 2 * num_layers(settings, "num_layers")


def _refuse_reading_ahead(settings: Settings) -> None:
    if settings.get("use_bidirectional_attention") in (True, "all"):
        raise CheckpointError("config.json sets use_bidirectional_attention, so it has no cache")


def _window_is_on(settings: Settings) -> bool:
    return bool(settings.get("use_sliding_window") and settings.get("sliding_window"))


def _has_rope(settings: Settings) -> list[bool]:
    if settings.get("no_rope_layers"):  # despite the name, a 1 is a layer with RoPE
        return [bool(each) for each in _one_for_each_layer(settings, "no_rope_layers")]
    every = size({"no_rope_layer_interval": 4} | settings, "no_rope_layer_interval")
    return [(layer + 1) % every != 0 for layer in range(num_layers(settings))]


def _with_shared_layers(settings: Settings, types: list[str]) -> list[str]:
    shared = size(settings, "num_kv_shared_layers", minimum=0)
    if shared >= len(types):
        raise CheckpointError("config.json's num_kv_shared_layers leaves no layer with its own KV")
    return types[: len(types) - shared] + [SHARED] * shared


def _full_at(settings: Settings, places: Container[int], others: str) -> list[str]:
    return [FULL if layer in places else others for layer in range(num_layers(settings))]


def _one_for_each_layer(settings: Settings, name: str) -> list[Any]:
    count = num_layers(settings)
    if not isinstance(settings.get(name), list) or len(settings[name]) != count:
        raise CheckpointError(f"config.json's {name} should list {count} layers")
    return settings[name]


def _list(settings: Settings, name: str) -> list[Any]:
    if not isinstance(settings.get(name), list):
        raise CheckpointError(f"config.json should have a list called {name}")
    return settings[name]
