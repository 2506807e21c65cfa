"""Watching an engine's steps, by handing its loop another `run`."""

import queue
import threading
from contextlib import contextmanager
from typing import NamedTuple

from minitransformer.engine.snapshot import Snapshot


class Seen(NamedTuple):
    requests: list
    is_prefill: bool
    tokens: list  # those that were run, for all the requests together


@contextmanager
def running_with(engine, wrap):
    """`wrap(run)` gives the function that runs each step meanwhile."""
    model, worker = Snapshot(engine.model), engine.store.worker
    machine = worker.call(lambda: worker.machine_for(model))
    real = machine.runner
    machine.runner = wrap(real)
    try:
        yield
    finally:
        machine.runner = real


class Steps(list):
    def prefilled(self):
        """The prompt tokens that the model really ran, for each request."""
        by_request = {}
        for step in self:
            if step.is_prefill:
                by_request.setdefault(step.requests[0], []).extend(step.tokens)
        return list(by_request.values())

    def batch_sizes(self):
        return [len(step.requests) for step in self if not step.is_prefill]


@contextmanager
def watching(engine):
    steps = Steps()

    def wrap(run):
        def watched(requests, count):
            tokens = [t for r in requests for t in r.tokens[r.lease.length :][:count]]
            steps.append(Seen(list(requests), any(r.is_prefilling for r in requests), tokens))
            return run(requests, count)

        return watched

    with running_with(engine, wrap):
        yield steps


@contextmanager
def gated(engine):
    """Holds every step until the gate is set. `entered` gets an item as each step comes to it."""
    gate = threading.Event()
    gate.entered = queue.Queue()

    def wrap(run):
        def held(requests, count):
            gate.entered.put(None)
            assert gate.wait(60)
            return run(requests, count)

        return held

    with running_with(engine, wrap):
        try:
            yield gate
        finally:
            gate.set()
