"""One thread runs the engine, so that the event loop stays free to answer /health."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from minitransformer.server.limits import Refusal

Event = TypeVar("Event")
_DONE = object()


class Worker:
    """Runs jobs in the order that they come. One can be ended between events, not within one."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self.stopping = False

    async def run(self, job: Callable[[], Iterator[Event]]) -> AsyncGenerator[Event]:
        """A job's events. A slow reader does not hold it up, and one that leaves ends it."""
        loop, left = asyncio.get_running_loop(), threading.Event()
        events: asyncio.Queue[Any] = asyncio.Queue()

        def work() -> None:
            steps = job()
            while not left.is_set():
                if self.stopping:
                    raise Refusal(503, "the server is shutting down")
                if (event := next(steps, _DONE)) is _DONE:
                    return
                loop.call_soon_threadsafe(events.put_nowait, event)

        working = loop.run_in_executor(self._thread, work)
        working.add_done_callback(lambda _: events.put_nowait(_DONE))
        try:
            while (event := await events.get()) is not _DONE:
                yield event
            await working
        except ValueError as error:  # the request was checked, so the model is at fault
            raise Refusal(500, str(error)) from error
        finally:
            left.set()
            working.cancel()
