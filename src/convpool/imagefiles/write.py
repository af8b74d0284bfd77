"""Write pages to an image file, all at once or not at all."""

import io
import os
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from convpool.files import atomic_path
from convpool.imagefiles import exif
from convpool.imagefiles.formats import GIF, JPEG, PGM, PNG, PPM, TIFF, WEBP, Format, check_writable
from convpool.imagefiles.metadata import Metadata
from convpool.imagefiles.netpbm import encode_netpbm
from convpool.imagefiles.page import Page
from convpool.imagefiles.tiff import encode_tiff

# Filter responses are full of thin lines, which the encoders' defaults would smear.
SAVE_OPTIONS: dict[Format, dict[str, Any]] = {
    JPEG: {"quality": 95, "subsampling": "4:4:4"},
    WEBP: {"lossless": True, "exact": True},
    GIF: {"disposal": 2},  # or the last frame would show through a transparent one
}
DEFAULT_DELAY_MS = 100
PNG_HEADER_BYTES = 33


def write_pages(
    path: str | os.PathLike[str], pages: list[Page], *, keep_location: bool = False
) -> None:
    """Save in the format that the suffix names. Raises ValueError if it cannot hold the pages.

    Where a photograph was taken is left out of its EXIF, unless `keep_location` is set.
    """
    path = Path(path)
    kind = check_writable(path, pages)
    # In memory first: given a file on a full disk, Pillow overlooks that it took only a part.
    try:
        contents = _encode(pages, kind, exif.to_write(pages[0].metadata.exif, keep_location))
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot write {path}: {error}") from error
    with atomic_path(path) as temporary:
        temporary.write_bytes(contents)


def _encode(pages: list[Page], kind: Format, tags: dict[int, Any]) -> bytes:
    if kind is TIFF:
        return encode_tiff(pages, tags)
    if kind in (PGM, PPM):
        return encode_netpbm(pages[0])
    options = SAVE_OPTIONS.get(kind, {}) | _describing(pages[0].metadata, tags)
    if kind is PNG and pages[0].colour.dtype == np.uint16:
        return _encode_deep_png(pages[0], options)
    first, *rest = (_as_gif(page) if kind is GIF else _as_image(page, kind.alpha) for page in pages)
    if rest:
        options |= {"save_all": True, "append_images": rest, **_timing(pages, kind)}
    return _save(first, kind, options)


def _save(image: Image.Image, kind: Format, options: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind.name, **options)
    return buffer.getvalue()


def _describing(metadata: Metadata, tags: dict[int, Any]) -> dict[str, Any]:
    dpi = metadata.resolution and metadata.resolution.dpi
    options = {
        "icc_profile": metadata.profile,
        "exif": exif.encode(tags),
        "dpi": dpi if dpi and max(dpi) < 2**16 else None,  # JPEG would wrap a microscope's around
    }
    return {name: value for name, value in options.items() if value}


def _timing(pages: list[Page], kind: Format) -> dict[str, Any]:
    delays = [page.metadata.delay for page in pages]
    timing = {"duration": [DEFAULT_DELAY_MS if each is None else round(each) for each in delays]}
    plays = pages[0].metadata.plays
    if kind is not GIF or plays == 0:
        return {**timing, "loop": plays}
    return timing if plays == 1 else {**timing, "loop": plays - 1}  # a GIF counts repeats


def _as_image(page: Page, with_alpha: bool) -> Image.Image:
    bands = page.bands(with_alpha)
    return Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)


def _as_gif(page: Page) -> Image.Image:
    """Median cut keeps the colours if they fit. Pillow's own choice of method does not."""
    colour = _as_image(page, with_alpha=False).convert("RGB")
    if page.alpha is None or page.is_opaque:
        return colour.quantize(256, Image.Quantize.MEDIANCUT)
    indexed = colour.quantize(255, Image.Quantize.MEDIANCUT)
    palette = indexed.getpalette() or []
    indexed.putpalette(palette + [0] * (3 * 256 - len(palette)))
    indexed.paste(255, mask=Image.fromarray(page.alpha == 0))
    indexed.info["transparency"] = 255
    return indexed


def _encode_deep_png(page: Page, options: dict[str, Any]) -> bytes:
    """Pillow writes no 16-bit colour and imagecodecs no metadata, so each gives its chunks."""
    pixels = bytes(imagecodecs.png_encode(page.bands().copy()))
    dot = _save(Image.new("L" if page.colour.shape[2] == 1 else "RGB", (1, 1)), PNG, options)
    metadata = dot[PNG_HEADER_BYTES : dot.rindex(b"IDAT") - 4]
    return pixels[:PNG_HEADER_BYTES] + metadata + pixels[PNG_HEADER_BYTES:]
