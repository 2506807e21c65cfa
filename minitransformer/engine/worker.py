"""The thread that turns the loop, so that callers on any thread share its steps.

Only this thread touches the pages and the index. Other threads send it tasks, which it runs between
steps. So there is no lock to leave held. And Python raises Ctrl-C in the main thread only, so that
can never stop a change halfway.
"""

import atexit
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from minitransformer.engine.machine import Machine
from minitransformer.engine.snapshot import Snapshot

Result = TypeVar("Result")
Task = Callable[[], object]


class Worker:
    """Its thread refers to it weakly, and ends when it is dropped."""

    def __init__(self, new_machine: Callable[[Snapshot], Machine]) -> None:
        self.machine: Machine | None = None  # the first model to come sets the size of a slot
        self._new_machine = new_machine
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        weakref.finalize(self, self._tasks.put, None)
        arguments = weakref.ref(self), self._tasks
        self._thread = threading.Thread(target=_work, args=arguments, daemon=True)
        self._thread.start()

    def post(self, task: Task) -> None:
        """Have a task run, and do not wait. Safe anywhere, even during garbage collection."""
        self._tasks.put(task)

    def call(self, task: Callable[[], Result]) -> Result:
        """Have a task run, and return or raise what it does."""
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def run_and_report() -> None:
            try:
                outcomes.put((task(), None))
            except BaseException as error:
                outcomes.put((None, error))

        if not self._thread.is_alive():
            raise RuntimeError("the store's thread has ended, as it does at exit and in a fork")
        self.post(run_and_report)
        result, error = outcomes.get()
        if error is not None:
            raise error
        return result

    def machine_for(self, model: Snapshot) -> Machine:
        """For tasks only."""
        self.machine = self.machine or self._new_machine(model)
        if self.machine.layout != model.kv_layout:
            raise ValueError(
                "this store already serves a model whose KV has another shape or dtype, "
                "or is on other devices; give each a PrefixStore of its own"
            )
        self.machine.agree_on_the_time()  # every task that uses the pages starts here
        return self.machine

    def step_if_wanted(self) -> bool:
        """For its own thread only."""
        if self.machine is None or not self.machine.is_wanted:
            return False
        with suppress(BaseException):  # the requests concerned have been given the error
            self.machine.step()
        return True


def _work(worker: "weakref.ref[Worker]", tasks: "SimpleQueue[Task | None]") -> None:
    atexit.register(at_exit := partial(_stop, tasks, threading.current_thread()))
    has_stepped = False
    while True:
        # After a step, run only the tasks that are there. Otherwise wait for one.
        for _ in range(tasks.qsize() if has_stepped else 1):
            if (task := tasks.get()) is None:
                atexit.unregister(at_exit)
                return
            with suppress(BaseException):
                task()
            del task  # like `alive` below, it would keep the worker from being dropped
        alive = worker()
        has_stepped = alive is not None and alive.step_if_wanted()
        del alive


def _stop(tasks: "SimpleQueue[Task | None]", thread: threading.Thread) -> None:
    """Python must not shut down while XLA is running."""
    tasks.put(None)
    thread.join()
