"""One picture out of a file. Most files hold one; a TIFF or an animation may hold many."""

from dataclasses import dataclass, field

import numpy as np

from convpool.imagefiles.metadata import Metadata

LUMA = (0.299, 0.587, 0.114)  # red, green and blue's shares of grey, by ITU-R BT.601
# Decoded pixels, all pages together: 715 megapixels of 8-bit RGB.
MOST_BYTES = 2 * 2**30


@dataclass(frozen=True, eq=False)
class Page:
    """Upright pixels, in the file's own depth."""

    colour: np.ndarray  # (H, W, C): grey, RGB, or any number of bands of a scientific TIFF
    alpha: np.ndarray | None = None  # (H, W), of the same dtype, not multiplied into the colour
    metadata: Metadata = field(default_factory=Metadata)

    @classmethod
    def from_bands(cls, bands: np.ndarray, metadata: Metadata) -> "Page":
        """Split grey or RGB pixels, (H, W) or (H, W, bands), from the alpha that may follow."""
        bands = np.atleast_3d(bands)
        if bands.shape[2] in (2, 4):
            return cls(bands[..., :-1], bands[..., -1], metadata)
        return cls(bands, None, metadata)

    @property
    def is_opaque(self) -> bool:
        if self.alpha is None:
            return True
        return bool((self.alpha == white(self.alpha.dtype)).all())

    def bands(self, with_alpha: bool = True) -> np.ndarray:
        """Colour and any alpha as one (H, W, bands) array."""
        if self.alpha is None or not with_alpha:
            return self.colour
        return np.dstack([self.colour, self.alpha])


def white(dtype: np.dtype) -> int:
    """The level of full brightness, and of full opacity."""
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def are_alike(pages: list[Page]) -> bool:
    """Whether all pages have the same size, depth and channels."""
    return len({(page.colour.shape, page.colour.dtype, page.alpha is None) for page in pages}) == 1


def check_size(width: int, height: int, size: int) -> None:
    """Refuse, before decoding, pixels that would take more than the limit."""
    if size > MOST_BYTES:
        raise ValueError(
            f"it claims {width}×{height} pixels and {size / 2**30:,.1f} GiB in all; "
            f"the limit is {MOST_BYTES / 2**30:g} GiB"
        )
