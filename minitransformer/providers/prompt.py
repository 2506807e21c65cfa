"""A request as a cache sees it, whoever's API it came through: a row of blocks, some marked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minitransformer.providers.models import Rules

SECTIONS = ("tools", "system", "messages")  # in the order that they are laid out


class Block(NamedTuple):
    path: str  # its place in the request, such as system[0].text
    section: str
    role: str
    kind: str  # text, tool, tool_use, image and so on; "hidden" stands for what the body lacks
    text: str  # any kind but text is JSON, less its marker
    marker: int | None = None  # the lifetime asked for, in seconds
    ends_message: bool = False

    @property
    def content(self) -> tuple[str, str, str]:
        """What must be equal for a hit. Markers are no part of it."""
        return self.role, self.kind, self.text


class Setting(NamedTuple):
    """An option that the provider writes into the prompt, where the user does not see it."""

    section: str  # a change loses this section, and those after it
    value: str


@dataclass(frozen=True)
class Prompt:
    model: str
    rules: Rules
    blocks: Sequence[Block]
    automatic: int | None = None  # the lifetime of what is cached without a marker on a block
    settings: dict[str, Setting] = field(default_factory=dict)  # by their path in the request

    def cache_name(self, owner: str) -> str:
        """Which cache it uses. `owner` stands for the organisation and the workspace."""
        return ascii((owner, self.model, self.settings_for("tools")))

    def settings_for(self, section: str) -> str:
        """The settings on which that section's entries depend."""
        so_far = SECTIONS[: SECTIONS.index(section) + 1]
        return ascii([item for item in self.settings.items() if item[1].section in so_far])


@dataclass(frozen=True)
class Layout:
    """Where a prompt's blocks fall among its tokens."""

    block_ends: Sequence[int]
    total: int  # more than the last end, by the tokens that open the assistant's turn
    # The automatic regime cuts anywhere, so it needs what the tokens are: in some form, as bytes.
    content: bytes = b""
    bytes_per_token: float = 1
