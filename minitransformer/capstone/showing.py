"""A student's finished engine on a real model: its reply, and what each stage saves."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minitransformer as mt
from minitransformer import survey
from minitransformer.bench.timing import Timer
from minitransformer.capstone import STAGES
from minitransformer.capstone.grading import load_stage
from minitransformer.capstone.watched import Watched
from minitransformer.course.weights import numpy_weights

OPENING, REPLY_TOKENS, BATCH, PAGE_SIZE = "The capital of France is", 12, 8, 16


class Saving(NamedTuple):
    what: str
    without: float  # seconds
    with_it: float
    difference: float  # the largest between the two ways' logits


class OwnEngine:
    def __init__(self, folder: Path, name: str) -> None:
        first, self.decoding, third, self.storing, fifth = (load_stage(folder, s) for s in STAGES)
        self.packaged, self.tokenizer = mt.load(name), mt.load_tokenizer(name)
        model = Watched(first.Model(self.packaged.config, numpy_weights(self.packaged)))
        self.empty = self.decoding.empty_cache(model.config)
        self.plain_pass, self.decode, self.prefill, self.decode_batch = (
            partial(function, model)
            for function in (
                first.plain_pass,
                self.decoding.decode,
                third.prefill,
                fifth.decode_batch,
            )
        )

    def reply(self) -> tuple[str, float]:
        """Its text, and how far its last logits are from the package's."""
        tokens = self.tokenizer.encode(OPENING)
        logits, cache = self.prefill(tokens, self.empty)
        for _ in range(REPLY_TOKENS):
            tokens = [*tokens, int(logits.argmax())]
            logits, cache = self.decode(tokens[-1], cache)
        return self.tokenizer.decode(tokens), _distance(logits, self.packaged(tokens)[-1])

    def savings(self) -> Iterator[Saving]:
        earlier, prompt = (
            self.tokenizer.encode(survey.answers_at_the_bottom(survey.ANSWERS[person]))
            for person in ("Ana", "Bo")
        )
        _, cache = self.prefill(prompt[:-1], self.empty)
        yield _compare(
            f"KV cache: the token after {len(prompt) - 1} others",
            lambda: self.plain_pass(prompt)[-1],
            lambda: self.decode(prompt[-1], cache)[0],
        )
        stores = [self.storing.PrefixStore(4096, self.empty) for _ in range(_CALLS)]
        _, earlier_cache = self.prefill(earlier, self.empty)
        for store in stores:
            store.save(earlier, earlier_cache)
        stored = stores[0].longest_prefix(prompt)[0][0].shape[1]
        yield _compare(
            f"Prefix store: {len(prompt)} tokens, {stored} of them stored",
            lambda: self.prefill(prompt, self.empty)[0],
            lambda: self.storing.read_prompt(stores.pop(), self.prefill, prompt),
        )
        yield self._batch(
            [(keys[:, :64], values[:, :64]) for keys, values in cache], prompt[:BATCH]
        )

    def _batch(self, cache: Any, tokens: list[int]) -> Saving:
        """Every sequence goes on from the same pages."""
        length = cache[0][0].shape[1]
        shared, room = length // PAGE_SIZE, ((0, 0), (0, BATCH * PAGE_SIZE), (0, 0))
        pool = [(np.pad(keys, room), np.pad(values, room)) for keys, values in cache]

        def together() -> np.ndarray:
            tables, free = [[*range(shared)] for _ in tokens], [*range(shared, shared + BATCH)]
            return self.decode_batch(tokens, [length] * BATCH, tables, pool, free, PAGE_SIZE)

        what = f"Batch: a token for each of {BATCH} sequences"
        return _compare(what, lambda: [self.decode(each, cache)[0] for each in tokens], together)


_ROUNDS = 3
_CALLS = _ROUNDS + 2  # of each way: with a warm-up, and one to compare their logits


def _compare(what: str, without: Callable[[], Any], with_it: Callable[[], Any]) -> Saving:
    times = Timer(_ROUNDS, seconds_per_case=0).compare({"without": without, "with": with_it})
    return Saving(
        what, times["without"].median, times["with"].median, _distance(without(), with_it())
    )


def _distance(first: Any, second: Any) -> float:
    return float(np.abs(np.asarray(first) - np.asarray(second)).max())
