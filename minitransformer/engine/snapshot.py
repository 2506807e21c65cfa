"""A model as a request found it, and the name that its KV is stored under."""

import weakref
from functools import cached_property
from hashlib import sha256
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from minitransformer.model.checks import check_type
from minitransformer.model.config import Config
from minitransformer.model.sharding import HEADS, from_each_device, mesh_of
from minitransformer.model.transformer import Transformer

# JAX arrays never change, so each is hashed once. Editing a model puts a new array in it.
_digest_by_array_id: dict[int, bytes] = {}


class Snapshot:
    """The model's arrays as they are now, so that editing a weight cannot change a running request.

    They are kept as a flat list, because walking a model takes JAX too long to do at every step.
    """

    def __init__(self, model: Transformer) -> None:
        check_type("model", model, Transformer)
        weights, self.structure = jax.tree.flatten(model)
        # A NumPy array can be edited in place, so it is copied.
        self.weights = [
            w if isinstance(w, jax.Array) else jax.device_put(w.copy()) for w in weights
        ]
        self.config, self.mesh = model.config, mesh_of(model)
        self.spans_processes = not self.weights[0].is_fully_addressable
        self.identity = self.config, *map(id, self.weights)  # equal ones can share a batch

    @property
    def kv_layout(self) -> tuple[object, ...]:
        """Models with equal layouts can keep their KV in one pool."""
        config, devices = self.config, self.mesh or self.weights[0].devices()
        dtype = config.kv_dtype or config.dtype
        return config.num_layers, config.num_kv_heads, config.head_width, dtype, devices

    @property
    def kv_placement(self) -> Sharding | None:
        """Each head's KV belongs on the device that has that head."""
        if self.mesh is not None:
            return NamedSharding(self.mesh, PartitionSpec(HEADS))
        return self.weights[0].sharding if len(self.weights[0].devices()) == 1 else None

    @property
    def everywhere(self) -> Sharding:
        """The placement of an array that each of the model's devices has the whole of."""
        placement = self.weights[0].sharding
        if isinstance(placement, NamedSharding):
            return NamedSharding(placement.mesh, PartitionSpec())
        return placement

    @cached_property
    def fingerprint(self) -> str:
        """KV depends on the config and on every weight, so it is filed under a hash of them all."""
        digests = b"".join(map(_digest, self.weights))
        # Defaults are left out, so that a later release's new setting renames nothing on disk.
        config, usual = vars(self.config), vars(Config())
        settings = sorted((name, value) for name, value in config.items() if value != usual[name])
        return sha256(repr(settings).encode() + digests).hexdigest()


def _digest(array: jax.Array) -> bytes:
    if id(array) not in _digest_by_array_id:
        digest, whole = sha256(), array.is_fully_addressable
        for piece in [array] if whole else [each.data for each in array.addressable_shards]:
            # Through a copy, or JAX would keep an accelerator's weights in the host's memory too.
            numbers = np.ascontiguousarray(jax.device_put(piece, may_alias=False))
            digest.update(numbers.view(np.uint8).data)
        # A process sees only its own part, and must notice a change to any other.
        placement: Any = array.sharding
        parts = [digest.digest()] if whole else from_each_device(digest.digest(), placement.mesh)
        weakref.finalize(array, _digest_by_array_id.pop, id(array), None)  # ids are reused
        _digest_by_array_id[id(array)] = b"".join(parts)
    return _digest_by_array_id[id(array)]
