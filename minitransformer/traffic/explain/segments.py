"""Cutting a block into the pieces by which two prompts are compared."""

import json
import re
from bisect import bisect_right
from itertools import accumulate

from minitransformer.providers.prompt import Block

# After a line, a sentence or a label. A timestamp or an address has none of these inside it.
_SEGMENT = re.compile(
    r"(?:[^\n.:?!\u3002\uff01\uff1a\uff1f]++|[.:?!](?! ))*+(?:[.:?!] +|\n+|.|\Z)", re.DOTALL
)
_LONGEST, _PIECE = 400, 64


class Segmenter:
    """Remembers what it has cut, since most blocks come many times."""

    def __init__(self) -> None:
        self._of: dict[tuple[bool, str], list[str]] = {}
        self._one_of_each: dict[str, str] = {}

    def __call__(self, block: Block, past: int = 0) -> list[str]:
        """Those that end after the first `past` characters.

        JSON is one segment, with its keys sorted: so only its meaning counts, not its order.
        """
        is_text = block.kind == "text"
        if (segments := self._of.get((is_text, block.text))) is None:
            pieces = cut(block.text) if is_text else [_sorted(block.text)]
            segments = list(map(self._one_of_each.setdefault, pieces, pieces))
            self._of[is_text, block.text] = segments
        if past and is_text:
            return segments[bisect_right(list(accumulate(map(len, segments))), past) :]
        return segments

    def longest(self, block: Block) -> str:
        return max(self(block), key=len, default="")


def cut(text: str) -> list[str]:
    segments = []
    for found in filter(None, _SEGMENT.findall(text)):
        if len(found) <= _LONGEST:
            segments.append(found)
        else:  # measured from its end, so that a change near its start moves no later cut
            ends = range(len(found) % _PIECE or _PIECE, len(found) + 1, _PIECE)
            segments += [found[max(end - _PIECE, 0) : end] for end in ends]
    return segments


def _sorted(text: str) -> str:
    return json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False)
