"""The steps around a library's Fourier transforms, on a stack of an image's tiles."""

import math

import numpy as np

from convpool.cpu.image.numpy_programs import ArrayProgram
from convpool.cpu.tiles.axes import ceil_div
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import apply, fill, identity
from convpool.cpu.tiles.sliding import slide
from convpool.cpu.tiles.staging import copy_padded
from convpool.simd import Span, Value, View, maximum, recorder, repeat, runs, select, shuffle, tiles


def gather(
    stack: np.ndarray, image: np.ndarray, top: int, left: int, step: int, border: str
) -> None:
    """Fill (n, h, w, c) with tiles that start `step` columns apart, and may pass the edges."""
    count, height, width, _ = stack.shape
    # Cutting the image down first lets all the places far from an edge share one program.
    if 0 <= top <= len(image) - height:
        image, top = image[top : top + height], 0
    if 0 <= left <= image.shape[1] - (reach := (count - 1) * step + width):
        image, left = image[:, left : left + reach], 0
    mode = "replicate" if border == "valid" else border  # no result that is kept reads those
    _gather((stack, image), top, left, step, mode)


@ArrayProgram
def _gather(stack: View, image: View, top: int, left: int, step: int, border: str) -> None:
    for n in range(stack.shape["n"]):
        spans = {"h": Span(top, stack.shape["h"]), "w": Span(left + n * step, stack.shape["w"])}
        with repeat([1], parallel=True):
            if border == "zeros":
                fill(stack.at(n=n))
            copy_padded(stack.at(n=n), image, spans, border)


def scatter(image: np.ndarray, stack: np.ndarray, step: int) -> None:
    """Fill `image` with the leading `step` columns of each tile, rounded and saturated."""
    _scatter((image, stack), step)


@ArrayProgram
def _scatter(image: View, stack: View, step: int) -> None:
    for tile in tiles({"w": runs(image.shape["w"], step)}, parallel=True):
        copy(image[tile], stack.at(n=tile["w"].start // step).crop(image[tile].shape))


def band_magnitudes(planes: np.ndarray, rows: int) -> np.ndarray:
    """For (n, h, w), the largest magnitude in each column of each band of rows. NaN counts as ∞."""
    count, height, width = planes.shape
    largest = np.zeros((count, ceil_div(height, rows), width), planes.dtype)
    _band_magnitudes((largest[..., None], planes[..., None]), rows)
    return largest


@ArrayProgram
def _band_magnitudes(largest: View, planes: View, rows: int) -> None:
    cuts = {"n": runs(planes.shape["n"], 1), "h": runs(planes.shape["h"], rows)}
    for tile in tiles(cuts, parallel=True):
        so_far = largest.at(n=tile["n"].start, h=tile["h"].start // rows)
        apply(_larger_magnitude, so_far, so_far, planes[tile])


def _larger_magnitude(so_far: Value, x: Value) -> Value:
    return select(x.is_nan(), math.inf, maximum(abs(x), so_far))


def correlate_spectra(spectra: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """out[n, h, f] = Σ over i of spectra[n, h + i, f] × kernel[i, f], in complex numbers.

    `parts` holds the kernel's real and its imaginary part, with each number twice in a row.
    """
    count, height, frequencies = spectra.shape
    out = np.empty((count, height - parts.shape[1] + 1, frequencies), spectra.dtype)
    _correlate_spectra((out.view(parts.dtype), spectra.view(parts.dtype), parts))
    return out


@ArrayProgram
def _correlate_spectra(*views: View) -> None:
    """Each frequency is a channel of a depthwise layer, whose weights have two parts (m)."""
    out, spectra = (view.rename("hwc", "nhw") for view in views[:2])
    parts = views[2].rename("hwc", "miw").with_axis("j")
    windows = spectra.windows("h", "i", parts.shape["i"], 1).with_axis("j")
    for tile in tiles({"n": runs(out.shape["n"], 1), "h": runs(out.shape["h"], 28)}, parallel=True):
        target = out[tile].at(n=0)
        imaginary = recorder().allocate(out.dtype, target.shape)
        for m, sums in enumerate([target, imaginary]):
            slide(sums, windows[tile].at(n=0), parts.at(m=m), "w", None, identity)
        apply(_plus_i_times, target, target, imaginary)


def _plus_i_times(a: Value, b: Value) -> Value:
    """a + i × b, where lanes hold real and imaginary parts by turns."""
    width = a.type.lanes
    return a + shuffle([-b, b], [lane % 2 * width + (lane ^ 1) for lane in range(width)])
