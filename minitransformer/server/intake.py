"""From an HTTP request to a Call: who is asking, under which rules, and for what tokens."""

import hmac
import secrets
from types import ModuleType

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from minitransformer.providers.fields import Json, field, parse_object
from minitransformer.providers.models import LOCAL, MODELS, Rules, UnknownModel
from minitransformer.providers.prompt import Layout, Prompt
from minitransformer.server.layout import Layouter
from minitransformer.server.limits import MAX_BODY_BYTES, Refusal, check_depth, check_is_text
from minitransformer.server.service import Call, Service

_OWNER_HEADERS = ("anthropic-workspace-id", "openai-organization", "openai-project")


async def read_body(request: Request) -> Json:
    too_large = Refusal(413, f"the request is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async for part in request.stream():
            content += part
            if len(content) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ValueError("the client left before it had sent its request") from None
    body = parse_object(bytes(content))
    check_depth(body)
    return body


class Intake:
    """`api` is `anthropic_api` or `openai_api`: the two modules define the same names."""

    def __init__(self, service: Service, local_name: str) -> None:
        self.service, self.local_name = service, local_name
        self.layouter = Layouter(service.engine.tokenizer)
        self._salt = secrets.token_bytes()

    async def call(self, api: ModuleType, request: Request, body: Json) -> Call:
        began, ask = self.service.clock(), api.ask(body)
        prompt, tokens, layout = await run_in_threadpool(self.lay_out, api, body)
        if len(tokens) > (capacity := self.service.engine.capacity):
            raise ValueError(f"prompt is too long: {len(tokens)} tokens > {capacity} maximum")
        message_id = api.ID_PREFIX + secrets.token_hex(12)
        return Call(message_id, self._owner(request, body), began, prompt, tokens, layout, ask)

    def lay_out(self, api: ModuleType, body: Json) -> tuple[Prompt, list[int], Layout]:
        prompt = api.parse(body, self._rules(api, field(body, "model", str)))
        check_is_text(prompt)
        return prompt, *self.layouter(prompt, continue_reply=api.CONTINUES_A_REPLY)

    def _rules(self, api: ModuleType, model: str) -> Rules:
        if model == self.local_name:
            return LOCAL
        if model not in MODELS:
            raise UnknownModel(model, [self.local_name, *MODELS])
        if MODELS[model].provider != api.PROVIDER:
            raise Refusal(404, f"{model} is not served here: use the {MODELS[model].provider} API")
        return MODELS[model]

    def _owner(self, request: Request, body: Json) -> str:
        """A name for the key and workspace, from which neither can be worked out."""
        key = request.headers.get("x-api-key") or request.headers.get("authorization", "")
        salt = field(body, "cache_salt", str, default=None)  # vLLM's way to keep users apart
        who = [key.removeprefix("Bearer "), salt, *map(request.headers.get, _OWNER_HEADERS)]
        return hmac.digest(self._salt, ascii(who).encode(), "sha256").hex()[:32]
