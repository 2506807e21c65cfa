"""Gather the pages and build them: `python -m website.build [FOLDER]`."""

import json
import posixpath
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import typer
from sphinx.cmd.build import build_main

import minitransformer as mt
from lessons.build import SOURCES, notebook_path
from minitransformer import colours
from website import glossary, lesson_pages, project, weighing

HERE = Path(__file__).parent
ROOT = HERE.parent
LESSONS = [f"lessons/{notebook_path(source).name}" for source in SOURCES]
CONTENTS = {
    "Start": ["run.md", "play/edit.md", "play/engine.md", "play/weigh.md"],
    "The course": [
        "lessons/README.md",
        *LESSONS,
        "minitransformer/capstone/brief.md",
        "minitransformer/capstone/brief_part_2.md",
        *(f"lessons/{name}.md" for name in ("glossary", "problems", "answers", "instructors")),
    ],
    "The manual": [
        "README.md",
        *(f"docs/{name}.md" for name in ("install", "usage", "experiments", "caches", "serving")),
        *(f"docs/{name}.md" for name in ("accelerators", "providers", "bill", "claims")),
        "api.rst",
    ],
    "Inside": [
        *(f"docs/{name}.md" for name in ("architecture", "correctness", "performance")),
        *("benchmarks/README.md", "website/README.md", "CHANGELOG.md"),
    ],
}
# These are written for someone who has the project, so on the site they say how to get it.
_NEED_THE_PROJECT = ("README.md", "docs/install.md", "lessons/README.md", "lessons/instructors.md")
_PAIRED = {"lessons/problems.md": "answers", "lessons/answers.md": "problems"}
_LINK = re.compile(r"(?<=\]\()(?!https?:)([^)#\s]+)")
_PLAYGROUND = re.compile(r"^\{playground (\w+)\}$", re.MULTILINE)


def build(folder: Path = ROOT / "site") -> None:
    if folder.exists() and any(folder.iterdir()) and not (folder / "searchindex.js").exists():
        raise SystemExit(f"{folder} holds something other than the site, so it is left alone")
    address = project.address(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        pages, built = Path(scratch) / "pages", Path(scratch) / "built"
        gather(pages, address)
        options = ["--fail-on-warning", "--quiet", "--doctree-dir", f"{scratch}/trees"]
        if status := build_main([*options, "--conf-dir", str(HERE), str(pages), str(built)]):
            raise SystemExit(status)
        for lesson in LESSONS:
            _write(built / lesson, lesson_pages.to_download(_read(lesson), address))
        if not address:
            project.write_archive(ROOT, built)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(built, folder)
    print(f"Visitors get the project from {address or f'the download {project.ARCHIVE}'}.")
    print(f"Open {folder / 'index.html'}")


def gather(pages: Path, address: str) -> None:
    menus = "".join(
        f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n" + "\n".join(names) + "\n```\n"
        for caption, names in CONTENTS.items()
    ).replace("\nREADME.md", "\nOverview <README.md>")
    _write(pages / "index.md", _page("index.md", pages, address) + menus)
    for name in (name for names in CONTENTS.values() for name in names):
        _write(pages / name, _page(name, pages, address))


def _page(name: str, pages: Path, address: str) -> str:
    linked = partial(_with_its_files, page=name, pages=pages)
    if name == "api.rst":
        return _api()
    if name in LESSONS:
        terms = glossary.terms(_read("lessons/glossary.md"))
        return lesson_pages.to_read(_read(name), name, address, terms, linked)
    if name == "run.md":
        own = "website/pages/run_from_" + ("address.md" if address else "download.md")
        getting, notebook = _read(own).replace("{address}", address).split("\n---\n")
        return _read("website/pages/run.md").format(getting=getting, notebook=notebook)
    if name == "index.md" or name.startswith("play/"):
        text = linked(_read(f"website/pages/{Path(name).name}"))
        return _PLAYGROUND.sub(lambda found: _playground(found[1], name), text)
    text = linked(_read(name))
    if name in _NEED_THE_PROJECT:
        note = "```{tip}\nTo run the commands on this page, first [get the project](/run.md).\n```"
        text = text.replace("\n\n", f"\n\n{note}\n\n", 1)
    if name in _PAIRED:
        return lesson_pages.with_ways_back(text, _PAIRED[name], LESSONS)
    return glossary.with_links(text, LESSONS) if name == "lessons/glossary.md" else text


def _with_its_files(text: str, page: str, pages: Path) -> str:
    """Copy the images that it shows, and give each source file that it links to a page."""

    def follow(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[0]))
        if target.endswith(".py"):
            header = f"---\norphan: true\nnosearch: true\n---\n# `{target}`"
            _write(pages / f"{target}.md", f"{header}\n\n````python\n{_read(target)}````\n")
            return f"{link[0]}.md"
        if not target.endswith((".md", ".ipynb")):
            (pages / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / target, pages / target)
        return link[0]

    return _LINK.sub(follow, text)


def _playground(name: str, page: str) -> str:
    recording = f"website/recorded/{'edit' if name == 'front' else name}.json"
    data = weighing.table() if name == "weigh" else json.loads(_read(recording))
    static = posixpath.relpath("_static", posixpath.dirname(page) or ".")
    scripts = "".join(f'<script src="{static}/{each}.js"></script>' for each in ("play", name))
    return f"```{{raw}} html\n{playground_html(data)}{scripts}\n```"


def playground_html(data: object) -> str:
    """The data is in the page, so that it also works when it is opened as a file."""
    inert = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    style = f"--reused: {colours.REUSED}; --computed: {colours.COMPUTED}"
    return (
        f'<div id="play" style="{style}"><noscript>This needs JavaScript.</noscript></div>'
        f'<script id="play-data" type="application/json">{inert}</script>'
    )


def _api() -> str:
    entries = (
        f".. auto{'class' if isinstance(getattr(mt, name), type) else 'function'}:: {name}\n"
        for name in mt.__all__
    )
    opening = "API reference\n=============\n\nAll these follow `import minitransformer as mt`."
    return "\n".join([opening, "\n.. currentmodule:: minitransformer\n", *entries])


def _read(name: str) -> str:
    return (ROOT / name).read_text("utf-8")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


if __name__ == "__main__":
    typer.run(build)
