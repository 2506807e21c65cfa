"""The kinds of number that weights and KV can be kept in, and their bytes. Needs no JAX."""

from typing import Any

BYTES_PER_NUMBER = {"float32": 4, "bfloat16": 2}
SCALE_BYTES = 4  # an int8 vector is whole numbers, and one float32 to multiply them by


def vector_bytes(numbers: int, kv_dtype: str) -> int:
    check_kv_dtype(kv_dtype)
    return numbers + SCALE_BYTES if kv_dtype == "int8" else numbers * BYTES_PER_NUMBER[kv_dtype]


def check_kv_dtype(dtype: Any) -> None:
    if not isinstance(dtype, str) or dtype not in (*BYTES_PER_NUMBER, "int8"):
        raise ValueError(f"the KV's dtype must be 'float32', 'bfloat16' or 'int8', not {dtype!r}")
