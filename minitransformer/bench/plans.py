"""What to measure: sizes that suit each backend."""

from dataclasses import dataclass, replace

import jax

from minitransformer.model.config import BYTES_PER_NUMBER, Config
from minitransformer.model.costs import weight_bytes
from minitransformer.model.shapes import SHAPES
from minitransformer.store.pool import free_bytes


@dataclass(frozen=True)
class Plan:
    """The sizes of one run. The defaults are a quick run on a CPU."""

    shape: str = "15M"
    dtype: str = "float32"
    rounds: int = 3
    model_lengths: tuple[int, ...] = (256, 512, 1024, 2048, 4096)
    attention_lengths: tuple[int, ...] = (256, 512, 1024, 2048, 4096, 8192)
    head_widths: tuple[int, ...] = (16, 32, 64, 128)
    width_sweep_length: int = 1024
    prefixes: tuple[int, ...] = (500, 1000, 2000, 4000)
    suffixes: tuple[int, ...] = (32, 200)
    contexts: tuple[int, ...] = (200, 500, 1000, 2000, 4000)
    # (cached, new) for the roofline and for other libraries; one new token is a decode step
    cases: tuple[tuple[int, int], ...] = (
        (0, 256),
        (0, 1024),
        (0, 4200),
        (4000, 200),
        (4000, 32),
        (200, 1),
        (2000, 1),
    )
    # requests, their shared prefix, and the new tokens in and out of each
    queue: tuple[int, int, int, int] = (100, 4000, 32, 16)
    arrivals: int = 32  # requests at each load
    loads: tuple[float, ...] = (0.5, 1, 1.5, 2)
    long_prompt: int = 3000  # prefilled while another request streams
    matrix_size: int = 2048
    stream_bytes: int = 2**29  # read to measure bandwidth; far more than a processor caches
    capacity: int = 8192  # one for every suite, so that they share compiled code

    @property
    def config(self) -> Config:
        if self.shape not in SHAPES:
            raise ValueError(f"shape must be one of {', '.join(SHAPES)}, not {self.shape!r}")
        return replace(SHAPES[self.shape], dtype=self.dtype)


_CPU_FULL = Plan(
    shape="135M",
    model_lengths=(256, 512, 1024, 2048, 4096, 8192),
    attention_lengths=(256, 512, 1024, 2048, 4096, 8192, 16_384),
    head_widths=(16, 32, 64, 128, 256),
)
_ACCELERATOR_QUICK = replace(
    _CPU_FULL, shape="1B", dtype="bfloat16", matrix_size=8192, stream_bytes=2**31
)
_ACCELERATOR_FULL = replace(
    _ACCELERATOR_QUICK,
    rounds=5,
    model_lengths=(*_CPU_FULL.model_lengths, 16_384),
    attention_lengths=(*_CPU_FULL.attention_lengths, 32_768),
    width_sweep_length=4096,
    prefixes=(500, 1000, 2000, 4000, 8000),
    contexts=(200, 500, 1000, 2000, 4000, 8000),
    capacity=16_384,
)


def plan_for(
    backend: str, *, full: bool = False, shape: str | None = None, dtype: str | None = None
) -> Plan:
    """The plan for a `jax.default_backend()`."""
    quick, thorough = (
        (Plan(), _CPU_FULL) if backend == "cpu" else (_ACCELERATOR_QUICK, _ACCELERATOR_FULL)
    )
    plan = thorough if full else quick
    return replace(plan, shape=shape or plan.shape, dtype=dtype or plan.dtype)


def with_head_width(config: Config, head_width: int) -> Config:
    """One layer with as many heads as `config`, and every width scaled to suit these heads."""
    width = config.num_heads * head_width
    mlp_width = config.mlp_width * width // config.width
    return replace(
        config,
        num_layers=1,
        vocab_size=256,
        width=width,
        mlp_width=mlp_width,
        head_width=head_width,
    )


def bytes_needed(plan: Plan) -> int:
    """An upper estimate: the model, plus the most that any one suite adds to it."""
    config = plan.config
    widest = with_head_width(config, max(plan.head_widths))
    extras = (
        2 * 4 * config.vocab_size * config.width,  # drawing the largest table, in float32
        5 * plan.capacity * config.kv_bytes_per_token,  # caches, a store and a copy in flight
        3 * weight_bytes(widest),
        2 * plan.stream_bytes + 3 * plan.matrix_size**2 * BYTES_PER_NUMBER[plan.dtype],
    )
    return weight_bytes(config) + max(extras) + 2**29  # and room for XLA to work in


def check_fits(plan: Plan, copies: int = 1) -> None:
    needed, free = copies * bytes_needed(plan), free_bytes(jax.devices()[0])
    if needed > free:
        raise ValueError(
            f"shape {plan.shape} in {plan.dtype} needs about {needed / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB are free: choose a smaller --shape"
        )
