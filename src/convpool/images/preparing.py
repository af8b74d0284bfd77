"""What may happen to a page before it is filtered: it turns grey, or changes size."""

import re
from dataclasses import dataclass, replace

import numpy as np
import torch

from convpool.imagefiles import LUMA, MOST_BYTES, Page, nodata
from convpool.imagefiles.grid import Grid
from convpool.images.filtering import precision_for, rounded

ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Resize:
    """A `width` and a `height`; or, keeping the proportions, a longer side or a percentage."""

    width: int
    height: int | None = None
    percent: bool = False

    @classmethod
    def parse(cls, text: str) -> "Resize":
        found = re.fullmatch(r"\s*([1-9]\d{0,6})\s*(?:[xX×,]\s*([1-9]\d{0,6})|(%))?\s*", text)
        if not found:
            raise ValueError(f"--resize takes WIDTHxHEIGHT, the longer side or 50%, not {text!r}")
        return cls(int(found[1]), int(found[2]) if found[2] else None, bool(found[3]))

    def __call__(self, pages: list[Page]) -> list[Page]:
        sizes = [self._size(page) for page in pages]
        pixel_bytes = (page.colour[0, 0].nbytes for page in pages)
        if sum(h * w * each for (h, w), each in zip(sizes, pixel_bytes, strict=True)) > MOST_BYTES:
            height, width = sizes[0]
            raise ValueError(f"{width}×{height} pixels pass the limit of {MOST_BYTES >> 30} GiB")
        return list(map(_resize, pages, sizes))

    def _size(self, page: Page) -> tuple[int, int]:
        if self.height:
            return self.height, self.width
        height, width, _ = page.colour.shape
        scale = self.width / (100 if self.percent else max(width, height))
        return max(round(height * scale), 1), max(round(width * scale), 1)


def _resize(page: Page, size: tuple[int, int]) -> Page:
    (height, width, channels), dtype = page.colour.shape, page.colour.dtype
    colour = np.empty((*size, channels), dtype)
    for channel in range(channels):
        colour[..., channel] = _resize_band(page, page.colour[..., channel], size)
    alpha = None if page.alpha is None else rounded(_resample(page.alpha, size), dtype)
    return Page(colour, alpha, page.metadata.on(Grid(step=(width / size[1], height / size[0]))))


def _resize_band(page: Page, band: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if (marker := page.metadata.nodata) is not None:
        known = ~nodata.find(band, marker)
        values, share = _resample_weighted(np.where(known, band, 0), known, size)
        pixels = rounded(values, band.dtype)
        nodata.mark(pixels, share < 0.5, marker)
        return pixels
    if page.alpha is None or page.is_opaque:
        return rounded(_resample(band, size), band.dtype)
    return rounded(_resample_weighted(band, page.alpha, size)[0], band.dtype)


def _resample_weighted(
    band: np.ndarray, weights: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """So that what is hidden or missing does not seep out."""
    weights = weights.astype(precision_for(band.dtype, band.dtype))
    sums, share = _resample(band * weights, size), _resample(weights, size)
    return np.divide(sums, share, out=np.zeros_like(sums), where=share > 0), share


def _resample(plane: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bicubic, and widened as it shrinks so that every pixel counts."""
    floats = torch.from_numpy(plane.astype(precision_for(plane.dtype, plane.dtype)))[None, None]
    return torch.nn.functional.interpolate(floats, size, mode="bicubic", antialias=True)[
        0, 0
    ].numpy()


def to_grey(pages: list[Page]) -> list[Page]:
    return [page if page.colour.shape[2] == 1 else _grey(page) for page in pages]


def _grey(page: Page) -> Page:
    (height, width, channels), dtype = page.colour.shape, page.colour.dtype
    if channels != 3:
        raise ValueError(f"--gray needs red, green and blue, not {channels} channels")
    grey, shares = np.empty((height, width, 1), dtype), np.array(LUMA)[:, None]
    for top in range(0, height, ROWS_AT_ONCE):  # so that few floats are held
        rows = slice(top, top + ROWS_AT_ONCE)
        grey[rows] = rounded(page.colour[rows] @ shares, dtype)
    if (marker := page.metadata.nodata) is not None:
        nodata.mark(grey, nodata.find(page.colour, marker).any(axis=2, keepdims=True), marker)
    return Page(grey, page.alpha, replace(page.metadata, profile=None))
