"""How every figure here is timed."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from minitransformer.model.checks import check_integer

METHOD = (
    "The cases of a comparison take turns, round after round, so that drift touches all alike. "
    "The device is idle before a timer starts, and results are ready before it stops. A call that "
    "compiles is never a sample, and XLA's compile time is reported apart. A case's first call is "
    "a warm-up unless it takes over a second. Quick cases get extra rounds. A figure is the "
    "median, with the fastest and slowest sample as its spread."
)
MOST_ROUNDS = 30
Name = TypeVar("Name")


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    median: float
    fastest: float
    slowest: float
    samples: int
    compile_time: float


class Seconds(float):
    """A case returns this when only a part of it counts, and it has timed that part itself."""


@dataclass(frozen=True)
class Timer:
    rounds: int = 3
    seconds_per_case: float = 0.3  # rounds are added, up to MOST_ROUNDS, until this is spent
    progress: Callable[[str], object] = lambda description: None
    clock: Callable[[], float] = time.perf_counter

    def __post_init__(self) -> None:
        check_integer("rounds", self.rounds, minimum=1)

    def time(self, case: Callable[[], Any], title: str = "timing") -> Timing:
        """Time one function, which must return the arrays that it computes."""
        return self.compare({title: case}, title)[title]

    def compare(
        self, cases: Mapping[Name, Callable[[], Any]], title: str = "timing"
    ) -> dict[Name, Timing]:
        """Time several functions in turns."""
        samples: dict[Name, list[float]] = {name: [] for name in cases}
        compile_time = dict.fromkeys(cases, 0.0)
        done, deadline = 0, self.clock() + self.seconds_per_case * len(cases)
        while done < self.rounds or (done < MOST_ROUNDS and self.clock() < deadline):
            for number, (name, case) in enumerate(cases.items(), start=1):
                self.progress(f"{title}: round {done + 1}, case {number} of {len(cases)}")
                started = self.clock()
                seconds, compiling = self._call(case)
                if compiling or (done == 0 and seconds < 1):
                    compile_time[name] += compiling
                    deadline += self.clock() - started  # a warm-up uses up no rounds
                    seconds, compiling = self._call(case)
                if compiling:
                    raise ValueError(f"{name!r} compiles on every call: jit it once, outside it")
                samples[name].append(seconds)
            done += 1
        return {
            name: Timing(statistics.median(taken), min(taken), max(taken), done, compile_time[name])
            for name, taken in samples.items()
        }

    def _call(self, case: Callable[[], Any]) -> tuple[float, float]:
        """Seconds taken, and seconds spent compiling."""
        jax.block_until_ready(jax.live_arrays())  # JAX returns early, and earlier work may remain
        with compilations() as compiled:
            started = self.clock()
            result = jax.block_until_ready(case())
            elapsed = self.clock() - started
        return float(result) if isinstance(result, Seconds) else elapsed, sum(compiled)


@contextmanager
def compilations() -> Iterator[list[float]]:
    """Collects the seconds that XLA takes for each program that it compiles meanwhile."""
    durations: list[float] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            durations.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
