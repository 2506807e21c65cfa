"""A request's tokens, by what each is billed as."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Usage:
    """Every token of the prompt is in exactly one of `read`, `written` and `plain`."""

    read: int = 0
    written_by_lifetime: Mapping[int, int] = field(default_factory=dict)
    plain: int = 0
    output: int = 0

    @property
    def written(self) -> int:
        return sum(self.written_by_lifetime.values())

    @property
    def prompt(self) -> int:
        return self.read + self.written + self.plain

    def uncached(self) -> "Usage":
        return Usage(plain=self.prompt, output=self.output)


def total(usages: Sequence[Usage]) -> Usage:
    """For showing. To price requests, take them one by one."""
    written: Counter[int] = Counter()
    for usage in usages:
        written.update(usage.written_by_lifetime)
    return Usage(
        sum(usage.read for usage in usages),
        dict(written),
        sum(usage.plain for usage in usages),
        sum(usage.output for usage in usages),
    )
