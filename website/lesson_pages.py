"""A lesson in two forms: a page to read, and a notebook to download and run."""

import contextlib
import io
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell

from minitransformer.course.checking import solution
from website.glossary import Term

_SOLUTION = re.compile(r"^# solution\((\w+)\)", re.MULTILINE)


def to_download(stored: str, address: str) -> str:
    """Its set-up cell knows where to get the package."""
    notebook = nbformat.reads(stored, as_version=4)
    setup = notebook.cells[1]
    setup.source = setup.source.replace('REPOSITORY = ""', f'REPOSITORY = "{address}"')
    return nbformat.writes(notebook)


def to_read(
    stored: str, name: str, address: str, terms: list[Term], linked: Callable[[str], str]
) -> str:
    """Whatever only a running notebook can do is left out, or replaced."""
    notebook, number = nbformat.reads(stored, as_version=4), int(Path(name).name[:2])
    printed = "".join(each.get("text", "") for each in notebook.cells.pop(1).outputs)  # by set-up
    device = printed.partition("Running on ")[2].strip()
    own = [term for term in terms if number in term.lessons]
    prose = [cell for cell in notebook.cells if cell.cell_type == "markdown"]
    _mark_terms(prose, own, number)
    for cell in prose:
        cell.source = linked(cell.source)
    is_timed = any("timed" in cell.metadata.get("tags", ()) for cell in notebook.cells)
    ways = _ways_to_run(name, address, device if is_timed else "")
    prose[0].source = prose[0].source.replace("\n\n", f"\n\n{ways}\n\n", 1)
    links = " · ".join(f'<a href="glossary.html#{t.anchor}">{t.title}</a>' for t in own)
    prose[-1].source = prose[-1].source.replace("**To read", f"**Terms.** {links}\n\n**To read", 1)
    notebook.cells = list(map(_readable, notebook.cells))
    notebook.metadata.language_info = {"name": "python"}
    return nbformat.writes(notebook)


def with_ways_back(text: str, other_page: str, lessons: list[str]) -> str:
    """Each heading of the problems or the answers links to its lesson and the other page."""

    def links(heading: re.Match[str]) -> str:
        lesson, anchor = Path(lessons[int(heading[1]) - 1]).name, f"{heading[1]} {heading[2]}"
        other = f"{other_page}.md#{anchor.lower().replace(' ', '-')}"
        return f"{heading[0]}\n\n[The lesson]({lesson}) · [The {other_page}]({other})"

    return re.sub(r"^## (\d+)\. (.+)$", links, text, flags=re.MULTILINE)


def _ways_to_run(name: str, address: str, device: str) -> str:
    ways = f'<a href="{Path(name).name}" download>Download this notebook</a>'
    ways += " and see [how to run it](../run.md#one-notebook)."
    if on_github := re.fullmatch(r"https://github\.com/(.+)", address):
        colab = f"https://colab.research.google.com/github/{on_github[1]}/blob/main/{name}"
        ways += (
            f" Or [open it in Colab]({colab}), and when it asks for an address, give <{address}>."
        )
    timings = device and f" On this page, “your device” is the one that it last ran on: {device}."
    return (
        "```{admonition} You can read this lesson here\n:class: tip\n"
        f"To change its code or do its exercises, you have to run it. {ways}{timings}\n```"
    )


def _mark_terms(prose: list[NotebookNode], terms: list[Term], number: int) -> None:
    """Put each term's anchor, and its entries for the search, before the text that explains it."""
    split = [cell.source.split("\n\n") for cell in prose]
    # The opening names many terms that are explained later, so it is searched last.
    places = [(own, n) for own in split[1:] for n in range(len(own))]
    places += [(split[0], n) for n in range(1, len(split[0]))]
    paragraphs = [own[n] for own, n in places]
    explained = defaultdict(list)
    for term in terms:
        place = term.place_in(paragraphs)
        explained[place + paragraphs[place].startswith("#")].append(term)  # under a heading
    for place, here in explained.items():
        # Sphinx can show a paragraph in its results only if that has just one set of entries.
        anchors = "".join(f'<span id="{term.anchor}-{number}"></span>' for term in here)
        entries = "".join(f"   ! {name}\n" for term in here for name in term.names)
        marks = f"```{{raw}} html\n{anchors}\n```\n```{{eval-rst}}\n.. index::\n{entries}```\n"
        own, n = places[place]
        own[n] = marks + own[n]
    for cell, own in zip(prose, split, strict=True):
        cell.source = "\n\n".join(own)


def _readable(cell: NotebookNode) -> NotebookNode:
    if cell.cell_type != "code":
        return cell
    if exercises := _SOLUTION.findall(cell.source):
        return new_markdown_cell("\n".join(map(_folded_solution, exercises)))
    cell.outputs = [o for o in cell.outputs if ": not attempted." not in str(o.get("data", ""))]
    for output in cell.outputs:
        if narrow := output.get("metadata", {}).get("for_phones"):
            source = f'<source media="(max-width: 40em)" srcset="data:image/png;base64,{narrow}">'
            output.data["text/html"] = f"<picture>{source}{output.data['text/html']}</picture>"
    return cell


def _folded_solution(exercise: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as code:
        solution(exercise)
    summary = f"<summary>A solution to <code>{exercise}</code></summary>"
    return f"<details>{summary}\n\n```python\n{code.getvalue().strip()}\n```\n\n</details>\n"
