"""The two exercises that have many right answers, and so are judged by what they achieve."""

import inspect
import json
import random
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import minitransformer as mt
from minitransformer import survey
from minitransformer.course import bugs, solutions
from minitransformer.course.hints import Attempt, Mistake
from minitransformer.providers import anthropic
from minitransformer.providers.models import rules_for
from minitransformer.traffic.explain.log import parse_log
from minitransformer.traffic.explain.report import explain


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


def build_request(attempt: Attempt) -> None:
    """Sixty members, eight minutes apart. The hint is what `explain` finds."""
    draw, log = random.Random(0), []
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
    if report.read_share < 0.9:
        hints = [
            f"{each.cause}{f' at {each.place.path}' if each.place else ''}: {each.fix}"
            for each in report.findings
        ]
        raise Mistake("\n".join([f"{report.read_share:.0%} of the tokens are read.", *hints]))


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
