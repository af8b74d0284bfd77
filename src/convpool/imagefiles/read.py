"""Read an image file, whatever its name, with the decoder that its first bytes call for."""

import logging
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from convpool.imagefiles import pictures
from convpool.imagefiles.jpeg import read_jpeg
from convpool.imagefiles.netpbm import read_netpbm
from convpool.imagefiles.page import Page
from convpool.imagefiles.tiff import read_tiff

READERS: dict[bytes, Callable[[BinaryIO], list[Page]]] = {
    rb"\xff\xd8\xff": read_jpeg,
    rb"\x89PNG": pictures.read_png,
    rb"II[*+]\0|MM\0[*+]": read_tiff,
    rb"RIFF....WEBP": pictures.read_webp,
    rb"GIF8[79]a": pictures.read_gif,
    rb"BM": pictures.read_bmp,
    rb"P[1-6f]\s": read_netpbm,
    rb"....ftyp(....){0,8}avi[fs]": pictures.read_avif,
    rb"....ftyp(he[iv][cxms]|m[is]f1)": pictures.read_heic,
}
UNKNOWN_KIND = "it is not a PNG, JPEG, TIFF, WebP, GIF, AVIF, HEIC, BMP, PGM or PPM image"

# These log every oddity of a file, and Python would print it. What matters is raised instead.
for library in "tifffile", "imagecodecs":
    logging.getLogger(library).addHandler(logging.NullHandler())


def read_pages(path: str | os.PathLike[str]) -> list[Page]:
    """Every page or frame of an image file.

    Palettes are looked up, CMYK becomes sRGB, and a photo's EXIF rotation is applied.
    Raises ValueError for a file that is damaged, too large or no image.
    """
    path = Path(path)
    if not (stat.S_ISREG(path.stat().st_mode) or path.is_dir()):  # a pipe would wait for ever
        raise ValueError(f"cannot read {path}: it is not a regular file")
    with path.open("rb") as file:
        try:
            return _reader_of(file)(file)
        except Exception as error:  # damage makes decoders raise anything, even ZeroDivisionError
            reason = " ".join(str(error).split()) or type(error).__name__
            raise ValueError(f"cannot read {path}: {reason}") from error


def _reader_of(file: BinaryIO) -> Callable[[BinaryIO], list[Page]]:
    head = file.read(48)
    file.seek(0)
    for signature, reader in READERS.items():
        if re.match(signature, head, re.DOTALL):
            return reader
    raise ValueError(UNKNOWN_KIND)
