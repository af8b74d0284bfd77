"""What each output format can hold. A result that does not fit is refused, never cut down."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convpool.imagefiles.page import Page, are_alike

TIFF_DEPTHS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    depths: tuple[str, ...] = ("uint8",)
    channels: tuple[int, ...] | None = (1, 3)  # None for any number
    alpha: bool = False
    soft_alpha: bool = True  # whether a pixel may be partly transparent
    frames: bool = False  # several pages of one size
    animations: bool = False  # the same, but only if they came from an 8-bit animation
    pages: bool = False  # several pages of any size
    longest_side: int = 2**31 - 1

    def lacks(self, pages: list[Page]) -> str | None:
        """The first thing about `pages` that this format cannot hold."""
        animated = all(p.metadata.delay is not None and p.colour.itemsize == 1 for p in pages)
        many = self.frames or self.pages or (self.animations and animated)
        if not pages or (len(pages) > 1 and not many):
            return f"{len(pages)} pages"
        if not self.pages and not are_alike(pages):
            return "pages that differ in size, depth or channels"
        return next(filter(None, map(self._lacks_for, pages)), None)

    def _lacks_for(self, page: Page) -> str | None:
        height, width, channels = page.colour.shape
        if page.colour.dtype.name not in self.depths:
            return f"{page.colour.dtype.name} pixels"
        if self.channels and channels not in self.channels:
            return "colour" if channels == 3 else f"{channels} channels"
        if max(height, width) > self.longest_side:
            return f"{width}×{height} pixels"
        if not self.alpha and not page.is_opaque:
            return "transparency"
        if (
            not self.soft_alpha
            and page.alpha is not None
            and not np.isin(page.alpha, (0, 255)).all()
        ):
            return "partial transparency"
        return None


PNG = Format("PNG", (".png", ".apng"), ("uint8", "uint16"), alpha=True, animations=True)
TIFF = Format("TIFF", (".tif", ".tiff"), TIFF_DEPTHS, channels=None, alpha=True, pages=True)
JPEG = Format("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif"), longest_side=65_500)
WEBP = Format("WebP", (".webp",), alpha=True, frames=True, longest_side=16_383)
GIF = Format("GIF", (".gif",), alpha=True, soft_alpha=False, frames=True, longest_side=65_535)
BMP = Format("BMP", (".bmp",))
PGM = Format("PGM", (".pgm",), ("uint8", "uint16"), channels=(1,))
PPM = Format("PPM", (".ppm", ".pnm"), ("uint8", "uint16"))
FORMATS = (PNG, TIFF, JPEG, WEBP, GIF, BMP, PGM, PPM)


def check_writable(path: Path, pages: list[Page]) -> Format:
    """The format that `path` names, provided that it can hold `pages`."""
    chosen = next((each for each in FORMATS if path.suffix.lower() in each.suffixes), None)
    if chosen is None:
        suffixes = ", ".join(each.suffixes[0] for each in FORMATS)
        raise ValueError(f"cannot write {path}: end its name in one of {suffixes}")
    if lacking := chosen.lacks(pages):
        able = " or ".join(each.suffixes[0] for each in (PNG, TIFF) if not each.lacks(pages))
        advice = f"; use {able}" if able else ""
        raise ValueError(f"cannot write {path}: {chosen.name} cannot hold {lacking}{advice}")
    return chosen
