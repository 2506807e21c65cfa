"""What the server refuses: too much at once, and what the local model cannot do."""

import json
from collections.abc import Container
from typing import Any, NoReturn

from minitransformer.engine.sampling import Sampler
from minitransformer.engine.text import StopStrings
from minitransformer.providers.fields import Json, field
from minitransformer.providers.prompt import Prompt

MAX_BODY_BYTES = 2**21
MAX_DEPTH = 100
MAX_IN_FLIGHT = 64
MAX_STOP_STRINGS = 64
MAX_UPLOADS = 128  # bodies that are still arriving
MAX_SILENCE = 10  # seconds, in the middle of a body


class Refusal(Exception):
    """An error with a status other than 400, which is what a ValueError becomes."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def cannot(path: str, what: str) -> NoReturn:
    raise ValueError(f"{path}: the local model cannot {what}")


def check_depth(body: Json) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"the JSON is nested more than {MAX_DEPTH} deep")


def check_is_text(prompt: Prompt, text_kinds: Container[str]) -> None:
    """`text_kinds` are the kinds of block, in this provider's API, that hold only text."""

    def check(kind: str, path: str) -> None:
        if kind not in text_kinds:
            cannot(path, f"read {kind[:40]} content, only text")

    for block in prompt.blocks:
        check(block.kind, block.path)
        if block.kind == "tool_result":
            for part in json.loads(block.text)["content"]:
                check(str(part.get("type")), block.path)
        if block.kind == "document":
            source = field(json.loads(block.text), "source", dict, at=block.path)
            check("text" if source.get("type") == "text" else "PDF or file", block.path)


def engine_options(body: Json, stop: Any) -> dict[str, Any]:
    """Checked now, so that a bad one is a 400 before any queueing. The default is greedy."""
    seed = field(body, "seed", int, default=None)
    sampling = {
        "temperature": field(body, "temperature", float, int, default=0),
        "top_k": field(body, "top_k", int, default=None) or None,
        "top_p": field(body, "top_p", float, int, default=1) or 1e-9,  # 0 is the likeliest alone
        "seed": None if seed is None else seed % 2**64,
    }
    Sampler(**sampling)
    if len(StopStrings(stop).strings) > MAX_STOP_STRINGS:
        raise ValueError(f"at most {MAX_STOP_STRINGS} stop sequences are allowed")
    return sampling | {"stop": stop}
