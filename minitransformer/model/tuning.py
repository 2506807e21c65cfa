"""The sizes that set the speed, by backend. No answer depends on them, beyond rounding.

The CPU's were measured: docs/performance.md says what else was tried. The accelerators' are
unmeasured. They are larger because every tile and chunk costs an accelerator a launch.
"""

from dataclasses import dataclass

import jax


@dataclass(frozen=True, kw_only=True)
class Tuning:
    # Keys attended to at a time. A larger tile is faster per key, and wastes more on short prompts.
    key_tile: int
    # JAX compiles once per shape, so prompts are cut and padded to these few sizes. None is tiny:
    # XLA has other kernels for very few rows, and they round differently from a cold run's.
    chunk_sizes: tuple[int, ...]
    copy_size: int  # tokens copied at a time, to and from the store
    slab_bytes: int  # memory that the store takes at a time
    batch_sizes: tuple[int, ...]  # `generate_many` pads a batch up to one of these


CPU = Tuning(
    key_tile=512,
    chunk_sizes=(16, 32, 64, 128, 208, 256),  # 208 cuts the padding in the widest gap
    copy_size=256,
    slab_bytes=2**26,
    batch_sizes=(8, 16),
)
ACCELERATOR = Tuning(
    key_tile=2048,
    chunk_sizes=(64, 256, 1024, 2048),
    copy_size=2048,
    slab_bytes=2**28,
    batch_sizes=(8, 32),
)


def tuning() -> Tuning:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
