"""Cutting an image into tiles as Idefics3's processor does, and the tokens that stand for them in a text."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from ppfleetx.data.formats.jsonl import read_object
from ppfleetx.errors import DataError

IMAGE_TOKEN = "<image>"
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
_BORDER, _OVERVIEW = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096

Grid = tuple[int, int]
"""Rows and columns of tiles, which an overview of the whole image follows. (0, 0) is the overview alone."""


class _Edge(BaseModel, frozen=True):
    longest_edge: PositiveInt


class ImageProcessor(BaseModel, frozen=True):
    """The fields have the names and defaults of transformers."""

    size: _Edge = _Edge(longest_edge=1456)
    max_image_size: _Edge = _Edge(longest_edge=364)
    """A tile's side."""
    image_seq_len: PositiveInt = 169
    """Tokens for each tile."""
    resample: int = Field(1, ge=0, le=5)
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] = 0.5
    do_resize: bool = True
    do_image_splitting: bool = True
    do_rescale: bool = True
    do_normalize: bool = True

    @classmethod
    def find(cls, folder: Path) -> ImageProcessor | None:
        """None unless the folder has Idefics3's."""
        alone, outer = (
            read_object(path, DataError) if (path := folder / name).is_file() else {}
            for name in (PREPROCESSOR, PROCESSOR)
        )
        saved = outer["image_processor"] if isinstance(outer.get("image_processor"), dict) else alone
        if not str(saved.get("image_processor_type")).startswith("Idefics3ImageProcessor"):
            return None
        values = saved | {"image_seq_len": outer.get("image_seq_len")}
        try:
            return cls(**{key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            raise DataError(f"{folder}: the image processor's {fault['loc'][0]} is wrong. {fault['msg']}.") from None

    def files(self) -> dict[str, bytes]:
        values = self.model_dump() | {"image_processor_type": "Idefics3ImageProcessor"}
        contents = {PROCESSOR: {"image_seq_len": values.pop("image_seq_len")}, PREPROCESSOR: values}
        return {
            name: json.dumps(content | {"processor_class": "Idefics3Processor"}, indent=2, sort_keys=True).encode()
            for name, content in contents.items()
        }

    def with_longest_edge(self, pixels: int) -> ImageProcessor:
        return self.model_copy(update={"size": _Edge(longest_edge=pixels), "do_resize": True})

    @property
    def tile_size(self) -> int:
        return self.max_image_size.longest_edge

    def sizes(self, width: int, height: int) -> list[tuple[int, int]]:
        """What an image is resized to in turn. The last is a whole number of tiles."""
        tile, sizes = self.tile_size, [(width, height)]
        if self.do_resize:
            sizes.append(_scaled(*sizes[-1], self.size.longest_edge, multiple=2))
            if max(sizes[-1]) > _LONGEST_EDGE:
                sizes[-1] = _scaled(*sizes[-1], _LONGEST_EDGE, multiple=1)
        if not self.do_image_splitting:
            return [*sizes[1:], (tile, tile)]
        return [*sizes[1:], _scaled(*sizes[-1], math.ceil(max(sizes[-1]) / tile) * tile, multiple=tile)]

    def grid(self, width: int, height: int) -> Grid:
        columns, rows = (side // self.tile_size for side in self.sizes(width, height)[-1])
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def text(self, grid: Grid) -> str:
        """What takes the place of an image's one token in a rendered chat."""
        tile, (rows, columns) = IMAGE_TOKEN * self.image_seq_len, grid
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return "\n".join([*lines, *([""] if lines else []), f"{_BORDER}{_OVERVIEW}{tile}{_BORDER}"])

    def pixels(self, image: Any) -> np.ndarray:
        """From an RGB image of Pillow's to [tiles, 3, side, side] in float32."""
        side, (rows, columns) = self.tile_size, self.grid(*image.size)
        for size in self.sizes(*image.size):
            image = image.resize(size, self.resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [
            *(image.crop((x, y, x + side, y + side)) for x, y in corners),
            image.resize((side, side), self.resample),
        ]
        values = (np.arange(256)[:, None] * np.full(3, self.rescale_factor if self.do_rescale else 1)).astype("float32")
        if self.do_normalize:
            values = (values - np.array(self.image_mean, "float32")) / np.array(self.image_std, "float32")
        stacked = np.stack(tiles)
        return np.stack([values[:, channel][stacked[..., channel]] for channel in range(3)], axis=1)


def _scaled(width: int, height: int, longest: int, multiple: int) -> tuple[int, int]:
    """The shorter side is cut to a whole number, and then rounded up to a multiple."""
    ratio = width / height
    shorter = int(longest / ratio if width >= height else longest * ratio)
    shorter = max(math.ceil(shorter / multiple) * multiple, 1 if multiple <= 2 else multiple)
    return (longest, shorter) if width >= height else (shorter, longest)


@dataclass(frozen=True)
class Picture:
    """An image that has been measured. It is decoded when its pixels are needed."""

    source: str | bytes = field(repr=False)
    """A path, or a file's content."""
    processor: ImageProcessor = field(repr=False)
    grid: Grid
    _pixels: np.ndarray | None = field(default=None, compare=False, repr=False)

    @classmethod
    def open(cls, source: str | bytes, processor: ImageProcessor) -> Picture:
        from ppfleetx.data.datasets.transforms import upright_size  # Text needs no Pillow.

        with _reading(source) as file:
            return cls(source, processor, processor.grid(*upright_size(file)))

    @property
    def tokens(self) -> int:
        return (math.prod(self.grid) + 1) * self.processor.image_seq_len

    def loaded(self) -> Picture:
        return dataclasses.replace(self, _pixels=self.pixels())

    def pixels(self) -> np.ndarray:
        if self._pixels is not None:
            return self._pixels
        from ppfleetx.data.datasets.transforms import on_white, open_upright

        with _reading(self.source) as file:
            image = on_white(open_upright(file))
            if self.processor.grid(*image.size) != self.grid:
                raise ValueError("its shape has changed since the rows were read. Touch their file, and start again")
        return self.processor.pixels(image)


@contextlib.contextmanager
def _reading(source: str | bytes) -> Iterator[Any]:
    name = f"an image of {len(source):,} bytes" if isinstance(source, bytes) else f"the image {source}"
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            yield file
    except FileNotFoundError:
        raise DataError(f"{name} does not exist. In a dataset, image_root says where paths start.") from None
    except Exception as error:  # Pillow raises many kinds.
        reason = getattr(error, "strerror", None) or str(error)
        reason = "it is in no format that Pillow knows" if reason.startswith("cannot identify") else reason
        raise DataError(f"{name} cannot be read: {reason.rstrip('.')}.") from None


class PlacedImage(NamedTuple):
    picture: Picture
    columns: tuple[int, ...]
    """The tokens that its features replace. An image token that a model writes is an ordinary one."""

    def moved(self, distance: int) -> PlacedImage:
        return self._replace(columns=tuple(column + distance for column in self.columns))


def place(ids: Sequence[int] | np.ndarray, pictures: Sequence[Picture], token_id: int) -> tuple[PlacedImage, ...]:
    """Deal out the image tokens in `ids`."""
    columns, ends = np.flatnonzero(np.asarray(ids) == token_id), np.cumsum([0, *(one.tokens for one in pictures)])
    if pictures and len(columns) != ends[-1]:
        raise DataError(f"the images take {ends[-1]} tokens, but the tokenizer gave {len(columns)} of {IMAGE_TOKEN}.")
    parts = np.split(columns, ends[1:])
    return tuple(PlacedImage(one, tuple(part.tolist())) for one, part in zip(pictures, parts, strict=False))


class WithImages(list[Any]):
    """A prompt's token ids, or a sample's arrays, and the images that lie among those tokens."""

    def __init__(self, items: Iterable[Any] = (), images: Iterable[PlacedImage] = ()) -> None:
        super().__init__(items)
        self.images = tuple(images)


def images_of(tokens: Any) -> tuple[PlacedImage, ...]:
    return tokens.images if isinstance(tokens, WithImages) else ()


def image_slots(rows: Sequence[Sequence[PlacedImage]], length: int) -> tuple[list[Picture], np.ndarray]:
    """The distinct pictures, and for each token the row of their joined features that replaces it, or -1."""
    starts: dict[Picture, int] = {}
    slots, total = np.full((len(rows), length), -1, np.int64), 0
    for row, images in zip(slots, rows, strict=True):
        for picture, columns in images:
            if picture not in starts:
                starts[picture], total = total, total + picture.tokens
            row[list(columns)] = starts[picture] + np.arange(picture.tokens)
    return list(starts), slots
