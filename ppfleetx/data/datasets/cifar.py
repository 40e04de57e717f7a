"""CIFAR-10, from the files of its Python release. A sample is `[image, label]`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx.data.datasets.images import _Images
from ppfleetx.data.formats.pickles import load_pickle, why_unreadable
from ppfleetx.errors import ConfigError, DataError

_FILES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class CIFAR10(_Images):
    """`mode` is `train` or `test`. `Train` means the first, and `Eval` and `Test` the second."""

    classes = _CLASSES

    def __init__(
        self, root: str | os.PathLike[str], mode: str = "train", transform_ops: Sequence[Any] | None = None
    ) -> None:
        if (part := {"Train": "train", "Eval": "test", "Test": "test"}.get(mode, mode)) not in _FILES:
            raise ConfigError(f"CIFAR10's mode is train or test, not {mode!r}.")
        files = [Path(root).expanduser() / name for name in _FILES[part]]
        if missing := [file.name for file in files if not file.is_file()]:
            raise DataError(
                f"{root} holds no {missing[0]}. Nothing is downloaded: unpack cifar-10-python.tar.gz, and name its "
                "folder cifar-10-batches-py as the dataset's root."
            )
        super().__init__(root, transform_ops)
        self._pixels, self._labels = map(np.concatenate, zip(*map(_read_batch, files), strict=True))

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> list[Any]:
        index = range(len(self))[index]
        return [self._image(index), self._labels[index]]

    def check_fits(self, count: int) -> None:
        if count < len(_CLASSES):
            raise DataError(f"CIFAR10 has 10 classes, but the model has {count}. Set Model.model.class_num to 10.")

    def _describe(self, index: int) -> str:
        return f"{self.root}, image {index}"

    def _read(self, index: int) -> np.ndarray:
        # As a file, so that the options of a DecodeImage hold here too.
        return self._decode(b"P6 32 32 255\n" + self._pixels[index].transpose(1, 2, 0).tobytes()).copy()


def _read_batch(file: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        saved = {key.decode() if isinstance(key, bytes) else key: part for key, part in load_pickle(file).items()}
        labels = np.array(getattr(saved["labels"], "values", saved["labels"]), np.int64)
        pixels = saved["data"].values.reshape(len(labels), 3, 32, 32).astype(np.uint8, casting="safe")
    except Exception as error:
        raise DataError(f"{file} cannot be read as a batch of CIFAR-10: {why_unreadable(error)}.") from None
    return pixels, labels
