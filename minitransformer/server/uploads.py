"""Receiving requests' bodies, so that no slow, huge or unwanted one costs other clients."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

from minitransformer.server.access import why_refused
from minitransformer.server.limits import MAX_BODY_BYTES, MAX_SILENCE, MAX_UPLOADS, Refusal


class Uploads:
    def __init__(self) -> None:
        self._deadlines: dict[asyncio.Timeout, None] = {}  # oldest first

    async def read(self, request: Request) -> bytes:
        if refusal := why_refused(request.headers):
            raise Refusal(*refusal)
        too_large = Refusal(413, f"the request is over the limit of {MAX_BODY_BYTES:,} bytes")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        self.keep_newest(MAX_UPLOADS - 1)
        content, deadline = bytearray(), asyncio.timeout(MAX_SILENCE)
        try:
            async with deadline:
                self._deadlines[deadline] = None
                async for part in request.stream():
                    content += part
                    if len(content) > MAX_BODY_BYTES:
                        raise too_large
                    if deadline in self._deadlines and not deadline.expired():
                        deadline.reschedule(asyncio.get_running_loop().time() + MAX_SILENCE)
        except TimeoutError:
            raise Refusal(408, "the request's body did not arrive in time") from None
        except ClientDisconnect:
            raise ValueError("the client left before it had sent its request") from None
        finally:
            self._deadlines.pop(deadline, None)
        return bytes(content)

    def keep_newest(self, count: int) -> None:
        """End the others now. The oldest are the likeliest to have stalled."""
        while len(self._deadlines) > count:
            oldest = next(iter(self._deadlines))
            del self._deadlines[oldest]
            if not oldest.expired():
                oldest.reschedule(0)
