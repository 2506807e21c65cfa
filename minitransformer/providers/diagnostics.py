"""Anthropic's `cache_miss_reason`: how a request differs from an earlier one that it names."""

from collections import OrderedDict
from dataclasses import dataclass, replace

from minitransformer.providers.fields import Json
from minitransformer.providers.models import HOUR
from minitransformer.providers.prompt import Layout, Prompt
from minitransformer.providers.rules import block_names
from minitransformer.store.comparing import shared_length

MOST_REMEMBERED = 1000


@dataclass(frozen=True)
class Fingerprint:
    """Hashes and counts, with none of the text."""

    model: str
    settings: int
    names: list[bytes]
    sections: list[str]
    starts: list[int]  # the tokens before each block, and after the last


def fingerprint(prompt: Prompt, layout: Layout) -> Fingerprint:
    return Fingerprint(
        prompt.model,
        hash(tuple(prompt.settings.values())),
        block_names(replace(prompt, settings={}), b""),
        [block.section for block in prompt.blocks],
        [0, *layout.block_ends],
    )


def miss_reason(earlier: Fingerprint | None, later: Fingerprint) -> Json | None:
    """None if the later request only appends to the earlier one."""
    if earlier is None:
        return {"type": "previous_message_not_found"}
    if earlier.model != later.model:
        return {"type": "model_changed", "cache_missed_input_tokens": earlier.starts[-1]}
    shared = shared_length(earlier.names, later.names)
    differing = {*earlier.sections[shared : shared + 1], *later.sections[shared : shared + 1]}
    section = next((name for name in ("tools", "system") if name in differing), "messages")
    if section == "messages" and earlier.settings != later.settings:
        return {"type": "unavailable"}
    if shared == len(earlier.names):
        return None
    missed = earlier.starts[-1] - earlier.starts[shared]
    return {"type": f"{section}_changed", "cache_missed_input_tokens": missed}


class RecentRequests:
    """Fingerprints by owner and message id, for an hour and up to a number."""

    def __init__(self) -> None:
        self.kept: OrderedDict[tuple[str, str], tuple[float, Fingerprint]] = OrderedDict()

    def find(self, owner: str, message_id: str, now: float) -> Fingerprint | None:
        time, found = self.kept.get((owner, message_id), (now, None))
        return found if now - time <= HOUR else None

    def add(self, owner: str, message_id: str, request: Fingerprint, now: float) -> None:
        self.kept[owner, message_id] = now, request
        while len(self.kept) > MOST_REMEMBERED or now - next(iter(self.kept.values()))[0] > HOUR:
            self.kept.popitem(last=False)
