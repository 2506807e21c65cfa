"""Argument checks. JAX clamps a bad index where NumPy would raise, so we look first."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from jaxtyping import Int

from minitransformer.model.dtypes import BYTES_PER_NUMBER, check_kv_dtype


def check_type(name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise ValueError(f"{name} must be a {expected.__name__}, not {type(value).__name__}")


def check_integer(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_number(name: str, value: Any, *, allow_zero: bool = False) -> None:
    try:
        is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # an integer too large for a float
        is_number = False
    if not is_number or value < 0 or (value == 0 and not allow_zero):
        bound = "of at least 0" if allow_zero else "above 0"
        raise ValueError(f"{name} must be a finite number {bound}, not {value!r}")


def check_function(name: str, value: Any) -> None:
    if not callable(value):
        raise ValueError(f"{name} must be a function, not {value!r}")


def check_config(config: Any) -> None:
    for name in ("vocab_size", "context_length", "num_layers", "width", "mlp_width"):
        check_integer(name, getattr(config, name), minimum=1)
    for name in ("num_heads", "num_kv_heads", "head_width"):
        check_integer(name, getattr(config, name), minimum=1)
    check_number("rope_base", config.rope_base)
    check_number("norm_epsilon", config.norm_epsilon)
    if config.family not in ("llama", "gemma", "gpt2"):
        raise ValueError(f"family must be 'llama', 'gemma' or 'gpt2', not {config.family!r}")
    check_type("layer_kinds", config.layer_kinds, tuple)
    if len(config.layer_kinds) not in (0, config.num_layers):
        raise ValueError(f"layer_kinds must be empty, or have all {config.num_layers} layers")
    if config.kv_dtype is not None:
        check_kv_dtype(config.kv_dtype)
    if config.dtype not in BYTES_PER_NUMBER:
        raise ValueError(f"dtype must be the string 'float32' or 'bfloat16', not {config.dtype!r}")
    if config.num_heads % config.num_kv_heads:
        raise ValueError(
            f"num_heads ({config.num_heads}) must be a multiple of "
            f"num_kv_heads ({config.num_kv_heads})"
        )
    if config.family != "gpt2" and config.head_width % 2:
        raise ValueError(f"RoPE turns pairs, so head_width must be even, not {config.head_width}")


def check_token_array(tokens: Any) -> None:
    """Check shape and type, which are known even while JAX traces."""
    if tokens.dtype.kind in "US":
        raise ValueError("expected token ids, not text: encode it with a tokenizer first")
    if tokens.dtype.kind == "O":
        raise ValueError("expected a list of token ids; a list of messages goes to `chat`")
    if tokens.ndim != 1:
        raise ValueError(
            f"expected one flat sequence of token ids, not shape {tokens.shape}; "
            "for several prompts, give `generate_many` a list of them, or use jax.vmap"
        )
    if tokens.size == 0:
        raise ValueError("the prompt is empty: at least one token is needed")
    if tokens.dtype.kind not in "iu":
        raise ValueError(f"token ids must be integers, not {tokens.dtype}")


def checked_token_ids(tokens: Any, vocab_size: int) -> Int[np.ndarray, "T"]:
    ids = np.asarray(tokens)
    check_token_array(ids)
    outside = (ids < 0) | (ids >= vocab_size)
    if outside.any():
        position = int(outside.argmax())
        raise ValueError(
            f"token id {ids[position]} at position {position} is outside the vocabulary "
            f"(0 to {vocab_size - 1})"
        )
    return ids.astype(np.int32)
