"""What is to blame for each of the stretches that `accounting` finds in a prompt."""

import re

from minitransformer.providers.anthropic import THINKING
from minitransformer.providers.prompt import Block
from minitransformer.traffic.explain.changes import Place, place_of, tool_names
from minitransformer.traffic.explain.differences import pieces
from minitransformer.traffic.explain.losses import FEW, Blame, Traffic
from minitransformer.traffic.explain.replay import Written, is_switched_off
from minitransformer.traffic.explain.sizes import tokens_at
from minitransformer.traffic.units import show_seconds

LONGEST_WAIT = 30.0  # seconds that a response may have taken to begin, if the usage shows a miss
ROUNDING = Blame("rounding", "nothing", "within a hit's rounding, or our own error")
UNEXPLAINED = Blame("unexplained", "server", "this prefix was sent before, and no rule lost it")
NOT_IN_LOG = Blame("not_in_log", "nothing", "the provider holds that text, or the log cut it")
_LOST = {"tools": "the whole prompt", "system": "all but the tools", "messages": "the messages"}


class Case:
    """One request, beside the earlier one that it shares most with. Sizes are in tokens."""

    def __init__(self, traffic: Traffic, number: int, written: Written | None) -> None:
        self.traffic, self.number, self.written = traffic, number, written
        self.sent, self.kin = traffic.sent[number], traffic.kin[number]
        self.usage, self.predicted = traffic.usages[number], traffic.predicted[number]
        self.request, self.earlier = self.sent.request, traffic.request(self.kin.earlier or 0)
        self.prompt, self.difference = self.request.prompt, self.kin.difference
        prefix = self.kin.prefix
        self.shared = tokens_at(self.prompt, self.sent.layout, prefix.blocks, prefix.offset)
        self.stranded = self._stranded(max(self.shared, self.usage.read))

    @property
    def blocks(self) -> tuple[Block, Block]:
        """The first that differ: the earlier request's, and this one's."""
        at = self.difference.block
        return self.earlier.prompt.blocks[at], self.prompt.blocks[at]

    @property
    def has_marker_after(self) -> bool:
        """Whether the user has said that the part with the difference is to be cached."""
        later = self.prompt.blocks[self.difference.block :]
        return self.prompt.automatic is None and any(block.marker for block in later)

    def _stranded(self, floor: int) -> int:
        """What both requests have after their difference, past the tokens already accounted for."""
        ends, tokens = self.sent.layout.block_ends, 0.0
        for at, share in enumerate(self.difference.shares, start=self.difference.block):
            start = ends[at - 1] if at else 0
            tokens += max(share * (ends[at] - start) - max(floor - start, 0), 0)
        return int(tokens) if tokens >= FEW else 0


def why_not_read(case: Case) -> Blame:
    is_local = case.prompt.rules.regime == "local"
    is_guessed = case.request.envelope.wait is None and not is_local
    if too_soon := _too_soon(case, LONGEST_WAIT if is_guessed else 0):
        return too_soon
    detail = (
        f"about {case.predicted.read:,} tokens could have been read, and {case.usage.read:,} were"
    )
    if not is_local:
        return Blame("unexplained", "server", detail)
    # A chat template may put the tools after the system text, and some models cannot go back to
    # the middle of a prompt. Either way it was the difference that did the harm.
    is_at_the_top = case.difference.kind == "text" and case.blocks[1].section == "system"
    has_tools = case.prompt.blocks[0].section == "tools"
    if (case.stranded and case.difference.is_small) or (is_at_the_top and has_tools):
        return what_changed(case)
    return Blame("evicted", "server", f"the prompt was fine: {detail}")


def why_not_readable(case: Case) -> Blame | None:
    assert case.written is not None
    (_, at, entry), rules = case.written, case.prompt.rules
    if is_switched_off(case.request):
        detail = "the request has cache_prompt: false, which tells the server to reuse nothing"
        return Blame("cache_off", "switch", detail, Place("cache_prompt"))
    if entry.has_expired(case.request.time):
        idle, kept = round(case.request.time - entry.last_used), show_seconds(entry.lifetime)
        detail = f"an entry that lasts {kept} went unused for {show_seconds(idle)}"
        site = "past any lifetime" if idle > max(rules.lifetimes) else "within the longest"
        return Blame("expired", "lifetime", detail, site=site)
    if too_soon := _too_soon(case, leeway=0):
        return too_soon
    if not rules.has_markers or at in case.sent.positions.looks:
        return None
    block, later = case.prompt.blocks[at], [n for n in case.sent.positions.writes if n > at]
    cause, detail = "no_marker", "no marker looks for its entry"
    if later and (rules.regime == "anthropic" or block.ends_message):
        cause, detail = "lookback", f"its entry is {later[0] - at} blocks before the next marker"
    return Blame(cause, "lookback", detail, Place(block.path), entry_block=at)


def _too_soon(case: Case, leeway: float) -> Blame | None:
    """In a burst, the first response may have begun `leeway` seconds later than we think."""
    if not case.written or case.request.envelope.time is None:
        return None
    entry, now = case.written.entry, case.request.time
    is_in_a_burst = now - entry.last_used < 5
    if now >= entry.ready_at + leeway * is_in_a_burst:
        return None
    detail = f"sent {now - entry.last_used:.2f} s after a request whose response had not begun"
    return Blame("parallel", "wait", detail, ready_at=max(entry.ready_at, now + 1e-3))


def why_never_written(case: Case) -> Blame | None:
    prompt, count, difference = case.prompt, case.kin.prefix.blocks, case.difference
    if other_cache := _other_cache(case):
        return other_cache
    ends_in_a_block = case.shared - tokens_at(prompt, case.sent.layout, count, 0) >= FEW
    if difference.kind == "history" and case.sent.asked:
        return what_changed(case)
    if case.stranded and difference.is_small and (case.sent.asked or ends_in_a_block):
        return what_changed(case)
    place = Place(prompt.blocks[count if ends_in_a_block else count - 1].path)
    if too_short := _marked_too_early(case):
        return too_short
    if case.shared < prompt.rules.minimum:
        return _too_short(case, case.shared, place)
    if not prompt.rules.has_markers:
        return None
    blame = Blame(
        "no_marker", "markers", "this prefix was sent before, but no marker ends it", place
    )
    if ends_in_a_block and difference.kind == "text":
        blame = blame._replace(remedy="template", place=place_of(*case.blocks), site=_site(place))
    if difference.shares and case.has_marker_after:
        detail = "the marker comes after text that changes, so its entry is never found again"
        return blame._replace(cause="changed_prefix", detail=detail, place=place_of(*case.blocks))
    return blame


def _other_cache(case: Case) -> Blame | None:
    earlier = case.traffic.sent[case.kin.prefix_of or 0]
    was, now = earlier.request.prompt, case.prompt
    if earlier.asked < case.usage.read + FEW:
        return None
    if was.model != now.model:
        place = Place("model", None, was.model, now.model)
        return Blame("model_changed", "model", "each model has a cache of its own", place)
    if was.settings.keys() != now.settings.keys():
        place = Place("url", None, earlier.request.format.name, case.request.format.name)
        return Blame(
            "changed_prefix", "setting", "each API lays a prompt out in its own way", place, "API"
        )
    for name, setting in now.settings.items():
        if (old := was.settings[name]) != setting:
            return _setting_changed(
                name, setting.section, Place(name, None, old.value, setting.value)
            )
    return None


def _setting_changed(name: str, section: str, place: Place) -> Blame:
    detail = f"when this changes, {_LOST[section]} must be written again"
    return Blame("changed_prefix", "setting", detail, place, name)


def _marked_too_early(case: Case) -> Blame | None:
    if case.sent.asked or case.usage.plain < case.usage.prompt:
        return None
    marked = [at for at, block in enumerate(case.prompt.blocks) if block.marker]
    ends, blocks = case.sent.layout.block_ends, case.prompt.blocks
    return _too_short(case, ends[marked[-1]], Place(blocks[marked[-1]].path)) if marked else None


def _too_short(case: Case, tokens: int, place: Place) -> Blame:
    detail = f"the prefix has about {tokens:,} tokens; the minimum is {case.prompt.rules.minimum:,}"
    return Blame("below_minimum", "minimum", detail, place)


def what_changed(case: Case) -> Blame:
    difference, (old, new), place = case.difference, case.blocks, place_of(*case.blocks)
    cause = "reordered" if difference.reordered else "changed_prefix"
    if difference.kind == "tools" and not place.path.startswith("tools"):  # an output's schema
        return _setting_changed((new if new.section == "tools" else old).path, "tools", place)
    if difference.kind == "tools":
        had, has = tool_names(case.earlier.body), tool_names(case.request.body)
        place = place if had == has else Place("tools", None, ", ".join(had), ", ".join(has))
        return Blame(cause, "tools", "tools come first, so all that follows them is lost", place)
    if case.prompt.rules.drops_thinking and old.kind in THINKING:
        return Blame(cause, "nothing", "this model drops the thinking of earlier turns", place)
    if difference.kind == "history":
        was, now = case.earlier.prompt.blocks, case.prompt.blocks[: difference.reply]
        halved = (len(a.text) > 2 * len(b.text) + FEW for a, b in zip(was, now, strict=False))
        is_pruned = len(now) < len(was) or any(halved)
        how = "came back in another order" if difference.reordered else "came back changed"
        how = "was dropped or shortened" if is_pruned else how
        return Blame(cause, "history", f"an earlier turn {how}", place, is_pruned=is_pruned)
    is_the_question = all(block.role == "user" for block in case.prompt.blocks[difference.block :])
    if is_the_question and not difference.reordered:
        blanks = len(set(pieces(new.text)).difference(pieces(old.text)))
        cause = cause if case.has_marker_after and blanks <= 2 else "stranded_static_text"
    detail = "text that was sent before comes after the difference"
    return Blame(cause, "template", detail, place, _site(place))


def marked_in_vain(case: Case) -> Blame | None:
    """A marker may be a fault even where nothing could have been read."""
    if not case.prompt.rules.has_markers:
        return None
    writes = case.sent.positions.writes
    if writes and case.usage.written >= FEW and case.difference.kind in ("text", "tools"):
        is_sent_again = case.kin.path[max(writes)].latest > case.number
        detail = "what follows is written each time, and never read"
        return (
            None
            if is_sent_again
            else Blame("changed_prefix", "unmark", detail, place_of(*case.blocks))
        )
    return _marked_too_early(case)


def _site(place: Place) -> str:
    """Losses at messages[2] and messages[4] are one fault. Those in two system blocks are two."""
    return re.sub(r"^(system(\[\d+\])?|(messages|input)(\[0\])?).*", r"\1", place.path)
