"""A photograph's EXIF: what is kept of it, and the turn that it asks for."""

import struct
from dataclasses import replace
from typing import Any

import numpy as np
from PIL.ExifTags import IFD, Base
from PIL.Image import Exif

from convpool.imagefiles.metadata import Resolution
from convpool.imagefiles.page import Page

# The first directory's other tags describe the old file: its strips, resolution and orientation.
TEXTS = (Base.ImageDescription, Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright)
# A maker's note points into the old file, and may hold a preview or the location.
STALE = (Base.MakerNote, Base.ExifImageWidth, Base.ExifImageHeight, IFD.Interop)


def kept_tags(exif: Exif) -> dict[int, Any]:
    """The tags that stay true of a result. The camera's settings and the GPS are nested."""
    settings = {tag: value for tag, value in exif.get_ifd(IFD.Exif).items() if tag not in STALE}
    nested = {IFD.Exif: settings, IFD.GPSInfo: exif.get_ifd(IFD.GPSInfo)}
    tags = [*((tag, exif.get(tag)) for tag in TEXTS), *nested.items()]
    return {int(tag): value for tag, value in tags if value}


def to_write(tags: dict[int, Any], keep_location: bool) -> dict[int, Any]:
    return _writable({tag: tags[tag] for tag in tags if keep_location or tag != IFD.GPSInfo})


def _writable(tags: dict[int, Any], directory: int | None = None) -> dict[int, Any]:
    """Some cameras give a tag the wrong type. That costs the tag, not the picture."""
    kept = {}
    for tag, value in tags.items():
        kept[tag] = _writable(value, tag) if isinstance(value, dict) else value
        try:
            encode({directory: {tag: value}} if directory else {tag: kept[tag]})
        except (struct.error, TypeError, ValueError, AttributeError):
            del kept[tag]
    return {tag: value for tag, value in kept.items() if value != {}}


def encode(tags: dict[int, Any]) -> bytes:
    exif = Exif()
    exif.update(tags)
    return exif.tobytes() if tags else b""


def upright(page: Page, orientation: Any) -> Page:
    """Undo an orientation from 1 to 8, as EXIF and TIFF number them."""
    if orientation not in range(2, 9):
        return page

    def turn(pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
        pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
        return np.ascontiguousarray(pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels)

    metadata = page.metadata
    if orientation >= 5 and (old := metadata.resolution):
        metadata = replace(metadata, resolution=Resolution(old.y, old.x, old.unit))
    return Page(turn(page.colour), None if page.alpha is None else turn(page.alpha), metadata)
