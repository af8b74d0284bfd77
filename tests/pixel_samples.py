"""Pixels for the tests of image files."""

import numpy as np
from PIL import Image


def noise(channels, dtype="uint8", size=(11, 17), seed=0):
    random, shape = np.random.default_rng(seed), (*size, channels)
    if np.dtype(dtype).kind == "f":
        return (random.normal(size=shape) * 1000).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def ramp(height=48, width=64):
    """Colours that change slowly, which lossy codecs keep well."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([40 + 150 * x / width, 60 + 120 * y / height, 0 * x + 90]).astype(np.uint8)


def picture(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, np.atleast_3d(expected), strict=True)


def assert_near(actual, expected, levels):
    np.testing.assert_allclose(
        actual.astype(float), np.asarray(expected, float), rtol=0, atol=levels
    )
