"""Every answer that the page for weighing a cache can show, with its arithmetic."""

from typing import Any

from minitransformer.checkpoints.cache_size import STATE_BYTES_PER_NUMBER, Layer, cache_size_from
from minitransformer.course.published import PUBLISHED
from minitransformer.model.config import BYTES_PER_NUMBER, SCALE_BYTES
from minitransformer.traffic.units import counted

BILLIONS_OF_WEIGHTS = {
    **{"SmolLM2-135M": 0.135, "LFM2-350M": 0.35, "Qwen3-0.6B": 0.6, "Llama 3.1 8B": 8},
    **{"Gemma 3 27B": 27, "Qwen3.5-27B": 27, "Gemma 4 31B": 31, "Qwen3-Next-80B": 80},
    **{"gpt-oss-120b": 117, "DeepSeek-V3": 671, "GLM-5": 744},
}
CONTEXTS = [2**power for power in range(10, 19)]
KV_DTYPES, WEIGHT_BITS = ["bfloat16", "int8", "float32"], [16, 8, 4]
DEVICES = {
    "H100, 80 GB": 80,
    "T4, 16 GB": 16,
    "RTX 4090, 24 GB": 24,
    "H200, 141 GB": 141,
    "Eight H200s, 1,128 GB": 1128,
}
TIMES = "\N{MULTIPLICATION SIGN}"


def table() -> dict[str, Any]:
    choices = {"contexts": CONTEXTS, "dtypes": KV_DTYPES, "bits": WEIGHT_BITS, "devices": DEVICES}
    return choices | {"models": {name: _model(name) for name in PUBLISHED}}


def shown(num_bytes: int) -> str:
    """To four figures, so that a reader can check the sums."""
    units = {"GB": 1e9, "MB": 1e6, "kB": 1e3}
    unit = next((unit for unit in units if num_bytes >= units[unit]), "kB")
    return f"{num_bytes / units[unit]:,.4g} {unit}"


def _model(name: str) -> dict[str, Any]:
    billions = BILLIONS_OF_WEIGHTS[name]
    weights = {bits: int(billions * 1e9 * bits / 8) for bits in WEIGHT_BITS}

    def sequence(dtype: str, wanted: int) -> dict[str, Any]:
        size = cache_size_from(PUBLISHED[name], dtype)
        tokens = min(wanted, size.context_length or wanted)
        total = size.sequence_bytes(tokens)
        users = {
            bits: [max(gigabytes * 10**9 - taken, 0) // total for gigabytes in DEVICES.values()]
            for bits, taken in weights.items()
        }
        sums = [line for each in size.layers.items() for line in _sums(*each, dtype, tokens)]
        return {"tokens": tokens, **_size(total), "users": users, "sums": sums}

    return {
        "billions": billions,
        "weights": {bits: _size(taken) for bits, taken in weights.items()},
        "sequences": {dtype: [sequence(dtype, n) for n in CONTEXTS] for dtype in KV_DTYPES},
    }


def _size(num_bytes: int) -> dict[str, Any]:
    return {"bytes": num_bytes, "shown": shown(num_bytes)}


def _sums(layer: Layer, count: int, dtype: str, tokens: int) -> list[list[str]]:
    """For one kind of layer: what is being counted, and the sum."""
    layers, lines = counted(count, f"{layer.kind} layer"), []
    if layer.token_bytes:
        widths = " + ".join(map(str, layer.widths))
        numbers = f"({widths})" if len(layer.widths) > 1 else widths
        each = counted(BYTES_PER_NUMBER.get(dtype, 1), "byte")
        terms = [f"{counted(layer.heads, 'head')} {TIMES} {numbers} numbers {TIMES} {each}"]
        if layer.index_width:
            terms.append(f"an index key of {layer.index_width} numbers {TIMES} {each}")
        if dtype == "int8":
            scales = layer.heads * len(layer.widths) + bool(layer.index_width)
            terms.append(f"{counted(scales, 'scale')} {TIMES} {SCALE_BYTES} bytes")
        kept, one = min(tokens, layer.window or tokens), f"{layer.token_bytes:,} bytes"
        total = shown(count * kept * layer.token_bytes)
        lines.append([f"A token in a {layer.kind} layer", f"{' + '.join(terms)} = {one}"])
        lines.append([layers, f"{count} {TIMES} {kept:,} tokens {TIMES} {one} = {total}"])
    if layer.state_bytes:
        state = f"{layer.state_bytes // STATE_BYTES_PER_NUMBER:,} numbers"
        state += f" {TIMES} {STATE_BYTES_PER_NUMBER} bytes = {shown(count * layer.state_bytes)}"
        lines.append([f"{layers}, at any length", f"{count} {TIMES} a state of {state}"])
    return lines
