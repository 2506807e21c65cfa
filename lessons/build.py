"""Make the notebooks from their sources: `python -m lessons.build [NUMBER ...]`."""

import base64
import hashlib
import re
import time
from pathlib import Path
from typing import Annotated

import jupytext
import nbformat
import typer
from nbclient import NotebookClient

LESSONS = Path(__file__).parent
SOURCES = sorted((LESSONS / "sources").glob("*.py"))
_MACHINE_PATH = re.compile(
    r"(?<![\w.])/(home|Users|root|tmp|usr|opt|var|work)\b/|\b[A-Z]:\\|site-packages"
)


def notebook_path(source: Path) -> Path:
    return LESSONS / f"{source.stem}.ipynb"


def from_source(source: Path) -> nbformat.NotebookNode:
    """The lesson's cells, with the shared set-up cell after its opening text."""
    cells = jupytext.read(source, fmt="py:percent").cells
    setup = (LESSONS / "setup_cell.py").read_text(encoding="utf-8").strip()
    cells.insert(1, nbformat.v4.new_code_cell(setup))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # the same on every build, for small diffs
        cell.metadata = {"tags": cell.metadata.tags} if "tags" in cell.metadata else {}
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def faults_in_output(notebook: nbformat.NotebookNode) -> list[str]:
    faults = []
    for cell in notebook.cells:
        if cell.cell_type == "code" and cell.execution_count is None:
            faults.append(f"{cell.id} was not run")
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            text = output.get("text", "") + data.get("text/plain", "")
            if output.output_type == "error" or output.get("name") == "stderr":
                faults.append(f"{cell.id} has a warning or an error: {text}")
            if _MACHINE_PATH.search(text):
                faults.append(f"{cell.id} shows a path: {text}")
            if "image/png" in data and '<img alt="' not in data.get("text/html", ""):
                faults.append(f"{cell.id} has a figure without alt text")
    return faults


def text_digest(notebook: nbformat.NotebookNode) -> str:
    return hashlib.sha256(repr([cell.source for cell in notebook.cells]).encode()).hexdigest()


def check_not_edited(path: Path) -> None:
    """A reader's answers live in the notebook, so a build must not overwrite them."""
    if path.exists():
        notebook = nbformat.read(path, as_version=4)
        if notebook.metadata.get("built_text") != text_digest(notebook):
            raise SystemExit(f"{path.name} was edited since it was built: move or delete it first")


def store(notebook: nbformat.NotebookNode, source: Path) -> None:
    check_not_edited(notebook_path(source))
    notebook.metadata.pop("widgets", None)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if any("widget" in kind for kind in output.get("data", {})):  # it needs a live kernel
            output.data = {"text/plain": "The sliders appear only in a running notebook."}
    notebook.metadata["built_text"] = text_digest(notebook)
    nbformat.write(notebook, notebook_path(source))
    if source.stem == "06_prefixes":  # its map is the README's figure
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
        png = next(o.data["image/png"] for o in outputs if "image/png" in o.get("data", {}))
        (LESSONS / "kv_map.png").write_bytes(base64.b64decode(png))


def build(
    numbers: Annotated[list[int] | None, typer.Argument(help="Lessons. Default: all.")] = None,
) -> None:
    """Run each lesson in a fresh kernel, and store it with its output."""
    for source in SOURCES:
        if numbers and int(source.stem[:2]) not in numbers:
            continue
        notebook, started = from_source(source), time.perf_counter()
        NotebookClient(notebook, record_timing=False).execute(cwd=LESSONS)
        if faults := faults_in_output(notebook):
            raise SystemExit("\n".join([source.name, *faults]))
        store(notebook, source)
        print(f"{source.stem}: {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    typer.run(build)
