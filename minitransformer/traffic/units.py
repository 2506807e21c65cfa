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


def parse_bytes(text: str) -> int:
    scales = {"": 1, "b": 1} | {unit.lower(): size for unit, size in _BYTES.items()}
    scales |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", start=1)}
    return int(_parse(text, scales, "an amount of memory such as 80GB or 512MiB"))


def _parse(text: str, scales: dict[str, int], expected: str) -> Decimal:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:e\d{1,2})?) ?([a-z]{0,3})", text.strip().lower())
    if found is None or found[2] not in scales:
        raise ValueError(f"expected {expected}, not {text!r}")
    return Decimal(found[1]) * scales[found[2]]


def show_seconds(seconds: float) -> str:
    """In the largest unit that gives a whole number, or failing that, one of at least 10."""
    sizes = ((unit, seconds / _SECONDS[unit]) for unit in "hm")
    unit, size = next(((u, n) for u, n in sizes if n >= 10 or (n and n % 1 == 0)), ("s", seconds))
    return f"{round(size, 1) if size >= 10 else size:g}{unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def show_bytes(count: int) -> str:
    unit = next((unit for unit in ("TB", "GB", "MB") if count >= _BYTES[unit]), "kB")
    return f"{count / _BYTES[unit]:,.1f} {unit}"


def show_dollars(amount: Decimal) -> str:
    """To the cent, or to three figures for small sums."""
    places = 2 if amount == 0 or abs(amount) >= 1 else 2 - amount.adjusted()
    return f"${amount:,.{places}f}"
