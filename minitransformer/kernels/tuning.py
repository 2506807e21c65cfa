"""The sizes that set the speed, by backend. No answer depends on them, beyond rounding.

The CPU's were measured: docs/performance.md says what else was tried. The accelerators' are
unmeasured. They are larger because every tile and chunk costs an accelerator a launch.
"""

from dataclasses import dataclass

import jax


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """JAX compiles once per shape, so steps are padded up to a few sizes, listed here."""

    # Tokens to a page. Larger pages are read faster, and a page that is part full wastes more.
    page_size: int
    # Keys attended to at a time, in whole pages. A larger tile is faster per key, and wastes more
    # on a short context.
    key_tile: int
    chunk_sizes: tuple[int, ...]  # of a prefill; each is above products.FEW_ROWS, for bit-identity
    chunk_beside_streams: int  # the largest while a stream waits for its turn
    batch_sizes: tuple[int, ...]  # of a decode

    def padded_chunk(self, count: int) -> int:
        return next(size for size in self.chunk_sizes if size >= count)

    def padded_batch(self, count: int) -> int:
        """Past the listed sizes, the next power of two."""
        listed = (size for size in self.batch_sizes if size >= count)
        return next(listed, 2 ** (count - 1).bit_length())


CPU = Tuning(
    page_size=32,
    key_tile=512,
    chunk_sizes=(20, 32, 64, 128, 208, 256),  # 208 cuts the padding in the widest gap
    chunk_beside_streams=128,
    batch_sizes=(1, 4, 8, 16),
)
ACCELERATOR = Tuning(
    page_size=64,
    key_tile=2048,
    chunk_sizes=(64, 256, 1024, 2048),
    chunk_beside_streams=256,
    batch_sizes=(1, 8, 32),
)


def default_tuning() -> Tuning:
    """Call this outside `jit` and pass the result in, so that it is part of what is compiled."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
