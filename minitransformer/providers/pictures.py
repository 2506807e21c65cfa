"""A picture's tokens, which follow from its width and height. From the providers' guides."""

import base64
import io
import math
import re
import warnings

from minitransformer.providers.raw import Json, objects_in

_HEADER = 2**18  # characters of base64, within which a file says how large it is
# By a pattern of the model's name: tokens for the picture and for each tile of 512 pixels...
_BY_TILE = {
    "gpt-4o-mini.*": (2833, 5667),
    r"gpt-4o.*|gpt-4\.1(-2.*)?": (85, 170),
    "o[13].*": (75, 150),
    r"gpt-5(\.1)?(-2.*|-c.*)?": (70, 140),
}
_BY_PATCH = {"o4-mini.*": 1.72, ".*-mini.*": 1.62, ".*-nano.*": 2.46, ".*": 1.2}  # or of 32


def picture_tokens(part: Json, model: str) -> float | None:
    """None for one that is given by a link or an id, or that cannot be opened."""
    fields = {name: value for each in objects_in(part) for name, value in each.items()}
    tiles = next((costs for names, costs in _BY_TILE.items() if re.fullmatch(names, model)), None)
    if tiles and fields.get("detail") == "low":
        return tiles[0]
    data = str(fields.get("data") or fields.get("url") or fields.get("image_url"))
    if (size := _dimensions(data[:_HEADER].rpartition("base64,")[2])) is None:
        return None
    long, short = max(size), min(size)
    if model.startswith("claude"):  # a large one is scaled down; the later models allow more
        is_earlier = re.match(r"claude-\w+-4-([0-6]|2025)", model)
        longest, most = (1568, 1600) if is_earlier else (2576, 4784)
        return min(long * short * min(1, longest / long) ** 2 / 750, most)
    if tiles:
        scale = min(1, 2048 / long, 768 / short)
        return tiles[0] + tiles[1] * math.ceil(long * scale / 512) * math.ceil(short * scale / 512)
    per_patch = next(cost for names, cost in _BY_PATCH.items() if re.fullmatch(names, model))
    return per_patch * min(math.ceil(long / 32) * math.ceil(short / 32), 1536)


def _dimensions(data: str) -> tuple[int, int] | None:
    from PIL import Image  # slow to import, and most logs have no pictures

    try:
        start = io.BytesIO(base64.b64decode(data[: len(data) // 4 * 4]))
        with warnings.catch_warnings(action="ignore"):  # of huge pictures, which we never decode
            return Image.open(start, formats=["PNG", "JPEG", "GIF", "WEBP"]).size
    except (ValueError, OSError, Image.DecompressionBombError):
        return None
