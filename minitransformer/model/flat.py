"""A model as compiled code, which runs a layer at a time.

One compiled program serves every layer of a kind, since such layers differ only in their weights,
and weights are arguments. So compiling takes no longer for a deep model than a shallow one.

For that, each layer is *flattened*: taken apart into a list of its arrays, and its *structure*,
which is everything else. JAX would do so itself on every call, but too slowly for a decode.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, ArrayLike, Float, Int

from minitransformer.kernels.packing import quick_to_write
from minitransformer.kernels.tuning import XLA_OPTIONS, Tuning
from minitransformer.model.block import Block, LayerCache, Step
from minitransformer.model.config import Kind, LayerKind
from minitransformer.model.states import States, state_shapes
from minitransformer.model.transformer import Transformer

HEADS = "heads"  # the name of the axis along which `shard` lays out several devices


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    weights: list[Array]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, module: Any) -> "Flat":
        weights, structure = jax.tree.flatten(module)
        if functions := [weight for weight in weights if callable(weight)]:
            raise ValueError(f"{functions[0]} stands in for weights: assign it as nnx.static(...)")
        # A NumPy array can be edited in place, so it is copied.
        weights = [jax.device_put(w.copy()) if isinstance(w, np.ndarray) else w for w in weights]
        return cls(weights, _first_equal(structure))

    def module(self) -> Any:
        return jax.tree.unflatten(self.structure, self.weights)


@lru_cache(maxsize=1024)
def _first_equal(structure: Any) -> Any:
    """Equal structures become one object, which is far quicker to recognise at each call."""
    return structure


class FlatModel:
    """A model as it is now. Editing it later cannot change a request that is under way."""

    def __init__(self, model: Transformer) -> None:
        self.config, self.state_bytes = model.config, model.config.state_bytes
        self.blocks = [Flat.of(block) for block in model.blocks]
        # What is left without them: the embedding, and the unembedding.
        self.ends = Flat.of(jax.tree.map(_unless_a_block, model, is_leaf=_is_a_block))
        self.kinds = [block.kind for block in model.blocks]
        self.windows = {kind.window for kind in self.kinds if isinstance(kind, LayerKind)}
        self.cache_shapes = [
            block.cache_shapes(block.config, 1) if block.kind.keeps_kv else None
            for block in model.blocks
        ]

    def run(
        self,
        tokens: Int[ArrayLike, "T"],
        step: Step,
        caches: list[Any],
        tuning: Tuning,
        donate: bool,
        states: Sequence[States] = (),  # a hybrid's, for each sequence in the step
    ) -> tuple[Float[Array, "T D"], list[States]]:
        """The last layer's vectors, and the new states. Each of `caches` gets its update."""
        x, step = embed(self.ends, tokens, step)
        # Inside a caller's own `jit`, that one decides on donation and the compiler's options.
        in_place = donate and not isinstance(x, jax.core.Tracer)
        run_blocks = run_blocks_in_place if in_place else _run_blocks
        by_layer = []
        for group in self.groups(tuning, len(x)):  # mostly of one layer each
            read_only = self.read_only(group, caches, states)
            x, caches[group], new = run_blocks(
                self.blocks[group], x, step, caches[group], read_only
            )
            by_layer += new
        return x, [tuple(own and own[n] for own in by_layer) for n in range(len(states))]

    def groups(self, tuning: Tuning, num_tokens: int) -> list[slice]:
        """A layer that reads another's KV is never in its program, which overwrites that KV."""
        count = len(self.kinds)
        first = next((n for n, kind in enumerate(self.kinds) if kind.reads is not None), count)
        readers = tuning.layer_groups(count, num_tokens, first)
        return tuning.layer_groups(first, num_tokens) + readers

    def read_only(self, group: slice, caches: Sequence[Any], states: Sequence[States]) -> list[Any]:
        """For each layer that has no KV of its own: another's, or every sequence's state."""

        def of(layer: int, kind: Kind) -> Any:
            if kind.reads is not None:
                return caches[kind.reads]
            return None if kind.keeps_kv else [own[layer] for own in states]

        return [of(layer, self.kinds[layer]) for layer in range(group.start, group.stop)]

    def logits(
        self, x: Float[Array, "T D"], wanted: Int[ArrayLike, "*n"] | None = None
    ) -> Float[Array, "*n V"]:
        """For all tokens, or the `wanted` ones. Each takes a product with the whole vocabulary."""
        return _unembed(self.ends, x if wanted is None else _take(x, wanted))

    @cached_property
    def weights(self) -> list[Array]:
        return [weight for part in (*self.blocks, self.ends) for weight in part.weights]

    @cached_property
    def state_shapes(self) -> Any:
        return state_shapes(self.config, self.placement()) if self.state_bytes else ()

    @cached_property
    def structures(self) -> list[Any]:
        return [part.structure for part in (*self.blocks, self.ends)]

    @cached_property
    def identity(self) -> tuple[int, ...]:
        """Requests whose models have the same identity can run in one batch."""
        return tuple(map(id, self.structures + self.weights))

    def placement(self, *split: str) -> Sharding:
        """On the model's device. With several, each has all of an array, or its own HEADS."""
        sharding = self.weights[0].sharding
        if not isinstance(sharding, NamedSharding):
            return sharding
        axes = (axis for axis in split if axis in sharding.mesh.axis_names)
        return NamedSharding(sharding.mesh, PartitionSpec(*axes))


def _is_a_block(part: Any) -> bool:
    return isinstance(part, Block)


def _unless_a_block(part: Any) -> Any:
    return None if _is_a_block(part) else part


@jax.jit
def embed(ends: Flat, tokens: Int[Array, "T"], step: Step) -> tuple[Float[Array, "T D"], Step]:
    """The step is passed through, so that its arrays go to the device once, not for each layer."""
    return whole_everywhere(ends.module().embed(tokens, step.positions)), step


def _blocks(
    blocks: Sequence[Flat],
    x: Float[Array, "T D"],
    step: Step,
    caches: Sequence[LayerCache | None],
    read_only: Sequence[Any],
) -> tuple[Float[Array, "T D"], list[LayerCache | None], list[Any]]:
    updated, states = [], []
    for block, cache, other in zip(blocks, caches, read_only, strict=True):
        x, new = block.module()(x, step, jax.tree.map(quick_to_write, cache) or other)
        updated.append(cache and jax.tree.map(lambda now, was: now.view(was.dtype), new, cache))
        states.append(None if cache else jax.tree.map(whole_everywhere, new))
    return whole_everywhere(x), updated, states


_run_blocks = jax.jit(_blocks)
# Donation lets XLA write into the caches' buffers, where it would otherwise copy them.
run_blocks_in_place = jax.jit(_blocks, donate_argnames="caches", compiler_options=XLA_OPTIONS)

# Compiled apart, so that steps of every length share one `_unembed`. Past the end it reads NaN.
_take = jax.jit(partial(jnp.take, axis=0, mode="fill"))


@jax.jit
def _unembed(ends: Flat, x: Float[Array, "*n D"]) -> Float[Array, "*n V"]:
    logits = ends.module().unembed(jnp.atleast_2d(x))
    return whole_everywhere(logits.reshape(*x.shape[:-1], -1))


def whole_everywhere(array: Array) -> Array:
    """If the model is on several devices, give each all of a result. On one, this does nothing."""
    mesh = jax.typeof(array).sharding.mesh
    if set(mesh.axis_types) != {AxisType.Auto}:  # no mesh, or one that its user steers by hand
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
