"""The turns so far, for a request that sends only its new one and a `previous_response_id`."""

import json
import threading
from collections import OrderedDict

from minitransformer.providers.raw import Json

MOST_CHARACTERS = 2**26  # in all; beyond that the oldest are forgotten


class Conversations:
    def __init__(self) -> None:
        self._turns: OrderedDict[tuple[str, str], str] = OrderedDict()  # by owner and response id
        self._size, self._lock = 0, threading.Lock()

    def continued(self, owner: str, body: Json) -> Json:
        """The body as if it had sent every turn. As at OpenAI, `instructions` do not carry over."""
        if not (previous := body.get("previous_response_id")):
            return body
        with self._lock:
            turns = self._turns.get((owner, previous))
        if turns is None:
            raise ValueError(f"previous_response_id: there is no response {previous[:80]!r}")
        return body | {"input": json.loads(turns) + _input(body), "previous_response_id": None}

    def keep(self, owner: str, whole_body: Json, response: Json) -> None:
        turns = json.dumps(_input(whole_body) + response["output"])
        with self._lock:
            self._turns[owner, response["id"]] = turns
            self._size += len(turns)
            while self._size > MOST_CHARACTERS:
                self._size -= len(self._turns.popitem(last=False)[1])


def _input(body: Json) -> list[Json]:
    new = body.get("input") or []
    return new if isinstance(new, list) else [{"role": "user", "content": new}]
