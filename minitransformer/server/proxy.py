"""A local proxy that passes each call on to one upstream, and records it. Needs no JAX."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

import httpx2
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from minitransformer.server.access import why_refused
from minitransformer.traffic.keys import endpoint_without_keys
from minitransformer.traffic.recording import async_recording_client, is_recorded

MAX_BODY_BYTES = 2**28
# These describe one connection, and not the call.
_OF_THE_CONNECTION = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"te", b"trailer"),
    *(b"host", b"expect", b"proxy-authorization", b"proxy-connection"),
}
Headers = list[tuple[bytes, bytes]]


class Proxy:
    """An ASGI application. `show` is given a line for each call."""

    def __init__(self, upstream: str, log: str | Path, show: Callable[[str], object]) -> None:
        self.upstream, self.show = _checked(upstream), show
        self.client = async_recording_client(
            log,
            follow_redirects=False,
            timeout=httpx2.Timeout(None, connect=30),  # the caller knows how long it will wait
            # A company's proxy only tunnels HTTPS. It would read plain HTTP, keys included.
            trust_env=self.upstream.scheme == "https",
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if refusal := await self._pass_on(Request(scope, receive), send):
                status, message = refusal
                self.show(f"{status}  {message}")
                error = {"type": "proxy_error", "message": f"minitransformer record: {message}"}
                await JSONResponse({"type": "error", "error": error}, status)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _pass_on(self, request: Request, send: Send) -> tuple[int, str] | None:
        """Gives a status and a message, if the call did not reach the upstream."""
        scope, headers, content = request.scope, request.headers, bytearray()
        # No web page can send a key in a header, so an upload that has one is from a program.
        is_an_upload = headers.get("content-type", "").startswith("multipart/form-data")
        has_a_key = any(name in headers for name in ("authorization", "x-api-key", "api-key"))
        if (refusal := why_refused(headers)) and not (
            refusal[0] == 415 and is_an_upload and has_a_key
        ):
            return refusal
        if not scope["raw_path"].startswith(b"/"):
            return 400, "set it as the base URL: it is no HTTP proxy for other hosts"
        async for part in request.stream():
            content += part
            if len(content) > MAX_BODY_BYTES:
                return 413, f"the request is over the limit of {MAX_BODY_BYTES:,} bytes"

        path = self.upstream.raw_path.rstrip(b"/") + scope["raw_path"]
        path += b"?" + scope["query_string"] if scope["query_string"] else b""
        # The caller may accept a compression that we could not undo to read the usage.
        own = [*_passed_on(headers.raw, b"accept-encoding"), (b"accept-encoding", b"identity")]
        try:
            url = self.upstream.copy_with(raw_path=path)
            call = httpx2.Request(request.method, url, headers=own, content=bytes(content))
            relay = asyncio.create_task(self._relay(call, send))
        except (httpx2.InvalidURL, UnicodeError):
            return 400, "its path is not a valid URL"
        leaving = asyncio.ensure_future(request.receive())  # only a disconnect can come now
        try:
            await asyncio.wait([relay, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            was_cut_short = relay.cancel()  # so that the upstream stops generating
            await asyncio.wait([relay])
        return None if was_cut_short else relay.result()

    async def _relay(self, call: httpx2.Request, send: Send) -> tuple[int, str] | None:
        where = endpoint_without_keys(str(call.url))
        try:
            response = await self.client.send(call, stream=True)
        except httpx2.HTTPError as error:
            return 502, f"no answer from {where}: {type(error).__name__}"
        except asyncio.CancelledError:
            self.show(f"{call.method} {where}  ended before its reply began, and not recorded")
            raise
        try:
            headers = _passed_on(response.headers.raw)
            await send(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )
            async for chunk in response.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        except httpx2.HTTPError as error:  # the reply is left unfinished, for the caller to see
            self.show(f"{where} broke off: {type(error).__name__}")
        finally:
            await response.aclose()
            outcome = "recorded" if is_recorded(response) else "passed on, and not recorded"
            self.show(f"{response.status_code}  {call.method} {where}  {outcome}")
        return None


def _checked(upstream: str) -> httpx2.URL:
    """No message repeats it, since it may hold a key."""
    try:
        url = httpx2.URL(upstream)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ValueError("--upstream must be a URL, such as https://api.anthropic.com")
    if url.userinfo or url.query or url.fragment:
        raise ValueError("--upstream takes no password or query: have your program send those")
    return url


def _passed_on(headers: Iterable[tuple[bytes, bytes]], *but: bytes) -> Headers:
    dropped = _OF_THE_CONNECTION.union(but)
    return [(name, value) for name, value in headers if name.lower() not in dropped]
