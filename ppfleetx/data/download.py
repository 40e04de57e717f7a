"""Finding a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ppfleetx import log
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.fileio import require_path

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")
# By name, as the hub client's HTTP library differs between its releases.
_CONNECTION_ERROR = re.compile(r"httpx.*\.TransportError|requests\.exceptions\.(ConnectionError|Timeout)")
_RETRY_SECONDS = (1, 2, 4, 8, 16)
_LONGEST_RETRY_SECONDS = 60

# A branch may move between two downloads, so a process stays with the commit that it got first.
_commits: dict[tuple[str, str, str | None], str] = {}


class HubUnavailable(ConfigError, DataError):
    """The same command may work later, so the exit status is one after which a job is restarted."""

    exit_status = 1


def locate(name_or_folder: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """The folder itself, or the hub cache's folder for `name[@revision]`, with the files that match `patterns`."""
    name = os.fspath(name_or_folder)
    require_path(name, "A model or tokenizer")
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f"{name} is a file. Name the folder that holds it.")
    if not (match := _HUB_NAME.fullmatch(name)):
        raise ConfigError(f"{name} does not exist. Name a folder, or a hub model such as distilbert/distilgpt2.")

    try:
        return _download(match[1], list(patterns), "model", match[2])
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        kind = HubUnavailable if _may_work_later(error, match[1]) else ConfigError
        raise kind(f"{name} is not a folder here, and {_reason(error)}") from error


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub name and the revision that follows its `@`, or a folder and None."""
    match = None if Path(name).expanduser().exists() else _HUB_NAME.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def dataset_fetcher(name: str, revision: str) -> Callable[[Sequence[str]], Path]:
    """Downloads the files of a hub dataset that match some patterns."""

    def fetch(patterns: Sequence[str]) -> Path:
        try:
            return _download(name, list(patterns), "dataset", revision or None)
        except Exception as error:
            kind = HubUnavailable if _may_work_later(error, name) else DataError
            raise kind(f"{name} is not a file or folder here, and {_reason(error)}") from error

    return fetch


def _download(name: str, patterns: list[str], repo_type: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class SlowDownloadsOnly(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            hidden = not (sys.stderr.isatty() and log.is_first_rank())
            super().__init__(*args, **options | {"delay": 1, "leave": False, "disable": hidden})

    # Importing fleet sets the root logger to INFO, at which the HTTP client logs every request.
    for client in map(logging.getLogger, ("httpx", "httpx2")):
        client.setLevel(client.level or logging.WARNING)
    key, pauses = (repo_type, name, revision), iter(_RETRY_SECONDS)
    choices: dict[str, Any] = {"repo_type": repo_type, "revision": _commits.get(key, revision)}
    while True:
        try:
            folder = Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=SlowDownloadsOnly, **choices))
        except Exception as error:
            # The client retries a file, but not its first question, which commit a revision names.
            if not _is_passing(error) or (pause := next(pauses, None)) is None:
                raise
            asked = getattr(_response(error), "headers", {}).get("Retry-After", "")
            pause = min(int(asked), _LONGEST_RETRY_SECONDS) if asked.isdecimal() else pause
            log.logger.warning("The hub cannot give %s now. Trying again in %d s.", name, pause)
            time.sleep(pause)
        else:
            _commits[key] = folder.name
            return folder


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """A refusal arrives wrapped in an error that blames the connection."""
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _may_work_later(error: BaseException, name: str) -> bool:
    """Without a network, a misspelt folder fails as a hub name does. So the name must look like one of the hub's."""
    owner, slash, _ = name.partition("/")
    is_hub_name = (slash and not os.path.exists(owner)) or any(name == known for _, known, _ in _commits)
    return _is_passing(error) or bool(is_hub_name and _connection_failure(error))


def _connection_failure(error: BaseException) -> BaseException | None:
    for cause in _causes(error):
        if any(_CONNECTION_ERROR.fullmatch(f"{kind.__module__}.{kind.__name__}") for kind in type(cause).__mro__):
            return cause
    return None


def _is_passing(error: BaseException) -> bool:
    """Whether the hub has answered that it is busy."""
    status = getattr(_response(error), "status_code", 0)
    return status in (408, 429) or status >= 500


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    status = getattr(_response(error), "status_code", None)
    said = next(filter(None, (getattr(cause, "server_message", None) for cause in _causes(error))), None)
    answer = f"HTTP {status}: {said}" if said else f"HTTP {status}"
    if any(isinstance(cause, GatedRepoError) for cause in _causes(error)):
        return f"it is gated on the hub ({answer}). Ask for access on its page there, and run `hf auth login`."
    if any(isinstance(cause, RevisionNotFoundError) for cause in _causes(error)):
        return f"the hub has no such revision ({answer}). After the @, name a commit, a tag or a branch."
    if status in (401, 403, 404):
        return (
            f"the hub does not have it or refuses it ({answer}). "
            "Check the name; for a private model, run `hf auth login`."
        )
    if _is_passing(error):
        return f"the hub failed {len(_RETRY_SECONDS) + 1} times ({answer}). Run the command again later."
    if failure := _connection_failure(error):
        cause = f"{type(failure).__name__}: {failure}".rstrip(" :.")
        return f"the hub cannot be reached ({cause}). Check the name and the network, and run the command again."
    detail = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"it could not be fetched from the hub: {detail}"
