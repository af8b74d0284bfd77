"""Refuses a TIFF that is not all there. tifffile would log that, and fill the gaps with zeros."""

import math
import struct
from contextlib import suppress

from tifffile import COMPRESSION, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from convpool.imagefiles.jpeg import check_tile

MOST_PAGES = 1_000_000
# Depth, description, strips, palette, tiles, extra samples, sample format, JPEG tables.
NEEDED_TAGS = (258, 270, 273, 279, 320, 324, 325, 338, 339, 347)


def check_directories(tiff: TiffFile) -> None:
    """A directory points to the next, and the last one to 0."""
    with suppress(IndexError):
        tiff.pages[MOST_PAGES]
        raise ValueError(f"it has over {MOST_PAGES:,} pages, which is the limit")
    if not tiff.pages or any(_read(tiff, tiff.pages.next_page_offset or 0, tiff.tiff.offsetsize)):
        raise ValueError(f"it is cut short or damaged after {len(tiff.pages)} pages")


def check_count(tiff: TiffFile, pages: int) -> None:
    """An ImageJ stack may have a single directory, which stays whole when its pixels are cut."""
    if (promised := (tiff.imagej_metadata or {}).get("images", 1)) > pages:
        raise ValueError(f"it is cut short: its ImageJ header promises {promised} images")


def check_pixels(series: TiffPageSeries) -> None:
    _check_tags(series.keyframe)
    for page in series:
        if page is None:
            raise ValueError(f"some planes of its {series.axes} stack are missing")
        _check_segments(page, series.keyframe)
        if page.compression == COMPRESSION.JPEG:
            for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True):
                check_tile(_read(series.keyframe.parent, offset, size), page.jpegtables)


def _check_tags(page: TiffPage) -> None:
    """tifffile skips a tag whose value is gone, and then assumes, say, one bit a sample."""
    tiff, form = page.parent, page.parent.tiff
    [count] = struct.unpack(form.tagnoformat, _read(tiff, page.offset, form.tagnosize))
    for place in range(page.offset + form.tagnosize, tiff.filehandle.size, form.tagsize)[:count]:
        code, _ = struct.unpack(form.tagformat1, _read(tiff, place, 4))
        if code not in page.tags and code in NEEDED_TAGS:
            raise ValueError(f"it is cut short or damaged: tag {code} has lost its value")


def _check_segments(page: TiffPage | TiffFrame, first: TiffPage) -> None:
    """Strips or tiles. One that is empty on purpose, as in a sparse GeoTIFF, has no offset."""
    offsets, sizes, length = page.dataoffsets, page.databytecounts, page.parent.filehandle.size
    if first.is_contiguous:  # its writer may have miscounted, to no harm
        offsets, sizes = offsets[:1], (first.nbytes,)
    elif min(len(offsets), len(sizes)) < math.prod(page.chunked):
        raise ValueError(f"it lists {len(sizes)} of a page's {math.prod(page.chunked)} parts")
    if not any(offsets) and "GDAL_NODATA" not in first.tags and not first.is_geotiff:
        raise ValueError("its pixels were never written")
    for offset, size in zip(offsets, sizes, strict=False):
        if offset + size > length:
            raise ValueError(f"it is cut short at {length:,} of at least {offset + size:,} bytes")
        if bool(offset) != bool(size):
            raise ValueError("a strip or tile of it was never finished")


def _read(tiff: TiffFile, offset: int, size: int) -> bytes:
    tiff.filehandle.seek(offset)
    if len(data := tiff.filehandle.read(size)) < size:
        raise ValueError("it is cut short")
    return data
