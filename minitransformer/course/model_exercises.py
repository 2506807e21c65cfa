"""The exercises of lessons 1 to 7: slow specifications, and the common mistakes."""

from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from jaxtyping import Float

import minitransformer as mt
from minitransformer.course import bugs
from minitransformer.course.hints import Attempt, Mistake, expect, same


def _average(
    scores: Float[np.ndarray, "S"], values: Float[np.ndarray, "S H"]
) -> Float[np.ndarray, "H"]:
    weights = np.exp(scores - scores.max())
    return (
        sum(weight * value for weight, value in zip(weights, values, strict=True)) / weights.sum()
    )


def causal_attention(attempt: Attempt) -> None:
    for length, head_width, size in [(5, 4, 1), (1, 4, 1), (9, 9, 1), (5, 4, 100)]:
        q, k, v = size * np.random.default_rng(length).standard_normal((3, length, head_width))
        raw, rows, lower = q @ k.T, range(length), np.tri(length)
        scores = raw / np.sqrt(head_width)
        with np.errstate(all="ignore"):
            result = attempt(q.copy(), k.copy(), v.copy())
            exponentials = np.exp(scores) * lower
            known = {
                "Tokens see the future: add the mask.": [_average(scores[i], v) for i in rows],
                "A score multiplied by 0 still has weight exp(0) = 1. Set it to -inf instead.": [
                    _average(scores[i] * lower[i], v) for i in rows
                ],
                "The mask is upside down: keep the keys at or before each query.": [
                    _average(scores[i, i:], v[i:]) for i in rows
                ],
                "Divide the scores by the square root of the head's width.": [
                    _average(raw[i, : i + 1], v[: i + 1]) for i in rows
                ],
                "The softmax runs down the columns. Each row should add up to 1.": (
                    exponentials / exponentials.sum(0) @ v
                ),
                "Mask before the softmax, or the rows no longer add up to 1.": (
                    exponentials / np.exp(scores).sum(1, keepdims=True) @ v
                ),
            }
        if size == 1 and np.ndim(result) == 2 and np.isnan(result[0]).all():
            raise Mistake("The first row is NaN, so it saw nothing. A token also sees itself.")
        if size == 1 and np.ndim(result) == 2 and np.isnan(result[-1]).all():
            raise Mistake("The last row is all masked. Keep the scores where `np.tri` is 1.")
        right = [_average(scores[i, : i + 1], v[: i + 1]) for i in rows]
        expect(result, right, f"{length} tokens" if size == 1 else "very large scores", known)


def flops(attempt: Attempt) -> None:
    for n, d, weights in [(10, 8, 700), (1, 4, 100), (333, 64, 49_152)]:
        pairs = sum(1 for query, key in product(range(n), repeat=2) if key <= query)
        matrices, attention = 2 * n * weights, 4 * d * pairs
        known = {
            "That counts all n² pairs. Only those on or below the diagonal are needed.": matrices
            + 4 * d * n * n,
            "Nearly: a token also meets itself, so there are n(n + 1)/2 pairs.": matrices
            + 2 * d * n * n,
            "A token also meets itself: count the diagonal.": matrices + attention - 4 * d * n,
            "A pair is used twice: for its score, and to weigh its value.": matrices
            + attention // 2,
            "A multiply and an add are two FLOPs.": (matrices + attention) // 2,
            "Each weight costs a multiply and an add: two FLOPs.": matrices // 2 + attention,
            "That is attention alone. Add the matrices.": attention,
        }
        expect(attempt(n, d, weights), matrices + attention, f"flops({n}, {d}, {weights})", known)


def crossover(attempt: Attempt) -> None:
    for d, weights in [(8, 768), (64, 49_152), (576, 3_538_944)]:
        n, attention = 1, 4 * d
        while attention < 2 * n * weights:
            n += 1
            attention += 4 * d * n
        known = {
            "That is the crossover for all n² pairs. Use the causal count.": weights / (2 * d),
            "Within one token! Solve with n(n + 1)/2 pairs, not n²/2.": weights / d,
        }
        expect(attempt(d, weights), n, f"crossover({d}, {weights})", known)


def decode_step(attempt: Attempt) -> None:
    for cached in (5, 1, 0):
        q, k, v = np.random.default_rng(cached).standard_normal((3, cached + 1, 4))
        result = attempt(q[-1].copy(), k[-1].copy(), v[-1].copy(), k[:-1].copy(), v[:-1].copy())
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise Mistake("Return three things: the output, the keys and the values.")
        for name, found, right in [("keys", result[1], k), ("values", result[2], v)]:
            if not same(found, right):
                raise Mistake(f"Return the old {name} with the new one as their last row.")
        raw = k @ q[-1]
        known = {"Divide the scores by the square root of the head's width.": _average(raw, v)}
        if cached:
            hint = "The new token must see itself: append its key and value before attending."
            known[hint] = _average(raw[:-1] / 2, v[:-1])
        expect(result[0], _average(raw / 2, v), f"the output with {cached} cached tokens", known)


def kv_bytes(attempt: Attempt) -> None:
    for dtype, tokens in [("float32", 7), ("bfloat16", 100)]:
        config = mt.Config(num_layers=3, num_heads=10, num_kv_heads=2, width=176, dtype=dtype)
        right = mt.KVCache.empty(config, tokens).nbytes
        known = {
            "Only the key/value heads are cached: use num_kv_heads.": right * 5,
            "The model's width is not the cache's: use num_kv_heads x head_width.": right * 11 // 2,
            "Each token has a key and a value.": right // 2,
            "Every layer has a cache of its own.": right // 3,
            "That is the count of numbers. Each takes 4 bytes in float32.": right // 4,
            "That is for one token.": right // tokens,
        }
        if dtype == "bfloat16":
            known["A bfloat16 takes 2 bytes: look at config.dtype."] = right * 2
        expect(attempt(config, tokens), right, f"{tokens} tokens in {dtype}", known)


def reusable_length(attempt: Attempt) -> None:
    lists = [list(ids) for length in range(5) for ids in product((7, 8), repeat=length)]
    for stored, prompt in product(lists, lists[1:]):
        common = max(n for n in range(len(prompt) + 1) if stored[:n] == prompt[:n])
        right = min(common, len(prompt) - 1)
        result = attempt(list(stored), list(prompt))
        case = f"stored {stored} and prompt {prompt}"
        known = {f"For {case}: the prompt's last token must be run, to get its logits.": common}
        if isinstance(result, int) and result > common:
            raise Mistake(f"For {case}: stop at the first difference. Later matches do not count.")
        known[f"For {case}: hold a token back only if the whole prompt is stored."] = common - 1
        expect(result, right, case, known)


def resume_prefill(attempt: Attempt) -> None:
    model, earlier = mt.load("tiny"), list(range(40, 52))
    empty = mt.KVCache.empty(model.config, 64)

    def cold(tokens: list[int]) -> np.ndarray:
        return np.asarray(mt.prefill(model, tokens, empty)[0])

    for shared, new in [(5, 4), (0, 3), (12, 2), (8, 0), (12, 0)]:
        tokens = earlier[:shared] + list(range(90, 90 + new))
        # Ids that need not be read are swapped for others, which shows if they are computed again.
        skipped = min(shared, len(tokens) - 1)
        decoy = [7] * skipped + tokens[skipped:]
        cache = mt.prefill(model, earlier, empty)[1]
        try:
            result = attempt(model, decoy, cache, shared)
        except ValueError as error:
            if new or "empty" not in str(error):
                raise
            raise Mistake(
                "If all of the prompt is shared, its last token must still be run."
            ) from None
        if cache.keys[0].is_deleted():
            raise Mistake("Do not donate the cache: the next request needs it too.")
        known = {
            "That computes the whole prompt again. Start from the cache.": cold(decoy),
            "The cache goes on past the shared part: cut it back first.": cold(
                earlier + decoy[skipped:]
            ),
            "The shared tokens are in the cache already: prefill only the rest.": cold(
                tokens[:skipped] + decoy
            ),
        }
        if new and shared:
            known["Hold a token back only if the whole prompt is shared."] = cold(
                [*tokens[: shared - 1], *decoy[shared - 1 :]]
            )
        expect(result, cold(tokens), f"{shared} shared and {new} new tokens", known)


def test_resume(attempt: Attempt) -> None:
    model = mt.load("tiny")

    def accepts(resume: bugs.Resume) -> bool:
        with suppress(AssertionError):
            returned = attempt(resume, partial(bugs.plain, model))
            return returned is None or bool(returned)
        return False

    if not accepts(partial(bugs.resume, model)):
        raise Mistake("Your test rejects correct code. Two routes round differently: allow 1e-4.")
    for name, resume in bugs.planted(model).items():
        errors: list[float] = []
        if accepts(partial(_noting_errors, resume, model, errors)):
            raise Mistake(f"It misses the {name} bug. {_why_missed(name, errors)}")


def _noting_errors(
    resume: bugs.Resume, model: mt.Transformer, errors: list[float], tokens: list[int], split: int
) -> Any:
    logits = resume(tokens, split)
    errors.append(float(np.abs(logits - bugs.plain(model, tokens)).max()))
    return logits


def _why_missed(bug: str, errors: list[float]) -> str:
    if not errors:
        return "Your test never calls `resume`."
    if max(errors) > 1e-4:
        return f"It moved a logit by {max(errors):.1g}. `assert` that all of them are within 1e-4."
    if bug == "mask":
        return "The last token has no future to see. Try a suffix of several tokens."
    return "It cannot show at the splits that you tried. Reuse some tokens: try splits above 0."
