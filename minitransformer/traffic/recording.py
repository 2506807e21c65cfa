"""An HTTP client for the official SDKs that also writes a log for `explain`. Needs no JAX."""

import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import httpx2

from minitransformer.traffic.keys import endpoint_without_keys
from minitransformer.traffic.private_log import check_private
from minitransformer.traffic.recorded import events_in, log_call, summary_of

LONGEST_DELAY = 0.05  # seconds that a call waits for its line, before the writing goes on alone
_ENDINGS = ("/messages", "/chat/completions", "/responses", "rawPredict", "RawPredict", "/invoke")
_WORKSPACE = (
    "anthropic-organization-id",
    "anthropic-workspace-id",
    "openai-organization",
    "openai-project",
)
_BEGAN = "minitransformer_began"


def recording_client(path: str | Path, **options: Any) -> httpx2.Client:
    """Pass it as an SDK's `http_client`. The `options` are those of `httpx2.Client`."""
    recorder = _Recorder(path)
    return _hooked(httpx2.Client, options, recorder.on_request, recorder.on_response)


def async_recording_client(path: str | Path, **options: Any) -> httpx2.AsyncClient:
    """The same, for `AsyncAnthropic` and `AsyncOpenAI`."""
    recorder = _Recorder(path)

    async def on_request(request: httpx2.Request) -> None:
        recorder.on_request(request)

    async def on_response(response: httpx2.Response) -> None:
        recorder.on_response(response)

    return _hooked(httpx2.AsyncClient, options, on_request, on_response)


def _hooked(kind: Any, options: dict[str, Any], on_request: Any, on_response: Any) -> Any:
    limits = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)  # as the SDKs' own
    client = kind(**{"follow_redirects": True, "limits": limits, **options})
    client.event_hooks["request"].append(on_request)
    client.event_hooks["response"].insert(0, on_response)  # before any hook that reads the body
    return client


class _Recorder:
    def __init__(self, path: str | Path) -> None:
        self.path, self.lock = Path(path).expanduser().absolute(), threading.Lock()
        check_private(self.path)

    def on_request(self, request: httpx2.Request) -> None:
        request.extensions[_BEGAN] = time.time()

    def on_response(self, response: httpx2.Response) -> None:
        request = response.request
        if (
            request.method == "POST"
            and request.url.path.endswith(_ENDINGS)
            and not response.is_redirect
        ):
            response.stream = copy = _Copy(response, self)
            if response.is_closed:  # it came whole, as from a mock
                copy.finish()

    def write(self, response: httpx2.Response, began: float, raw: bytes | None) -> None:
        request = response.request
        try:
            text = (
                response.text
                if raw is None
                else httpx2.Response(200, headers=response.headers, content=raw).text
            )
        except httpx2.DecodingError:
            text = ""
        try:
            who = [response.headers.get(name) or request.headers.get(name) for name in _WORKSPACE]
            body = json.loads(request.content)
            summary = {"status_code": response.status_code, **summary_of(events_in(text))}
            with self.lock:
                log_call(
                    self.path,
                    body,
                    summary,
                    timestamp=request.extensions[_BEGAN],
                    response_began=began,
                    url=endpoint_without_keys(str(request.url)),
                    cache=sha256(ascii([request.url.host, *who]).encode()).hexdigest()[:16],
                )
        except Exception as error:  # a warning could be turned into an error, so it is logged
            logging.getLogger("minitransformer").warning("a call was not recorded: %s", error)


class _Copy(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes a response's bytes on as they come, and records the call when it is closed."""

    def __init__(self, response: httpx2.Response, recorder: _Recorder) -> None:
        self.response, self.recorder, self.began = response, recorder, time.time()
        self.inner: Any = response.stream
        self.chunks: list[bytes] = []

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self.inner:
            self.chunks.append(chunk)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self.inner:
            self.chunks.append(chunk)
            yield chunk

    def close(self) -> None:
        self.finish(b"".join(self.chunks))
        self.inner.close()

    async def aclose(self) -> None:
        self.finish(b"".join(self.chunks))
        await self.inner.aclose()

    def finish(self, raw: bytes | None = None) -> None:
        writer = threading.Thread(
            target=self.recorder.write, args=(self.response, self.began, raw), daemon=False
        )
        with suppress(RuntimeError):  # Python is shutting down
            writer.start()
            writer.join(LONGEST_DELAY)
