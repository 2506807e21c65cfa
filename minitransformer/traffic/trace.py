"""Traces: when each request came, and which of its prefixes it shares with others."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from minitransformer.model.checks import check_integer
from minitransformer.providers.raw import Json
from minitransformer.providers.validation import Wire, validated
from minitransformer.traffic.records import numbered_records, read_text

MOONCAKE_BLOCK = 512
MILLISECONDS = {"ms": 1, "s": 1000}
_A_FIELD = re.compile(r'"hash_ids"\s*:|"input_length"\s*:\s*\d')


@dataclass(frozen=True)
class Arrival:
    milliseconds: float
    input_tokens: int
    ids: Sequence[int]


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]  # in order of time
    tokens_per_id: int  # a published trace hides its text, and gives one id for a block of it
    is_unit_in_doubt: bool = False  # its times may be seconds
    has_times: bool = True
    notes: Sequence[str] = ()  # for the user: what is left out, or estimated


def _unless_fraction(number: object) -> object:
    """pandas writes 1100 as 1100.0. Beyond 2**53 that has lost digits, and ids would merge."""
    if isinstance(number, float) and number.is_integer() and abs(number) <= 2**53:
        return int(number)
    return number


_Whole = Annotated[int, BeforeValidator(_unless_fraction)]


class _Record(Wire):
    timestamp: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    input_length: Annotated[_Whole, Field(ge=0)]
    hash_ids: list[_Whole]


def read_trace(
    path: str | Path, tokens_per_id: int = MOONCAKE_BLOCK, time_unit: str | None = None
) -> Trace:
    """Read Mooncake's format: records with `timestamp`, `input_length` and `hash_ids`."""
    return parse_trace(read_text(path), path, tokens_per_id, time_unit)


def is_a_trace(text: str) -> bool:
    return not text.strip("[] \r\n") or bool(_A_FIELD.search(text, 0, 100_000))


def parse_trace(text: str, path: str | Path, tokens_per_id: int, time_unit: str | None) -> Trace:
    check_integer("the tokens per hash id", tokens_per_id, minimum=1)
    if time_unit not in (None, *MILLISECONDS):
        raise ValueError(f"--time-unit must be {' or '.join(MILLISECONDS)}, not {time_unit!r}")
    arrivals, scale = [], MILLISECONDS[time_unit or "ms"]
    renumbered: dict[int, int] = {}  # a hash may be wider than a token id
    unit, records = numbered_records(text)
    for number, read in records:
        try:
            record = _checked(read(), tokens_per_id)
        except ValueError as error:
            raise ValueError(f"{path}, {unit} {number}: {error}") from error
        ids = [renumbered.setdefault(each, len(renumbered)) for each in record.hash_ids]
        arrivals.append(Arrival(record.timestamp * scale, record.input_length, ids))
    if not arrivals:
        raise ValueError(f"{path} has no requests")
    times = [arrival.milliseconds for arrival in arrivals]
    # Mooncake counts whole milliseconds from 0. Other traces have its fields, and count seconds.
    is_in_doubt = any(time % 1 for time in times) or 1e9 <= min(times) < 1e11
    arrivals.sort(key=lambda arrival: arrival.milliseconds)
    return Trace(arrivals, tokens_per_id, time_unit is None and is_in_doubt)


def _checked(fields: Json, tokens_per_id: int) -> _Record:
    if missing := [name for name in _Record.model_fields if name not in fields]:
        raise ValueError(f"it lacks {' and '.join(missing)}")
    record = validated(_Record, fields)
    length, count = record.input_length, len(record.hash_ids)
    if count not in (length // tokens_per_id, -(-length // tokens_per_id)):
        raise ValueError(
            f"{count:,} hash_ids do not cover {length:,} tokens in blocks of {tokens_per_id:,}; "
            "if this trace has other blocks, give their size with --tokens-per-id"
        )
    return record
