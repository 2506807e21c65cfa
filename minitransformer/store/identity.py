"""What makes two models the same, as far as their KV goes: the config and every weight."""

import hashlib
import weakref

import jax
import numpy as np

from minitransformer.model.transformer import Transformer

# JAX arrays never change, so each is hashed once. Editing a model puts a new array in it.
_digest_by_array_id: dict[int, bytes] = {}


def fingerprint(model: Transformer) -> str:
    digest = hashlib.sha256(repr(model.config).encode())
    for weight in jax.tree.leaves(model):
        digest.update(_array_digest(weight))
    return digest.hexdigest()


def _array_digest(array: jax.Array | np.ndarray) -> bytes:
    if id(array) in _digest_by_array_id:
        return _digest_by_array_id[id(array)]
    # Through a copy, or JAX would keep an accelerator's weights in the host's memory as well.
    numbers = np.ascontiguousarray(jax.device_put(array, may_alias=False))
    digest = hashlib.sha256(numbers.view(np.uint8).data).digest()
    if isinstance(array, jax.Array):  # a NumPy array can be edited in place
        _digest_by_array_id[id(array)] = digest
        weakref.finalize(array, _digest_by_array_id.pop, id(array), None)  # ids are reused
    return digest
