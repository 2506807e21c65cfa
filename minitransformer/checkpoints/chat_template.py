"""A checkpoint's Jinja template, which lays a conversation out as one prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jinja2
from jinja2.meta import find_undeclared_variables

from minitransformer.checkpoints.sandbox import MOST_STEPS, Sandbox

Message = Mapping[str, str]
ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # such as bos_token

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        if unknown := options.keys() - self.options:
            known = ", ".join(sorted(self.options)) or "none"
            raise ValueError(f"the chat template has no option {min(unknown)!r}; it has {known}")
        usual = {"add_generation_prompt": True, "tools": None, **self.named_tokens}
        try:
            steps = iter(range(MOST_STEPS))
            return self._compiled[0].render(usual | options, messages=messages, steps_left=steps)
        except Exception as error:  # a template is a program, and can fail as any can
            raise ValueError(f"the model's chat template failed: {error}") from error

    @property
    def options(self) -> set[str]:
        """The names that it reads and does not set itself, such as Qwen3's `enable_thinking`."""
        return self._compiled[1] - {"messages", *self.named_tokens}

    @cached_property
    def _compiled(self) -> tuple[jinja2.Template, set[str]]:
        try:
            tree = (sandbox := Sandbox()).counting_steps(self.source)
            return sandbox.from_string(tree), find_undeclared_variables(tree)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise ValueError(f"the model's chat template failed: {error}") from error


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
