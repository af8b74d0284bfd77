"""A map's cells without a measurement, which a GeoTIFF marks with a value such as -9999."""

import math

import numpy as np


def find(pixels: np.ndarray, nodata: float) -> np.ndarray:
    return np.isnan(pixels) if math.isnan(nodata) else pixels == nodata


def fits(dtype: np.dtype, nodata: float) -> bool:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return not np.isinf(dtype.type(nodata)) or math.isinf(nodata)
    return np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max and nodata % 1 == 0


def value_in(dtype: np.dtype, nodata: float) -> float:
    """`nodata` itself, unless `dtype` cannot hold it."""
    if fits(dtype, nodata):
        return nodata
    return math.nan if dtype.kind == "f" else np.iinfo(dtype).min


def mark(pixels: np.ndarray, missing: np.ndarray | np.bool_, nodata: float) -> None:
    """A real result that equals `nodata` moves one step, as in gdalwarp, or it would be lost."""
    marker = pixels.dtype.type(nodata)
    if pixels.dtype.kind == "f":
        pixels[pixels == marker] = np.nextafter(marker, -np.inf if nodata > 0 else np.inf)
    else:
        pixels[pixels == marker] = marker - 1 if nodata > 0 else marker + 1
    pixels[missing] = marker
