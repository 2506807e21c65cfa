"""Traces: when each request came, and which of its prefixes it shares with others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minitransformer.model.checks import check_integer, check_number
from minitransformer.providers.fields import parse_object
from minitransformer.traffic.records import numbered_lines, read_text

MOONCAKE_BLOCK = 512


@dataclass(frozen=True)
class Arrival:
    milliseconds: float
    input_tokens: int
    ids: Sequence[int]


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]  # in order of time
    tokens_per_id: int  # a published trace hides its text, and gives one id for a block of it


def read_trace(path: str | Path, tokens_per_id: int = MOONCAKE_BLOCK) -> Trace:
    """Read Mooncake's format: JSON Lines with `timestamp` (ms), `input_length` and `hash_ids`."""
    check_integer("the tokens per hash id", tokens_per_id, minimum=1)
    arrivals = []
    renumbered: dict[int, int] = {}  # a hash may be wider than a token id
    for number, line in numbered_lines(read_text(path)):
        try:
            time, length, ids = _checked(parse_object(line), tokens_per_id)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
        ids = [renumbered.setdefault(each, len(renumbered)) for each in ids]
        arrivals.append(Arrival(time, length, ids))
    if not arrivals:
        raise ValueError(f"{path} has no requests")
    return Trace(sorted(arrivals, key=lambda arrival: arrival.milliseconds), tokens_per_id)


def _checked(record: dict[str, Any], tokens_per_id: int) -> tuple[float, int, list[int]]:
    fields = ("timestamp", "input_length", "hash_ids")
    if missing := [name for name in fields if name not in record]:
        raise ValueError(f"it lacks {' and '.join(missing)}")
    time, length, ids = (record[name] for name in fields)
    check_number("timestamp", time, allow_zero=True)
    check_integer("input_length", length, minimum=0)
    if not isinstance(ids, list) or any(type(each) is not int for each in ids):
        raise ValueError("hash_ids must be a list of whole numbers")
    if len(ids) not in (length // tokens_per_id, -(-length // tokens_per_id)):
        raise ValueError(
            f"{len(ids):,} hash_ids do not cover {length:,} tokens in blocks of {tokens_per_id:,}; "
            "if this trace has other blocks, give their size with --tokens-per-id"
        )
    return time, length, ids
