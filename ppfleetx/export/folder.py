"""An export on disk. Every later release must read this format: see tests/export/test_released_format.py."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import paddle
from pydantic import BaseModel, Field, ValidationError

from ppfleetx import __version__
from ppfleetx.checkpoint.files import reading
from ppfleetx.config.schema.serving import GenerationKeys
from ppfleetx.errors import CheckpointError
from ppfleetx.fileio import read_text

MANIFEST = "export.json"
FORMAT_VERSION = 1
MODEL = "model"
DECODE = "decode"
_MOST_CHARACTERS = 2**24

_FileName = Annotated[str, Field(pattern=r"^[^/\x00]*[^/\x00.]$")]
"""Of a file in the folder itself."""


class TensorInfo(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    """-1 stands for any size."""


class LanguageInfo(BaseModel):
    vocab_size: int
    max_positions: int
    num_layers: int
    kv_heads: int
    head_dim: int
    eos_ids: list[int]


class Manifest(BaseModel):
    """An unknown key is ignored, so one that changes a result needs a new version."""

    format_version: int = FORMAT_VERSION
    written_by: str = f"ppfleetx {__version__} on Paddle {paddle.__version__}"
    inputs: list[TensorInfo]
    outputs: list[str]
    language: LanguageInfo | None = None
    """Set if there is a decoding step."""
    generation: GenerationKeys | None = None
    """Set if `predict` continues its input."""
    seed: int = 0
    sizes: dict[_FileName, int] = {}
    """The bytes in each file that Paddle or onnxruntime reads."""
    crc32: dict[_FileName, int] = {}
    """The checksums of those files. Paddle itself would load changed weights without a word."""
    tokenizer_files: list[_FileName] = []


@dataclass(frozen=True)
class Export:
    path: Path
    manifest: Manifest

    @staticmethod
    def find(folder: Path) -> Export:
        """The export in `folder`, or in its subfolder `export`."""
        for path in (folder, folder / "export"):
            if (path / MANIFEST).is_file():
                export = Export(path, read_manifest(path / MANIFEST))
                export._check_files()
                return export
        state = "holds no export" if folder.is_dir() else "is not a folder"
        raise CheckpointError(f"{folder} {state}. Make one with `ppfleetx export`, and name the folder that it prints.")

    def files_of(self, program: str) -> tuple[Path, Path]:
        """A program and its weights. The decoding step has none of its own if the model's fit."""
        weights = f"{program}.pdiparams" if f"{program}.pdiparams" in self.manifest.sizes else f"{MODEL}.pdiparams"
        return self.path / f"{program}.json", self.path / weights

    def _check_files(self) -> None:
        """The ONNX model may be left behind, and the tokenizer's files may be edited."""
        sizes = {name: size for name, size in self.manifest.sizes.items() if not name.startswith(f"{MODEL}.onnx")}
        fix = "Copy all of its files again, or export again."
        for name in (*sizes, *self.manifest.tokenizer_files):
            path = self.path / name
            if not path.is_file():
                raise CheckpointError(f"{path} is missing. {fix}")
            if name in sizes and path.stat().st_size != sizes[name]:
                raise CheckpointError(f"{path} has {path.stat().st_size} bytes in place of {sizes[name]}. {fix}")
            if name in sizes and name in self.manifest.crc32 and checksum(path) != self.manifest.crc32[name]:
                raise CheckpointError(f"{path} has changed since it was exported: its checksum differs. {fix}")


def checksum(path: Path) -> int:
    crc32 = 0
    with reading(path) as file:
        while block := file.read(2**20):
            crc32 = zlib.crc32(block, crc32)
    return crc32


def read_manifest(path: Path) -> Manifest:
    try:
        content = json.loads(read_text(path, _MOST_CHARACTERS))
        if content["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {content['format_version']}, but this ppfleetx reads up to "
                f"{FORMAT_VERSION}. Upgrade ppfleetx, or export again with this one."
            )
        return Manifest.model_validate(content)
    except (json.JSONDecodeError, ValidationError, KeyError, TypeError, RecursionError):
        raise CheckpointError(f"{path} is damaged, or was not written by `ppfleetx export`. Export again.") from None
