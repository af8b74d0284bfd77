"""Adds a photograph's EXIF and GPS directories to a TIFF, since tifffile writes neither.

It refuses their tags too, so each pointer is written under the unused number just below its own.
"""

import io
import struct
from typing import Any

from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import TiffFile


def placeholders(directories: dict[int, Any]) -> list[tuple[int, str, int, int, bool]]:
    return [(code - 1, "I", 1, 0, True) for code in directories]


def append(file: io.BytesIO, directories: dict[int, Any]) -> None:
    """To a classic little-endian TIFF whose first page has the placeholders."""
    for code, tags in directories.items():
        file.seek(0)
        with TiffFile(file) as tiff:
            pointer = tiff.pages.first.tags[code - 1].offset
        file.write(bytes(file.seek(0, io.SEEK_END) % 2))  # a directory starts at an even offset
        directory, start = ImageFileDirectory_v2(prefix=b"II", group=code), file.tell()
        directory.update(tags)
        file.write(directory.tobytes(start))
        file.seek(pointer)
        file.write(struct.pack("<HHII", code, 4, 1, start))  # one 32-bit number
