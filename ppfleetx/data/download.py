"""Finding a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ppfleetx import log
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.fileio import require_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(name_or_folder: str | os.PathLike[str], patterns: Sequence[str], revision: str | None = None) -> Path:
    """The folder itself, or the hub cache's folder for that name, with the files that match `patterns` downloaded."""
    name = os.fspath(name_or_folder)
    require_path(name, "A model or tokenizer")
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"{name} is a file. Name the folder that holds it.")
    if not _HUB_NAME.fullmatch(name):
        raise ConfigError(f"{name} does not exist. Name a folder, or a hub model such as distilbert/distilgpt2.")

    try:
        return _download(name, list(patterns), revision=revision)
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise ConfigError(f"{name} is not a folder here, and {_reason(error)}") from error


def dataset_fetcher(name: str, revision: str) -> Callable[[Sequence[str]], Path]:
    """Downloads the files of a hub dataset that match some patterns. All come from one commit."""

    def fetch(patterns: Sequence[str]) -> Path:
        nonlocal revision
        try:
            folder = _download(name, list(patterns), repo_type="dataset", revision=revision or None)
        except Exception as error:
            raise DataError(f"{name} is not a file or folder here, and {_reason(error)}") from error
        revision = folder.name
        return folder

    return fetch


def _download(name: str, patterns: list[str], **choices: Any) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class SlowDownloadsOnly(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            hidden = not (sys.stderr.isatty() and log.is_first_rank())
            super().__init__(*args, **options | {"delay": 1, "leave": False, "disable": hidden})

    # Importing fleet sets the root logger to INFO, at which the HTTP client logs every request.
    for client in map(logging.getLogger, ("httpx", "httpx2")):
        client.setLevel(client.level or logging.WARNING)
    return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=SlowDownloadsOnly, **choices))


def _reason(error: BaseException) -> str:
    # A refusal arrives wrapped in an error that blames the connection.
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            return (
                f"the hub does not have it or refuses it (HTTP {status}). "
                "Check the name; for a private or gated model, run `hf auth login`."
            )
        cause = cause.__cause__
    detail = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"it could not be fetched from the hub: {detail}"
