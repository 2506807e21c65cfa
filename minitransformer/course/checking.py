"""`check(function)` for the reader: a verdict and a hint, never an exception."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from minitransformer.course import model_exercises, open_exercises, serving_exercises, solutions
from minitransformer.course.hints import Attempt, Mistake

# An exercise has a solution, and a specification of the same name.
EXERCISES: dict[str, Callable[[Attempt], None]] = {
    name: (vars(model_exercises) | vars(serving_exercises) | vars(open_exercises))[name]
    for name, _ in inspect.getmembers(solutions, inspect.isfunction)
}


@dataclass(frozen=True, repr=False)
class Verdict:
    name: str
    outcome: Literal["passed", "not yet", "not attempted"]
    hint: str = ""

    def __repr__(self) -> str:
        return f"{self.name}: {self.outcome}. {self.hint}".strip()


def check(function: Callable[..., Any]) -> Verdict:
    """Test an exercise, which is known by its function's name."""
    name = _exercise_name(function)
    try:
        EXERCISES[name](function)
    except NotImplementedError:
        return Verdict(name, "not attempted", "Replace the `raise` line, and run this cell again.")
    except Mistake as mistake:
        return Verdict(name, "not yet", str(mistake))
    except Exception as error:  # the reader's code may fail in any way, and Run All must finish
        return Verdict(name, "not yet", f"It raised {type(error).__name__}: {error}")
    return Verdict(name, "passed")


def solution(function: Callable[..., Any] | str) -> None:
    """Print the solution to an exercise."""
    source = inspect.getsource(getattr(solutions, _exercise_name(function)))
    # Without the annotations, whose names a lesson has not imported.
    signature, body = re.split(r"\) -> .*:\n", source, maxsplit=1)
    parameters = ", ".join(re.findall(r"(\w+): ", signature))
    print(f"def {_exercise_name(function)}({parameters}):\n{body}")


def _exercise_name(function: Callable[..., Any] | str) -> str:
    name = getattr(function, "__name__", function)
    if not isinstance(name, str) or name not in EXERCISES:
        raise ValueError(f"pass the function itself, named one of: {', '.join(EXERCISES)}")
    return name
