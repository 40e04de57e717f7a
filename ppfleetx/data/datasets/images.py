"""Images with class labels, from a list or from a folder for each class. A sample is `[image, label]`."""

from __future__ import annotations

import os
import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx import log
from ppfleetx.data.datasets.transforms import build_transforms, normalization
from ppfleetx.data.formats.jsonl import files_under, visible_entries
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.fileio import read_lines

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif")
_FILES_CHECKED_AT_START = 100_000
_DECODED_BYTES_KEPT = 256 * 2**20
_DELIMITER_NAMES = {"space": None, " ": None, "tab": "\t", "\\t": "\t"}
_SPREADSHEET_LINE = re.compile(r"""\.[A-Za-z]\w*"?\s*([,;])[\d\s",.eE+]+$""")


class _Images:
    def __init__(self, root: str | os.PathLike[str], transform_ops: Sequence[Any] | None) -> None:
        self.root = Path(root).expanduser()
        if not self.root.is_dir():
            raise DataError(f"The image folder {root} does not exist.")
        self._decode, *self._transforms = build_transforms(transform_ops)
        self.normalization = normalization([self._decode, *self._transforms])
        # Flat buffers: a million Python strings would be copied into every worker as it touches them.
        self._names, self._name_ends = bytearray(), array("q", [0])
        self._decoded: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._name_ends) - 1

    def path(self, index: int) -> str:
        name = self._names[self._name_ends[index] : self._name_ends[index + 1]]
        return os.path.join(self.root, os.fsdecode(bytes(name)))

    def _add(self, name: str) -> None:
        self._names += os.fsencode(name)
        self._name_ends.append(len(self._names))

    def _describe(self, index: int) -> str:
        return self.path(index)

    def _image(self, index: int) -> np.ndarray:
        image = self._decoded[index].copy() if index in self._decoded else self._read(index)
        for transform in self._transforms:
            try:
                image = transform(image)
            except Exception as error:
                name = getattr(transform, "__name__", type(transform).__name__)
                raise DataError(f"{self._describe(index)}: {name} failed: {error}") from error
        return image

    def _read(self, index: int) -> np.ndarray:
        try:
            with open(self.path(index), "rb") as file:
                image = self._decode(file.read())
        except Exception as error:  # Pillow's decoders raise many kinds.
            reason = getattr(error, "strerror", None) or re.sub(r" <_io.*>", "", str(error))
            raise DataError(
                f"{self._describe(index)} cannot be read as an image: {reason}. Fix or remove it."
            ) from error
        # Opening a tiny image costs more than transforming it, so a set that is small as a whole is decoded once.
        if image.nbytes * len(self) <= _DECODED_BYTES_KEPT:
            self._decoded[index] = image
        return image.copy()


class GeneralClsDataset(_Images):
    """Each line of `cls_label_path` has an image's path under `image_root`, and its label."""

    def __init__(
        self,
        image_root: str | os.PathLike[str],
        cls_label_path: str | os.PathLike[str],
        transform_ops: Sequence[Any] | None = None,
        delimiter: str | None = None,
        multi_label: bool = False,
        class_num: int | None = None,
    ) -> None:
        super().__init__(image_root, transform_ops)
        if multi_label and not class_num:
            raise ConfigError("GeneralClsDataset needs class_num with multi_label.")
        self.list_path, self.multi_label, self.class_num = cls_label_path, multi_label, class_num
        self._delimiter = _DELIMITER_NAMES.get(delimiter, delimiter) if delimiter else None
        self._lines, self._labels, self._label_ends = array("q"), array("q"), array("q", [0])
        for number, line in read_lines(cls_label_path):
            if line.strip(f" \t\xa0\u3000{self._delimiter or ''}"):
                try:
                    self._add_line(line.strip())
                except DataError as error:
                    raise DataError(f"{cls_label_path}, line {number}: {error}") from None
                self._lines.append(number)
        if not len(self):
            raise DataError(f"{cls_label_path} is empty: it lists no images.")
        if class_num:
            self._check_labels(class_num, "class_num is")

    def __getitem__(self, index: int) -> list[Any]:
        index = range(len(self))[index]
        labels = self._labels[self._label_ends[index] : self._label_ends[index + 1]]
        if not self.multi_label:
            return [self._image(index), np.int64(labels[0])]
        present = np.zeros(self.class_num or 0, np.float32)
        present[list(labels)] = 1
        return [self._image(index), present]

    def check_fits(self, count: int) -> None:
        self._check_labels(count, "the model's class_num is")
        if self.multi_label and self.class_num != count:
            raise DataError(f"The dataset's class_num is {self.class_num}, but the model's is {count}.")

    def _check_labels(self, count: int, limit: str) -> None:
        labels = np.asarray(self._labels)
        if labels.max() >= count:
            index = np.searchsorted(self._label_ends, (at := int((labels >= count).argmax())), "right") - 1
            raise DataError(
                f"{self.list_path}, line {self._lines[index]}: the label is {labels[at]}, but {limit} {count}. "
                "Labels count from 0."
            )

    def _describe(self, index: int) -> str:
        return f"{self.list_path}, line {self._lines[index]}: {self.path(index)}"

    def _add_line(self, line: str) -> None:
        if not len(self) and self._delimiter is None and (exported := _SPREADSHEET_LINE.search(line)):
            self._delimiter = exported[1]
        name, labels = self._split(line)
        numbers = list(map(_read_label, labels))
        if not name or None in numbers:
            between = repr(self._delimiter) if self._delimiter else "a space"
            raise DataError(
                f"expected a path, {between} and a label counted from 0, "
                f"but the line is {line[:80]!r}. Remove a header, or set delimiter."
            )
        if len(numbers) > 1 and not self.multi_label:
            raise DataError("the image has several labels. Set multi_label and class_num.")
        name = os.fsdecode(name.encode())  # Files have UTF-8 names, whatever the locale.
        if "\\" in name and not os.path.exists(os.path.join(self.root, name)):
            name = name.replace("\\", "/")
        name = os.path.expanduser(name) if name.startswith("~/") else name
        if len(self) < _FILES_CHECKED_AT_START and not os.path.isfile(os.path.join(self.root, name)):
            raise DataError(f"{self.root / name} does not exist. Paths are relative to image_root.")
        self._add(name)
        self._labels.extend(number for number in numbers if number is not None)
        self._label_ends.append(len(self._labels))

    def _split(self, line: str) -> tuple[str, list[str]]:
        """The label is the last field, so a path may hold the delimiter without quotes."""
        if self._delimiter is None:
            *name, label = re.sub(r"(?<=\d),\s+(?=\d+(,|$))", ",", line).rsplit(None, 1)
            return "".join(name).strip('"'), label.split(",")
        line = line.rstrip(self._delimiter)
        if quoted := re.fullmatch(rf'"((?:[^"]|"")*)"\s*{re.escape(self._delimiter)}(.*)', line):
            return quoted[1].replace('""', '"'), quoted[2].split(",")
        split = str.partition if self.multi_label and self._delimiter == "," else str.rpartition
        first, _, label = split(line, self._delimiter)
        return first.strip(), label.split(",")


class ImageFolder(_Images):
    """`root/CLASS/.../IMAGE`. A class's label is its place in `classes`."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform_ops: Sequence[Any] | None = None,
        classes: Sequence[str | int] | None = None,
    ) -> None:
        super().__init__(root, transform_ops)
        present = self.find_classes(root)
        self.classes = present if classes is None else [str(name) for name in classes]
        if unknown := sorted(set(present) - set(self.classes)):
            raise DataError(
                f"{root} has the folder {unknown[0]}, which is not one of the {len(self.classes)} classes of the "
                "training data or of `classes`. Rename or remove it."
            )
        self._labels = array("q")
        others = [entry.name for entry in visible_entries(self.root) if entry.is_file()]
        for label, name in enumerate(self.classes):
            for inner in files_under(self.root / name) if name in present else ():
                file = f"{name}/{inner}"
                if file.lower().endswith(_SUFFIXES):
                    self._add(file)
                    self._labels.append(label)
                else:
                    others.append(file)
        if not len(self):
            raise DataError(f"{root} holds no images in class folders. They belong at {self.root}/CLASS/IMAGE.png.")
        if others:
            log.notice(f"{root}: left out {len(others):,} files that are not images of a class, such as {others[0]}.")

    @staticmethod
    def find_classes(root: str | os.PathLike[str]) -> list[str]:
        return [entry.name for entry in visible_entries(Path(root).expanduser()) if entry.is_dir()]

    def __getitem__(self, index: int) -> list[Any]:
        index = range(len(self))[index]
        return [self._image(index), np.int64(self._labels[index])]

    def check_fits(self, count: int) -> None:
        if len(self.classes) > count:
            raise DataError(f"{self.root} has {len(self.classes)} classes, but the model's class_num is {count}.")


def _read_label(text: str) -> int | None:
    """Also 3.0, "3", and the 3.000e+00 of `numpy.savetxt`."""
    try:
        number = float(text.strip().strip('"'))
    except ValueError:
        return None
    return int(number) if number.is_integer() and 0 <= number < 2**31 else None
