"""Write pages to an image file, all at once or not at all."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyvips
from PIL.TiffImagePlugin import AppendingTiffWriter

from convpool.files import atomic_path
from convpool.imagefiles.formats import BMP, GIF, JPEG, PGM, PPM, TIFF, WEBP, Format, check_writable
from convpool.imagefiles.page import Page, are_alike
from convpool.imagefiles.read import describe

# Filter responses are full of thin lines, which the encoders' defaults would smear.
SAVE_OPTIONS: dict[Format, dict[str, Any]] = {
    JPEG: {"Q": 95},
    WEBP: {"lossless": True, "exact": True},
    GIF: {"dither": 0, "keep_duplicate_frames": True},
}
DEFAULT_DELAY_MS = 100


def write_pages(path: str | os.PathLike[str], pages: list[Page]) -> None:
    """Save in the format that the suffix names. Raises ValueError if it cannot hold the pages."""
    path = Path(path)
    kind = check_writable(path, pages)
    with atomic_path(path) as temporary:
        try:
            # libvips's GIF palette shifts even 256 colours or fewer; Pillow's keeps them.
            plain_gif = kind is GIF and len(pages) == 1 and pages[0].is_opaque
            if kind in (BMP, PGM, PPM) or plain_gif:
                _write_with_pillow(temporary, pages[0], kind)
            elif kind is TIFF and not are_alike(pages):
                _write_tiff_pages(temporary, pages)
            else:
                temporary.write_bytes(_encode(pages, kind))
        except pyvips.Error as error:
            raise ValueError(f"cannot write {path}: {describe(error)}") from error


def _write_with_pillow(path: Path, page: Page, kind: Format) -> None:
    pixels = page.colour[..., 0] if page.colour.shape[2] == 1 else page.colour
    PIL.Image.fromarray(pixels).save(path, "PPM" if kind is PGM else kind.name)


def _write_tiff_pages(path: Path, pages: list[Page]) -> None:
    """libvips saves only pages that are alike, so Pillow joins them, without decoding."""
    with path.open("w+b") as file, AppendingTiffWriter(file) as joined:
        for page in pages:
            joined.write(_encode([page], TIFF))
            joined.newFrame()


def _encode(pages: list[Page], kind: Format) -> bytes:
    stack = np.concatenate([page.bands(with_alpha=kind.alpha) for page in pages])
    image = pyvips.Image.new_from_array(stack, interpretation=_interpretation(pages[0]))
    metadata = pages[0].metadata
    image = image.copy(**{name: metadata[name] for name in ("xres", "yres") if name in metadata})
    if "resolution-unit" in metadata:
        image.set_type(pyvips.GValue.refstr_type, "resolution-unit", metadata["resolution-unit"])
    if "icc-profile-data" in metadata:
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", metadata["icc-profile-data"])
    if len(pages) > 1:
        delays = [page.metadata.get("delay", DEFAULT_DELAY_MS) for page in pages]
        image.set_type(pyvips.GValue.gint_type, "page-height", image.height // len(pages))
        image.set_type(pyvips.GValue.gint_type, "loop", metadata.get("loop", 0))
        image.set_type(pyvips.GValue.array_int_type, "delay", delays)
    return image.write_to_buffer(kind.suffixes[0], **SAVE_OPTIONS.get(kind, {}))


def _interpretation(page: Page) -> str:
    """libvips saves 16 bits only when the image says that it has them."""
    deep = page.colour.dtype == np.uint16
    if page.colour.shape[2] == 1:
        return "grey16" if deep else "b-w"
    if page.colour.shape[2] == 3:
        return "rgb16" if deep else "srgb"
    return "multiband"
