"""Attention as one kernel, NVIDIA's cuDNN, which never writes the scores to the GPU's memory.

It does what `tiled` does, with tiles so small that they stay inside the GPU's cores.
"""

from functools import partial
from typing import Literal

import jax
from jaxtyping import Array, Bool, Float, Int


def fused_attention(
    queries: Float[Array, "K G T H"],
    keys: Float[Array, "K S H"],
    values: Float[Array, "K S H"],
    visible: Bool[Array, "T S"],
    length: Int[Array, ""],
    implementation: Literal["cudnn", "xla"],
) -> Float[Array, "K G T H"]:
    """The first `length` keys are in use, and the kernel skips the others.

    `is_causal=True` would be silently wrong here. It lines the first query up with the first key,
    and after a cached prefix the first query comes later.
    """
    heads, groups, rows, head_width = queries.shape
    keys, values = keys.swapaxes(0, 1)[None], values.swapaxes(0, 1)[None]  # [1, S, K, H]
    by_token = queries.reshape(heads * groups, rows, head_width).swapaxes(0, 1)[None]
    attend = partial(
        jax.nn.dot_product_attention, mask=visible[None, None], key_value_seq_lengths=length[None]
    )
    attended = jax.lax.platform_dependent(  # a machine with a GPU can still run a model on its CPU
        by_token,
        keys,
        values,
        cuda=partial(attend, implementation=implementation),
        default=partial(attend, implementation="xla"),
    )
    return attended[0].swapaxes(0, 1).reshape(queries.shape)
