"""A prompt with blanks, in the layout that people write or the one that caches."""

import string
from collections.abc import Mapping
from dataclasses import dataclass

from minitransformer.providers.raw import Json

_MARKERS: dict[str | None, Json] = {
    "5m": {"cache_control": {"type": "ephemeral"}},
    "1h": {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
    "openai": {"prompt_cache_breakpoint": {"mode": "explicit"}},
    None: {},
}


@dataclass(frozen=True)
class PromptTemplate:
    """`text` has blanks such as {Email}; {{ and }} are braces. `closing` always comes last.

    Both layouts give a message's content: the text that never changes, with the marker, and then
    the rest. `marker` is "5m" or "1h" for Anthropic, "openai" for GPT-5.6 and later, or None.
    """

    text: str
    closing: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not isinstance(self.closing, str):
            raise ValueError("a template's text and closing must be strings")
        self._pieces()

    @property
    def blanks(self) -> list[str]:
        return list(dict.fromkeys(blank for _, blank in self._pieces() if blank))

    def filled_in(self, answers: Mapping[str, object], marker: str | None = "5m") -> list[Json]:
        """Each answer in its blank. Only what comes before the first can be cached."""
        self._check(answers)
        whole = self._joined({blank: str(answer) for blank, answer in answers.items()})
        fixed = 0
        for text, blank in self._pieces():
            fixed += len(text)
            if blank:
                break
        return self._blocks(whole[:fixed], whole[fixed:], marker)

    def fixed_first(self, answers: Mapping[str, object], marker: str | None = "5m") -> list[Json]:
        """All of the fixed text, with [Email] for a blank, and then the answers by name."""
        self._check(answers)
        fixed = self._joined({blank: f"[{blank}]" for blank in self.blanks})
        lines = [f"{blank}: {answers[blank]}" for blank in self.blanks]
        return self._blocks(fixed, "\n".join(["\n\nAnswers:", *lines]) if lines else "", marker)

    def _blocks(self, fixed: str, rest: str, marker: str | None) -> list[Json]:
        if marker not in _MARKERS:
            raise ValueError(f"marker must be one of {list(_MARKERS)}, not {marker!r}")
        rest += f"\n\n{self.closing}" if self.closing else ""
        mark = {name: dict(value) for name, value in _MARKERS[marker].items()}
        blocks: list[Json] = [
            {"type": "text", "text": fixed, **mark},
            {"type": "text", "text": rest},
        ]
        return [block for block in blocks if block["text"].strip()]  # the APIs refuse a blank one

    def _joined(self, values: Mapping[str, str]) -> str:
        return "".join(text + (values[blank] if blank else "") for text, blank in self._pieces())

    def _pieces(self) -> list[tuple[str, str | None]]:
        try:
            parsed = list(string.Formatter().parse(self.text))
            if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
                raise ValueError("a blank is just a name, such as {Email}")
        except ValueError as error:
            raise ValueError(f"bad template: {error}. For a brace, write it twice") from error
        return [(text, name) for text, name, _, _ in parsed]

    def _check(self, answers: Mapping[str, object]) -> None:
        if not isinstance(answers, Mapping):
            raise ValueError(f"answers must be a dict with the keys {self.blanks}")
        missing = [blank for blank in self.blanks if blank not in answers]
        unknown = [name for name in answers if name not in self.blanks]
        if missing or unknown:
            raise ValueError(f"blanks with no answer: {missing}; answers with no blank: {unknown}")
