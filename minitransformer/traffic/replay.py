"""A trace played through the store's own index, with no model and no arrays."""

import sys
from dataclasses import dataclass

from minitransformer.model.checks import check_integer, check_number
from minitransformer.store.block_hash import BlockHashIndex
from minitransformer.store.index import PrefixIndex
from minitransformer.store.radix import RadixIndex
from minitransformer.traffic.trace import Trace

BLOCK_TOKENS = 16  # vLLM's default


@dataclass(frozen=True)
class Outcome:
    capacity: int | None  # tokens; None is unlimited
    ttl: float | None  # seconds; None is for ever
    requests: int
    input_tokens: int
    cached_tokens: int
    peak_tokens: int  # the most that was held at once

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.input_tokens, 1)

    @property
    def tokens_needed(self) -> int:
        """What memory must be set aside for."""
        return self.peak_tokens if self.capacity is None else self.capacity


def replay(
    trace: Trace, capacity: int | None = None, ttl: float | None = None, index: str = "radix"
) -> Outcome:
    """Each request reads its longest stored prefix, and then stores its prompt."""
    if capacity is not None:
        check_integer("capacity", capacity, minimum=0)
    if ttl is not None:
        check_number("ttl", ttl, allow_zero=True)
    prefixes = _new_index(index, trace.tokens_per_id)
    room = sys.maxsize if capacity is None else capacity // trace.tokens_per_id
    cached = peak = 0
    for arrival in trace.arrivals:
        now = arrival.milliseconds
        if ttl is not None:
            prefixes.expire(used_before=now - round(1000 * ttl, 6))  # 1000 * 1.001 is under 1001
        start, end, _ = prefixes.make_room(arrival.ids, room, now)
        prefixes.insert(arrival.ids[:end], [0] * (end - start), now)  # no KV, so any handle will do
        cached += min(start * trace.tokens_per_id, arrival.input_tokens)  # a last block is partial
        peak = max(peak, prefixes.num_tokens * trace.tokens_per_id)
    total = sum(arrival.input_tokens for arrival in trace.arrivals)
    return Outcome(capacity, ttl, len(trace.arrivals), total, cached, peak)


def _new_index(name: str, tokens_per_id: int) -> PrefixIndex:
    if name == "radix":
        return RadixIndex()
    if name == "block":
        return BlockHashIndex(max(BLOCK_TOKENS // tokens_per_id, 1))
    raise ValueError(f"index must be radix or block, not {name!r}")
