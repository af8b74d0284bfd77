"""Reads what a TIFF says about its pixels: calibration, names and its place on the Earth."""

import re
from typing import Any

import numpy as np
from PIL.ExifTags import IFD, Base
from PIL.Image import Exif
from tifffile import COMPRESSION, TiffPage, TiffPageSeries

from convpool.imagefiles import exif, nodata
from convpool.imagefiles.georeference import TAG_TYPES, Georeference
from convpool.imagefiles.metadata import Metadata, Resolution, Storage

NODATA = 42113
# Ranges for display and outlines that were drawn do not fit a result.
STALE_IMAGEJ = ("min", "max", "Ranges", "ROI", "Overlays", "overlays", "Plot")
STALE_GDAL = rb'\s*<Item name="STATISTICS_.*?</Item>'


def metadata_of(series: TiffPageSeries) -> Metadata:
    page = series.keyframe
    tile = (page.tilelength, page.tilewidth) if page.is_tiled else None
    return Metadata(
        profile=page.iccprofile,
        exif=_exif(page),
        resolution=_resolution(page),
        storage=Storage(None, page.planarconfig == 2, tile, page.compression != COMPRESSION.NONE),
        imagej=_imagej(page) if series.kind == "imagej" else None,
        georeference=_georeference(page),
        nodata=_nodata(series),
    )


def _exif(page: TiffPage) -> dict[int, Any]:
    tags = {int(code): page.tags.valueof(code) for code in exif.TEXTS if code in page.tags}
    if IFD.Exif in page.tags or IFD.GPSInfo in page.tags:
        file, directories = page.parent.filehandle, Exif()
        directories.bigtiff, directories.endian = page.parent.is_bigtiff, page.parent.byteorder
        directories.load_from_fp(file, page.offset)  # type: ignore[arg-type]
        tags |= exif.kept_tags(directories)
    if page.flags & {"shaped", "ome", "imagej", "svs", "fluoview"}:  # it describes the old layout
        tags.pop(Base.ImageDescription, None)
    return tags


def _resolution(page: TiffPage) -> Resolution | None:
    x, y = page.resolution
    known = "XResolution" in page.tags and x > 0 and y > 0
    return Resolution(x, y, int(page.resolutionunit)) if known else None


def _nodata(series: TiffPageSeries) -> float | None:
    """A value that no pixel can have, such as -9999 among bytes, marks nothing."""
    text = series.keyframe.tags.valueof(NODATA, "").replace(",", ".").strip()
    return float(text) if text and nodata.fits(series.dtype, float(text)) else None


def _imagej(page: TiffPage) -> dict[str, Any]:
    described = page.parent.imagej_metadata or {}
    kept = {name: value for name, value in described.items() if name not in STALE_IMAGEJ}
    if page.colormap is not None and page.colormap.shape == (3, 256):
        kept.setdefault("LUTs", [(page.colormap >> 8).astype(np.uint8)])
    return kept


def _georeference(page: TiffPage) -> Georeference | None:
    tags: dict[int, np.ndarray | bytes] = {}
    for code, kind in TAG_TYPES.items():
        if (tag := page.tags.get(code)) is None:
            continue
        if kind == "s":  # the bytes themselves, as the keys hold offsets into them
            page.parent.filehandle.seek(tag.valueoffset)
            text = page.parent.filehandle.read(tag.count)
            tags[code] = re.sub(STALE_GDAL, b"", text)
        else:
            tags[code] = np.array(tag.value, kind).ravel()
    return Georeference(tags) if tags else None
