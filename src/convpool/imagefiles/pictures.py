"""Reads the formats of photographs and of the web.

Pillow parses them. It holds colour in 8 bits only, so deeper pixels come from another decoder.
Its classes are called directly, as `Image.open` has a size limit far below ours.
"""

import io
from dataclasses import replace
from typing import BinaryIO

import imagecodecs
import numpy as np
import pillow_heif
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base
from PIL.GifImagePlugin import GifImageFile
from PIL.Image import Exif, Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from convpool.imagefiles.exif import kept_tags, upright
from convpool.imagefiles.metadata import Metadata, Resolution
from convpool.imagefiles.page import Page, check_size


def read_png(file: BinaryIO) -> list[Page]:
    data = file.read()
    image = PngImageFile(io.BytesIO(data))
    deep = data[24] == 16
    if image.is_animated:
        if deep and image.mode != "I;16":
            raise ValueError("an animated PNG in 16-bit colour would lose 8 bits; save it as TIFF")
        pages = _frames(image, first=bool(image.default_image))  # a poster is no frame
        PngImageFile(io.BytesIO(data)).verify()
        return pages
    check_image_size(image, sample_bytes=1 + deep)
    if b"eXIf" in data:  # it may follow the pixels
        image.getexif()
    # Unlike Pillow, libpng also minds when the pixels end before the last row.
    return [as_page(imagecodecs.png_decode(data), image.info)]


def read_gif(file: BinaryIO) -> list[Page]:
    image = GifImageFile(file)
    pages = _frames(image)
    if not _has_trailer(file, len(pages)):
        raise ValueError(f"it is cut short after frame {len(pages)}")
    repeats = image.info.get("loop")  # after the first time
    plays = 1 if repeats is None else repeats and repeats + 1
    return [replace(page, metadata=replace(page.metadata, plays=plays)) for page in pages]


def _has_trailer(file: BinaryIO, frames: int) -> bool:
    """Without it, a GIF that was cut between two frames would pass for a shorter one."""
    file.seek(0)
    image = GifImageFile(file)
    image.seek(frames - 1)
    file.seek(image.tile[0].offset)
    while image.data():
        pass
    rest = file.read()
    return rest.lstrip(b"\0").startswith(b";") or rest.endswith(b"\0;")


def read_webp(file: BinaryIO) -> list[Page]:
    return _frames(WebPImageFile(file))


def read_bmp(file: BinaryIO) -> list[Page]:
    return _frames(BmpImageFile(file))


def read_avif(file: BinaryIO) -> list[Page]:
    data = file.read()
    image = AvifImageFile(io.BytesIO(data))
    flags = data[data.index(b"av1C") + 6]  # of the codec's configuration
    if image.is_animated or not flags & 0x40:
        return _frames(image)
    check_image_size(image, sample_bytes=2)
    pixels, bits = imagecodecs.avif_decode(data), 12 if flags & 0x20 else 10
    if pixels.dtype == np.uint16:  # stretched, since a photograph's white must stay white
        pixels = pixels << (16 - bits) | pixels >> (2 * bits - 16)
    return [as_page(pixels, image.info)]


def read_heic(file: BinaryIO) -> list[Page]:
    """The primary picture, which libheif turns upright itself."""
    image = pillow_heif.open_heif(file, convert_hdr_to_8bit=False)
    (width, height), deep = image.size, image.info["bit_depth"] > 8
    check_size(width, height, width * height * (3 + image.has_alpha) * (1 + deep))
    pixels = np.array(image)[:, :width]
    pillow_heif.set_orientation(image.info)
    return [as_page(pixels, image.info)]


def _frames(image: ImageFile, first: int = 0) -> list[Page]:
    count = getattr(image, "n_frames", 1)
    check_image_size(image, frames=count)
    pages = []
    for number in range(first, count):
        image.seek(number)
        page = as_page(pixels_of(image), image.info)
        if count > 1:
            timing = {"delay": image.info.get("duration", 0), "plays": image.info.get("loop", 0)}
            page = replace(page, metadata=replace(page.metadata, **timing))
        pages.append(page)
    if any(page.alpha is not None for page in pages):  # transparency may start in a later frame
        pages = list(map(_with_alpha, pages))
    return pages


def _with_alpha(page: Page) -> Page:
    if page.alpha is not None:
        return page
    return replace(page, alpha=np.full(page.colour.shape[:2], 255, np.uint8))


def pixels_of(image: Image) -> np.ndarray:
    """Grey or RGB, and alpha if there is any."""
    if image.mode in ("1", "P") or (image.mode in ("L", "RGB") and image.has_transparency_data):
        colour = "L" if image.mode == "1" else "RGB"
        image = image.convert("RGBA" if image.has_transparency_data else colour)
    return np.array(image)


def check_image_size(image: Image, frames: int = 1, sample_bytes: int = 1) -> None:
    bands = 4 if image.mode == "P" or frames > 1 else len(image.getbands())
    check_size(*image.size, image.width * image.height * bands * sample_bytes * frames)


def as_page(pixels: np.ndarray, info: dict) -> Page:
    """Upright pixels, with the metadata in a Pillow image's `info`."""
    exif = Exif()
    try:
        exif.load(info.get("exif") or b"")
        tags, orientation = kept_tags(exif), exif.get(Base.Orientation)
    except Exception:  # garbled EXIF takes nothing from the pixels
        tags, orientation = {}, None
    x, y = map(float, info.get("dpi", (0, 0)))
    resolution = Resolution(x, y) if x > 0 and y > 0 else None
    metadata = Metadata(info.get("icc_profile"), tags, resolution)
    return upright(Page.from_bands(pixels, metadata), orientation)
