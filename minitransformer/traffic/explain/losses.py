"""The facts about a log: what each request lost, and to what."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.changes import Place
from minitransformer.traffic.explain.kin import Kin
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.replay import Sent
from minitransformer.traffic.explain.sizes import Sizes

FEW = 64  # tokens: a smaller loss may be an error of estimate, so it is not traced
# Which fixes to try: `trials` has the table. "markers" moves markers only, and "unmark" drops one.
# "server" is for a fault that no change to a request could mend, and "nothing" for no fault.
Remedy = Literal[
    "template", "history", "tools", "setting", "model", "markers", "lookback", "minimum",
    "wait", "lifetime", "switch", "unmark", "server", "nothing",
]  # fmt: skip


class Blame(NamedTuple):
    cause: str
    remedy: Remedy
    detail: str
    place: Place | None = None
    site: str = ""  # losses with one remedy and one site are one fault
    entry_block: int = 0  # for "lookback": the block at which the entry ends
    ready_at: float = 0  # for "wait": when the entry could be read
    is_pruned: bool = False  # for "history": text was taken out, and not only changed


class Loss(NamedTuple):
    number: int  # the request's
    earlier: int | None  # the one that it was compared with
    start: int  # the token at which it begins
    tokens: int  # 0 if nothing was lost, but a marker did no good
    blame: Blame


@dataclass(frozen=True)
class Traffic:
    """Each list has an item for every request, in order of time."""

    sent: list[Sent]
    kin: list[Kin]
    sizes: Sizes
    predicted: list[Usage]
    usages: list[Usage]  # as reported, or else as predicted
    losses: list[list[Loss]]

    def request(self, number: int) -> Request:
        return self.sent[number].request


def tokens_in(losses: list[Loss]) -> int:
    return sum(loss.tokens for loss in losses)
