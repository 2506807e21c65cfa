"""Why each request read less than it had in common with an earlier one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from minitransformer.providers.prompt import Prompt
from minitransformer.traffic.explain.billing import Replayer, Step
from minitransformer.traffic.explain.history import Kin
from minitransformer.traffic.explain.places import Place, place_of
from minitransformer.traffic.units import show_seconds

FEW = 64  # tokens: a smaller loss is not worth a finding
MOST_BY_DESIGN = 3  # more variants of a prompt than this are one template with a value in it

# Each is a method of Fixer.
Remedy = Literal[
    "nothing",
    "wait",
    "lengthen",
    "keep_model",
    "keep_setting",
    "pad",
    "look_further",
    "mark",
    "unmark",
    "fixed_first",
    "keep_order",
    "only_append",
]


@dataclass(frozen=True)
class Miss:
    number: int
    cause: str
    remedy: Remedy
    tokens: int  # that could have been read
    detail: str = ""
    place: Place | None = None
    block: int = 0  # where a marker would help
    was_meant_to_hit: bool = True  # if not, it is a finding only if it is common or its fix pays


class Diagnosis:
    """Of one request, made just before the replay serves it."""

    def __init__(self, step: Step, replayer: Replayer, all_kin: list[Kin]) -> None:
        self.step, self.replayer, self.all_kin = step, replayer, all_kin
        self.number, self.kin = step.number, all_kin[step.number]
        self.prompt = replayer.requests[step.number].prompt
        self.reported = replayer.requests[step.number].reported
        self.difference = self.kin.difference
        self.bytes_per_token = replayer.bytes_per_token[step.number]

    def misses(self) -> Iterator[Miss]:
        predicted, reported = self.step.usage.read, self.reported
        reached = max(predicted, reported.read if reported else 0)
        if too_short := self._marked_below_minimum():
            yield too_short
        elif reported and reported.read < 0.8 * predicted - FEW:
            detail = f"the rules give about {predicted:,} tokens read, not {reported.read:,}"
            yield Miss(self.number, "unexplained", "nothing", predicted - reported.read, detail)
        if unread := self._entry_not_read(reached):
            yield unread
            reached += unread.tokens
        if self.kin.earlier is not None:
            yield from self._against_earlier(self.kin.earlier, reached, too_short is not None)

    def _against_earlier(self, earlier: int, reached: int, too_short: bool) -> Iterator[Miss]:
        """What was lost after the first difference, and then what was lost before it."""
        prompt, shared = self.prompt, self._shared_tokens()
        cached = self.replayer.cached_tokens(earlier)
        lost = prompt.rules.cacheable(shared) - reached
        stranded = round(self.difference.fixed_after / self.bytes_per_token)
        if self.difference.kind == "rewritten" and cached > reached + FEW:
            stranded = max(stranded, lost)  # the change also cost it the entry that covered that
        if stranded >= FEW and not self._is_by_design(earlier):
            yield self._changed(stranded, was_cached=cached > max(shared, reached + FEW))
            if prompt.automatic or self._is_marked(from_block=0) or self._splits_a_block():
                return  # its fix also puts the marker right
        if lost >= FEW:
            other_cache = self._other_cache(self.replayer.requests[earlier].prompt, lost)
            if other_cache and cached > reached + FEW:
                yield other_cache
            elif prompt.rules.regime != "automatic" and not too_short:
                yield self._never_written(lost)
        elif too_short or reached:
            return
        elif self._is_nearly_long_enough(shared):
            yield self._below_minimum(self.difference.block - 1, shared, was_meant_to_hit=False)
        elif self._writes_in_vain():
            detail = "it is written each time, and never read"
            tokens, place = self.step.usage.written, self._place()
            yield Miss(self.number, "changed_prefix", "unmark", tokens, detail, place, 0, False)

    def _entry_not_read(self, reached: int) -> Miss | None:
        """The longest entry that was written for this very prefix, and why it was of no use."""
        positions, now = self.step.positions, self.step.now
        for at in reversed(range(len(positions.names))):
            if (lost := positions.tokens[at] - reached) < FEW:
                break
            if (entry := self.step.ledger.entries.get(positions.names[at])) is None:
                continue
            age = now - entry.last_used
            if entry.has_expired(now):
                lifetime, idle = show_seconds(entry.lifetime), show_seconds(round(age))
                detail = f"a {lifetime} entry went unused for {idle}"
                return Miss(self.number, "expired", "lengthen", lost, detail)
            if entry.ready_at > now:
                detail = f"sent {age:.2f} s after a request whose response had not begun"
                return Miss(self.number, "parallel", "wait", lost, detail)
            if at in positions.looks:
                continue
            block, later = self.prompt.blocks[at], [n for n in positions.writes if n > at]
            if later and (self.prompt.rules.regime == "anthropic" or block.ends_message):
                detail = f"its entry is {later[0] - at} blocks before the next marker"
                return Miss(
                    self.number, "lookback", "look_further", lost, detail, Place(block.path), at
                )
            detail = "no marker looks for its entry"
            return Miss(self.number, "no_marker", "mark", lost, detail, Place(block.path), at)
        return None

    def _marked_below_minimum(self) -> Miss | None:
        marked = [at for at, block in enumerate(self.prompt.blocks) if block.marker]
        if not marked:
            return None
        tokens, minimum = self.step.layout.block_ends[marked[-1]], self.prompt.rules.minimum
        if self.reported:  # it knows better than our count of the marked part
            is_short = self.reported.plain == self.reported.prompt and tokens < 1.25 * minimum
        else:
            is_short = tokens < minimum
        # A conversation that starts short, and grows past the minimum, has nothing to mend.
        later = self.kin.path[-1].latest
        if not is_short or (later > self.number and self.replayer.cached_tokens(later)):
            return None
        return self._below_minimum(marked[-1], tokens, was_meant_to_hit=True)

    def _below_minimum(self, block: int, tokens: int, was_meant_to_hit: bool) -> Miss:
        detail = (
            f"the prefix has about {tokens:,} tokens; the minimum is {self.prompt.rules.minimum:,}"
        )
        block = max(block, 0)
        place = Place(self.prompt.blocks[block].path)
        return Miss(
            self.number, "below_minimum", "pad", tokens, detail, place, block, was_meant_to_hit
        )

    def _changed(self, tokens: int, was_cached: bool) -> Miss:
        """A difference with fixed text after it."""
        difference = self.difference
        in_last_turn = all(block.role == "user" for block in self.prompt.blocks[difference.block :])
        is_taken_for_fixed = not in_last_turn or self._has_own_marker_after()
        remedy: Remedy
        if difference.kind == "reordered":
            cause, remedy = "reordered", "keep_order"
        elif difference.kind == "rewritten":
            cause, remedy = "changed_prefix", "only_append"
        elif is_taken_for_fixed and difference.blanks <= 2:
            cause, remedy = "changed_prefix", "fixed_first"
        else:
            cause, remedy, was_cached = "stranded_static_text", "fixed_first", False
        detail = f"the difference costs about {tokens:,} tokens that both requests have"
        place, block = self._place(), difference.last_fixed
        return Miss(self.number, cause, remedy, tokens, detail, place, block, was_cached)

    def _other_cache(self, earlier: Prompt, lost: int) -> Miss | None:
        """The same text, in a cache of its own."""
        later = self.prompt
        if earlier.model != later.model:
            place = Place("model", None, earlier.model, later.model)
            return Miss(self.number, "model_changed", "keep_model", lost, place=place)
        was, now = (
            each.settings | {"prompt_cache_key": each.cache_key} for each in (earlier, later)
        )
        for name in now:
            if now[name] != was[name]:
                place, meant = Place(name, None, was[name], now[name]), name != "prompt_cache_key"
                return Miss(
                    self.number, "changed_prefix", "keep_setting", lost, "", place, 0, meant
                )
        return None

    def _never_written(self, lost: int) -> Miss:
        """The prefix is shared and long enough, but no marker ended within it."""
        block, splits = self.difference.block - 1, self._splits_a_block()
        remedy: Remedy = "fixed_first" if splits else "mark"
        if self.difference.kind != "none" and self._has_own_marker_after():
            cause, place = "changed_prefix", self._place()
            detail = "the marker comes after text that changes, so its entry is never found again"
        else:
            cause, place = (
                "no_marker",
                self._place() if splits else Place(self.prompt.blocks[block].path),
            )
            detail = f"about {lost:,} tokens were sent before, but no marker ends them"
        return Miss(self.number, cause, remedy, lost, detail, place, block, was_meant_to_hit=False)

    def _is_by_design(self, earlier: int) -> bool:
        """A few prompts that are each sent again are separate prefixes, such as two agents'."""
        if self.difference.kind == "reordered" or len(self.kin.fork.children) > MOST_BY_DESIGN:
            return False
        at = self.difference.block
        return min(self.kin.path[at].latest, self.all_kin[earlier].path[at].latest) > self.number

    def _is_nearly_long_enough(self, shared: int) -> bool:
        """A conversation that is growing will get there by itself."""
        difference, minimum = self.difference, self.prompt.rules.minimum
        is_growing = difference.kind == "none" and difference.block < len(self.prompt.blocks)
        return not is_growing and minimum / 2 <= shared < minimum

    def _writes_in_vain(self) -> bool:
        if not self.step.usage.written or self.difference.kind == "none":
            return False
        return self.kin.path[min(self.step.positions.writes)].latest == self.number

    def _is_marked(self, from_block: int) -> bool:
        return any(block.marker for block in self.prompt.blocks[from_block:])

    def _has_own_marker_after(self) -> bool:
        """Whether the user has said that the part with the difference is to be cached."""
        return self.prompt.automatic is None and self._is_marked(self.difference.block)

    def _splits_a_block(self) -> bool:
        return self.difference.offset >= FEW * self.bytes_per_token or self.difference.block == 0

    def _shared_tokens(self) -> int:
        ends, at, offset = (
            self.step.layout.block_ends,
            self.difference.block,
            self.difference.offset,
        )
        start = ends[at - 1] if at else 0
        return start + (offset and (ends[at] - start) * offset // len(self.prompt.blocks[at].text))

    def _place(self) -> Place:
        earlier = self.replayer.requests[self.kin.earlier or 0].prompt
        return place_of(
            *(prompt.blocks[self.difference.block] for prompt in (earlier, self.prompt))
        )
