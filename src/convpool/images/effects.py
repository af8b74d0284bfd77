"""Filters the pages of a file: alpha, missing cells, absolute values and stretched contrast.

These need responses before they are rounded, so a page is taken a band of rows at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from convpool.cpu.image.filtering import filter_axis
from convpool.cpu.image.image_tiles import gather, scatter
from convpool.imagefiles import Metadata, Page, are_alike, nodata, white
from convpool.imagefiles.grid import Grid
from convpool.images.filtering import correlate_inside, filtered_shape, precision_for
from convpool.images.masked import anchors, filter_known, is_blur, weighted_blur

VALUES_AT_ONCE = 2**20


class Response(NamedTuple):
    """Some rows of a result, in floats."""

    colour: np.ndarray
    opacity: np.ndarray  # which may have no channel
    missing: np.ndarray | np.bool_ = np.False_


@dataclass(frozen=True, eq=False)
class Effect:
    kernels: np.ndarray
    border: str = "reflect"
    absolute: bool = False
    normalize: bool = False
    dtype: np.dtype | None = None
    widen_only: bool = False  # whether a page that `dtype` cannot hold keeps its own

    def __call__(self, pages: list[Page]) -> list[Page]:
        if not are_alike(pages):
            return [result for page in pages for result in self([page])]
        if self.widen_only and self.dtype and not np.can_cast(pages[0].colour.dtype, self.dtype):
            return replace(self, dtype=None)(pages)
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
        metadata = self._metadata(page.metadata, dtype)
        for rows, (response, opacity, missing) in self._responses(page):
            if extremes:
                low, high = extremes
                response = (response - low) / ((high - low) or 1) * white(dtype)
            _store(colour[rows], response)
            if metadata.nodata is not None:
                nodata.mark(colour[rows], missing, metadata.nodata)
            if alpha is not None:
                _store(alpha[rows], opacity * (white(dtype) / white(own)))
        return Page(colour, None if alpha is None else alpha[..., 0], metadata)

    def _metadata(self, metadata: Metadata, dtype: np.dtype) -> Metadata:
        if self.border == "valid":
            _, rows, columns = self.kernels.shape
            metadata = metadata.on(Grid(start=(columns // 2, rows // 2)))
        if metadata.nodata is None:
            return metadata
        return replace(metadata, nodata=nodata.value_in(dtype, metadata.nodata))

    def _extremes(self, pages: list[Page]) -> tuple[float, float]:
        low, high = np.inf, -np.inf
        for _, response in (band for page in pages for band in self._responses(page)):
            counts = np.isfinite(response.colour) & ~response.missing
            low = float(response.colour.min(initial=low, where=counts))
            high = float(response.colour.max(initial=high, where=counts))
        return (low, high) if low <= high else (0, 1)

    def _responses(self, page: Page) -> Iterator[tuple[slice, Response]]:
        (height, width, channels), (_, rows, columns) = page.colour.shape, self.kernels.shape
        down, across = (
            filter_axis(height, rows, self.border),
            filter_axis(width, columns, self.border),
        )
        precision = precision_for(page.colour.dtype, self.dtype or page.colour.dtype)
        softens = is_blur(self.kernels) and not page.is_opaque
        bands, step = page.bands(), max(VALUES_AT_ONCE // (width * channels), 2 * rows)
        for top in range(0, down.outputs, step):
            count = min(step, down.outputs - top)
            shape = count + rows - 1, across.outputs + columns - 1, bands.shape[2]
            padded = np.empty(shape, precision)
            gather(padded[None], bands, top - down.low, -across.low, 0, self.border)
            response = self._respond(page, padded[..., :channels], padded[..., channels:], softens)
            if self.absolute:
                response = response._replace(colour=np.abs(response.colour))
            yield slice(top, top + count), response

    def _respond(
        self, page: Page, colour: np.ndarray, alpha: np.ndarray, softens: bool
    ) -> Response:
        kernels = self.kernels
        if page.metadata.nodata is not None:
            # Compared in the page's own type, to which the file's text was rounded.
            holes = nodata.find(colour.astype(page.colour.dtype), page.metadata.nodata)
            response, missing = filter_known(colour, holes, kernels, correlate_inside)
            return Response(response, anchors(alpha, kernels), missing)
        if softens:  # a pixel counts as much as it shows, and the outline softens too
            response, opacity = weighted_blur(colour, alpha, kernels, correlate_inside)
            return Response(np.where(opacity > 0, response, anchors(colour, kernels)), opacity)
        return Response(correlate_inside(colour, kernels), anchors(alpha, kernels))


def chain(
    kernels: list[np.ndarray], border: str, absolute: bool, normalize: bool, dtype: np.dtype | None
) -> list[Effect]:
    """Each kernel in turn. The options shape the last result; a wider `dtype` serves them all."""
    *earlier, last = kernels
    return [
        *(Effect(each, border, dtype=dtype, widen_only=True) for each in earlier),
        Effect(last, border, absolute, normalize, dtype),
    ]


def _store(pixels: np.ndarray, values: np.ndarray) -> None:
    scatter(pixels, values[None], step=pixels.shape[1])
