"""Accounting for a request's tokens that were not read. Each is new, or is lost to one cause.

Seen from the start of a prompt, there are up to five stretches:

    read | due by the rules | written, not readable | shared, never written | after the difference

The last is new text, but for what the earlier request had too.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Literal, NamedTuple

from minitransformer.providers.anthropic import THINKING
from minitransformer.providers.prompt import Block
from minitransformer.providers.usage import Usage
from minitransformer.traffic.explain.changes import Place, place_of, tool_names
from minitransformer.traffic.explain.differences import pieces
from minitransformer.traffic.explain.kin import Kin, kin_of
from minitransformer.traffic.explain.log import Request
from minitransformer.traffic.explain.replay import Caches, Sent, Written, is_switched_off
from minitransformer.traffic.explain.sizes import Sizes, tokens_at
from minitransformer.traffic.units import show_seconds

FEW = 64  # tokens: a smaller loss may be an error of estimate, so it is not traced
LONGEST_WAIT = 30.0  # seconds that a response may have taken to begin, if the usage shows a miss
# What might mend a loss. "server" is for those that no change to a request could.
Remedy = Literal[
    "template", "history", "tools", "setting", "model", "markers", "lookback", "minimum",
    "wait", "lifetime", "switch", "unmark", "server", "nothing",
]  # fmt: skip
_LOST = {"tools": "the whole prompt", "system": "all but the tools", "messages": "the messages"}


class Blame(NamedTuple):
    cause: str
    remedy: Remedy
    detail: str = ""
    place: Place | None = None
    site: str = ""  # losses with one remedy and one site are one fault
    at: float = 0  # for the remedy: a block's number, or a time


class Loss(NamedTuple):
    number: int  # the request's
    earlier: int | None  # the one that it was compared with
    start: int  # the token at which it begins
    tokens: int
    blame: Blame


@dataclass(frozen=True)
class Traffic:
    """The facts about a log's requests. Each list has an item for every request."""

    sent: list[Sent]
    kin: list[Kin]
    sizes: Sizes
    predicted: list[Usage]
    usages: list[Usage]  # as reported, or else as predicted
    losses: list[list[Loss]]

    def request(self, number: int) -> Request:
        return self.sent[number].request


def accounted(requests: Sequence[Request]) -> Traffic:
    kin = list(kin_of(requests))
    sizes = Sizes(requests, [each.path for each in kin])
    traffic = Traffic([*map(Sent.of, requests, sizes.layouts)], kin, sizes, [], [], [])
    caches, steps = Caches(), _steps(requests)
    prompts = {str(each.envelope.response.get("id")): each.reported for each in requests}
    for number, sent in enumerate(traffic.sent):
        request, cache = sent.request, caches.of(sent)
        written, predicted = cache.written(sent), cache.serve(sent)
        traffic.predicted.append(predicted)
        traffic.usages.append((not request.why_reads_unknown and request.reported) or predicted)
        case = _Case(traffic, number, written, steps[request.prompt.model])
        held = prompts.get(_continues(request))
        traffic.losses.append([] if request.why_undiagnosed else case.losses(held))
    return traffic


def _steps(requests: Sequence[Request]) -> dict[str, int]:
    """By model: what a hit is rounded down to. A server's size of block shows in its counts."""
    reads = defaultdict[str, set[int]](set)
    for request in requests:
        reads[request.prompt.model].add((request.reported or Usage()).read)
    rules = {request.prompt.model: request.prompt.rules for request in requests}
    return {
        model: gcd(*counts, 0 if len(counts - {0}) > 2 else FEW)
        if rules[model].regime == "local"
        else rules[model].step
        for model, counts in reads.items()
    }


def _continues(request: Request) -> str:
    """The id of the response whose history the provider puts before this request."""
    thread = request.body.get("thread")
    in_thread = thread.get("previous_message_id") if isinstance(thread, dict) else None
    return str(in_thread or request.body.get("previous_response_id") or "")


class _Case:
    """One request, beside the earlier ones. Sizes are in tokens."""

    def __init__(self, traffic: Traffic, number: int, written: Written | None, step: int) -> None:
        self.traffic, self.number, self.written, self.step = traffic, number, written, step
        self.sent, self.kin = traffic.sent[number], traffic.kin[number]
        self.request, self.usage = self.sent.request, traffic.usages[number]
        self.prompt, self.difference = self.request.prompt, self.kin.difference
        self.shared = tokens_at(self.prompt, self.sent.layout, *self.kin.prefix[:2])
        self.stranded = self._stranded(max(self.shared, self.usage.read))

    def losses(self, held: Usage | None) -> list[Loss]:
        """`held` is the usage of the request that this one continues, if the provider has that."""
        kin, start, losses = self.kin, self.usage.read, list[Loss]()
        for end, why in [
            (self.traffic.predicted[self.number].read, self._why_not_read),
            (self.written.tokens if self.written else 0, self._why_not_readable),
            (self.prompt.rules.cacheable(self.shared) or self.shared, self._why_never_written),
        ]:
            end = min(end, self.shared)
            doubt = self.traffic.sizes.error(self.number, end) + self.step if start else 0
            if end - start >= FEW + doubt and (blame := why()):
                is_of_the_text = blame.remedy in ("template", "history", "tools")
                earlier = kin.earlier if is_of_the_text else kin.prefix_of
                losses.append(Loss(self.number, earlier, start, end - start, blame))
                start = end
        rest = max(self.shared - start, 0)  # of the prefix. It goes with a larger loss, if any
        if self.stranded:
            tokens = rest + self.stranded
            losses.append(Loss(self.number, kin.earlier, start, tokens, self._what_changed()))
        elif losses:
            losses[-1] = losses[-1]._replace(tokens=losses[-1].tokens + rest)
        elif (hidden := self._end_of_hidden(held) - start) >= FEW + self.step:
            blame = Blame(
                "not_in_log", "nothing", "the provider holds that text, or the log cut it"
            )
            losses.append(Loss(self.number, None, start, hidden, blame))
        elif rest >= FEW / 4:
            blame = Blame("rounding", "nothing", "a hit ends only at a marker or a whole step")
            losses.append(Loss(self.number, kin.prefix_of, start, rest, blame))
        if self._wrote_in_vain():
            detail = "what follows is written each time, and never read"
            blame = Blame("changed_prefix", "unmark", detail, self._place())
            losses.append(Loss(self.number, kin.earlier, start, 0, blame))
        return losses

    def _stranded(self, floor: int) -> int:
        """What both requests have after their difference, past the tokens already accounted for."""
        ends, tokens = self.sent.layout.block_ends, 0.0
        for at, share in enumerate(self.difference.shares, start=self.difference.block):
            start = ends[at - 1] if at else 0
            tokens += max(share * (ends[at] - start) - max(floor - start, 0), 0)
        return int(tokens) if tokens >= FEW else 0

    def _end_of_hidden(self, held: Usage | None) -> int:
        hidden = [at for at, block in enumerate(self.prompt.blocks) if block.kind == "hidden"]
        end = self.sent.layout.block_ends[hidden[-1]] if hidden else 0
        return min(end, held.prompt) if held else end

    def _why_not_read(self) -> Blame | None:
        """The rules promise a hit, and the usage shows none."""
        if too_soon := self._too_soon(LONGEST_WAIT if self.request.envelope.wait is None else 0):
            return too_soon
        due = self.traffic.predicted[self.number].read
        detail = f"about {due:,} tokens could have been read, and {self.usage.read:,} were"
        if self.prompt.rules.regime != "local":
            return Blame("unexplained", "server", detail)
        # A chat template may put the tools after the system text, and some models cannot go back
        # to the middle of a prompt. Either way it was the difference that did the harm.
        is_at_the_top = self.difference.kind == "text" and self._block().section == "system"
        has_tools = self.prompt.blocks[0].section == "tools"
        if (self.stranded and self.difference.is_small) or (is_at_the_top and has_tools):
            return self._what_changed()
        return Blame("evicted", "server", f"the prompt was fine: {detail}")

    def _too_soon(self, leeway: float) -> Blame | None:
        if not self.written or self.request.envelope.time is None:
            return None
        entry, now = self.written.entry, self.request.time
        is_in_a_burst = now - entry.last_used < 5 and now < entry.ready_at + leeway
        if now >= entry.ready_at and not is_in_a_burst:
            return None
        detail = f"sent {now - entry.last_used:.2f} s after a request whose response had not begun"
        return Blame("parallel", "wait", detail, at=max(entry.ready_at, now + 1e-3))

    def _why_not_readable(self) -> Blame | None:
        assert self.written is not None
        if is_switched_off(self.request):
            detail = "the request has cache_prompt: false, which tells the server to reuse nothing"
            return Blame("cache_off", "switch", detail, Place("cache_prompt"))
        (_, at, entry), rules = self.written, self.prompt.rules
        if entry.has_expired(self.request.time):
            idle, kept = round(self.request.time - entry.last_used), show_seconds(entry.lifetime)
            detail = f"an entry that lasts {kept} went unused for {show_seconds(idle)}"
            is_a_night = idle > max(rules.lifetimes)  # which is another matter than a pause
            return Blame("expired", "lifetime", detail, site=str(is_a_night))
        if too_soon := self._too_soon(0):
            return too_soon
        if not rules.has_markers or at in self.sent.positions.looks:
            return None
        block, later = self.prompt.blocks[at], [n for n in self.sent.positions.writes if n > at]
        if later and (rules.regime == "anthropic" or block.ends_message):
            detail = f"its entry is {later[0] - at} blocks before the next marker"
            return Blame("lookback", "lookback", detail, Place(block.path), at=at)
        return Blame(
            "no_marker", "lookback", "no marker looks for its entry", Place(block.path), at=at
        )

    def _why_never_written(self) -> Blame | None:
        """The prefix was sent before, and no entry of this cache ends with it."""
        prompt, count, difference = self.prompt, self.kin.prefix.blocks, self.difference
        if other_cache := self._other_cache():
            return other_cache
        splits = self.shared - tokens_at(prompt, self.sent.layout, count, 0) >= FEW
        is_long_enough = self.shared >= prompt.rules.minimum
        if difference.kind == "history" and self.sent.asked:
            return self._what_changed()
        if self.stranded and difference.is_small and (self.sent.asked or splits):
            return self._what_changed()
        place = Place(prompt.blocks[count if splits else count - 1].path)
        is_marked = any(block.marker for block in prompt.blocks)
        if not is_long_enough or (is_marked and not self.sent.asked):
            marked = [at for at, block in enumerate(prompt.blocks) if block.marker]
            tokens = self.sent.layout.block_ends[marked[-1]] if is_long_enough else self.shared
            detail = (
                f"the prefix has about {tokens:,} tokens; the minimum is {prompt.rules.minimum:,}"
            )
            return Blame("below_minimum", "minimum", detail, place)
        if not prompt.rules.has_markers:
            return None
        remedy: Remedy = "template" if splits and difference.kind == "text" else "markers"
        site = _site(place.path) if remedy == "template" else ""
        if difference.shares and self._has_marker_after():
            detail = "the marker comes after text that changes, so its entry is never found again"
            return Blame("changed_prefix", remedy, detail, self._place(), site)
        detail = "this prefix was sent before, but no marker ends it"
        return Blame("no_marker", remedy, detail, self._place() if site else place, site)

    def _other_cache(self) -> Blame | None:
        earlier = self.traffic.sent[self.kin.prefix_of or 0]
        was, now = earlier.request.prompt, self.prompt
        if earlier.asked < self.usage.read + FEW:
            return None
        if was.model != now.model:
            place = Place("model", None, was.model, now.model)
            return Blame("model_changed", "model", "each model has a cache of its own", place)
        for name, setting in now.settings.items():
            if (old := was.settings.get(name, setting)) != setting:
                detail = f"when this changes, {_LOST[setting.section]} must be written again"
                place = Place(name, None, old.value, setting.value)
                return Blame("changed_prefix", "setting", detail, place, name)
        return None

    def _what_changed(self) -> Blame:
        difference, place, old = self.difference, self._place(), self._earlier().prompt.blocks
        cause = "reordered" if difference.reordered else "changed_prefix"
        if difference.kind == "tools" and not place.path.startswith("tools"):  # an output's schema
            schema = next(
                b for b in (self._block(), old[difference.block]) if b.kind in ("schema", "tool")
            )
            detail = f"when this changes, {_LOST['tools']} must be written again"
            return Blame("changed_prefix", "setting", detail, place, schema.path)
        if difference.kind == "tools":
            was, now = tool_names(self._earlier().body), tool_names(self.request.body)
            if was != now:
                place = Place("tools", None, ", ".join(was), ", ".join(now))
            return Blame(
                cause, "tools", "tools come first, so all that follows them is lost", place
            )
        if self.prompt.rules.drops_thinking and old[difference.block].kind in THINKING:
            return Blame(cause, "nothing", "this model drops the thinking of earlier turns", place)
        if difference.kind == "history":
            kept = sum(len(block.text) for block in self.prompt.blocks[: difference.reply])
            cut = sum(len(block.text) for block in old) - kept
            how = "was dropped or shortened" if cut > FEW else "came back changed"
            if difference.reordered:
                how = "came back in another order"
            return Blame(cause, "history", f"an earlier turn {how}", place, at=cut > FEW)
        known = set(pieces(old[difference.block].text))
        blanks = sum(piece not in known for piece in pieces(self._block().text))
        is_the_question = all(b.role == "user" for b in self.prompt.blocks[difference.block :])
        if (
            is_the_question
            and not difference.reordered
            and (blanks > 2 or not self._has_marker_after())
        ):
            cause = "stranded_static_text"
        detail = "text that was sent before comes after the difference"
        return Blame(cause, "template", detail, place, _site(place.path))

    def _wrote_in_vain(self) -> bool:
        if self.usage.written < FEW or self.difference.kind not in ("text", "tools"):
            return False
        writes = self.sent.positions.writes if self.prompt.rules.has_markers else {}
        return bool(writes) and self.kin.path[max(writes)].latest == self.number

    def _has_marker_after(self) -> bool:
        """Whether the user has said that the part with the difference is to be cached."""
        later = self.prompt.blocks[self.difference.block :]
        return self.prompt.automatic is None and any(block.marker for block in later)

    def _earlier(self) -> Request:
        return self.traffic.request(self.kin.earlier or 0)

    def _block(self) -> Block:
        return self.prompt.blocks[self.difference.block]

    def _place(self) -> Place:
        return place_of(self._earlier().prompt.blocks[self.difference.block], self._block())


def _site(path: str) -> str:
    """Losses at messages[2] and messages[4] are one fault. Those in two system blocks are two."""
    return re.sub(r"^((?:messages|input)(?:\[0\])?).*", r"\1", path)
