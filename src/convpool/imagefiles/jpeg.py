"""Reads a JPEG, and tells a damaged one from one that is only untidy.

When its data runs out, libjpeg paints the rest grey and merely warns. Pillow drops that warning,
and simplejpeg raises it.
"""

import io
import re
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from convpool.imagefiles.colours import from_cmyk
from convpool.imagefiles.page import Page
from convpool.imagefiles.pictures import as_page, check_image_size

END = b"\xff\xd9"
NOISE = bytes(range(1, 255, 3))  # with no 0xFF, which would start a marker
DAMAGE = "premature end|bad Huffman|bad arithmetic|instead of RST|Inconsistent progression"
STRAY_BYTES = r"(\d+) extraneous bytes before marker 0x(..)"
RESTARTS, AFTER_A_SCAN = range(0xD0, 0xD8), (0xC4, 0xD9, 0xDA)
FEW = 128


def read_jpeg(file: BinaryIO) -> list[Page]:
    """The main picture. What phones append to it, such as a gain map or a video, is left."""
    image = JpegImageFile(file)
    check_image_size(image)
    file.seek(0)
    # Some writers forget the end marker. Only a progressive file needs it to show that it is whole.
    data = file.read() + (b"" if image.info.get("progressive") else END)
    pixels = _decode(data, image.mode)
    if image.mode == "CMYK":
        pixels = from_cmyk(pixels, image.info.pop("icc_profile", None))
    return [as_page(pixels, image.info)]


def _decode(data: bytes, mode: str) -> np.ndarray:
    try:
        pixels = simplejpeg.decode_jpeg(data, "GRAY" if mode == "L" else mode)
    except ValueError as warning:
        if _means_damage(str(warning), data):
            raise
        return _decode_untidy(data)
    return ~pixels if mode == "CMYK" else pixels  # inks are stored inverted


def check_tile(data: bytes, tables: bytes | None) -> None:
    """Refuse a damaged tile of a TIFF, which may keep the tables of all its tiles in one place."""
    whole = tables.removesuffix(END) + data[2:] if tables and data else data
    try:
        simplejpeg.decode_jpeg(whole + END, "GRAY", min_height=1, min_width=1)
    except ValueError as warning:
        if _means_damage(str(warning), data) and data:
            raise


def _means_damage(warning: str, data: bytes) -> bool:
    """Of the bytes that a scan leaves over, some zeros or a few others are padding.

    More are pixels, in which the decoder lost its way.
    """
    if not (stray := re.search(STRAY_BYTES, warning)):
        return bool(re.search(DAMAGE, warning, re.IGNORECASE))
    count, marker = int(stray[1]), bytes.fromhex("ff" + stray[2])
    if bytes(count + FEW) + marker in data:  # it took zeros for pixels, as in a broken download
        return True
    if marker[1] not in (*RESTARTS, *AFTER_A_SCAN):  # in the header
        return False
    if bytes(count) + marker in data:
        return count > max(1024, len(data) // 4)
    return count > (8 if marker[1] in RESTARTS else FEW)


def _decode_untidy(data: bytes) -> np.ndarray:
    """libjpeg reports its first warning only, so a harmless one may hide that the data ran out.

    Noise before the end marker shows it: a decoder that has finished never reads that far.
    """
    file = io.BytesIO(data)
    image = JpegImageFile(file)
    end = data.find(END, file.tell())  # past the header, whose thumbnail has an end of its own
    pixels = np.array(image)
    if not np.array_equal(pixels, np.array(JpegImageFile(io.BytesIO(data[:end] + NOISE + END)))):
        raise ValueError("its data ends before the picture does")
    return pixels
