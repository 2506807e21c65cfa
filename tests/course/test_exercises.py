"""Each solution passes, the stub is not attempted, and each common mistake gets its own hint."""

import inspect

import pytest

from minitransformer.course import solutions
from minitransformer.course.checking import EXERCISES, check, solution

MASK = "np.where(np.tri(len(queries), dtype=bool), scores, -np.inf)"
COMPARE = "np.abs(resume(tokens, split) - plain(tokens)).max() < 1e-4"
# A mistake is the solution with one piece of its text replaced.
MISTAKES = [
    ("causal_attention", MASK, "scores", "add the mask"),
    ("causal_attention", MASK, "scores * np.tri(len(queries))", "multiplied by 0"),
    ("causal_attention", "dtype=bool)", "dtype=bool).T", "upside down"),
    ("causal_attention", "dtype=bool)", "k=-1, dtype=bool)", "also sees itself"),
    ("causal_attention", "scores, -np.inf", "-np.inf, scores", "all masked"),
    ("causal_attention", " / np.sqrt(queries.shape[1])", "", "square root"),
    ("causal_attention", "axis=1", "axis=0", "down the columns"),
    ("causal_attention", " - scores.max(axis=1, keepdims=True)", "", "Subtract the top score"),
    ("causal_attention", " @ values", "", "expected shape"),
    ("causal_attention", "return ", "", "returned None"),
    ("causal_attention", "keys.T", "keys", "raised ValueError"),
    ("flops", "n * (n + 1) // 2", "n * n", "all n² pairs"),
    ("flops", "n * (n + 1) // 2", "n * n / 2", "Nearly"),
    ("flops", "n + 1", "n - 1", "diagonal"),
    ("flops", "4 * d", "2 * d", "used twice"),
    ("flops", "2 * n * weights", "n * weights", "two FLOPs"),
    ("flops", "2 * n * weights + ", "", "attention alone"),
    ("crossover", "weights / d - 1", "weights / d / 2", "causal count"),
    ("crossover", " - 1", "", "Within one token"),
    ("decode_step", " / np.sqrt(len(query))", "", "square root"),
    ("decode_step", "@ values, keys, values", "@ values", "three things"),
    ("decode_step", "[keys, key]", "[key, keys]", "last row"),
    ("decode_step", "scores.max())", "scores.max()); weights[-1] = 0", "must see itself"),
    ("kv_bytes", "num_kv_heads", "num_heads", "use num_kv_heads"),
    ("kv_bytes", "num_kv_heads * config.head_width", "width", "model's width"),
    ("kv_bytes", "= 2 * ", "= ", "a key and a value"),
    ("kv_bytes", "config.num_layers * ", "", "Every layer"),
    ("kv_bytes", "else 2", "else 4", "bfloat16 takes 2"),
    ("reusable_length", "len(prompt) - 1", "len(prompt)", "last token must be run"),
    ("reusable_length", "return length", "return max(length - 1, 0)", "only if the whole"),
    (
        "reusable_length",
        "return length",
        "return sum(map(int.__eq__, stored, prompt[:-1]))",
        "first difference",
    ),
    ("resume_prefill", "cache.truncated(split)", "cache", "cut it back"),
    ("resume_prefill", "min(shared, len(tokens) - 1)", "shared", "must still be run"),
    ("resume_prefill", "min(shared, len(tokens) - 1)", "0", "whole prompt again"),
    ("resume_prefill", "min(shared, len(tokens) - 1)", "max(shared - 1, 0)", "only if the whole"),
    ("resume_prefill", "tokens[split:]", "tokens", "only the rest"),
    ("resume_prefill", "(split))", "(split), donate=True)", "Do not donate"),
    ("match", "return length", "return length // block_size", "not of blocks"),
    ("match", "tokens[: length", "tokens[length : length", "whole prefix"),
    ("match", "<= len(tokens)", "< len(tokens)", "last block counts too"),
    ("match", "length + block_size <= len(tokens)", "length < 12", "more than the prompt"),
    ("insert", "names[::-1]", "names", "longest name first"),
    ("insert", "[-capacity:]", "", "Drop names"),
    ("insert", " if name not in names", "", "not added again"),
    ("insert", "len(tokens) + 1", "len(tokens) + block_size", "Only full blocks"),
    ("insert", "return ", "", "Return the new table"),
    ("build_request", 'marker="1h"', 'marker="5m"', "expired"),
    ("build_request", 'marker="1h"', "marker=None", "no_marker"),
    ("build_request", "fixed_first", "filled_in", "stranded_static_text"),
    (
        "build_request",
        "survey.HANDBOOK",
        'time + "\\n" + survey.HANDBOOK',
        "changed_prefix at system",
    ),
    ("build_request", ", clock]", "]", "given the time"),
    ("break_even_hit_rate", "(write - 1) /", "(1 - read) /", "share of misses"),
    ("break_even_hit_rate", "(write - read)", "(1 - read)", "reads per write"),
    ("break_even_hit_rate", "(write - read)", "write", "not free"),
    ("break_even_hit_rate", "return ", "return 100 * ", "not a percentage"),
    ("test_resume", "< 1e-4", "== 0", "rejects correct code"),
    ("test_resume", "assert ", "", "`assert` that all"),
    ("test_resume", "range(len(tokens))", "[19]", "mask bug. The last token has no future"),
    ("test_resume", "range(len(tokens))", "[0]", "position bug. It cannot show"),
    (
        "test_resume",
        COMPARE,
        "resume(tokens, split).argmax() == plain(tokens).argmax()",
        "all of them are within 1e-4",
    ),
]


@pytest.mark.parametrize("name", EXERCISES)
def test_solution_passes_and_stub_is_not_attempted(name, capsys):
    def stub(*arguments):
        raise NotImplementedError

    stub.__name__ = name
    assert check(getattr(solutions, name)).outcome == "passed"
    assert check(stub).outcome == "not attempted"
    solution(stub)
    # What is printed must run as it is in a lesson, which has imported only these two.
    pasted = {"survey": solutions.survey, "np": solutions.np, "mt": solutions.mt}
    exec(capsys.readouterr().out, pasted)
    assert check(pasted[name]).outcome == "passed"


@pytest.mark.parametrize(("name", "right", "wrong", "hint"), MISTAKES)
def test_mistake_gets_its_hint(name, right, wrong, hint):
    source, namespace = inspect.getsource(getattr(solutions, name)), dict(vars(solutions))
    assert right in source
    exec(source.replace(right, wrong), namespace)
    verdict = check(namespace[name])
    assert verdict.outcome == "not yet"
    assert hint in verdict.hint


def test_an_unknown_function_is_refused():
    with pytest.raises(ValueError, match=r"named one of: .*causal_attention"):
        check(print)
