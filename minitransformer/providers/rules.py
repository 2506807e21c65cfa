"""What a request reads, what it writes, and what it is billed for.

A provider never looks for "the longest common prefix". It writes entries at a few positions, and
looks for entries at a few positions. The regimes differ only in which those are.
"""

from collections import Counter
from dataclasses import dataclass
from hashlib import sha256

from minitransformer.providers.ledger import Entry, Ledger
from minitransformer.providers.prompt import SECTIONS, Layout, Prompt
from minitransformer.providers.usage import Usage

LOOKBACK = 20
_RUNS = ("tool_use", "tool_result")  # several in a row are one position


@dataclass(frozen=True)
class Positions:
    """The places where a prompt's prefix may end, from the shortest to the longest."""

    names: list[bytes]  # a hash of all up to there
    tokens: list[int]
    writes: dict[int, int]  # the positions at which an entry is wanted, and its lifetime
    looks: set[int]  # the positions at which one is looked for
    total: int
    has_write_fee: bool = True


@dataclass(frozen=True)
class Decision:
    usage: Usage
    stored_tokens: int  # how far the prompt's KV is worth keeping
    lifetimes: dict[bytes, float]  # the entries to write or renew


def positions_of(prompt: Prompt, layout: Layout, owner: str = "") -> Positions:
    root = sha256(prompt.cache_name(owner).encode()).digest()
    if prompt.rules.regime == "automatic":
        return _every_step(prompt, layout, root)
    return marked_positions(prompt, layout, block_names(prompt, root))


def marked_positions(prompt: Prompt, layout: Layout, names: list[bytes]) -> Positions:
    """Where entries end at markers. The `names` are the blocks', and no marker changes them."""
    anthropic = prompt.rules.regime == "anthropic"
    writes, looks = _anthropic_positions(prompt) if anthropic else _openai_positions(prompt)
    tokens = list(layout.block_ends)
    writes = {at: writes[at] for at in sorted(writes) if tokens[at] >= prompt.rules.minimum}
    return Positions(names, tokens, writes, looks, layout.total)


def decide(positions: Positions, ledger: Ledger, now: float) -> Decision:
    """What the request comes to, if it begins `now`. Changes nothing: `record` does that."""

    def entry_at(position: int) -> Entry | None:
        entry = ledger.entries.get(positions.names[position])
        return entry if entry is not None and entry.is_readable(now) else None

    hit, hit_lifetime = -1, 0.0
    for position in sorted(positions.looks, reverse=True):
        if entry := entry_at(position):
            # A long-lived entry is never built on a short-lived one: that hit is passed over.
            later = (asked for at, asked in positions.writes.items() if at > position)
            if not positions.has_write_fee or all(asked <= entry.lifetime for asked in later):
                hit, hit_lifetime = position, entry.lifetime
                break

    # The last token is always run. That matters here only if the caller has begun the reply.
    end = read = min(positions.tokens[hit], positions.total - 1) if hit >= 0 else 0
    lifetimes = {positions.names[hit]: hit_lifetime} if hit >= 0 else {}
    written: Counter[int] = Counter()
    for position, asked in positions.writes.items():
        if position > hit:
            written[asked] += positions.tokens[position] - end
            end, lifetimes[positions.names[position]] = positions.tokens[position], asked
        elif not positions.has_write_fee:
            lifetimes[positions.names[position]] = asked
        else:  # a read renews it for free, so it must not get a longer lifetime than it had
            own = entry_at(position)
            lifetimes[positions.names[position]] = own.lifetime if own else min(asked, hit_lifetime)
    billed = dict(written) if positions.has_write_fee else {}
    return Decision(
        Usage(read, billed, positions.total - read - sum(billed.values())), end, lifetimes
    )


def record(decision: Decision, ledger: Ledger, began: float, ready_at: float) -> None:
    """Lifetimes count from when the request `began`. New entries can be read from `ready_at`."""
    for name, lifetime in decision.lifetimes.items():
        old = ledger.entries.get(name)
        if old is None or old.has_expired(began):
            ledger.record(name, Entry(lifetime, began, ready_at))
        else:
            lifetime, last_used = max(lifetime, old.lifetime), max(began, old.last_used)
            ledger.record(name, Entry(lifetime, last_used, min(ready_at, old.ready_at)))


def block_names(prompt: Prompt, name: bytes) -> list[bytes]:
    """Chained hashes, as in the block-hash index."""
    names, settings = [], {section: prompt.settings_for(section) for section in SECTIONS}
    section = None
    for block in prompt.blocks:
        setting = settings[block.section] if block.section != section else ""
        section = block.section
        described = f"{setting} {block.role} {len(block.kind)} {block.kind} {block.text}"
        name = sha256(name + described.encode(errors="surrogatepass")).digest()
        names.append(name)
    return names


def _anthropic_positions(prompt: Prompt) -> tuple[dict[int, int], set[int]]:
    """Write at each marker. Look there, and at the 19 positions before it."""
    blocks, looks = prompt.blocks, set()
    writes = {at: block.marker for at, block in enumerate(blocks) if block.marker}
    for at in writes:
        tested = 0
        while at >= 0 and tested < LOOKBACK:
            looks.add(at)
            within_a_run = at > 0 and blocks[at].kind == blocks[at - 1].kind in _RUNS
            tested += not within_a_run
            at -= 1
    return writes, looks


def _openai_positions(prompt: Prompt) -> tuple[dict[int, int], set[int]]:
    """Write at the latest markers and, in implicit mode, at the end of the last message."""
    markers = [(at, block.marker) for at, block in enumerate(prompt.blocks) if block.marker]
    looks = {at for at, _ in markers[-80:]}
    if prompt.automatic is None:
        return dict(markers[-4:]), looks
    blocks = prompt.blocks
    ends = [at for at, block in enumerate(blocks) if block.ends_message and block.role == "user"]
    ends += [  # several results in a row have one end
        at
        for at, block in enumerate(blocks)
        if block.role == "tool" and (at + 1 == len(blocks) or blocks[at + 1].role != "tool")
    ]
    opening = [at for at, block in enumerate(blocks) if block.section == "system"][-1:]
    ends = sorted(opening + ends)
    writes = dict.fromkeys(ends[-1:], prompt.automatic) | dict(markers[-3:])
    return writes, looks.union(opening, ends[-1 - LOOKBACK :])


def _every_step(prompt: Prompt, layout: Layout, name: bytes) -> Positions:
    """Write and look at every step from the minimum on, wherever the blocks end."""
    step = prompt.rules.step
    tokens = [n for n in range(step, layout.total, step) if n >= prompt.rules.minimum]
    names, start = [], 0
    for length in tokens:
        end = int(length * layout.bytes_per_token)
        name, start = sha256(name + layout.content[start:end]).digest(), end
        names.append(name)
    writes = dict.fromkeys(range(len(tokens)), prompt.automatic) if prompt.automatic else {}
    return Positions(names, tokens, writes, set(writes), layout.total, has_write_fee=False)
