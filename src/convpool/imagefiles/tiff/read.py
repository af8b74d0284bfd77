"""Which pictures a TIFF holds, and along which axes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, BinaryIO

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from convpool.imagefiles.exif import upright
from convpool.imagefiles.metadata import Stack
from convpool.imagefiles.page import Page, check_size, white
from convpool.imagefiles.tiff import bands, damage, ome
from convpool.imagefiles.tiff.planes import decode_planes
from convpool.imagefiles.tiff.tags import metadata_of

ORIENTATION = 274


def read_tiff(file: BinaryIO) -> list[Page]:
    # OME and Micro-Manager may name other files. Each file is an input, and is read by itself.
    with TiffFile(file, _multifile=False, is_mmstack=False, is_ndtiff=False) as tiff:
        damage.check_directories(tiff)
        found = _series(tiff)
        largest = max(found, key=lambda series: series.nbytes).keyframe
        check_size(largest.imagewidth, largest.imagelength, sum(map(bands.decoded_bytes, found)))
        pages: list[Page] = []
        images = chain(ome.describe_images(tiff), repeat(None))
        for series, described in zip(found, images, strict=False):
            damage.check_pixels(series)
            if pages and series.keyframe.is_mask:
                pages[-1] = _masked(pages[-1], series.asarray())
            else:
                pages += _pages(series, described)
        return pages


def _series(tiff: TiffFile) -> list[TiffPageSeries]:
    """The stacks that the file describes, or else each page by itself. Overviews are left out."""
    if tiff.flags & {"shaped", "ome", "imagej", "lsm", "stk", "fluoview", "sis", "svs", "ndpi"}:
        found = tiff.series
        # One of a set of OME files has no axes of its own, but its planes still belong together.
        if tiff.is_ome or found[0].kind not in ("generic", "uniform"):
            return _without_overviews(found)
    # tifffile would sort such pages by size, and take one of half the size for an overview.
    pages = [page.aspage() for page in tiff.pages]
    damage.check_count(tiff, len(pages))
    alone = [TiffPageSeries([page], page.shape, page.dtype, page.axes) for page in pages]
    return _without_overviews(alone)


def _without_overviews(found: list[TiffPageSeries]) -> list[TiffPageSeries]:
    return [series for series in found if not series.keyframe.is_reduced] or found


def _pages(series: TiffPageSeries, described: dict[str, Any] | None) -> Iterator[Page]:
    first = series.keyframe
    planes = decode_planes(series)
    metadata = replace(metadata_of(series), ome=described, stack=_stack(series, len(planes)))
    for plane in planes:
        yield upright(bands.interpret(plane, first, metadata), first.tags.valueof(ORIENTATION))


def _stack(series: TiffPageSeries, planes: int) -> Stack | None:
    if planes == 1:
        return None
    outer = len(series.shape) - series.keyframe.ndim + (series.keyframe.imagedepth > 1)
    if math.prod(series.shape[:outer]) != planes:
        return Stack("I", (planes,))  # a plain sequence
    return Stack(series.axes[:outer], series.shape[:outer])


def _masked(page: Page, mask: np.ndarray) -> Page:
    """GDAL keeps transparency in a page of its own, after the picture."""
    if mask.shape != page.colour.shape[:2]:
        return page
    dtype = page.colour.dtype
    return replace(page, alpha=(mask != 0) * dtype.type(white(dtype)))
