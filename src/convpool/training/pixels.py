"""From image files to the bytes that a model learns from. Training and predicting share this."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from convpool.training.data import Preprocessing
from convpool.training.levels import Sample, black_and_white

Result = TypeVar("Result")
Size = tuple[int, int]  # height, width

# Each reader holds a whole decoded image.
READERS = min(8, os.cpu_count() or 1)


class Picture(NamedTuple):
    """A file's first page, in its own size and depth."""

    planes: np.ndarray  # (channels, height, width)
    opacity: np.ndarray | None  # from 0 to 1
    full: int  # its type's largest integer, or 1 for floats


class Preview(NamedTuple):
    """What can be made of a file before the rest of the data set is known."""

    channels: int
    # An 8-bit image is resized already. A deeper one must wait for its black and white.
    content: np.ndarray | Sample


def open_picture(path: Path) -> Picture:
    from convpool.imagefiles import read_pages, white  # late: IDX files need no decoders

    page = read_pages(path)[0]
    planes = page.colour.transpose(2, 0, 1)
    if len(planes) == 3 and all(np.array_equal(plane, planes[0]) for plane in planes[1:]):
        planes = planes[:1]  # grey, though saved as colour
    full = white(page.colour.dtype)
    opacity = None if page.alpha is None or page.is_opaque else page.alpha / np.float32(full)
    if full == 1 and not np.isfinite(page.bands()).all():
        raise ValueError(f"cannot use {path}: some of its pixels are NaN or infinite")
    return Picture(planes, opacity, full)


def _open_like(path: Path, channels: int) -> Picture:
    """Grey and RGB can be made of each other. Other bands must match in number."""
    picture = open_picture(path)
    if (own := len(picture.planes)) != channels and {own, channels} != {1, 3}:
        wanted = "grey or RGB" if channels in (1, 3) else channels
        raise ValueError(f"cannot use {path}: it has {own} channels, not {wanted}")
    return picture


def read(path: Path, form: Preprocessing) -> np.ndarray:
    """Return a file as bytes of the shape `form.shape`."""
    picture, size = _open_like(path, form.channels), (form.height, form.width)
    if picture.full == 255:
        return with_channels(_resized_bytes(picture, size), form)
    if form.levels_first:
        return with_channels(_resized_bytes(_stretch(picture, form), size), form)
    shares = _resized(picture, size) / np.float32(picture.full)
    return with_channels(255 * ((shares - form.black) / (form.white - form.black)).clip(0, 1), form)


def preview(path: Path, size: Size, channels: int) -> Preview:
    planes, opacity, full = picture = _open_like(path, channels)
    if full == 255:
        return Preview(len(planes), _resized_bytes(picture, size))
    visible = planes[:, opacity > 0] if opacity is not None and (opacity > 0).any() else planes
    return Preview(len(planes), Sample.of(visible, full))


def read_all(
    reader: Callable[[Path], Result], paths: Sequence[Path]
) -> Iterator[Result | ValueError]:
    """Yield what `reader` makes of each file, or what is wrong with it, in order."""

    def attempt(path: Path) -> Result | ValueError:
        try:
            return reader(path)
        except OSError as error:
            return ValueError(f"cannot read {path}: {error.strerror}")
        except ValueError as error:
            return ValueError(str(error))  # a fresh one, whose traceback holds no pixels

    with ThreadPoolExecutor(READERS) as pool:
        for start in range(0, len(paths), 256):  # in pieces, so that little waits in memory
            yield from pool.map(attempt, paths[start : start + 256])


def common_form(previews: Sequence[Preview], size: Size) -> Preprocessing:
    """Return the channels and levels that suit these images."""
    samples = [each.content for each in previews if isinstance(each.content, Sample)]
    black, white = black_and_white(samples) if samples else (0.0, 1.0)
    if 2 * len(samples) <= len(previews):  # among 8-bit images, a dim one is just dim
        black, white = min(black, 0.0), max(white, 1.0)
    channels = max(each.channels for each in previews)
    return Preprocessing(channels, *size, black, white, levels_first=True)


def with_channels(image: np.ndarray, form: Preprocessing) -> np.ndarray:
    """Turn levels from 0 to 255 into bytes with the channels of `form`."""
    if len(image) > form.channels:
        from convpool.imagefiles import LUMA  # late, as above

        image = np.tensordot(LUMA, image, axes=1)
    return np.broadcast_to(image.round(), form.shape).astype(np.uint8)


def _stretch(picture: Picture, form: Preprocessing) -> Picture:
    """Map the range from black to white onto 0 to 255, and clip the rest."""
    black, white = form.black * picture.full, form.white * picture.full
    planes = picture.planes.astype(np.result_type(picture.planes, np.float32))
    planes.clip(black, white, out=planes)  # in place, because the image may be huge
    planes -= black
    planes /= (white - black) / 255
    return Picture(planes, picture.opacity, 255)


def _resized_bytes(picture: Picture, size: Size) -> np.ndarray:
    return _resized(picture, size).round().clip(0, 255).astype(np.uint8)


def _resized(picture: Picture, size: Size) -> np.ndarray:
    planes = list(picture.planes)
    if picture.opacity is not None:
        planes = _on_paper(planes, picture.opacity, picture.full)
    return np.stack([_resize(plane, size) for plane in planes])


def _on_paper(planes: list[np.ndarray], opacity: np.ndarray, full: int) -> list[np.ndarray]:
    """Lay an image on white, as viewers do; on black if it is all white and would vanish."""
    visible = opacity > 0
    all_white = visible.any() and all(plane[visible].min() >= 0.9 * full for plane in planes)
    paper = (1 - opacity) * (0 if all_white else full)
    return [plane * opacity + paper for plane in planes]


def _resize(plane: np.ndarray, size: Size) -> np.ndarray:
    floats = plane.astype(np.float32)
    if size == plane.shape:
        return floats
    # Pillow's bilinear filter widens as it shrinks, so that every pixel counts.
    return np.asarray(Image.fromarray(floats).resize(size[::-1], Image.Resampling.BILINEAR))
