"""One picture out of a file. Most files hold one; a TIFF or an animation may hold many."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

LUMA = (0.299, 0.587, 0.114)  # red, green and blue's shares of grey, by ITU-R BT.601


@dataclass(frozen=True, eq=False)
class Page:
    """Upright pixels, in the file's own depth."""

    colour: np.ndarray  # (H, W, C): grey, RGB, or the five or more bands of a scientific TIFF
    alpha: np.ndarray | None = None  # (H, W), of the same dtype, not multiplied into the colour
    # What a result should inherit, by libvips's names: colour profile, resolution, frame timing.
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_bands(cls, bands: np.ndarray, metadata: dict[str, Any]) -> "Page":
        """Split (H, W) or (H, W, bands) pixels. The last of two or four bands is alpha."""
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
