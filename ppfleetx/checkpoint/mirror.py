"""`Engine.save_load.mirror`: a run's folder, its copy in an object store, and whose that is. Only rank 0 uses it.

mirror.json, there and in the run's folder, names the run and the last job that uploaded. A job may take the mirror
over if it still names the job that was seen at the start, and stops uploading once it names another.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ppfleetx.checkpoint import folder
from ppfleetx.checkpoint.files import Damaged, reading
from ppfleetx.checkpoint.manifest import MANIFEST, Manifest, parse_manifest
from ppfleetx.checkpoint.remote import Entry, Remote
from ppfleetx.errors import ConfigError
from ppfleetx.fileio import atomic_write
from ppfleetx.log import without_credentials

OWNER, METRICS = "mirror.json", "metrics.jsonl"
_PROCESS_SECRET = secrets.token_hex(8)
ANOTHER_URL = "Give this run an Engine.save_load.mirror of its own"


class Owner(NamedTuple):
    run: str
    job: str

    @staticmethod
    def parse(text: bytes | None) -> Owner | None:
        try:
            fields = json.loads(text or b"")
            return Owner(str(fields["run"]), str(fields["job"]))
        except (ValueError, TypeError, KeyError):
            return None

    def to_bytes(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


class Mirror:
    """The two ends, and whose they are."""

    def __init__(self, url: str, run: Path, check_lock: Callable[[], None]) -> None:
        self.remote, self.run, self.check_lock = Remote(url), run, check_lock
        self.url = self.remote.url
        if "://" not in (place := url.removeprefix("file://")):
            ends = Path(place).expanduser().resolve(), run.resolve()
            if ends[0].is_relative_to(ends[1]):
                raise ConfigError(f"Engine.save_load.mirror is within output_dir, {run}. Choose a place elsewhere.")
        # A loop of your own builds a store for each save, and is still one job.
        self.job = hashlib.blake2b(f"{_PROCESS_SECRET} {os.getpid()} {run}".encode(), digest_size=8).hexdigest()
        self._entries: dict[tuple[str, int, int], Entry] = {}

    def local_entries(self, without: Collection[Path] = ()) -> list[Entry]:
        """Newest first."""
        entries = {}
        for found in folder.find_checkpoints(self.run):
            with contextlib.suppress(Damaged, FileNotFoundError):  # Resuming reports it, or rotation has removed it.
                status = (found.path / MANIFEST).stat()
                key = found.path.name, status.st_ino, status.st_mtime_ns
                if found.path not in without:
                    entries[key] = self._entries.get(key) or Entry.of(key[0], *read_manifest(found.path))
        self._entries = entries
        return list(entries.values())

    def local_owner(self) -> Owner | None:
        return Owner.parse((self.run / OWNER).read_bytes() if (self.run / OWNER).is_file() else None)

    def remote_owner(self) -> Owner | None:
        return Owner.parse(self.remote.read(OWNER))

    def write_here(self, name: str, content: bytes) -> None:
        self.check_lock()
        with atomic_write(self.run / name) as file:
            file.write(content)

    def take_over(self, seen: Owner | None) -> None:
        run = (self.local_owner() or Owner(secrets.token_hex(8), "")).run
        self.write_here(OWNER, Owner(run, seen.job if seen else "").to_bytes())
        self.remote.write(OWNER, Owner(run, self.job).to_bytes())
        self.write_here(OWNER, Owner(run, self.job).to_bytes())

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A hidden folder, which `folder.recover` deletes after a kill."""
        self.check_lock()
        path = folder.staging_path(self.run / "mirror", secrets.token_hex(8))
        path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


def read_manifest(path: Path) -> tuple[Manifest, bytes]:
    with reading(path / MANIFEST) as file:
        text = file.read()
    return parse_manifest(text, path), text


def cause_of(error: BaseException) -> str:
    return without_credentials(f"{type(error).__name__}: {error}".rstrip(" :."))
