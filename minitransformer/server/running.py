"""Listening on a port: in the foreground for the command, or in a thread for a notebook."""

import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import uvicorn

from minitransformer.engine.engine import Engine
from minitransformer.server.access import listen, only_by_our_name
from minitransformer.server.app import Routes
from minitransformer.server.downloads import Connection
from minitransformer.server.reporting import Reporter


class Server(uvicorn.Server):
    def __init__(self, routes: Routes, listener: socket.socket) -> None:
        host, port = listener.getsockname()
        app = only_by_our_name(routes.app, host)
        super().__init__(
            uvicorn.Config(app, http=Connection, log_level="error", timeout_graceful_shutdown=60)
        )
        self.routes, self.listener, self.url = routes, listener, f"http://{host}:{port}"

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            self.routes.service.expire()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.routes.stop()
        await super().shutdown(sockets)


class LocalServer(Server):
    """Serves an engine from a thread, on a free port of this machine, until `stop`."""

    def __init__(
        self,
        engine: Engine,
        name: str = "local",
        *,
        clock: Callable[[], float] = time.time,
        log: str | Path | None = None,
        show: Callable[[str], object] = lambda line: None,
    ) -> None:
        super().__init__(Routes(engine, name, Reporter(show, log), clock), listen("127.0.0.1", 0))
        self._thread = threading.Thread(target=self.run, args=[[self.listener]], daemon=True)
        self._thread.start()
        while not self.started and self._thread.is_alive():
            time.sleep(0.01)

    def stop(self) -> None:
        self.should_exit = True
        self._thread.join()
