"""A run's checkpoints in an object store, through fsspec. They are laid out as in a run's folder.

An object store cannot rename, so the manifest is the commit: it is written last and deleted first.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ppfleetx.checkpoint import folder
from ppfleetx.checkpoint.files import Damaged
from ppfleetx.checkpoint.manifest import MANIFEST, Manifest, parse_manifest
from ppfleetx.checkpoint.state import STATE_JSON
from ppfleetx.errors import ConfigError, InstallError
from ppfleetx.fileio import sync

NEXT = "~next"
"""Ends the name of the copy that stands in for a checkpoint while that is being replaced."""
SET_ASIDE = f"{MANIFEST}.damaged"
_LISTING_THREADS = 16


class Entry(NamedTuple):
    """What the mirror needs of a manifest. These sort from oldest to newest, as `find_checkpoints` has them."""

    step: int
    step_in_name: int
    epoch: int
    numbered: bool
    name: str
    checksum: int
    saved: folder.Saved

    @staticmethod
    def of(name: str, manifest: Manifest, text: bytes) -> Entry:
        numbers = folder.NUMBERED.fullmatch(own_name(name))
        in_name = int(numbers[2]) if numbers else manifest.step
        saved = folder.Saved.of(Path(name), manifest, len(text))
        return Entry(manifest.step, in_name, manifest.epoch, manifest.tag is None, name, zlib.crc32(text), saved)


class Listing(NamedTuple):
    committed: dict[str, Entry]
    unfinished: list[str]
    """Folders that have no manifest."""
    damaged: dict[str, str]
    """What is wrong with each manifest that cannot be read."""


def own_name(name: str) -> str:
    return name.removesuffix(NEXT)


class Remote:
    """Errors are the storage library's own. Nothing here uses `find` or `exists`, which take them for absence."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        for library in map(logging.getLogger, ("botocore", "aiobotocore")):
            library.setLevel(library.level or logging.WARNING)  # Paddle's import lowers the root logger to INFO.
        try:
            import fsspec

            fsspec.get_filesystem_class(fsspec.core.split_protocol(url)[0])
            self._connect = functools.partial(fsspec.core.url_to_fs, self.url, skip_instance_cache=True)
        except ImportError as error:
            fix = 'pip install "ppfleetx[mirror]"' if url.startswith("s3") else error
            raise InstallError(f"Engine.save_load.mirror is {url}, which needs another package: {fix}") from error
        except ValueError as error:
            raise ConfigError(f"Engine.save_load.mirror is {url}. {error}. Use one of fsspec's, such as s3.") from None

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        files, root = self._connect()
        return files, root.rstrip("/")

    def disconnect(self) -> None:
        vars(self).pop("_connection", None)

    def read(self, name: str) -> bytes | None:
        files, path = self._locate(name)
        try:
            return bytes(files.cat_file(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all."""
        files, path = self._locate(name)
        if files.async_impl:  # An object store's write is atomic.
            self._in_folder(path, lambda: files.pipe_file(path, content))
        else:
            self._in_folder(path, lambda: files.pipe_file(f"{path}.draft", content))
            self._sync(f"{path}.draft")
            files.mv(f"{path}.draft", path)
            self._sync(path.rpartition("/")[0], self._connection[1])

    def upload(self, source: Path, name: str) -> None:
        files, path = self._locate(name)
        self._in_folder(path, lambda: files.put_file(str(source), path))
        self._sync(path)

    def download(self, name: str, target: Path) -> None:
        files, path = self._locate(name)
        files.get_file(path, str(target))

    def delete(self, name: str) -> None:
        files, path = self._locate(name)
        with contextlib.suppress(FileNotFoundError):
            files.rm_file(path)

    def sizes(self, name: str = "") -> dict[str, int | None]:
        """What a folder holds. A folder in it has no size."""
        files, path = self._locate(name)
        try:
            found = files.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        return {
            one["name"].rstrip("/").rpartition("/")[2]: None if one["type"] == "directory" else one["size"]
            for one in found
            if one["name"].strip("/") != path.strip("/")
        }

    def manifest(self, name: str) -> tuple[Manifest, bytes] | None:
        text = self.read(f"{name}/{MANIFEST}")
        return None if text is None else (parse_manifest(text, f"{self.url}/{name}"), text)

    def listing(self) -> Listing:
        listing = Listing({}, [], {})

        def add(name: str) -> None:
            numbered = folder.NUMBERED.fullmatch(own_name(name))
            try:
                found = self.manifest(name)
            except Damaged as error:
                if numbered or STATE_JSON in self.sizes(name):
                    listing.damaged[name] = str(error)
                return
            if found is None:
                if STATE_JSON in (inside := self.sizes(name)) or numbered:
                    listing.unfinished.extend([] if SET_ASIDE in inside else [name])
            elif found[0].tag == own_name(name) or (numbered and found[0].tag is None):
                listing.committed[name] = Entry.of(name, *found)

        names = [name for name, size in self.sizes().items() if size is None and folder.is_tag(own_name(name))]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            list(pool.map(add, names))
        return listing

    def remove(self, name: str, module_files: Collection[str]) -> None:
        """Delete a checkpoint's own files, and leave any other."""
        self.delete(f"{name}/{MANIFEST}")
        inside = list(self.sizes(name))
        ours = {*module_files, SET_ASIDE, f"{MANIFEST}.draft"}
        for file in inside:
            if file in ours or folder.is_reserved_file(file):
                self.delete(f"{name}/{file}")
        files, path = self._locate(name)
        if not files.async_impl:
            with contextlib.suppress(OSError):
                files.rmdir(path)

    def set_aside(self, name: str) -> None:
        if (text := self.read(f"{name}/{MANIFEST}")) is not None:
            self.write(f"{name}/{SET_ASIDE}", text)
            self.delete(f"{name}/{MANIFEST}")

    def _locate(self, name: str) -> tuple[Any, str]:
        files, root = self._connection
        files.invalidate_cache()
        return files, f"{root}/{name}".rstrip("/")

    def _sync(self, *paths: str) -> None:
        """A mounted disk outlives a preempted machine, but the machine's cache does not."""
        if getattr(self._connection[0], "local_file", False):
            for path in paths:
                sync(Path(path))

    def _in_folder(self, path: str, write: Callable[[], object]) -> None:
        """Never make a bucket or a parent: a missing one is a misspelt URL, or a disk that is not mounted."""
        try:
            write()
        except FileNotFoundError:
            parent = path.rpartition("/")[0]
            if "/" not in parent:
                raise
            self._connection[0].mkdir(parent, create_parents=False)
            write()
