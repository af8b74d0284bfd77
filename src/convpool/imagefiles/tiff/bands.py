"""What a TIFF's samples mean: which are colour, which is alpha, and which are further bands."""

from dataclasses import replace

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage, TiffPageSeries

from convpool.imagefiles.colours import from_cmyk, from_lab
from convpool.imagefiles.metadata import Metadata
from convpool.imagefiles.page import Page, white

LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)


def decoded_bytes(series: TiffPageSeries) -> int:
    """A tile counts as well, since it may be far larger than the picture."""
    page = series.keyframe
    tile = page.tiledepth * page.tilelength * page.tilewidth * page.samplesperpixel
    colours = 3 if _has_palette(page) else 1
    return max(series.size * colours, tile) * series.dtype.itemsize


def interpret(samples: np.ndarray, page: TiffPage, metadata: Metadata) -> Page:
    """A page of the (H, W, samples) that `page` describes."""
    index, multiplied = _find_alpha(page)
    alpha = None if index is None else _as_alpha(samples[..., index], page)
    colour = samples if index is None else np.delete(samples, index, axis=2)
    colour, photometric = _as_colour(colour, page, metadata.profile)
    if alpha is not None and multiplied:
        colour = _unmultiply(colour, alpha)
    if page.photometric in (PHOTOMETRIC.SEPARATED, *LAB):
        metadata = replace(metadata, profile=None)  # it described the old colours
    if _has_palette(page):
        if metadata.nodata is not None:  # an index, which means nothing among colours
            alpha = (samples[..., 0] != metadata.nodata) * np.uint8(255)
        metadata = replace(metadata, nodata=None)
    storage = replace(metadata.storage, photometric=photometric)
    return Page(colour, alpha, replace(metadata, storage=storage))


def _find_alpha(page: TiffPage) -> tuple[int | None, bool]:
    """Which sample it is, and whether the colour was multiplied by it."""
    extras = page.extrasamples
    if not extras and page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4:
        return 3, False  # as OpenCV writes RGBA
    for index, meaning in enumerate(extras, page.samplesperpixel - len(extras)):
        if index > 0 and meaning in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA):
            return index, meaning == EXTRASAMPLE.ASSOCALPHA
    return None, False


def _as_alpha(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    """Colour of 12 bits keeps its values, but opaque must be the largest of its type."""
    if samples.dtype == np.uint16 and page.bitspersample < 16:
        return (samples * (65535 / (2**page.bitspersample - 1))).round().astype(np.uint16)
    return _widen(samples, page)


def _has_palette(page: TiffPage) -> bool:
    """To ImageJ the samples are measurements, and a palette is only a way to show them."""
    return page.photometric == PHOTOMETRIC.PALETTE and not page.parent.is_imagej


def _as_colour(
    samples: np.ndarray, page: TiffPage, profile: bytes | None
) -> tuple[np.ndarray, str]:
    """Grey or RGB, followed by any further bands, and tifffile's name for that."""
    if _has_palette(page):
        return _followed_by(_palette(page)[samples[..., 0].astype(np.uint16)], samples[..., 1:])
    samples = _widen(samples, page)
    match page.photometric:
        case PHOTOMETRIC.RGB | PHOTOMETRIC.YCBCR if samples.shape[2] >= 3:
            return samples, "rgb"
        case PHOTOMETRIC.SEPARATED if samples.shape[2] >= 4:
            return _followed_by(from_cmyk(samples[..., :4], profile), samples[..., 4:])
        case space if space in LAB and samples.shape[2] >= 3:
            rgb = from_lab(samples[..., :3], signed=space == PHOTOMETRIC.CIELAB)
            return _followed_by(rgb, samples[..., 3:])
        case PHOTOMETRIC.MINISWHITE if 262 in page.tags:
            if samples.dtype.kind == "f":  # these have no black to count down from
                return samples, "miniswhite"
            black = (
                2**page.bitspersample - 1 if samples.dtype == np.uint16 else ~samples.dtype.type(0)
            )
            return black - samples, "minisblack"
    return samples, "minisblack"


def _followed_by(rgb: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, str]:
    return np.dstack([rgb, others]) if others.size else rgb, "rgb"


def _palette(page: TiffPage) -> np.ndarray:
    if page.colormap is None:
        raise ValueError("its palette is missing")
    colours = page.colormap.T  # 16 bits each, though old writers filled only the low 8
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _widen(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    """To a type that can be filtered. Under 8 bits are stretched to bytes; others keep values."""
    bits, dtype = page.bitspersample, samples.dtype
    if dtype.kind == "c":
        raise ValueError("its pixels are complex numbers")
    if isinstance(bits, int) and bits < 8:
        return (np.arange(2**bits) * 255 // (2**bits - 1)).astype(np.uint8)[samples.view(np.uint8)]
    if dtype.kind != "f" and dtype.itemsize == 8:
        if max(int(samples.max()), -int(samples.min())) > 2**53:
            raise ValueError(f"its {dtype} pixels pass 2^53, and float64 would round them")
        return samples.astype(np.float64)
    return samples.astype(np.float32) if dtype == np.float16 else samples


def _unmultiply(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    full = white(colour.dtype)
    opacity = alpha[..., None] / np.result_type(alpha, np.float32).type(full)
    plain = np.divide(colour, opacity, out=np.zeros(colour.shape, opacity.dtype), where=opacity > 0)
    return (plain if colour.dtype.kind == "f" else plain.round().clip(max=full)).astype(
        colour.dtype
    )
