"""Image transforms, under PaddleFleetX's names. All but the first take and give arrays of [height, width, channels]."""

from __future__ import annotations

import io
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from ppfleetx import log
from ppfleetx.config.naming import construct, load_named
from ppfleetx.errors import ConfigError, FleetXError, InstallError

try:
    from PIL import ExifTags, Image
except ImportError:
    raise InstallError("Image datasets need Pillow: pip install pillow") from None

Transform = Callable[[Any], Any]
Size = int | Sequence[int]
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "box": Image.Resampling.BOX,
    "hamming": Image.Resampling.HAMMING,
    "lanczos": Image.Resampling.LANCZOS,
}
_CROP_ATTEMPTS = 10
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `ImageOps.exif_transpose` also writes the tags back, and fails on any that is odd."""


class DecodeImage:
    """A file's bytes to RGB; to BGR without `to_rgb`; to one channel with `grayscale`."""

    def __init__(self, to_rgb: bool = True, channel_first: bool = False, grayscale: bool = False) -> None:
        self._to_rgb, self._channel_first, self._grayscale = map(_switch, (to_rgb, channel_first, grayscale))

    def __call__(self, content: bytes) -> np.ndarray:
        image = open_upright(io.BytesIO(content))
        mode = "L" if self._grayscale else "RGB"
        pixels = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
        pixels = pixels if self._to_rgb else pixels[:, :, ::-1]
        return pixels.transpose(2, 0, 1) if self._channel_first else pixels


def open_upright(file: IO[bytes]) -> Image.Image:
    image: Image.Image = Image.open(file)
    image.load()  # A PNG's tags may follow its pixels, and a TIFF is turned as it is loaded.
    turn = _turn_upright(image)
    # Pillow would clip wider pixels to 255. It opens a 16-bit PGM, and older releases a PNG, as 32 bits.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range, and must be saved with 8 or 16 bits")
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return image if turn is None else image.transpose(turn)


def upright_size(file: IO[bytes]) -> tuple[int, int]:
    """Width and height. Only a JPEG's header is sure to have all its tags, so other formats are decoded."""
    if (image := Image.open(file)).format != "JPEG":
        return open_upright(file).size
    keeps_sides = _turn_upright(image) in (None, _UPRIGHT[2], _UPRIGHT[3], _UPRIGHT[4])
    return image.size if keeps_sides else (image.height, image.width)


def on_white(image: Image.Image) -> Image.Image:
    """As RGB. What lies under transparent pixels is often black, like the drawing on them."""
    if "A" in image.getbands():
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow raises many kinds, and the pixels are whole.
        log.notice("Some images have damaged EXIF tags. They are read as they are stored, without turning them.")
        return None


class _Resizing:
    def __init__(self, interpolation: str | None, backend: str) -> None:
        name = str(interpolation or "bilinear").lower()
        if name not in _FILTERS:
            raise ValueError(f"interpolation must be one of {', '.join(_FILTERS)}")
        if str(backend).lower() not in ("pil", "cv2"):
            raise ValueError("backend must be pil or cv2")
        if backend.lower() == "cv2":
            log.notice("backend: cv2 has no effect: images are resized by Pillow, which smooths them as it shrinks.")
        self._filter = _FILTERS[name]

    def _resize(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
            return np.asarray(Image.fromarray(pixels).resize(size, self._filter))
        planes = (Image.fromarray(pixels[:, :, channel]) for channel in range(pixels.shape[2]))
        return np.stack([np.asarray(plane.resize(size, self._filter)) for plane in planes], axis=2)


class ResizeImage(_Resizing):
    """To `size` (one number, or width and height), or so that the shorter side is `resize_short`."""

    def __init__(
        self,
        size: Size | None = None,
        resize_short: int | None = None,
        interpolation: str | None = None,
        backend: str = "pil",
    ) -> None:
        super().__init__(interpolation, backend)
        if (size is None) == (resize_short is None):
            raise ValueError("give either size or resize_short")
        self._keeps_shape = size is None
        self._size = _width_and_height(resize_short if size is None else size)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if not self._keeps_shape:
            return self._resize(pixels, self._size)
        height, width = pixels.shape[:2]
        factor = self._size[0] / min(height, width)
        return self._resize(pixels, (round(width * factor), round(height * factor)))


class CenterCropImage:
    def __init__(self, size: Size) -> None:
        self._width, self._height = _width_and_height(size)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        if height < self._height or width < self._width:
            raise ValueError(f"it is {width} by {height}, smaller than the crop. Put ResizeImage first")
        top, left = (height - self._height) // 2, (width - self._width) // 2
        return pixels[top : top + self._height, left : left + self._width]


class RandCropImage(_Resizing):
    """A random part with `scale` of the area and a width of `ratio` times its height, resized to `size`."""

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        interpolation: str | None = None,
        backend: str = "pil",
    ) -> None:
        super().__init__(interpolation, backend)
        self._size = _width_and_height(size)
        self._scale = _span(scale or (0.08, 1), "scale")
        self._log_ratio = [math.log(bound) for bound in _span(ratio or (3 / 4, 4 / 3), "ratio")]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        rows, columns = pixels.shape[:2]
        for _ in range(_CROP_ATTEMPTS):
            area, ratio = rows * columns * random.uniform(*self._scale), math.exp(random.uniform(*self._log_ratio))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if width <= columns and height <= rows:
                break
        width, height = min(max(width, 1), columns), min(max(height, 1), rows)
        top, left = random.randint(0, rows - height), random.randint(0, columns - width)
        return self._resize(pixels[top : top + height, left : left + width], self._size)


class RandFlipImage:
    """Half of the time: left to right (`flip_code` 1), top to bottom (0) or both (-1)."""

    def __init__(self, flip_code: int = 1) -> None:
        if _number(flip_code) not in (1, 0, -1):
            raise ValueError("flip_code must be 1, 0 or -1")
        self._axes = {1: (1,), 0: (0,), -1: (0, 1)}[int(flip_code)]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return np.flip(pixels, self._axes) if random.random() < 0.5 else pixels


class NormalizeImage:
    """`(pixels * scale - mean) / std`, by default with ImageNet's values."""

    def __init__(
        self,
        scale: float | str | None = None,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        order: str | None = None,
    ) -> None:
        if order not in (None, "", "hwc", "chw"):
            raise ValueError("order must be hwc or chw")
        self._order = order
        means = _numbers((0.485, 0.456, 0.406) if mean is None else mean)
        deviations = _numbers((0.229, 0.224, 0.225) if std is None else std)
        if (deviations <= 0).any():
            raise ValueError("std must be above 0")
        self._factor = (_number(1 / 255 if scale is None else scale) / deviations).astype(np.float32)
        self._offset = (means / deviations).astype(np.float32)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        # Unless `order` says which, the channels are the short axis.
        first = self._order == "chw" or (self._order is None and pixels.shape[2] > 4 >= pixels.shape[0])
        channels = pixels.shape[0 if first else 2]
        if len(self._offset) not in (1, channels):
            raise ValueError(f"mean and std have {len(self._offset)} values, for an image of shape {pixels.shape}")
        shape = (-1, 1, 1) if first else (-1,)
        return pixels.astype(np.float32) * self._factor.reshape(shape) - self._offset.reshape(shape)


class ToCHWImage:
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return pixels.transpose(2, 0, 1)


_BUILT_IN = {
    kind.__name__: kind
    for kind in (DecodeImage, ResizeImage, CenterCropImage, RandCropImage, RandFlipImage, NormalizeImage, ToCHWImage)
}


def build_transforms(operations: Sequence[Any] | None) -> list[Transform]:
    """The list always begins with a `DecodeImage`. Without operations, images come channels first, from -1 to 1."""
    if not operations:
        return [DecodeImage(), NormalizeImage(mean=0.5, std=0.5, order="hwc"), ToCHWImage()]
    transforms = [_build(operation, f"transform_ops.{number}") for number, operation in enumerate(operations)]
    if any(isinstance(transform, DecodeImage) for transform in transforms[1:]):
        raise ConfigError("transform_ops: DecodeImage must come first.")
    return transforms if isinstance(transforms[0], DecodeImage) else [DecodeImage(), *transforms]


def normalization(transforms: Sequence[Transform]) -> dict[str, Any] | None:
    """What they do to a pixel's value, as keys of a preprocessor_config.json. None if those cannot say it."""
    factor, offset = np.ones(1), np.zeros(1)
    for transform in transforms:
        if type(transform) not in _BUILT_IN.values() or (isinstance(transform, DecodeImage) and not transform._to_rgb):
            return None
        if isinstance(transform, NormalizeImage):
            factor, offset = factor * transform._factor, offset * transform._factor + transform._offset
    channels = 1 if getattr(transforms[0], "_grayscale", False) else 3
    figures = (np.resize(values / (255 * factor), channels) for values in (offset, 1))
    mean, std = ([float(f"{one:.6g}") for one in values] for values in figures)
    return {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, "image_mean": mean, "image_std": std}


def _build(operation: Any, key: str) -> Transform:
    if callable(operation) and not isinstance(operation, type):
        return operation
    entries = list(operation.items()) if isinstance(operation, Mapping) else [(operation, None)]
    if len(entries) != 1:
        raise ConfigError(f"{key} must have one name, with the arguments indented under it, but has {len(entries)}.")
    name, arguments = entries[0]
    factory = load_named(name, _BUILT_IN, key)
    if not isinstance(factory, type) and not arguments:
        return factory
    try:
        return construct(factory, arguments or {}, key)
    except FleetXError:
        raise
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise ConfigError(f"{key} ({name}): {error}.") from error


def _number(value: Any) -> float:
    """Also a quotient in text, such as the `1.0/255.0` of older recipes."""
    numerator, slash, denominator = str(value).partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except ValueError:
        raise ValueError(f"{value!r} is not a number") from None


def _numbers(values: Any) -> np.ndarray:
    return np.array([_number(value) for value in (values if isinstance(values, list | tuple) else [values])])


def _switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return str(value).lower() in ("true", "yes", "1")


def _span(values: Any, name: str) -> tuple[float, float]:
    bounds = _numbers(values)
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1]:
        raise ValueError(f"{name} must be a lower and an upper bound, above 0")
    return float(bounds[0]), float(bounds[1])


def _width_and_height(size: Any) -> tuple[int, int]:
    sides = _numbers(size)
    if len(sides) not in (1, 2) or (sides < 1).any() or (sides % 1).any():
        raise ValueError("a size must be an integer above 0, or a width and a height")
    return int(sides[0]), int(sides[-1])
