"""A request as a cache sees it, whoever's API it came through: a row of blocks, some marked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from minitransformer.providers.models import Rules

BYTES_PER_TOKEN = 4.0  # for estimates: about right for English


class Block(NamedTuple):
    path: str  # its place in the request, such as system[0].text
    section: str  # tools, system or messages, which come in that order
    role: str
    kind: str  # text, tool, tool_use, tool_result, image and so on
    text: str  # any kind but text is JSON, less its marker
    marker: int | None = None  # the lifetime asked for, in seconds
    ends_message: bool = False

    @property
    def content(self) -> tuple[str, str, str]:
        """What must be equal for a hit. Markers are no part of it."""
        return self.role, self.kind, self.text


@dataclass(frozen=True)
class Prompt:
    model: str
    rules: Rules
    blocks: Sequence[Block]
    automatic: int | None = None  # the lifetime of what is cached without a marker on a block
    settings: dict[str, str] = field(default_factory=dict)  # a change loses the messages
    cache_key: str = ""  # a change loses everything

    def cache_name(self, owner: str) -> str:
        """Which cache it uses. `owner` stands for the organisation and the workspace."""
        return ascii((owner, self.model, self.cache_key))


@dataclass(frozen=True)
class Layout:
    """Where a prompt's blocks fall among its tokens."""

    block_ends: Sequence[int]
    total: int  # more than the last end, by the tokens that open the assistant's turn
    # The automatic regime cuts anywhere, so it needs what the tokens are: in some form, as bytes.
    content: bytes = b""
    bytes_per_token: float = BYTES_PER_TOKEN


def estimated_layout(prompt: Prompt, bytes_per_token: float = BYTES_PER_TOKEN) -> Layout:
    """For when the provider's tokenizer is not at hand."""
    pieces = [
        f"<{block.role}>{block.text}".encode(errors="surrogatepass") for block in prompt.blocks
    ]
    *ends, total = (
        round(size / bytes_per_token) for size in accumulate(map(len, [*pieces, b"<assistant>"]))
    )
    content = b"".join(pieces) if prompt.rules.regime == "automatic" else b""
    return Layout(ends, max(total, ends[-1] + 1), content, bytes_per_token)
