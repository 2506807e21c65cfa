"""The `serve` command."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from minitransformer.cli.loading import load_engine
from minitransformer.cli.terminal import notice, notices, show_line
from minitransformer.model.checks import check_integer, check_number
from minitransformer.server.access import listen
from minitransformer.server.app import Routes
from minitransformer.server.reporting import Reporter
from minitransformer.server.running import Server

MOST_TIME_SCALE = 10_000


def run_server(
    model: str,
    host: str,
    port: int,
    time_scale: float,
    log: Path | None,
    store_mb: int,
    store_dir: Path | None,
    disk_mb: int | None,
    engine_options: dict[str, Any],
) -> None:
    check_integer("--store-mb", store_mb, minimum=1)
    clock, reporter = scaled_clock(time_scale), Reporter(show_line, log)
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        memory = {"max_bytes": store_mb * 2**20, "ttl": None}
        engine = load_engine(model, store_dir, disk_mb, memory, **engine_options)
        server = Server(Routes(engine, model, reporter, clock), listener)
        with notices.status("Compiling"):
            engine.warm_up()
        show_line(f"Serving at {server.url}. {model} writes every reply, and any key will do.")
        notice(f'  Anthropic(base_url="{server.url}", api_key="any")')
        notice(f'  OpenAI(base_url="{server.url}/v1", api_key="any")')
        server.run([listener])
    notice("Stopped.")


def scaled_clock(scale: float) -> Callable[[], float]:
    """Starts at the real time, and never goes back."""
    check_number("--time-scale", scale)
    if scale > MOST_TIME_SCALE:
        raise ValueError(f"--time-scale must be at most {MOST_TIME_SCALE:,}")
    epoch, started = time.time(), time.monotonic()
    return lambda: epoch + scale * (time.monotonic() - started)
