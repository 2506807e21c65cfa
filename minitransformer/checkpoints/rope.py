"""RoPE's settings in a config.json, and the ways in which it is stretched to a longer context.

Each pair of a head's numbers turns at its own rate. Fast pairs go round many times within the
original context, so the model has seen all their angles. Slow ones have not, and would reach new
angles in a longer one. Every scheme slows those by a `factor`. They differ in what counts as slow.
"""

import math

import numpy as np

from minitransformer.checkpoints.files import CheckpointError
from minitransformer.checkpoints.settings import FULL, WINDOWED, Settings, number, require
from minitransformer.model.config import LayerKind

_ORIGINAL = "original_max_position_embeddings"
_KNOWN = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor", "partial_rotary_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
        *("mscale", "mscale_all_dim", _ORIGINAL),
    ),
}


def rope_settings(settings: Settings, is_windowed: bool = False) -> Settings:
    """transformers 4 saves them at the top level and in `rope_scaling`; 5 in `rope_parameters`."""
    parameters, scaling = (_object(settings, name) for name in ("rope_parameters", "rope_scaling"))
    base = settings.get("rope_theta", 10_000.0)
    if settings["model_type"] == "gemma3_text":  # its windowed layers have a RoPE of their own
        parameters = _object(parameters, WINDOWED if is_windowed else FULL)
        base, scaling = (settings["rope_local_base_freq"], {}) if is_windowed else (base, scaling)
    if settings["model_type"] == "gemma4_text":
        require(settings, "rope_scaling")
        parameters = _object(parameters, WINDOWED if is_windowed else FULL) or {"rope_theta": None}
    part = {"partial_rotary_factor": settings.get("partial_rotary_factor")}
    rope = {"rope_theta": base, **part, **parameters, **scaling}
    kind = (
        scaling.get("rope_type") or scaling.get("type") or rope.get("rope_type") or rope.get("type")
    )
    kind, within = kind or "default", "rope_scaling." if scaling else "rope_parameters."
    if kind in ("dynamic", "longrope"):
        raise CheckpointError(
            f"config.json sets {within}rope_type to {kind!r}, which changes RoPE as a sequence "
            "grows. Keys that were cached earlier would then be wrong, so it is not implemented"
        )
    require({"rope_type": kind}, "rope_type", *_KNOWN, within=within)
    known = {"rope_theta", "rope_type", "type", *_KNOWN[kind]}
    if settings["model_type"] == "qwen3_5_text":  # mRoPE is plain RoPE, if there are no pictures
        known |= {"partial_rotary_factor", "mrope_section", "mrope_interleaved"}
    for name in rope.keys() - known:
        harmless = [1] if name == "partial_rotary_factor" else []
        require(rope, name, *harmless, within=within if name in parameters | scaling else "")
    original = settings.get(_ORIGINAL) or rope.get(_ORIGINAL) or settings["max_position_embeddings"]
    if kind == "yarn" and "factor" in rope and rope["factor"] is None:
        rope["factor"] = number(settings, "max_position_embeddings") / number(
            {_ORIGINAL: original}, _ORIGINAL
        )
    if kind not in ("default", "proportional") and rope.get("factor") is None:
        raise CheckpointError(f"config.json lacks {within}factor")
    return rope | {"rope_type": kind, _ORIGINAL: original}


def rope_kind(rope: Settings, head_width: int) -> LayerKind:
    base, kind = number(rope, "rope_theta"), rope["rope_type"]
    if kind == "default":
        return LayerKind(rope_base=base)
    if kind == "proportional":  # Gemma 4's: only the fastest pairs turn at all
        turning = int(number(rope, "partial_rotary_factor", 1) * head_width // 2)
        speed = 1 / number(rope, "factor", 1)
        return LayerKind(
            rope_base=base, rope_speeds=tuple(speed * (n < turning) for n in range(head_width // 2))
        )
    factor, pairs, query_scale = number(rope, "factor"), np.arange(head_width // 2), 1.0
    turns = number(rope, _ORIGINAL) / (2 * math.pi) / base ** (2 * pairs / head_width)
    if kind == "linear":
        slowed = np.ones(len(pairs))
    elif kind == "llama3":  # by how many turns a pair makes in the original context
        few, many = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
        slowed = np.interp(turns, [few, many], [1, 0])
    else:  # the same, but by the pair's number; and the softmax is sharpened to match
        first, last = (
            head_width * math.log(turns[0] / number(rope, name, usual)) / (2 * math.log(base) or 1)
            for name, usual in (("beta_fast", 32), ("beta_slow", 1))
        )
        first, last = (
            (math.floor(first), math.ceil(last)) if rope.get("truncate", True) else (first, last)
        )
        first, last = max(first, 0), min(last, head_width - 1)
        slowed = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        query_scale = _sharpening(rope, factor) ** 2  # transformers puts it on keys and queries
    speeds = tuple((1 - slowed + slowed / factor).tolist())
    return LayerKind(rope_base=base, rope_speeds=speeds, query_scale=query_scale)


def stretched_context(rope: Settings) -> int:
    """A YaRN checkpoint often leaves `max_position_embeddings` as it was before the stretch."""
    return (
        int(number(rope, "factor") * number(rope, _ORIGINAL)) if rope["rope_type"] == "yarn" else 0
    )


def _sharpening(rope: Settings, factor: float) -> float:
    def by(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    usual = by(number(rope, "mscale")) / by(number(rope, "mscale_all_dim")) if has_both else by(1)
    return number(rope, "attention_factor", usual)


def _object(settings: Settings, name: str) -> Settings:
    if not isinstance(value := settings.get(name) or {}, dict):
        raise CheckpointError(f"config.json: {name} should be an object, not {value!r}")
    return value
