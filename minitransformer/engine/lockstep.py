"""Keeping the loops of several processes in step, when one model is spread over them all.

Under `jax.distributed` each process runs the same program, and has its own scheduler and index.
They must decide alike, since each holds only some heads of every page. A loop turns only while its
caller waits, so the same calls from one thread give the same steps. Two things could still differ:
the time, and the seed of a request that has none. Both are taken from the first process.
"""

import secrets
import zlib
from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from minitransformer.engine.request import Request
from minitransformer.model.sharding import from_each_device

STEPS_PER_CLOCK_READING = 32  # each reading is an exchange, for which the devices stand idle


class Lockstep:
    """Each method but `clock` may wait until every process has called it."""

    def __init__(self, mesh: Mesh, own_clock: Callable[[], float]) -> None:
        self._mesh, self._own_clock = mesh, own_clock
        self._now, self._steps = 0.0, 0

    def clock(self) -> float:
        """The first process's time, when it was last read."""
        return self._now

    def read_the_clock(self) -> None:
        self._now = self.exchange(self._own_clock())[0]

    def count_a_step(self) -> None:
        self._steps += 1
        if self._steps % STEPS_PER_CLOCK_READING == 0:
            self.read_the_clock()

    def agree_on(self, request: Request) -> None:
        asked = zlib.crc32(repr((request.tokens, request.limit, request.options)).encode())
        if set(self.exchange(asked)) != {asked}:
            raise ValueError(
                "this model is spread over several processes, and they made different requests: "
                "each must make the same calls, with the same arguments, in the same order"
            )
        if request.options.seed is None:
            seed = self.exchange(secrets.randbits(53))[0]  # as many bits as a float holds
            request.sampler.random = np.random.default_rng(int(seed))

    def exchange(self, own: float) -> list[float]:
        """Every process's number, starting with the first's."""
        everyones = from_each_device(np.float64(own).tobytes(), self._mesh)
        return np.frombuffer(b"".join(everyones), np.float64).tolist()
