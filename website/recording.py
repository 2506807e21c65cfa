"""What two of the site's pages show, from SmolLM2: `python -m website.recording`."""

import json
from pathlib import Path
from typing import Any

import numpy as np

import minitransformer as mt
from minitransformer.course.maps import UNCHANGED
from website.engine_run import Run

FOLDER = Path(__file__).parent / "recorded"
# Each word is one token, and so is the word below it, which replaces it.
PROMPT = "The library opens at nine on Monday and members may borrow ten books for three weeks"
OTHERS = "Our museum closes by ten each Friday but children must keep six films within two days"


def edits(engine: mt.Engine) -> dict[str, Any]:
    """For each edit, token and layer: 0 if its KV is unchanged, or from 1 to 9 for how much."""
    words, others = (engine.tokenizer.encode(text) for text in (PROMPT, OTHERS))
    empty = mt.KVCache.empty(engine.model.config, len(words))

    def kv_of(tokens: list[int]) -> np.ndarray:
        _, cache = mt.prefill(engine.model, tokens, empty)
        return (
            np.array([cache.keys, cache.values])
            .transpose(3, 1, 0, 2, 4)
            .reshape(len(tokens), len(cache.keys), -1)
        )

    original, found = kv_of(words), []
    engine.warm(words)
    for place, (word, other) in enumerate(zip(words, others, strict=True)):
        edited = [*words[:place], other, *words[place + 1 :]]
        change = np.linalg.norm(kv_of(edited) - original, axis=-1) / np.linalg.norm(
            original, axis=-1
        )
        levels = np.digitize(change, [UNCHANGED, *np.geomspace(0.005, 0.6, 8)])
        found.append(
            {
                "word": engine.tokenizer.spell([word]).strip(),
                "other": engine.tokenizer.spell([other]).strip(),
                "reused": engine.generate(edited, 0, max_stored=0).cached_tokens,
                "levels": ["".join(map(str, row)) for row in levels],
            }
        )
    return {"edits": found}


def recordings() -> dict[str, Any]:
    engine = mt.Engine.load(capacity=64)
    return {"edit": edits(engine), "engine": Run(engine).steps()}


if __name__ == "__main__":
    for _name, _data in recordings().items():
        (FOLDER / f"{_name}.json").write_text(json.dumps(_data, separators=(",", ":")) + "\n")
