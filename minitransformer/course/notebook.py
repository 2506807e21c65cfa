"""Starting a lesson, and showing a figure in it."""

import base64
import html
import inspect
import io
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from huggingface_hub.utils import disable_progress_bars, logging
from matplotlib.figure import Figure

import minitransformer
from minitransformer.bench.environment import describe_environment
from minitransformer.bench.results import SuiteResult, read_result
from minitransformer.bench.tables import device_name
from minitransformer.devices import share_the_gpu
from minitransformer.plotting import in_one_column

_PACKAGE = Path(minitransformer.__file__).parent
RESULTS = _PACKAGE.parent / "benchmarks" / "results"


_ADVICE = {
    NameError: "If the kernel was restarted or a cell was skipped, run the cells above this one "
    "(in JupyterLab: Run, Run All Above Selected Cell).",
    KeyboardInterrupt: "This cell did not finish. Run it again before you run those below it.",
    AssertionError: "That `assert` checks what the text says of the lesson's own values. If you "
    "have changed them, it need not hold, and you can delete it.",
}


def start() -> None:
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("post_run_cell", _advise)
    share_the_gpu()  # with the other lessons that are open
    disable_progress_bars()  # a saved notebook would show an error in place of each
    logging.set_verbosity_error()  # or it asks for an account, which these downloads do not need
    environment = describe_environment()
    print(
        f"Running on {device_name(environment)} ({environment['backend']}), JAX {jax.__version__}"
    )


def _advise(result: Any) -> None:
    if advice := _ADVICE.get(type(result.error_in_exec)):
        print(advice)


def show_source(code: Any, *only: str) -> None:
    """Print a function or a module of the package, or only the lines with one of these texts."""
    lines = textwrap.dedent(inspect.getsource(code)).splitlines()
    file = Path(inspect.getfile(inspect.unwrap(code))).relative_to(_PACKAGE.parent).as_posix()
    if missing := [text for text in only if not any(text in line for line in lines)]:
        raise ValueError(f"{code.__name__} in {file} has no line with {missing[0]!r}")
    if only:
        lines = [line.strip() for line in lines if any(text in line for text in only)]
    print(f"# {file}", *lines, "", sep="\n")


def recorded(suite: str) -> dict[str, SuiteResult]:
    """That suite's result on each recorded device. They come with a checkout, not a wheel."""
    results = [read_result(path) for path in sorted(RESULTS.glob("*/result.json"))]
    return {device_name(r.environment): r.suites[suite] for r in results if suite in r.suites}


@dataclass
class Clock:
    """A clock that stands still until you set it."""

    now: float = 0

    def __call__(self) -> float:
        return self.now


@dataclass(frozen=True)
class Picture:
    """A figure with a description, which a notebook shows as an image and its alt text."""

    figure: Figure
    description: str

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, str], dict[str, Any]]:
        findings = [self.figure.get_suptitle(), *(axes.get_title() for axes in self.figure.axes)]
        alt = ". ".join([self.description, *filter(None, findings)]).replace("\n", " ")
        image = _png(self.figure)
        # JupyterLab ignores an image's alt metadata, so it gets the same picture as HTML.
        tag = f'<img alt="{html.escape(alt)}" src="data:image/png;base64,{image}">'
        metadata: dict[str, Any] = {"image/png": {"alt": alt}}
        if narrow := in_one_column(self.figure):
            metadata["for_phones"] = _png(narrow)  # the website shows it on a narrow screen
        return {"image/png": image, "text/html": tag, "text/plain": alt}, metadata


def _png(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=90)
    return base64.b64encode(content.getvalue()).decode()
