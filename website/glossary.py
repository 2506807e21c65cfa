"""The glossary's terms, and the paragraph of a lesson that explains each."""

import re
from dataclasses import dataclass
from pathlib import Path

_ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| ([\d, ]+) \|$", re.MULTILINE)
# What people search for that a term's row does not say.
_OTHER_NAMES = {
    "Causal": ["causal mask"],
    "Hit, miss": ["cache hit", "cache miss"],
    "Marker": ["cache_control"],
    "Usage": ["cached_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"],
    "FlashAttention": ["flash attention"],
    "Grouped-query attention": ["grouped query attention", "MQA"],
    "Hybrid model": ["hybrid attention"],
    "KV cache": ["KV-cache", "KV caching"],
    "Latent layer": ["latent attention", "multi-head latent attention"],
    "Page": ["paged attention", "block table"],
    "Prefix cache, prefix store, prompt cache": ["prefix caching", "prompt caching"],
    "Quantise": ["quantize", "quantisation", "quantization", "KV cache quantization"],
    "Radix tree": ["RadixAttention", "radix attention", "trie"],
    "Recurrent layer": ["linear attention", "Mamba", "state space model"],
    "RoPE": ["rotary position embedding", "positional encoding"],
    "Compile": ["jit", "XLA"],
    "Sliding window": ["sliding window attention"],
    "Speculative decoding": ["speculation"],
    "TTFT": ["time to first token"],
}


@dataclass(frozen=True)
class Term:
    title: str
    names: list[str]  # all that a search should find it by, the title's first
    lessons: list[int]

    @property
    def anchor(self) -> str:
        return "term-" + re.sub(r"\W+", "-", self.names[0].lower())

    def place_in(self, paragraphs: list[str]) -> int:
        """The first that stresses a name, as where it is defined. Or else a heading, or any."""
        texts = [" ".join(each.split()) for each in paragraphs]
        for pattern in (r"\*{}\w*\*", r"^#.*\b{}", r"\b{}"):
            for name in (*self.names, self.title.split()[0]):
                stem = pattern.format(re.escape(name.removesuffix("e")))
                for number, text in enumerate(texts):
                    if re.search(stem, text, re.IGNORECASE):
                        return number
        raise ValueError(
            f"the glossary has {self.title!r} in lessons {self.lessons}, but one lacks it"
        )


def terms(glossary: str) -> list[Term]:
    def term(title: str, meaning: str, lessons: str) -> Term:
        also = re.findall(r"\*([^*]+)\*", meaning) + re.findall(
            r"called (?:the )?([A-Z]+)\b", meaning
        )
        names = [*title.split(", "), *also, *_OTHER_NAMES.get(title, [])]
        return Term(title, names, list(map(int, lessons.split(","))))

    return [term(*row) for row in _ROW.findall(glossary)]


def with_links(glossary: str, lessons: list[str]) -> str:
    """Each term gets an anchor, and its lessons' numbers lead to where it is explained."""

    def row(found: re.Match[str]) -> str:
        (term,) = terms(found[0])
        pages = {number: Path(lessons[number - 1]).stem for number in term.lessons}
        links = (f'<a href="{page}.html#{term.anchor}-{n}">{n}</a>' for n, page in pages.items())
        return f'| <span id="{term.anchor}">{term.title}</span> | {found[2]} | {", ".join(links)} |'

    return _ROW.sub(row, glossary)
