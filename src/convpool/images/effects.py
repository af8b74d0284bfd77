"""Filters the pages of a file: alpha, absolute values and stretched contrast.

These need responses before they are rounded, so a page is taken a band of rows at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from convpool.cpu.filtering import filter_axis
from convpool.cpu.image_tiles import gather, scatter
from convpool.imagefiles import Page, are_alike, white
from convpool.images.filtering import apply_kernels, filtered_shape, precision_for

VALUES_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Effect:
    kernels: np.ndarray
    border: str = "reflect"
    absolute: bool = False
    normalize: bool = False
    dtype: np.dtype | None = None

    def __call__(self, pages: list[Page]) -> list[Page]:
        if not are_alike(pages):
            return [result for page in pages for result in self([page])]
        # Frames are stretched alike, or an animation would flicker.
        extremes = self._extremes(pages) if self.normalize else None
        return [self._filter(page, extremes) for page in pages]

    def _filter(self, page: Page, extremes: tuple[float, float] | None) -> Page:
        own, dtype = page.colour.dtype, self.dtype or page.colour.dtype
        if (
            dtype.kind != "f"
            and (own.kind == "f" or own.itemsize > dtype.itemsize)
            and not extremes
        ):
            raise ValueError(f"--dtype {dtype} would clip its {own} pixels: add --normalize")
        colour = np.empty(filtered_shape(page.colour.shape, self.kernels, self.border), dtype)
        alpha = None if page.alpha is None else np.empty((*colour.shape[:2], 1), dtype)
        for rows, response, opacity in self._responses(page):
            if extremes:
                low, high = extremes
                response = (response - low) / ((high - low) or 1) * white(dtype)
            _store(colour[rows], response)
            if alpha is not None:
                _store(alpha[rows], opacity * (white(dtype) / white(own)))
        return replace(page, colour=colour, alpha=None if alpha is None else alpha[..., 0])

    def _extremes(self, pages: list[Page]) -> tuple[float, float]:
        low, high = np.inf, -np.inf
        for _, response, _ in (band for page in pages for band in self._responses(page)):
            finite = np.isfinite(response)
            low = float(response.min(initial=low, where=finite))
            high = float(response.max(initial=high, where=finite))
        return (low, high) if low <= high else (0, 1)

    def _responses(self, page: Page) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Each band's rows, its filtered colour, and its alpha, which may have no channel."""
        (height, width, channels), (_, rows, columns) = page.colour.shape, self.kernels.shape
        down, across = (
            filter_axis(height, rows, self.border),
            filter_axis(width, columns, self.border),
        )
        precision = precision_for(page.colour.dtype, self.dtype or page.colour.dtype)
        blurs = self.kernels.min() >= 0 < self.kernels.max() and not page.is_opaque
        bands, step = page.bands(), max(VALUES_AT_ONCE // (width * channels), 2 * rows)
        for top in range(0, down.outputs, step):
            count = min(step, down.outputs - top)
            shape = count + rows - 1, across.outputs + columns - 1, bands.shape[2]
            padded = np.empty(shape, precision)
            gather(padded[None], bands, top - down.low, -across.low, 0, self.border)
            centres = padded[rows // 2 :, columns // 2 :][:count, : across.outputs]
            if blurs:
                response, opacity = self._blur(padded, centres[..., :channels])
            else:
                response = apply_kernels(padded, self.kernels, "valid")[..., :channels]
                opacity = centres[..., channels:]
            yield slice(top, top + count), np.abs(response) if self.absolute else response, opacity

    def _blur(self, padded: np.ndarray, unchanged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A pixel counts as much as it shows, and the outline softens too."""
        weighted = padded * padded[..., -1:]
        weighted[..., -1] = padded[..., -1]
        sums = apply_kernels(weighted, self.kernels, "valid")
        opacity = sums[..., -1:] / float(self.kernels.sum(dtype=np.float64))
        return np.divide(sums[..., :-1], opacity, out=unchanged.copy(), where=opacity > 0), opacity


def _store(pixels: np.ndarray, values: np.ndarray) -> None:
    scatter(pixels, values[None], step=pixels.shape[1])
