"""The `record` command."""

import signal
from contextlib import suppress
from pathlib import Path

import uvicorn

from minitransformer.cli.terminal import notice, show_line
from minitransformer.server.access import listen, only_by_our_name
from minitransformer.server.proxy import Proxy

HOST = "127.0.0.1"


def run_record(upstream: str, log: Path, port: int) -> None:
    proxy = Proxy(upstream, log, show_line)
    # As for Ctrl-C, Python then waits until the last lines are written.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listen(HOST, port) as listener, suppress(KeyboardInterrupt):
        port, url = listener.getsockname()[1], proxy.upstream
        if url.host in (HOST, "localhost") and url.port == port:
            raise ValueError(f"the upstream is on port {port} too: give this proxy another --port")
        config = uvicorn.Config(
            only_by_our_name(proxy, HOST),
            lifespan="off",
            ws="none",
            log_level="critical",
            server_header=False,
            date_header=False,
            timeout_graceful_shutdown=2,
        )
        show_line(f"Recording at http://{HOST}:{port}, for {url.scheme}://{url.netloc.decode()}.")
        ending = "" if url.path.strip("/") else ", with /v1 after it for OpenAI's API"
        notice(f"Set your program's base URL to http://{HOST}:{port}{ending}.")
        uvicorn.Server(config).run([listener])
    notice(f"Stopped. Next: minitransformer explain {log}")
