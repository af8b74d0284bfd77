"""From image files to the bytes that a model learns from. Training and predicting share this."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from convpool.training.data import Preprocessing

Size = tuple[int, int]  # height, width

# Each reader holds a whole decoded image.
READERS = min(8, os.cpu_count() or 1)


def read(path: Path, size: Size | None = None) -> np.ndarray:
    """Return a file's first page, opaque and stretched to `size`, as (1 or 3, height, width).

    An 8-bit file gives bytes. A deeper one gives floats, with 1 for its type's largest integer.
    """
    from convpool.imagefiles import read_pages, white  # late: IDX files need no libvips

    page = read_pages(path)[0]
    planes = list(page.colour.transpose(2, 0, 1))
    if len(planes) not in (1, 3):
        raise ValueError(f"cannot use {path}: it has {len(planes)} channels, not grey or RGB")
    if all(np.array_equal(plane, planes[0]) for plane in planes[1:]):
        planes = planes[:1]  # grey, though saved as colour
    full = white(page.colour.dtype)
    if page.alpha is not None and not page.is_opaque:
        planes = _on_paper(planes, page.alpha / np.float32(full), full)
    pixels = np.stack([_resize(plane, size) for plane in planes])
    if not np.isfinite(pixels).all():
        raise ValueError(f"cannot use {path}: some of its pixels are NaN or infinite")
    return pixels.round().astype(np.uint8) if full == 255 else pixels / np.float32(full)


def read_all(paths: Sequence[Path], size: Size) -> Iterator[np.ndarray | ValueError]:
    """Yield each file's pixels, or what is wrong with it, in order."""

    def attempt(path: Path) -> np.ndarray | ValueError:
        try:
            return read(path, size)
        except OSError as error:
            return ValueError(f"cannot read {path}: {error.strerror}")
        except ValueError as error:
            return ValueError(str(error))  # a fresh one, whose traceback holds no pixels

    with ThreadPoolExecutor(READERS) as pool:
        for start in range(0, len(paths), 256):  # in pieces, so that little waits in memory
            yield from pool.map(attempt, paths[start : start + 256])


def common_form(images: Sequence[np.ndarray]) -> Preprocessing:
    """Return the channels and levels that hold all these images, as `read` gave them."""
    channels, height, width = max(image.shape for image in images)
    deep = [image for image in images if image.dtype != np.uint8]
    lowest = min((float(image.min()) for image in deep), default=0)
    highest = max((float(image.max()) for image in deep), default=1)
    if len(deep) < len(images):  # beside 8-bit images, a dim one is just dim
        highest = max(highest, 1)
    black = -_next_power_of_two(-lowest) if lowest < 0 else 0.0
    white = _next_power_of_two(highest) if highest > 0 else float(black == 0)
    return Preprocessing(channels, height, width, black, white)


def to_bytes(image: np.ndarray, form: Preprocessing) -> np.ndarray:
    """Bring an image from `read` to the channels and levels of `form`."""
    if image.dtype != np.uint8:
        image = 255 * ((image - form.black) / (form.white - form.black)).clip(0, 1)
    if len(image) > form.channels:
        from convpool.imagefiles import LUMA  # late, as above

        image = np.tensordot(LUMA, image, axes=1)
    return np.broadcast_to(image.round(), form.shape).astype(np.uint8)


def _on_paper(planes: list[np.ndarray], opacity: np.ndarray, full: int) -> list[np.ndarray]:
    """Lay an image on white, as viewers do; on black if it is all white and would vanish."""
    visible = opacity > 0
    all_white = visible.any() and all(plane[visible].min() >= 0.9 * full for plane in planes)
    paper = (1 - opacity) * (0 if all_white else full)
    return [plane * opacity + paper for plane in planes]


def _resize(plane: np.ndarray, size: Size | None) -> np.ndarray:
    floats = plane.astype(np.float32)
    if size is None or size == plane.shape:
        return floats
    # Pillow's bilinear filter widens as it shrinks, so that every pixel counts.
    return np.asarray(Image.fromarray(floats).resize(size[::-1], Image.Resampling.BILINEAR))


def _next_power_of_two(level: float) -> float:
    return 2.0 ** math.ceil(math.log2(level))
