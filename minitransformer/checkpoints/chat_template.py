"""A checkpoint's Jinja template, which lays a conversation out as one prompt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = Mapping[str, str]
ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # such as bos_token

    def render(self, messages: Sequence[Message]) -> str:
        try:
            return self._compiled.render(
                messages=messages, add_generation_prompt=True, tools=None, **self.named_tokens
            )
        except Exception as error:  # a template is a program, and can fail as any can
            raise ValueError(f"the model's chat template failed: {error}") from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        # A template is a stranger's code, hence the sandbox. The rest is what templates expect.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False, **options}
        )
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self.source)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def checked_messages(messages: Any) -> Sequence[Message]:
    example = "{'role': 'user', 'content': 'Hello'}"
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of one or more like {example}")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
            raise ValueError(f"message {number} must have just a role and content, like {example}")
        if message["role"] not in ROLES:
            raise ValueError(f"message {number} has role {message['role']!r}, not one of {ROLES}")
        if not isinstance(message["content"], str):
            raise ValueError(f"message {number}'s content must be a string")
    return messages
