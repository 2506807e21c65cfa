"""Every answer that the page for weighing a cache can show."""

from typing import Any

from minitransformer.checkpoints.cache_size import cache_size_from
from minitransformer.course.published import PUBLISHED
from minitransformer.traffic.units import show_bytes

BILLIONS_OF_WEIGHTS = dict(zip(PUBLISHED, (0.135, 0.6, 8, 27, 80, 117, 671), strict=True))
CONTEXTS = [2**power for power in range(10, 19)]
KV_DTYPES, WEIGHT_BITS = ["bfloat16", "int8", "float32"], [16, 8, 4]
DEVICES = {
    "H100, 80 GB": 80,
    "T4, 16 GB": 16,
    "RTX 4090, 24 GB": 24,
    "H200, 141 GB": 141,
    "Eight H200s, 1,128 GB": 1128,
}


def table() -> dict[str, Any]:
    choices = {"dtypes": KV_DTYPES, "bits": WEIGHT_BITS, "devices": DEVICES}
    return choices | {"models": {name: _model(name) for name in PUBLISHED}}


def _model(name: str) -> dict[str, Any]:
    weights = {bits: int(BILLIONS_OF_WEIGHTS[name] * 1e9 * bits / 8) for bits in WEIGHT_BITS}
    sizes = {dtype: cache_size_from(PUBLISHED[name], dtype) for dtype in KV_DTYPES}
    any_size = sizes[KV_DTYPES[0]]
    contexts = [each for each in CONTEXTS if each <= (any_size.context_length or 0)]

    def sequence(size: int) -> dict[str, Any]:
        users = {
            bits: [max(gigabytes * 10**9 - taken, 0) // size for gigabytes in DEVICES.values()]
            for bits, taken in weights.items()
        }
        return {"bytes": size, "shown": show_bytes(size), "users": users}

    return {
        "layers": " and ".join(f"{count} {each.kind}" for each, count in any_size.layers.items()),
        "weights": {bits: {"bytes": n, "shown": show_bytes(n)} for bits, n in weights.items()},
        "contexts": contexts,
        "caches": {
            dtype: {
                "perToken": size.bytes_per_token,
                "sequences": [sequence(size.sequence_bytes(tokens)) for tokens in contexts],
            }
            for dtype, size in sizes.items()
        },
    }
