"""Running a chat template, which is a stranger's program: with no access, and not for ever."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_STEPS = 2_000_000  # in one rendering. A turn of a loop is one
STEPS_PER_CALL = 5  # a function's call is that much slower
MOST_REPEATED = 1_000_000  # the length of what `*` makes


class _Generation(Extension):
    """Templates for training put the assistant's words in this tag, which changes no text."""

    tags = frozenset({"generation"})  # type: ignore[assignment]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Sandbox(ImmutableSandboxedEnvironment):
    """With what templates expect to find. Render with `steps_left=iter(range(MOST_STEPS))`."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions: Any = ["jinja2.ext.loopcontrols", _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False, **options}
        )
        self.filters["counted"] = _counted
        self.globals["raise_exception"] = _refuse
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def counting_steps(self, source: str) -> nodes.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        return tree

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        for _ in range(STEPS_PER_CALL):
            _take_a_step(context)
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(each) if isinstance(each, str | list) else abs(each) for each in (left, right)]
        is_repeat = isinstance(left, str | list) or isinstance(right, str | list)
        if (is_repeat and sizes[0] * sizes[1] > MOST_REPEATED) or (
            operator == "**" and max(sizes) > 1000
        ):
            _refuse("it makes a value that is too large")
        return super().call_binop(context, operator, left, right)


@jinja2.pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _take_a_step(context)
        yield item


def _take_a_step(context: Context) -> None:
    if next(context["steps_left"], None) is None:
        _refuse(f"it takes more than {MOST_STEPS:,} steps")


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
