"""The site's two builds, with an address and with none, as far as a lesson that runs."""

import os
import subprocess
import sys
from zipfile import ZipFile

import nbformat
import pytest

from tests.website.conftest import SITE
from tests.website.test_pages import faults_in
from website import build, project

GITHUB = "https://github.com/some/course"
LESSON = "lessons/09_sharing.ipynb"  # which downloads no model
# The package counts as missing, and pip is not run, since all that it would fetch is here already.
AS_IF_NOT_INSTALLED = """
import importlib.util, subprocess
find, run = importlib.util.find_spec, subprocess.run
importlib.util.find_spec = lambda name, *a: None if name == "minitransformer" else find(name, *a)
subprocess.run = lambda command, **options: "pip" in command or run(command, **options)
"""


def git(*arguments):
    return subprocess.run(["git", *map(str, arguments)], check=True, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def outside_a_workflow(monkeypatch):
    monkeypatch.delenv("GITHUB_REPOSITORY", raising=False)
    monkeypatch.delenv("GITHUB_SERVER_URL", raising=False)


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        (f"{GITHUB}.git", GITHUB),
        (f"{GITHUB}/", GITHUB),
        ("https://ana:secret@github.com/some/course.git", GITHUB),
        ("git@github.com:some/course.git", GITHUB),
        ("ssh://git@github.com:22/some/course", GITHUB),
        ("https://git.example:8443/a/b/c.d.git", "https://git.example:8443/a/b/c.d"),
        ("/srv/course.git", ""),
        ("../course", ""),
        ("file:///srv/course", ""),
        ("C:/course", ""),
        (f"{GITHUB}?token=secret", ""),
        (f'{GITHUB}"><script>', ""),
    ],
)
def test_the_address_comes_from_the_remote(tmp_path, remote, address):
    git("init", tmp_path)
    assert project.address(tmp_path) == ""
    git("-C", tmp_path, "remote", "add", "origin", remote)
    assert project.address(tmp_path) == address
    (tmp_path / "copy").mkdir()
    assert project.address(tmp_path / "copy") == ""  # it lies in another project's clone


def test_the_download_has_every_tracked_file_and_nobodys_log(tmp_path):
    project.write_archive(build.ROOT, tmp_path)
    ZipFile(tmp_path / project.ARCHIVE).extractall(tmp_path)
    copy = tmp_path / project.FOLDER
    for name in ("requests.jsonl", "lessons/requests.json", "docs/.env"):
        (copy / name).write_text("private")
    project.write_archive(copy, tmp_path)
    names = set(ZipFile(tmp_path / project.ARCHIVE).namelist())
    tracked = git("-C", build.ROOT, "ls-files").stdout.split()
    assert {f"{project.FOLDER}/{name}" for name in tracked} <= names
    assert not [name for name in names if "requests.json" in name or ".env" in name]


@pytest.mark.parametrize("has_an_address", [True, False])
def test_a_downloaded_notebook_runs(tmp_path, monkeypatch, has_an_address):
    site, downloads = tmp_path / "site", tmp_path / "downloads"
    monkeypatch.setattr(project, "address", project.address if has_an_address else lambda _: "")
    monkeypatch.setenv("GITHUB_REPOSITORY", "some/course")
    if has_an_address or not (SITE / project.ARCHIVE).exists():
        build.build(site)
    else:
        site = SITE
    assert list(faults_in(site)) == []
    how, lesson = ((site / n).read_text("utf-8") for n in ("run.html", LESSON[:-5] + "html"))
    assert (GITHUB in how) == (f"github/some/course/blob/main/{LESSON}" in lesson) == has_an_address
    assert (project.ARCHIVE in how) == (site / project.ARCHIVE).exists() != has_an_address

    downloads.mkdir()
    if not has_an_address:
        (downloads / project.ARCHIVE).write_bytes((site / project.ARCHIVE).read_bytes())
    cells = nbformat.read(site / LESSON, as_version=4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"][:4]
    program = "\n".join([AS_IF_NOT_INSTALLED, *code, "print(sys.modules['minitransformer'])"])
    from_here = {"COUNT": "1", "KEY_0": f"url.{build.ROOT}.insteadOf", "VALUE_0": GITHUB}
    environment = os.environ | {f"GIT_CONFIG_{name}": each for name, each in from_here.items()}
    options = {"cwd": downloads, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", program], **options)
    assert done.returncode == 0, done.stderr
    assert str(downloads / project.FOLDER) in done.stdout


def test_the_link_downloads_the_notebook(page, address):
    page.goto(f"{address}{LESSON[:-5]}html")
    with page.expect_download() as download:
        page.get_by_text("Download this notebook").click()
    assert download.value.path().read_bytes() == (SITE / LESSON).read_bytes()
