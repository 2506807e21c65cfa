"""One call's news, on its way from the engine's thread to its client."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from minitransformer.engine.request import Cancelled
from minitransformer.server.limits import Refusal
from minitransformer.server.service import Ending, Event, Progress

CLIENT_LEFT, SERVER_STOPPED = "the client left", "the server stopped"


class Answer:
    """The engine never waits for a client, and `report` hears the ending even if nobody reads."""

    def __init__(self, report: Callable[[Ending], None]) -> None:
        self.has_ended = asyncio.Event()
        self._report, self._loop = report, asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    def tell(self, event: Event) -> None:
        """For the engine's thread."""
        with suppress(RuntimeError):  # the server was stopped by force, and its loop has gone
            self._loop.call_soon_threadsafe(self._receive, event)

    async def events(self) -> AsyncIterator[Progress | str]:
        """A Progress, the reply's text in pieces, and a last Progress, which has the reply."""
        while not isinstance(event := await self._events.get(), Ending):
            yield event
        if event.error is None and event.progress is not None:
            yield event.progress
        else:  # the request was checked, so it is not at fault
            raise Refusal(503 if isinstance(event.error, Cancelled) else 500, str(event.error))

    def _receive(self, event: Event) -> None:
        self._events.put_nowait(event)
        if isinstance(event, Ending):
            self.has_ended.set()
            self._report(event)
