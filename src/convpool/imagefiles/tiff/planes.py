"""Decodes a TIFF's samples, by tifffile, or by libtiff in the two cases that it gets wrong."""

import mmap

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage, TiffPageSeries


def decode_planes(series: TiffPageSeries) -> np.ndarray:
    """(planes, H, W, samples), whether the file keeps a pixel's samples together or apart."""
    first = series.keyframe
    if _stays_ycbcr(first):
        return _with_libtiff(series, as_rgba=True)[..., :3]
    # LERC keeps NaNs in a mask, which tifffile does not read.
    masked = first.compression == COMPRESSION.LERC and series.dtype.kind == "f"
    pixels = _with_libtiff(series) if masked else series.asarray()
    if pixels.size != series.size:
        raise ValueError(f"it holds {pixels.size:,} of its {series.size:,} samples")
    apart, depth, height, width, together = first.shaped
    stored = pixels.reshape(-1, apart, depth, height, width, together)
    return np.moveaxis(stored, 1, -1).reshape(-1, height, width, apart * together)


def _stays_ycbcr(page: TiffPage) -> bool:
    """tifffile turns YCbCr into RGB only inside plain JPEG tiles."""
    plain_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY)
    return page.photometric == PHOTOMETRIC.YCBCR and not (plain_jpeg and page.planarconfig == 1)


def _with_libtiff(series: TiffPageSeries, as_rgba: bool = False) -> np.ndarray:
    numbers = [page.index for page in series if page]
    file = series.keyframe.parent.filehandle
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return np.stack([imagecodecs.tiff_decode(contents, n, asrgb=as_rgba) for n in numbers])
