"""The thread that turns the loop, so that callers on any thread share its steps.

Only this thread touches the pages and the index. Other threads send it tasks, which it runs between
steps. So there is no lock to leave held. And Python raises Ctrl-C in the main thread only, so that
can never stop a change halfway.
"""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from minitransformer.engine.machine import Machine
from minitransformer.engine.snapshot import Snapshot

Result = TypeVar("Result")


class Worker:
    def __init__(self, new_machine: Callable[[Snapshot], Machine]) -> None:
        self.machine: Machine | None = None  # the first model to come sets the size of a slot
        self._new_machine = new_machine
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._work, name="minitransformer", daemon=True)
        self._thread.start()
        atexit.register(self._finish)  # Python must not shut down while XLA is running

    def post(self, task: Callable[[], object]) -> None:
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

        if self._is_stopped:
            raise RuntimeError("the store has stopped, because Python is shutting down")
        self.post(run_and_report)
        result, error = outcomes.get()
        if error is not None:
            raise error
        return result

    def wake(self) -> None:
        """Have it look again at whether a step is wanted."""
        self.post(lambda: None)

    def stop(self) -> None:
        self.post(lambda: setattr(self, "_is_stopped", True))

    def machine_for(self, model: Snapshot) -> Machine:
        """For tasks only."""
        self.machine = self.machine or self._new_machine(model)
        if self.machine.layout != model.kv_layout:
            raise ValueError(
                "this store already serves a model whose KV has another shape or dtype, "
                "or is on other devices; give each a PrefixStore of its own"
            )
        return self.machine

    def _work(self) -> None:
        while not self._is_stopped:
            is_wanted = self.machine is not None and self.machine.is_wanted
            # With no step to run, wait for a task. With one, run only the tasks that are there.
            for _ in range(self._tasks.qsize() if is_wanted else 1):
                with suppress(BaseException):  # whoever it concerns has been given the error
                    self._tasks.get()()
            if self.machine is not None and self.machine.is_wanted:
                with suppress(BaseException):
                    self.machine.step()
        self.machine = None
        atexit.unregister(self._finish)

    def _finish(self) -> None:
        self.stop()
        self._thread.join()
