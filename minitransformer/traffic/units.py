"""Amounts as people write them: 3M tokens, 20m, 1.5 GB."""

import re
from decimal import Decimal

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_BYTES = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_TOKENS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def parse_seconds(text: str) -> float:
    return float(_parse(text, _SECONDS, "a time such as 300, 90s, 5m or 1h"))


def parse_tokens(text: str) -> int:
    return int(_parse(text, _TOKENS, "a number of tokens such as 50000, 200k or 3M"))


def _parse(text: str, scales: dict[str, int], expected: str) -> Decimal:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:e\d{1,2})?) ?([a-z]?)", text.strip().lower())
    if found is None or found[2] not in scales:
        raise ValueError(f"expected {expected}, not {text!r}")
    return Decimal(found[1]) * scales[found[2]]


def show_seconds(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds and seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:g}{unit}"


def show_bytes(count: int) -> str:
    unit = next((unit for unit in ("TB", "GB", "MB") if count >= _BYTES[unit]), "kB")
    return f"{count / _BYTES[unit]:,.1f} {unit}"


def show_dollars(amount: Decimal) -> str:
    """To the cent, or to three figures for small sums."""
    places = 2 if amount == 0 or abs(amount) >= 1 else 2 - amount.adjusted()
    return f"${amount:,.{places}f}"
