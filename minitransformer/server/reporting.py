"""Telling of each request: a line on the console, Prometheus counters, and the log."""

import json
import os
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from minitransformer.providers.fields import Json
from minitransformer.server.service import Call, Progress
from minitransformer.store.prefix_store import PrefixStore


class Reporter:
    def __init__(self, show: Callable[[str], object], log: str | Path | None = None) -> None:
        self.show, self.log = show, log
        try:
            self._append("")  # fails now, rather than at the first request
        except OSError as error:
            raise ValueError(f"cannot write the log {log}: {error.strerror}") from error
        self.registry = CollectorRegistry()
        common: Json = {"namespace": "minitransformer", "registry": self.registry}
        self.requests = Counter("requests", "Requests, by their status", ["status"], **common)
        self.tokens = Counter(
            "tokens", "Tokens, by how they are billed", ["model", "kind"], **common
        )
        self.waits = Histogram("time_to_first_token_seconds", "Queueing aside", **common)
        self.in_flight = Gauge("requests_in_flight", "Requests waiting or running", **common)
        self.store = Gauge("store", "The prefix store's counters", ["counter"], **common)

    def finished(self, call: Call, progress: Progress, request: Json, response: Json) -> None:
        usage, model = progress.usage, call.prompt.model
        for kind in ("read", "written", "plain", "output"):
            self.tokens.labels(model, kind).inc(getattr(usage, kind))
        if progress.reply is None:
            ending = "the client left"
        else:
            self.waits.observe(progress.reply.time_to_first_token)
            ending = f"first token {progress.reply.time_to_first_token * 1000:,.0f} ms"
        self.requests.labels(200).inc()
        self.show(
            f"{model}  read {usage.read:,}  written {usage.written:,}  plain {usage.plain:,}  "
            f"{ending}"
        )
        timestamp = datetime.fromtimestamp(call.began, UTC).isoformat()
        try:
            line = {"timestamp": timestamp, "request": request, "response": response}
            self._append(json.dumps(line) + "\n" if self.log else "")
        except OSError as error:
            self.show(f"error: this request is not in the log: {error.strerror}")

    def refused(self, status: int, message: str) -> None:
        self.requests.labels(status).inc()
        self.show(f"{status}  {message[:200]}".replace("\n", " "))

    def metrics(self, store: PrefixStore, in_flight: int) -> bytes:
        self.in_flight.set(in_flight)
        for name, value in vars(store.stats()).items():
            self.store.labels(name).set(value)
        return generate_latest(self.registry)

    def _append(self, text: str) -> None:
        if self.log is not None:  # it holds prompts, so only its owner may read it
            with open(
                self.log, "a", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                file.write(text)
