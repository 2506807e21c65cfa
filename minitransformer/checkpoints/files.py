"""Finding a checkpoint's files, on disk or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils import tqdm

SETTINGS_FILES = ["config.json", "generation_config.json"]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "model*-of-*.safetensors",
    "model-*.safetensors",
]


class CheckpointError(ValueError):
    """A checkpoint that cannot be found, read or run."""


class _DownloadBar(tqdm):
    """A progress bar that clears itself when done, and stays out of logs."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(
            *args, **{**options, "disable": options.get("disable") or None, "leave": False}
        )


def checkpoint_folder(name: str | Path, files: list[str]) -> Path:
    """The folder that `name` is, or the one that its `files` were downloaded to."""
    if not isinstance(name, str | Path) or not str(name):
        raise CheckpointError(f"a model is a hub id, a folder or 'tiny', not {name!r}")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if isinstance(name, Path) or os.path.exists(path) or path.is_absolute() or name[0] in ".~":
        raise CheckpointError(f"{name} is not a folder")
    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=files, tqdm_class=_DownloadBar)
        )
    except GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated: accept its licence at https://huggingface.co/{name}, "
            "then log in with `hf auth login` or set HF_TOKEN"
        ) from error
    except RepositoryNotFoundError as error:  # the hub answers the same for a private model
        raise CheckpointError(
            f"there is no such model or folder as {name}: check the spelling, "
            "or if the model is private, log in with `hf auth login` or set HF_TOKEN"
        ) from error
    except Exception as error:  # the hub's errors share no base class with its HTTP client's
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CheckpointError(
            f"could not download {name} ({reason}); --model tiny needs no network"
        ) from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object")
    return content
