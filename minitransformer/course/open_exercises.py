"""The exercises that have many right answers, and so are judged by what they achieve."""

import inspect
import json
import random
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import minitransformer as mt
from minitransformer import survey
from minitransformer.course import bugs, solutions
from minitransformer.course.hints import Attempt
from minitransformer.course.mistake import Mistake
from minitransformer.providers import anthropic
from minitransformer.providers.models import rules_for
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain
from minitransformer.traffic.replay import replay
from minitransformer.traffic.workloads import workload


def test_resume(attempt: Attempt) -> None:
    model = mt.load("tiny")

    def accepts(resume: bugs.Resume) -> bool:
        with suppress(AssertionError):
            returned = attempt(resume, partial(bugs.plain, model))
            return returned is None or bool(returned)
        return False

    if not accepts(partial(bugs.resume, model)):
        is_exact = accepts(lambda tokens, split: bugs.plain(model, tokens))
        why = "Two routes round differently: allow 1e-4." if is_exact else "It must pass on that."
        raise Mistake(f"Your test rejects correct code. {why}")
    for name, resume in bugs.planted(model).items():
        calls: list[_Call] = []
        if accepts(partial(_noting_calls, resume, model, calls)):
            raise Mistake(f"It misses the {name} bug. {_why_missed(name, calls)}")


class _Call(NamedTuple):
    tokens: list[int]
    error: float


def _noting_calls(
    resume: bugs.Resume, model: mt.Transformer, calls: list[_Call], tokens: list[int], split: int
) -> Any:
    logits = resume(tokens, split)
    calls.append(_Call(list(tokens), float(np.abs(logits - bugs.plain(model, tokens)).max())))
    return logits


def _why_missed(bug: str, calls: list[_Call]) -> str:
    if not calls:
        return "Your test never calls `resume`."
    if (error := max(call.error for call in calls)) > 1e-4:
        return f"It moved a logit by {error:.1g}. `assert` that all of them are within 1e-4."
    if all(len(call.tokens) > 1 == len(set(map(int, call.tokens))) for call in calls):
        return "Equal tokens have equal values, so any average of them is the same. Vary the ids."
    if bug == "mask":
        return "The last token has no future to see. Try a suffix of several tokens."
    return "It cannot show at the splits that you tried. Reuse some tokens: try splits above 0."


def choose_replica(attempt: Attempt) -> None:
    """On one workload the prefixes must be kept apart, and on the other a prefix must be spread."""
    for name, least_hit_rate in [("documents", 0.55), ("system-prompt", 0.85)]:
        outcome = replay(workload(name), capacity=20_000, replicas=8, route=attempt)
        if outcome.busiest_over_mean > 1.25:
            raise Mistake(
                f"On `{name}`, the busiest replica computes {outcome.busiest_over_mean:.2f} times "
                "the mean, and may compute 1.25. A replica's `recent_work` must count against it, "
                "and by more than it does now."
            )
        if outcome.hit_rate < least_hit_rate:
            raise Mistake(
                f"On `{name}`, {outcome.hit_rate:.0%} of the tokens are reused, and "
                f"{least_hit_rate:.0%} must be. A replica's `cached_tokens(arrival)` must "
                "count in its favour, and by more than they do now."
            )


def build_request(attempt: Attempt) -> None:
    """Sixty members, eight minutes apart. The hint is what `explain` finds."""
    draw, log = random.Random(0), list[dict[str, Any]]()
    for number in range(60):
        answers = dict(draw.choice(list(survey.ANSWERS.values())), Email=f"{number}@example.org")
        time = f"{9 + 8 * number // 60}:{8 * number % 60:02}"
        request = attempt(dict(answers), time, draw.sample(survey.TOOLS, len(survey.TOOLS)))
        prompt = _what_the_model_reads(request)
        for name, texts in {
            "the tools": [tool["description"] for tool in survey.TOOLS],
            "the handbook": [survey.HANDBOOK],
            "the questions": survey.QUESTIONS,
            "the answers": answers.values(),
            "the time": [time],
        }.items():
            if not all(text in prompt for text in texts):
                raise Mistake(f"The model must still be given {name}.")
        needed = _what_the_model_reads(solutions.build_request(answers, time, survey.TOOLS))
        if len(prompt) > 1.2 * len(needed):
            raise Mistake(
                "Added text can raise the share that is read, but it raises the bill too."
            )
        log.append({"timestamp": 480 * number, "request": request})
    report = explain(parse_log(json.dumps(log)))
    if (share := report.read_share or 0) < 0.9:
        hints = [
            f"{each.cause}{f' at {each.place.path}' if each.place else ''}: {each.fix}"
            for each in report.findings
        ]
        raise Mistake("\n".join([f"{share:.0%} of the tokens are read.", *hints]))
    if len({json.dumps(each["request"].get("tools")) for each in log}) > 1:
        raise Mistake(
            "The tools still come in any order, and each order is a prefix of its own. With two "
            "tools that costs one more write, but ten tools have 3,628,800 orders. Sort them."
        )


def _what_the_model_reads(request: Any) -> str:
    """Raises Mistake if the SDK or the API would refuse the request."""
    from anthropic.resources import Messages  # only this lesson needs the SDK

    if not isinstance(request, dict):
        raise Mistake("Return the request, as a dict.")
    try:
        inspect.signature(Messages.create).bind(None, **request)
        blocks = anthropic.parse(request, rules_for(request["model"])).blocks
    except (TypeError, ValueError) as error:
        raise Mistake(f"That request would be refused: {error}") from error
    return "\n".join(block.text for block in blocks)
