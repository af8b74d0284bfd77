"""Inks and Lab become sRGB, of the same depth."""

import imagecodecs
import numpy as np

from convpool.imagefiles.page import white


def from_cmyk(inks: np.ndarray, profile: bytes | None) -> np.ndarray:
    """By the printer's profile, or else as if the inks were ideal."""
    if profile and profile[16:20] == b"CMYK" and inks.dtype in (np.uint8, np.uint16):
        return _to_srgb(inks, profile, "cmyk", inks.dtype)
    full = white(inks.dtype)
    light = (full - inks[..., :3]) * (1 - inks[..., 3:] / np.float32(full))
    return (light if inks.dtype.kind == "f" else light.round()).astype(inks.dtype)


def from_lab(bands: np.ndarray, signed: bool) -> np.ndarray:
    """TIFF stores a and b either `signed`, or with 128 added."""
    lab = bands.astype(np.float32)
    if bands.dtype.kind != "f":
        lab[..., 0] *= 100 / white(bands.dtype)
        if signed:
            lab[..., 1:] = bands[..., 1:].astype(f"i{bands.itemsize}")
        lab[..., 1:] = lab[..., 1:] / 256 ** (bands.itemsize - 1) - (0 if signed else 128)
    return _to_srgb(lab, imagecodecs.cms_profile("lab4"), "lab", bands.dtype)


def _to_srgb(pixels: np.ndarray, profile: bytes, space: str, dtype: np.dtype) -> np.ndarray:
    return imagecodecs.cms_transform(
        np.ascontiguousarray(pixels),
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace=space,
        outcolorspace="rgb",
        outdtype=dtype,
    )
