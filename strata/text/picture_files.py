"""Reads picture files with Pillow, and makes of each what a viewer would show on a white page.

Only the worker process imports this, when it gets its first picture.
"""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from strata.errors import RequestError
from strata.text.pictures import TOKEN_SIDE, Grid, Pixels, grid_for

# Pillow knows many more formats, and runs other programs for some of them.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_FORMAT_NAMES = "PNG, JPEG, WebP, GIF, BMP or TIFF"
_JPEG_FORMATS = ("JPEG", "MPO")  # Phones write MPO, which is a JPEG with more pictures after it.

# A picture of this size takes the worker about 3 s and 1 GiB. A larger JPEG can be decoded at half its size.
MAX_PIXELS = 70_000_000
MAX_JPEG_PIXELS = 4 * MAX_PIXELS

_LARGEST_8_BIT = 255
_LARGEST_16_BIT = 65535
_WHITE = (_LARGEST_8_BIT,) * 3

# What each EXIF orientation asks for, and those of them that swap the sides.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS_TURNS = [_TURNS[orientation] for orientation in (5, 6, 7, 8)]

Image.MAX_IMAGE_PIXELS = None  # `_check_size` has the limits, and names the picture.


def read_grid(file: bytes, most_tokens: int, name: str) -> Grid:
    """Returns a picture's grid from its header alone. Raises a RequestError that begins with `name`."""
    with _reading(name):
        image = _open(file, name)
        return _grid_of(image, _turn_of(image), most_tokens)


def decode(file: bytes, grid: Grid, name: str) -> Pixels:
    """Returns the first frame of a picture, stretched to its grid. Raises a RequestError that begins with `name`."""
    with _reading(name):
        image = _open(file, name)
        turn = _turn_of(image)
        if image.width * image.height > MAX_PIXELS:
            image.draft(None, (image.width // 2, image.height // 2))
        return np.asarray(_as_shown(image, turn, grid))


def as_file(image: object, most_tokens: int, name: str) -> bytes:
    """Returns a small file with what the model is to see of a Pillow image. Raises RequestError for any other value."""
    if not isinstance(image, Image.Image):
        raise RequestError(f"{name} must be a data URL, the bytes of a file or a Pillow image.")
    with _reading(name):
        _check_size(image, MAX_PIXELS, name)
        turn = _turn_of(image)
        file = io.BytesIO()
        _as_shown(image, turn, _grid_of(image, turn, most_tokens)).save(file, "BMP")
        return file.getvalue()


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turns Pillow's errors into RequestError. For a damaged file it raises errors of nearly any class."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise RequestError(f"{name} is damaged, or is no {_FORMAT_NAMES} file.") from None
    except Exception as error:
        raise RequestError(f"{name} is damaged: {error}.") from None


def _open(file: bytes, name: str) -> Image.Image:
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    _check_size(image, MAX_JPEG_PIXELS if image.format in _JPEG_FORMATS else MAX_PIXELS, name)
    return image


def _check_size(image: Image.Image, most_pixels: int, name: str) -> None:
    if not 0 < image.width * image.height <= most_pixels:
        raise RequestError(
            f"{name} has {image.width:,} x {image.height:,} pixels. Strata takes from 1 pixel to "
            f"{MAX_PIXELS // 10**6} megapixels, and {MAX_JPEG_PIXELS // 10**6} in a JPEG."
        )


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Returns how to set a picture upright. Like a viewer, it passes over EXIF data that is damaged."""
    if image.format == "TIFF":  # Pillow turns these by itself.
        return None
    try:
        exif = Image.Image.getexif(image)  # PNG's own method would decode the picture, to look for data after it.
        return _TURNS.get(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _grid_of(image: Image.Image, turn: Image.Transpose | None, most_tokens: int) -> Grid:
    if turn in _SIDEWAYS_TURNS:
        return grid_for(image.width, image.height, most_tokens)
    return grid_for(image.height, image.width, most_tokens)


def _as_shown(image: Image.Image, turn: Image.Transpose | None, grid: Grid) -> Image.Image:
    image = _on_white(_in_8_bits(image))
    if turn is not None:
        image = image.transpose(turn)
    return image.resize((grid.across * TOKEN_SIDE, grid.down * TOKEN_SIDE), Image.Resampling.BICUBIC)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep greys, which Pillow would clip to white. Integers of 32 bits and floats have no fixed range."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white: float = _LARGEST_16_BIT
    if not image.mode.startswith("I;16"):
        largest = float(np.max(values, initial=0, where=np.isfinite(values)))
        white = next((usual for usual in (1, _LARGEST_8_BIT, _LARGEST_16_BIT) if largest <= usual), largest)
    greys = np.nan_to_num(values * np.float32(_LARGEST_8_BIT / white), copy=False)
    if "transparency" in image.info:
        greys[values == image.info["transparency"]] = _LARGEST_8_BIT
    return Image.fromarray(greys.clip(0, _LARGEST_8_BIT, out=greys).round(out=greys).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    """Returns the picture in RGB, with white wherever it is transparent."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", layer.size, _WHITE)
    page.paste(layer, mask=layer)
    return page
