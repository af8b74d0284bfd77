"""What may happen to a page before it is filtered: it turns grey, or changes size."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyvips

from convpool.imagefiles import LUMA, Page, white
from convpool.imagefiles.read import MOST_BYTES
from convpool.images.filtering import precision_for


@dataclass(frozen=True)
class Resize:
    """A `width` and a `height`; or, keeping the proportions, a longer side or a percentage."""

    width: int
    height: int | None = None
    percent: bool = False

    @classmethod
    def parse(cls, text: str) -> "Resize":
        found = re.fullmatch(r"\s*([1-9]\d{0,6})\s*(?:[xX×,]\s*([1-9]\d{0,6})|(%))?\s*", text)
        if not found:
            raise ValueError(f"--resize takes WIDTHxHEIGHT, the longer side or 50%, not {text!r}")
        return cls(int(found[1]), int(found[2]) if found[2] else None, bool(found[3]))

    def __call__(self, page: Page) -> Page:
        height, width, channels = page.colour.shape
        scale = self.width / (100 if self.percent else max(width, height))
        new = max(round(width * scale), 1), max(round(height * scale), 1)
        new = (self.width, self.height) if self.height else new
        if new[0] * new[1] * channels * page.colour.itemsize > MOST_BYTES:
            raise ValueError(f"{new[0]}×{new[1]} pixels pass the limit of {MOST_BYTES >> 30} GiB")
        image, opaque = _as_floats(page.bands()), white(page.colour.dtype)
        if page.alpha is not None:  # or hidden colours would seep out
            image = image.premultiply(max_alpha=opaque)
        image = image.resize(new[0] / width, vscale=new[1] / height)
        if page.alpha is None:
            return replace(page, colour=_as_pixels(image, page.colour.dtype))
        bands = _as_pixels(image.unpremultiply(max_alpha=opaque), page.colour.dtype)
        return replace(page, colour=bands[..., :-1], alpha=bands[..., -1])


def to_grey(page: Page) -> Page:
    channels = page.colour.shape[2]
    if channels == 1:
        return page
    if channels != 3:
        raise ValueError(f"--gray needs red, green and blue, not {channels} channels")
    grey = _as_pixels(_as_floats(page.colour).recomb([list(LUMA)]), page.colour.dtype)
    metadata = {name: value for name, value in page.metadata.items() if name != "icc-profile-data"}
    return Page(grey, page.alpha, metadata)


# libvips works on demand, a few rows at a time, so the floats between these two are never stored.
def _as_floats(pixels: np.ndarray) -> pyvips.Image:
    single = precision_for(pixels.dtype, pixels.dtype) == np.float32
    return pyvips.Image.new_from_array(pixels).cast("float" if single else "double")


def _as_pixels(image: pyvips.Image, dtype: np.dtype) -> np.ndarray:
    rounded = image if dtype.kind == "f" else image.rint()
    formats = pyvips.vimage.TYPESTR_TO_FORMAT
    return rounded.cast(formats[dtype.str]).numpy().reshape(image.height, image.width, -1)
