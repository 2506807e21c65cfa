"""The routes. Each reads a request, hands it to the service, and writes back what comes of it."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from types import ModuleType
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from minitransformer.engine.engine import Engine
from minitransformer.providers.fields import Json
from minitransformer.providers.models import LOCAL, MODELS, UnknownModel
from minitransformer.server import anthropic_api, openai_api
from minitransformer.server.intake import Intake, read_body
from minitransformer.server.limits import MAX_IN_FLIGHT, Refusal
from minitransformer.server.reporting import Reporter
from minitransformer.server.service import Call, Progress, Service
from minitransformer.server.worker import Worker


class Routes:
    """`name` is the local model's. `clock` gives the seconds that lifetimes are counted in."""

    def __init__(
        self, engine: Engine, name: str, reporter: Reporter, clock: Callable[[], float] = time.time
    ) -> None:
        self.name, self.reporter, self.service = name, reporter, Service(engine, clock)
        self.intake, self.worker, self.in_flight = Intake(self.service, name), Worker(), 0
        self.app = app = FastAPI(openapi_url=None)
        for api in (anthropic_api, openai_api):
            app.add_route(api.PATH, Completion(self, api), ["POST"])  # type: ignore[arg-type]
        app.add_route("/v1/messages/count_tokens", self.count_tokens, ["POST"])
        app.add_route("/v1/models", self.models)
        app.add_route("/health", self.health)
        app.add_route("/metrics", self.metrics)
        app.add_exception_handler(HTTPException, self.no_such_route)

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok", "model": self.name})

    def metrics(self, request: Request) -> Response:
        content = self.reporter.metrics(self.service.engine.store, self.in_flight)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        """One list, with the fields that either SDK wants."""
        common = {"type": "model", "object": "model", "lifecycle": "active", "created": 0}
        common["created_at"] = "1970-01-01T00:00:00Z"
        data = [
            {"id": name, "display_name": name, "owned_by": rules.provider, **common}
            for name, rules in ({self.name: LOCAL} | MODELS).items()
        ]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return _json({"object": "list", "data": data, "has_more": False, **ends})

    async def count_tokens(self, request: Request) -> Response:
        try:
            body = await read_body(request)
            _, tokens, _ = await run_in_threadpool(self.intake.lay_out, anthropic_api, body)
        except (ValueError, Refusal) as error:
            return _json(*self.refusal(anthropic_api, error))
        return _json({"input_tokens": len(tokens)})

    def no_such_route(self, request: Request, error: Any) -> Response:
        api = anthropic_api if "anthropic-version" in request.headers else openai_api
        hint = f"This server has only {anthropic_api.PATH}, {openai_api.PATH} and a few more"
        hint += ". Check the base URL: OpenAI's ends in /v1, and Anthropic's does not"
        return _json(*self.refusal(api, Refusal(error.status_code, f"{error.detail}. {hint}")))

    def refusal(self, api: ModuleType, error: Exception) -> tuple[Json, int]:
        status = 404 if isinstance(error, UnknownModel) else getattr(error, "status", 400)
        self.reporter.refused(status, str(error))
        return api.error(status, str(error), f"req_{secrets.token_hex(12)}"), status


class Completion:
    """A route that generates. It is plain ASGI, to notice at any point that its client has left."""

    def __init__(self, routes: Routes, api: ModuleType) -> None:
        self.routes, self.api = routes, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        routes, request = self.routes, Request(scope, receive)
        routes.in_flight += 1
        try:
            if routes.in_flight > MAX_IN_FLIGHT:
                raise Refusal(self.api.OVERLOADED, "Overloaded: the queue is full")
            body = await read_body(request)
            call = await routes.intake.call(self.api, request, body)
            answering = asyncio.create_task(self._answer(call, body, scope, send))
            leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            leaving.cancel()
            if not answering.cancel():
                answering.result()  # raises what it raised
        except (ValueError, Refusal) as error:
            await _json(*routes.refusal(self.api, error))(scope, receive, send)
        finally:
            routes.in_flight -= 1

    async def _answer(self, call: Call, body: Json, scope: Scope, send: Send) -> None:
        async with aclosing(self._events(call, body)) as events:
            response: Response
            if call.ask.stream:
                response = StreamingResponse(
                    self._text(call, events), media_type="text/event-stream"
                )
            else:
                progress = [event async for event in events if isinstance(event, Progress)]
                response = _json(self._response(call, progress[-1]))
            await response(scope, asyncio.Future, send)  # we watch for a disconnect, so it need not

    async def _events(self, call: Call, body: Json) -> AsyncGenerator[Progress | str]:
        """The service's events. The call is reported once, whether it ends or its client leaves."""
        routes, unreported = self.routes, None
        try:
            async with aclosing(routes.worker.run(lambda: routes.service.run(call))) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        unreported = event if event.reply is None else None
                        if event.reply is not None:
                            routes.reporter.finished(call, event, body, self._response(call, event))
                    yield event
        finally:
            if unreported is not None:
                routes.reporter.finished(call, unreported, body, self._response(call, unreported))

    async def _text(
        self, call: Call, events: AsyncGenerator[Progress | str]
    ) -> AsyncGenerator[str]:
        try:
            async for event in events:
                if event:
                    yield self.api.events(call, event)
        except Refusal as error:
            yield self.api.error_event(self.routes.refusal(self.api, error)[0])

    def _response(self, call: Call, progress: Progress) -> Json:
        """With a field of our own, which tells `explain` what a provider's response could not."""
        wait = progress.ready_at - call.began
        local = {"model": self.routes.name, "cache": call.owner, "seconds_to_first_token": wait}
        return self.api.response(call, progress) | {"local": local}


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
