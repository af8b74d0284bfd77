"""PBM, PGM and PPM. Pillow would stretch their samples from the header's maximum to its own."""

import re
from typing import BinaryIO

import numpy as np
from PIL.PpmImagePlugin import PpmImageFile

from convpool.imagefiles.metadata import Metadata
from convpool.imagefiles.page import Page, white
from convpool.imagefiles.pictures import check_image_size, pixels_of


def read_netpbm(file: BinaryIO) -> list[Page]:
    image = PpmImageFile(file)
    if image.mode in ("1", "F"):  # these have no maximum
        check_image_size(image, sample_bytes=4 if image.mode == "F" else 1)
        return [Page.from_bands(pixels_of(image), Metadata())]
    [tile] = image.tile
    maximum = tile.args[1] if isinstance(tile.args, tuple) else 65535 if image.mode == "I" else 255
    stored = np.dtype("u1" if maximum < 256 else ">u2")
    check_image_size(image, sample_bytes=stored.itemsize)
    count = image.height * image.width * len(image.getbands())
    file.seek(tile.offset)
    if tile.codec_name == "ppm_plain":
        samples = np.fromstring(re.sub(rb"#.*", b"", file.read()).strip(), int, sep=" ")[:count]
    else:
        samples = np.fromfile(file, stored, count)
    if len(samples) < count:
        raise ValueError(f"it is cut short after {len(samples):,} of {count:,} samples")
    if not 0 <= samples.min() <= samples.max() <= white(stored):
        raise ValueError(f"its samples pass the header's maximum of {maximum}")
    pixels = samples.astype(stored.name).reshape(image.height, image.width, -1)
    return [Page(pixels, None, Metadata(maximum=maximum))]


def encode_netpbm(page: Page) -> bytes:
    """With the maximum that the page came with, if its samples still suit that."""
    pixels, maximum = page.colour, page.metadata.maximum
    height, width, channels = pixels.shape
    if not maximum or np.min_scalar_type(maximum) != pixels.dtype or pixels.max() > maximum:
        maximum = white(pixels.dtype)
    header = f"P{5 if channels == 1 else 6}\n{width} {height}\n{maximum}\n"
    return header.encode() + pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()
