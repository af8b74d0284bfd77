"""Read an image file as a viewer would show it.

libvips does the decoding, because it changes no pixel unasked. Its wheels lack BMP and Netpbm,
which go to Pillow by suffix.
"""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyvips
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ImageFile import ImageFile
from PIL.PpmImagePlugin import PpmImageFile

from convpool.imagefiles.page import Page

# Decoded pixels, all pages together: 715 megapixels of 8-bit RGB.
MOST_BYTES = 2 * 2**30

PILLOW_READERS: dict[str, type[ImageFile]] = {
    ".bmp": BmpImageFile,
    **dict.fromkeys((".pgm", ".ppm", ".pbm", ".pnm"), PpmImageFile),
}
VIPS_READERS = ("pngload", "jpegload", "tiffload", "webpload", "gifload")
UNKNOWN_KIND = "it is not a PNG, JPEG, TIFF, WebP or GIF image, nor named .bmp, .pgm or .ppm"
PLAINER_MESSAGES = {
    "tiff2vips: samples out of range": "a TIFF may have up to 32 bits a sample; save it as float32",
}
APNG_CHUNK = b"\0\0\0\x08acTL"

SAMPLE_BYTES = {"uchar": 1, "char": 1, "ushort": 2, "short": 2}  # otherwise 4
NOT_RGB = ("cmyk", "lab", "labq", "labs", "xyz")
INHERITED = ("icc-profile-data", "xres", "yres", "resolution-unit", "loop")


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
            if reader := PILLOW_READERS.get(path.suffix.lower()):
                return [_read_with_pillow(reader(file))]
            _refuse_animated_png(path)
            # By descriptor, because libvips takes brackets in a file's name for options.
            return list(_read_with_vips(pyvips.Source.new_from_descriptor(file.fileno())))
        except pyvips.Error as error:
            raise ValueError(f"cannot read {path}: {describe(error)}") from error
        except (ValueError, OSError, SyntaxError) as error:  # Pillow raises all three
            raise ValueError(f"cannot read {path}: {error}") from error


def describe(error: pyvips.Error) -> str:
    """The first of the several lines that libvips logs for one fault."""
    line = (error.detail or error.message).strip().splitlines()[0]
    return PLAINER_MESSAGES.get(line, line)


def _check_size(width: int, height: int, size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"it claims {width}×{height} pixels and {size / 2**30:,.1f} GiB in all; "
            f"the limit is {MOST_BYTES / 2**30:g} GiB"
        )


def _refuse_animated_png(path: Path) -> None:
    """libvips would drop every frame but the first, without a word."""
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"\x89PNG") and APNG_CHUNK in head:
        raise ValueError("it is an animated PNG; save it as WebP, GIF or TIFF")


def _read_with_vips(source: pyvips.Source) -> Iterator[Page]:
    stacks = _open_stacks(source)
    largest = max(stacks, key=_decoded_bytes)
    _check_size(largest.width, largest.get_page_height(), sum(map(_decoded_bytes, stacks)))
    for stack in stacks:
        for number, page in enumerate(stack.pagesplit()):
            yield _decode(page, number)


def _open_stacks(source: pyvips.Source) -> list[pyvips.Image]:
    """Headers only. libvips presents pages of one size and kind as a single tall image."""

    def load(**pages: int) -> pyvips.Image:
        # Left alone, libvips paints the rest of a damaged file grey.
        return pyvips.Image.new_from_source(source, "", fail_on="error", **pages)

    if pyvips.vips_lib.vips_foreign_find_load_source(source.pointer) == pyvips.ffi.NULL:
        pyvips.vips_lib.vips_error_clear()
        raise ValueError(UNKNOWN_KIND)
    first = load()
    if not first.get("vips-loader").startswith(VIPS_READERS):
        raise ValueError(UNKNOWN_KIND)
    if first.get_n_pages() == 1:
        return [first]
    try:
        return [load(n=-1)]
    except pyvips.Error:  # the pages differ; opening each is slower, as each open counts them all
        return [load(page=number) for number in range(first.get_n_pages())]


def _decoded_bytes(image: pyvips.Image) -> int:
    return image.width * image.height * image.bands * SAMPLE_BYTES.get(image.format, 4)


def _decode(image: pyvips.Image, number: int) -> Page:
    if image.format in ("complex", "dpcomplex"):
        raise ValueError("its pixels are complex numbers")
    image = image.autorot()
    fields = image.get_fields()
    metadata: dict[str, Any] = {name: image.get(name) for name in INHERITED if name in fields}
    if "delay" in fields:
        metadata["delay"] = image.get("delay")[number]
    if image.interpretation in NOT_RGB:
        image = image.colourspace("rgb16" if image.format == "ushort" else "srgb")
        metadata.pop("icc-profile-data", None)  # it described the inks
    return Page.from_bands(image.numpy().reshape(image.height, image.width, -1), metadata)


def _read_with_pillow(image: ImageFile) -> Page:
    _check_size(*image.size, image.width * image.height * 4)  # Pillow holds 4 bytes a pixel
    [tile] = image.tile
    match image.mode, tile.codec_name, tile.args:
        case "RGB", "ppm" | "ppm_plain", (_, int(white)) if white > 255:
            raise ValueError("a 16-bit colour PPM would lose 8 bits; save it as PNG or TIFF")
    if image.mode == "I":  # a 16-bit PGM
        return Page.from_bands(np.asarray(image).astype(np.uint16), {})
    mode = {"1": "L", "P": "RGB"}.get(image.mode, image.mode)
    return Page.from_bands(np.array(image.convert(mode)), {})
