"""Keeping the loops of several processes in step, when one model is spread over them all.

Under `jax.distributed` each process runs the same program, and has its own scheduler and index.
They must decide alike, since each holds only some heads of every page. Given the same calls, three
things could still differ between them: the time, the seed of a request that has none, and how many
calls have arrived when a step ends. So they settle those between them.
"""

import secrets
import zlib
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from minitransformer.engine.request import Request
from minitransformer.model.sharding import from_each_device


class Lockstep:
    """Each method but `clock` waits until every process has called it."""

    def __init__(self, mesh: Mesh, own_clock: Callable[[], float]) -> None:
        self._mesh, self._own_clock, self._now = mesh, own_clock, 0.0

    def clock(self) -> float:
        """The time on the first process, when they last met."""
        return self._now

    def least(self, number: int) -> int:
        """The least of the processes' numbers."""
        return int(self._meet(number, 0)[:, 0].min())

    def agree_on(self, request: Request) -> None:
        asked = zlib.crc32(repr((request.tokens, request.limit, request.options)).encode())
        all_asked, seeds = self._meet(asked, secrets.randbits(53)).T
        if (all_asked != asked).any():
            raise ValueError(
                "this model is spread over several processes, and they made different requests: "
                "each must make the same calls, with the same arguments, in the same order"
            )
        if request.options.seed is None:
            request.sampler.random = np.random.default_rng(int(seeds[0]))

    def _meet(self, first: float, second: float) -> np.ndarray:
        own = np.array([self._own_clock(), first, second], np.float64)
        everyones = from_each_device(own.tobytes(), self._mesh)
        numbers = np.array([np.frombuffer(each, np.float64) for each in everyones])
        self._now = float(numbers[0, 0])
        return numbers[:, 1:]
