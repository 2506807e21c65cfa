"""The lessons' set-up cell, on stand-ins for the images of Colab and Kaggle and for pip.

Colab publishes its packages in github.com/googlecolab/backend-info. Kaggle's GPU image is built on
an earlier one of Colab's, and keeps its JAX; its TPU image installs `jax[tpu]`.
"""

import importlib.metadata
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from minitransformer.course import notebook

ROOT = Path(__file__).parents[2]
CELL = (ROOT / "lessons/setup_cell.py").read_text().replace('REPOSITORY = ""', 'REPOSITORY = "url"')
NEWEST = {"jax": "0.12.1", "flax": "0.12.12", "numpy": "2.5.2"}
COLAB = {"flax": "0.11.2", "numpy": "2.1.3"}
IMAGES = {
    "Colab GPU": {**COLAB, "jax": "0.11.1", "jax-cuda13-plugin": "0.11.1"},
    "Colab TPU": {**COLAB, "jax": "0.11.2", "libtpu": "0.0.50"},
    "earlier Colab GPU, and Kaggle's": {**COLAB, "jax": "0.7.2", "jax_cuda12_plugin": "0.7.2"},
    "earlier TPU": {**COLAB, "jax": "0.7.2", "libtpu": "0.0.23"},
    "no accelerator": {**COLAB, "jax": "0.7.2"},
    "no JAX": {},
}


def run_cell(image, monkeypatch, tmp_path, loaded=(), cell=CELL):
    """Returns what pip was asked for after the package itself."""
    installed, later = dict(IMAGES[image]), []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    def run(command, check):
        if command[0] == "git":
            assert command[-2] == "url"
            command[-1].mkdir()
        elif "ipywidgets" not in command:
            later.append(command[-1])
        else:  # as pip does: keep what meets the package's requirements, and upgrade the rest
            for needed in map(Requirement, project["dependencies"]):
                applies = not needed.marker or needed.marker.evaluate({"python_version": "3.12"})
                version = installed.get(needed.name, "0")
                if applies and needed.name in NEWEST and version not in needed.specifier:
                    installed[needed.name] = NEWEST[needed.name]

    def distributions():
        return [SimpleNamespace(name=name, version=each) for name, each in installed.items()]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notebook, "start", lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", run)
        patch.setattr(importlib.metadata, "distributions", distributions)
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(sys, "path", list(sys.path))
        for name in set(NEWEST) - set(loaded):
            patch.delitem(sys.modules, name, raising=False)
        exec(cell, {})
        assert sys.path[0] == str(tmp_path / "minitransformer-source")
    return later


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("Colab GPU", []),
        ("Colab TPU", []),  # whose libtpu is newer than the one that jax[tpu] would put there
        ("earlier Colab GPU, and Kaggle's", ["jax[cuda12]==0.12.1"]),
        ("earlier TPU", ["jax[tpu]==0.12.1"]),
        ("no accelerator", []),
        ("no JAX", []),
    ],
)
def test_the_plugin_is_upgraded_just_when_jax_is(image, expected, monkeypatch, tmp_path):
    assert run_cell(image, monkeypatch, tmp_path, loaded=["numpy"]) == expected


def test_it_asks_for_a_restart_if_it_replaced_something_loaded(monkeypatch, tmp_path):
    with pytest.raises(RuntimeError, match=r"old jax loaded\. Restart"):
        run_cell("earlier TPU", monkeypatch, tmp_path, loaded=["jax", "numpy"])


def test_with_no_address_it_says_what_to_do_and_then_takes_the_download(monkeypatch, tmp_path):
    cell = CELL.replace('"url"', '""')
    with pytest.raises(RuntimeError, match=r"Download minitransformer\.zip"):
        run_cell("no JAX", monkeypatch, tmp_path, cell=cell)
    with ZipFile(tmp_path / "minitransformer.zip", "w") as archive:
        archive.writestr("minitransformer-source/README.md", "")
    run_cell("no JAX", monkeypatch, tmp_path, cell=cell)
    assert (tmp_path / "minitransformer-source/README.md").exists()


def test_on_colab_it_asks_for_the_address(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "google.colab", object())
    monkeypatch.setattr("builtins.input", lambda prompt: " url\n")
    run_cell("no JAX", monkeypatch, tmp_path, cell=CELL.replace('"url"', '""'))
    assert (tmp_path / "minitransformer-source").exists()
