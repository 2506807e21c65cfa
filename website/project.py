"""How a visitor gets the project: from the repository's address, or else as a download."""

import os
import re
import subprocess
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

ARCHIVE, FOLDER = "minitransformer.zip", "minitransformer-source"  # as the set-up cell expects
# Named one by one, so that a log of someone's prompts that lies in the checkout is not published.
_FILES = """
    README.md CHANGELOG.md LICENSE Makefile pyproject.toml constraints.txt .gitignore .ci/run
    .github/workflows/*.yml docs/*.md tests/**/*.py minitransformer/**/*.py minitransformer/**/*.md
    benchmarks/*.py benchmarks/*.md benchmarks/results/*/result.json benchmarks/results/*/*.png
    lessons/*.py lessons/*.md lessons/*.png lessons/[0-9][0-9]_*.ipynb lessons/sources/*.py
    lessons/settings/*.json website/*.py website/*.md website/*/*.md website/static/*
    website/recorded/*.json minitransformer/py.typed
""".split()  # noqa: SIM905
_REMOTE = re.compile(
    r"(?:https?://(?:[^/]*@)?(?P<server>[\w.-]+(?::\d+)?)/"  # a token before the @ is left out
    r"|ssh://(?:[^/]*@)?(?P<ssh>[\w.-]+)(?::\d+)?/"
    r"|(?:[\w.-]+@)?(?P<scp>[\w-]+\.[\w.-]+):)"
    r"(?P<path>[\w.~-][\w./~-]*?)(?:\.git)?/?"
)


def address(root: Path) -> str:
    """Of the repository that `root` is a clone of. Empty if a stranger could not reach it."""
    if name := os.environ.get("GITHUB_REPOSITORY"):  # in the Pages workflow
        return web_address(f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{name}")
    if not (root / ".git").exists():
        return ""
    remote = ["git", "-C", str(root), "ls-remote", "--get-url"]  # which uses no network
    return web_address(subprocess.run(remote, capture_output=True, text=True, check=False).stdout)


def web_address(remote: str) -> str:
    """`git@host:owner/name.git` becomes `https://host/owner/name`. A folder has no address."""
    if not (found := _REMOTE.fullmatch(remote.strip())):
        return ""
    scheme = "http" if remote.startswith("http:") else "https"
    return f"{scheme}://{found['server'] or found['ssh'] or found['scp']}/{found['path']}"


def write_archive(root: Path, folder: Path) -> None:
    with ZipFile(folder / ARCHIVE, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted({path for pattern in _FILES for path in root.glob(pattern)}):
            archive.write(path, FOLDER / path.relative_to(root))
