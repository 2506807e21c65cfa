"""The sizes and choices that set the speed, by backend. No answer depends on them, beyond rounding.

The CPU's were chosen by timing, and the accelerators' are unmeasured.

An accelerator is so quick that its danger is standing idle. So its steps are large, and a decode
is never made to wait for the *host*, which is the CPU that runs Python and hands it work.
"""

from dataclasses import dataclass

import jax

LARGEST_TILE = 2**15  # of a decode, which has few queries and so few scores
# For the layers' programs that update a cache in place. A caller's own `jit` does not get them.
XLA_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # by default, half of an AVX-512 register goes unused
    "xla_backend_optimization_level": 2,  # 3 takes longer to compile
}


@jax.tree_util.register_static  # it is a part of what is compiled
@dataclass(frozen=True)
class Tiling:
    """How one step's attention goes through the keys."""

    tile: int  # keys at a time
    span: int | None = None  # keys in all. With None, a loop finds the last one as it runs
    # Skip some work that the mask would hide: take half a tile of queries at a time, and leave out
    # the second half of their last tile of keys if they see none of it.
    by_halves: bool = False

    def within(self, num_keys: int) -> "Tiling":
        """For a layer whose window lets it see at most so many."""
        if self.span is None:
            return self
        span = min(self.span, _padded(num_keys, ()))
        return Tiling(min(self.tile, span), span)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """JAX compiles once per shape, so steps are padded up to a few sizes, listed here."""

    # Tokens to a page. Larger pages are read faster, and a page that is part full wastes more.
    page_size: int
    # Keys attended to at a time, in whole pages. A larger tile is faster per key, and wastes more
    # on a short context.
    key_tile: int
    chunk_sizes: tuple[int, ...]  # of a prefill; each is above products.FEW_ROWS, for bit-identity
    step_overhead: int  # one more step of a prefill takes about as long as so many more tokens
    chunk_beside_streams: int  # the largest while a stream waits for its turn
    batch_sizes: tuple[int, ...]  # of a decode
    # On a GPU, the host decides each turn of a loop whose end is not known in advance. To have no
    # such loop, a decode pads its context to one of these sizes, which are in whole pages.
    spans: tuple[int, ...] = ()
    # The most layers in one compiled program. More take longer to compile, and leave the host fewer
    # programs to start. That matters most in the shortest step, which is one sequence's decode.
    layers_per_program: int = 1
    layers_per_program_for_one_token: int = 1
    runs_ahead: bool = False  # start the next step before reading the result of this one

    def next_chunk(self, num_left: int) -> int:
        """How many of a prompt's tokens to run now. Two steps can beat one that is much padding."""
        unpadded = max((size for size in self.chunk_sizes if size <= num_left), default=num_left)
        if num_left >= self.chunk_sizes[-1]:
            return unpadded
        in_two = unpadded + self.step_overhead + self.padded_chunk(num_left - unpadded)
        return unpadded if in_two < self.padded_chunk(num_left) else num_left

    def padded_chunk(self, count: int) -> int:
        return _padded(count, self.chunk_sizes)

    def padded_batch(self, count: int) -> int:
        return _padded(count, self.batch_sizes)

    def layer_groups(self, end: int, num_tokens: int, start: int = 0) -> list[slice]:
        """These layers in groups of equal size, so that one program can serve them all."""
        most = self.layers_per_program_for_one_token if num_tokens == 1 else self.layers_per_program
        size = max(size for size in range(1, most + 1) if (end - start) % size == 0)
        return [slice(first, first + size) for first in range(start, end, size)]

    def piece_widths(self, num_rows: int) -> tuple[int, ...]:
        """In a decode, the rows that share some pages are padded to one of these numbers."""
        narrower = (1,) if self.spans else (4**power for power in range(num_rows.bit_length()))
        return (*(width for width in narrower if width < num_rows), num_rows)

    def piece_pages(self, width: int, num_rows: int) -> int:
        """Pages that few of a batch's rows share come in short pieces, which waste less padding."""
        longest = min(self.key_tile, *self.spans) if self.spans else self.key_tile // 2
        return max(longest // self.page_size * width // num_rows, 2)

    def decode_tiling(self, num_keys: int, num_rows: int = 1) -> Tiling:
        if not self.spans:
            # With few queries, a turn of the loop is mostly overhead, so turns are long. But a lone
            # short sequence would then read mostly padding.
            is_short = num_rows == 1 and num_keys <= self.key_tile
            return Tiling(self.key_tile // 2 if is_short else 2 * self.key_tile)
        span = _padded(num_keys, self.spans)
        return Tiling(min(span, LARGEST_TILE), span)

    def prefill_tiling(self, num_tokens: int) -> Tiling:
        """Its steps are long, so a loop's waits for the host matter little.

        Going by halves is more to compile, which only a large chunk repays. And half of a small
        tile would be added up in another order, so that a hit would not be bit-identical.
        """
        is_large = num_tokens >= 128 and self.key_tile >= 512
        return Tiling(self.key_tile, by_halves=is_large and not self.spans)


def _padded(count: int, sizes: tuple[int, ...]) -> int:
    """Past the listed sizes, the next power of two."""
    return next((size for size in sizes if size >= count), 2 ** (count - 1).bit_length())


CPU = Tuning(
    page_size=32,  # 128 would decode only a little faster, and waste four times as much
    key_tile=512,  # 256 is slower on a long context, and 1,024 on a short one
    # 208 cuts the padding in a wide gap. At 512 the matrix products are near their best speed.
    chunk_sizes=(20, 32, 64, 128, 208, 256, 512),
    step_overhead=48,
    chunk_beside_streams=128,
    batch_sizes=(1, 4, 8, 16),
    layers_per_program_for_one_token=3,
)
ACCELERATOR = Tuning(
    page_size=64,
    key_tile=2048,
    chunk_sizes=(64, 256, 1024, 2048),
    step_overhead=1024,
    chunk_beside_streams=256,
    batch_sizes=(1, 8, 32),
    spans=(1024, 4096),
    layers_per_program=5,
    layers_per_program_for_one_token=5,
    runs_ahead=True,
)


def default_tuning() -> Tuning:
    """Call this outside `jit` and pass the result in, so that it is part of what is compiled."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
