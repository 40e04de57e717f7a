"""manifest.json: what a checkpoint holds, and where. Every later release must read what this one writes."""

from __future__ import annotations

import itertools
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ppfleetx.checkpoint.files import Damaged, reading
from ppfleetx.checkpoint.tensorfile import STORED_TYPES
from ppfleetx.distributed.slices import Box, Shape
from ppfleetx.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT = "ppfleetx-checkpoint"
FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 512 * 2**20

Part = Literal["weights", "optimizer"]
PARTS: tuple[Part, ...] = ("weights", "optimizer")
# Paddle's tensors have at most nine dimensions.
Dimensions = Annotated[list[NonNegativeInt], Field(max_length=10)]


class Record(BaseModel):
    """Unknown keys are ignored, so that a later release can add some without a new version."""

    model_config = ConfigDict(strict=True, extra="ignore")


class FileRecord(Record):
    size: NonNegativeInt
    crc32: list[int]


class SliceRecord(Record):
    file: str
    offset: Dimensions
    shape: Dimensions

    @property
    def box(self) -> Box:
        return Box(tuple(self.offset), tuple(self.shape))


class TensorRecord(Record):
    dtype: str
    shape: Dimensions
    slices: list[SliceRecord]


class LearnerRecord(Record):
    meta: dict[str, Any]
    weights: dict[str, TensorRecord]
    optimizer: dict[str, TensorRecord]


class Contents(Record):
    """What one rank has written; or all of them."""

    files: dict[str, FileRecord]
    learners: dict[str, LearnerRecord]

    def tensors(self) -> Iterator[tuple[str, Part, str, TensorRecord]]:
        for learner, record in self.learners.items():
            for part in PARTS:
                for name, tensor in getattr(record, part).items():
                    yield learner, part, name, tensor

    def add(self, other: Contents) -> None:
        self.files.update(other.files)
        for learner, part, name, tensor in other.tensors():
            if learner not in self.learners:
                raise ValueError(f"only some ranks have the learner {learner}")
            known = getattr(self.learners[learner], part).setdefault(name, tensor)
            if (known.dtype, known.shape) != (tensor.dtype, tensor.shape):
                raise ValueError(
                    f"{name} is {known.dtype} {known.shape} on one rank, {tensor.dtype} {tensor.shape} too"
                )
            if known is not tensor:
                known.slices += tensor.slices


class Description(Record):
    written_by: str
    step: NonNegativeInt
    epoch: NonNegativeInt
    tag: str | None
    metric: float | None
    world_size: int
    config: dict[str, Any]
    architecture: dict[str, Any] | None
    block_bytes: Annotated[int, Field(gt=0, le=2**28)]


class Manifest(Contents, Description):
    def check(self) -> None:
        """Raise ValueError unless every file is inside the folder, and every element is in exactly one slice."""
        for name, file in self.files.items():
            if not is_plain_name(name) or name == MANIFEST:
                raise ValueError(f"{name!r} is not the name of a file of the checkpoint")
            if len(file.crc32) != -(-file.size // self.block_bytes):
                raise ValueError(f"{name} has the wrong number of checksums")
        stored_bytes: Counter[str] = Counter()
        for _, part, name, tensor in self.tensors():
            if tensor.dtype not in STORED_TYPES:
                raise ValueError(f"{name} has the unknown type {tensor.dtype}")
            if not covers(tuple(tensor.shape), [piece.box for piece in tensor.slices]):
                raise ValueError(f"the slices of {name} ({part}) do not hold each of its elements exactly once")
            for piece in tensor.slices:
                stored_bytes[piece.file] += math.prod(piece.shape) * STORED_TYPES[tensor.dtype].itemsize
        for name, size in stored_bytes.items():
            if name not in self.files or size > self.files[name].size:
                raise ValueError(f"the file {name!r} is not listed, or too small for its slices")

    def to_bytes(self) -> bytes:
        self.check()
        fields = {"format": FORMAT, "format_version": FORMAT_VERSION, **self.model_dump()}
        fields["checksum"] = checksum(fields)
        # A key a line, so that `head` shows the step; indenting every slice would triple the size.
        lines = (f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in fields.items())
        text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        if len(text) > MAX_MANIFEST_BYTES:
            raise ValueError(f"its manifest would have {len(text)} bytes, over the limit of {MAX_MANIFEST_BYTES}")
        return text


def is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and name.isprintable() and not {"/", "\\"} & set(name) and len(name) < 256


def slice_key(name: str, box: Box, shape: Sequence[int]) -> str:
    """A slice's name within its safetensors file."""
    return name if box.shape == tuple(shape) else f"{name}@{','.join(map(str, box.offset))}"


def checksum(fields: dict[str, Any]) -> int:
    """Of the meaning rather than the bytes, so that indentation and line ends do not matter."""
    rest = {key: value for key, value in fields.items() if key != "checksum"}
    return zlib.crc32(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def covers(shape: Shape, boxes: Sequence[Box]) -> bool:
    """Whether the boxes hold each element of a tensor exactly once, in time proportional to their number.

    Count how many boxes hold each element, and take differences along every axis: only the boxes' corners remain,
    with alternating signs. The count is 1 everywhere if all of those cancel but the origin.
    """
    corners: Counter[Shape] = Counter()
    for box in boxes:
        if not len(box.offset) == len(box.shape) == len(shape) or box.size == 0:
            return False
        edges = []
        for part, length in zip(box.index(), shape, strict=True):
            if part.stop > length:
                return False
            edges.append([(part.start, 1)] if part.stop == length else [(part.start, 1), (part.stop, -1)])
        for corner in itertools.product(*edges):
            corners[tuple(position for position, _ in corner)] += math.prod(sign for _, sign in corner)
    remaining = {corner: count for corner, count in corners.items() if count}
    return remaining == ({(0,) * len(shape): 1} if math.prod(shape) else {})


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with reading(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_MANIFEST_BYTES:
            raise Damaged(f"{path} is larger than any manifest ({MAX_MANIFEST_BYTES} bytes).")
        return parse_manifest(file.read(), folder)


def parse_manifest(text: bytes, folder: Path | str) -> Manifest:
    path = f"{folder}/{MANIFEST}"
    try:
        fields = json.loads(text)
        _check_format(folder, fields)
        if fields.get("checksum") != checksum(fields):
            raise ValueError("it fails its checksum")
        manifest = Manifest.model_validate(fields)
        manifest.check()
    except ValidationError as error:
        first = error.errors()[0]
        raise Damaged(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from None
    return manifest


def _check_format(folder: Path | str, fields: Any) -> None:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError("it is not the manifest of a ppfleetx checkpoint")
    version = fields.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has checkpoint format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade ppfleetx."
        )
