"""Writing a run's text files."""

from __future__ import annotations

import contextlib
import errno
import json
import math
from collections.abc import Iterator, Mapping
from os.path import abspath
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import paddle

from ppfleetx.errors import ModuleError, RunError
from ppfleetx.fileio import atomic_write


def json_line(record: Mapping[str, Any]) -> bytes:
    """Strict JSON: a number that is not finite becomes null."""
    try:
        return json.dumps(_finite(record), ensure_ascii=False, allow_nan=False).encode(errors="replace") + b"\n"
    except TypeError as error:
        raise ModuleError(f"A result cannot be written down: {error}. Give numbers, text, lists or tensors.") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.filename is not None and not abspath(str(error.filename)).startswith(abspath(path.parent)):
            raise  # It is about another file.
        fix = "Fix that, or choose another Engine.save_load.output_dir"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space, or choose another Engine.save_load.output_dir"
        elif error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            fix = "To read a run without writing to it, name it as Engine.save_load.ckpt_dir, with another output_dir"
        raise RunError(f"Cannot write {path}: {error.strerror}. {fix}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file that was there stays until the new one is whole."""
    with writing(path), atomic_write(path) as file:
        yield file


def _finite(value: Any) -> Any:
    if isinstance(value, paddle.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
