"""An HTTP client for the official SDKs that also writes a log for `explain`. Needs no JAX."""

import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import httpx2

from minitransformer.providers.raw import Json, parse_object
from minitransformer.traffic.keys import endpoint_without_keys
from minitransformer.traffic.private_log import check_private
from minitransformer.traffic.recorded import events_in, log_call, summary_of

LONGEST_DELAY = 0.05  # seconds that a call waits for its line, before the writing goes on alone
MOST_IN_THE_BACKGROUND = 1000  # Responses calls whose usage is still to come
_ENDINGS = (
    *("/messages", "/chat/completions", "/responses"),
    *("rawPredict", "RawPredict", "/invoke", "/invoke-with-response-stream"),  # Vertex and Bedrock
)
_WORKSPACE = (
    "anthropic-organization-id",
    "anthropic-workspace-id",
    "openai-organization",
    "openai-project",
)
_BEGAN, _RECORDED = "minitransformer_began", "minitransformer_recorded"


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


def is_recorded(response: httpx2.Response) -> bool:
    return response.request.extensions.get(_RECORDED, False)


class _Recorder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.in_the_background: dict[str, tuple[Json, Json]] = {}  # a body and its details, by id
        check_private(self.path)

    def on_request(self, request: httpx2.Request) -> None:
        request.extensions[_BEGAN] = time.time()

    def on_response(self, response: httpx2.Response) -> None:
        request, path = response.request, response.request.url.path.rstrip("/")
        is_a_call = request.method == "POST" and path.endswith(_ENDINGS) and "/threads/" not in path
        is_a_poll = request.method == "GET" and path.rpartition("/")[2] in self.in_the_background
        if (is_a_call or is_a_poll) and not response.is_redirect:
            request.extensions[_RECORDED] = True
            response.stream = copy = _Copy(response, self)
            if response.is_closed:  # it came whole, as from a mock
                copy.finish()

    def write(self, response: httpx2.Response, began: float, raw: bytes | None) -> None:
        request = response.request
        try:
            text = response.text if raw is None else _decoded(response.headers, raw)
            summary = {"status_code": response.status_code, **summary_of(events_in(text))}
            name = str(summary.get("id"))
            if (
                request.method == "GET"
            ):  # its line comes again, with the usage: `explain` merges them
                if "usage" in summary and (earlier := self.in_the_background.pop(name, None)):
                    log_call(self.path, earlier[0], summary, **earlier[1])
                return
            body = parse_object(_decoded(request.headers, request.content))
            who = [response.headers.get(name) or request.headers.get(name) for name in _WORKSPACE]
            details: Json = {
                "timestamp": request.extensions[_BEGAN],
                "response_began": began,
                "url": endpoint_without_keys(str(request.url)),
                "cache": sha256(ascii([request.url.host, *who]).encode()).hexdigest()[:16],
            }
            if body.get("background") and "usage" not in summary:
                self.in_the_background[name] = body, details
                for oldest in [*self.in_the_background][:-MOST_IN_THE_BACKGROUND]:
                    self.in_the_background.pop(oldest, None)
            log_call(self.path, body, summary, **details)
        except Exception as error:  # a warning could be turned into an error, so it is logged
            request.extensions[_RECORDED] = False
            logging.getLogger("minitransformer").warning("a call was not recorded: %s", error)


def _decoded(headers: httpx2.Headers, raw: bytes) -> str:
    """It may be compressed, and it may be cut short."""
    try:
        return httpx2.Response(200, headers=headers, content=raw).text
    except httpx2.DecodingError:
        return ""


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
