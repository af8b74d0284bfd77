"""Image filters on the stencil kernel: every channel meets the same window.

A row of RGBRGB… is one long row of numbers whose taps lie three apart, so colours are never
pulled apart. Pixels become floats as they are loaded, and are rounded as they are stored.
"""

import functools
from collections.abc import Callable

import numpy as np

from convpool.cpu.plans import threads_for
from convpool.cpu.tiles.axes import ceil_div, full_width
from convpool.cpu.tiles.elementwise import Function, apply, identity
from convpool.cpu.tiles.padding import is_inside
from convpool.cpu.tiles.sliding import slide
from convpool.cpu.tiles.staging import clear_once, copy_padded
from convpool.cpu.tiles.sweeps import Sweep
from convpool.cpu.tiles.tiling import cut
from convpool.geometry import Axis
from convpool.simd import (
    Run,
    Tile,
    Value,
    View,
    fma,
    intrinsic,
    maximum,
    minimum,
    recorder,
    round_up,
    select,
    tiles,
)

BAND_ROWS = 30  # a whole number of the stencil's blocks, whether of 5 rows or of 10


def correlate(out: View, image: View, kernel: View, border: str, shift: int = 0) -> None:
    """out = image ⋆ kernel. A kernel of integers stands for itself divided by 2 ** shift."""
    kernel = kernel.rename("wc", "ij")
    finish = identity if kernel.dtype.kind == "f" else _rounding(shift, out.dtype)

    def filter_tile(target: View, source: View) -> None:
        _slide(target, source, kernel, image.shape["c"], finish)

    # Rows that lie a large power of two apart share a cache set, and would evict each other
    # between one column of the kernel and the next.
    crowded = image.strides["h"] * image.dtype.itemsize % 2048 == 0 and kernel.shape["i"] > 8
    _each_tile(out, image, kernel, border, filter_tile, copies=crowded)


@functools.cache
def _rounding(shift: int, dtype: np.dtype) -> Function:
    """What becomes of a 16-bit sum: it is divided, rounded half to even, and saturated."""

    def finish(total: Value) -> Value:
        if shift:
            total = (total + ((1 << shift - 1) - 1) + (total >> shift & 1)) >> shift
        limits = np.iinfo(dtype)
        return minimum(maximum(total, max(limits.min, -(2**15))), min(limits.max, 2**15 - 1))

    return finish


def correlate_factors(out: View, image: View, columns: View, rows: View, border: str) -> None:
    """The same for the kernel Σ over c of columns[c, i] × rows[c, j], an axis at a time."""
    columns, rows = columns.rename("wc", "ci"), rows.rename("wc", "cj")
    terms, channels = rows.shape["c"], image.shape["c"]

    def filter_tile(target: View, source: View) -> None:
        shape = {"c": terms, "h": target.shape["h"], "w": source.shape["w"]}
        between = recorder().allocate(rows.dtype, shape)
        for term in range(terms):
            _slide(between.at(c=term), source, columns.at(c=term).with_axis("j"), channels)
        _slide(target, between, rows.with_axis("i"), channels)

    window = View(rows.buffer, 0, {"i": columns.shape["i"], "j": rows.shape["j"]}, {})
    _each_tile(out, image, window, border, filter_tile, planes=terms)


def gradient_magnitude(out: View, image: View, kernels: View, border: str) -> None:
    """out = √(a² + b²), where a and b are the responses to two kernels."""
    kernels = kernels.rename("hwc", "mij")

    def filter_tile(target: View, source: View) -> None:
        both = recorder().allocate(kernels.dtype, {"m": 2, **target.shape})
        for m in range(2):
            _slide(both.at(m=m), source, kernels.at(m=m), image.shape["c"])
        apply(_hypotenuse, target, both.at(m=0), both.at(m=1))

    _each_tile(out, image, kernels, border, filter_tile, planes=2)


def _hypotenuse(a: Value, b: Value) -> Value:
    # Squares of very large or very small numbers would overflow or vanish.
    far = 2.0 ** (np.finfo(a.type.dtype).maxexp * 3 // 4)
    largest = maximum(abs(a), abs(b))
    huge, tiny = largest > far**0.5, largest < far**-0.5
    a, b = (select(huge, x * (1 / far), select(tiny, x * far, x)) for x in (a, b))
    length = intrinsic("sqrt", fma(a, a, b * b))
    return select(huge, length * far, select(tiny, length * (1 / far), length))


def _slide(
    target: View, source: View, kernel: View, channels: int, finish: Function = identity
) -> None:
    windows = source.windows("w", "j", kernel.shape["j"], 1, spacing=channels)
    slide(target, windows.windows("h", "i", kernel.shape["i"], 1), kernel, "w", None, finish)


def _each_tile(
    out: View,
    image: View,
    window: View,
    border: str,
    filter_tile: Callable[[View, View], None],
    planes: int = 0,
    copies: bool = False,
) -> None:
    """Call `filter_tile(target, source)`, which takes so many `planes` of scratch, everywhere."""
    sweeps = {
        axis: Sweep.forward(filter_axis(image.shape[axis], window.shape[tap], border), border)
        for axis, tap in ("hi", "wj")
    }
    channels, in_place = image.shape["c"], _is_interleaved(image) and not copies
    rim = ceil_div(3 * full_width(window), channels)  # only this much is copied to be padded
    column_bytes = ((planes + 1) * BAND_ROWS + window.shape["i"]) * channels * window.dtype.itemsize
    width = max(recorder().machine.l2_bytes // 2 // column_bytes, 2 * window.shape["j"], rim)
    parallel = threads_for(out.size * (sum(window.shape.values()) // 8 + 1)) > 1
    for band in tiles({"h": _cut(sweeps["h"], BAND_ROWS, BAND_ROWS // 3)}, parallel):
        for part in tiles({"w": _cut(sweeps["w"], width, rim)}):
            tile = {**band, **part}
            spans = {axis: sweep.source(tile[axis]) for axis, sweep in sweeps.items()}
            filter_tile(_in_rows(out[tile]), _in_rows(_source(image, spans, border, in_place)))


def filter_axis(size: int, taps: int, border: str) -> Axis:
    """An even kernel has its anchor just past the middle, as in OpenCV."""
    low, high = (0, 0) if border == "valid" else (taps // 2, (taps - 1) // 2)
    return Axis(size, taps, low=low, high=high)


def _cut(sweep: Sweep, size: int, rim: int) -> list[Run]:
    """Spans that take in the padding at both ends, and spans of `size` between them.

    All are whole multiples of `rim`, overlapping if they must, so that they run the same code.
    """
    total, inside = sweep.outputs, sweep.interior
    first, last = round_up(inside.start, rim), round_up(total - inside.stop, rim)
    if total < first + last + rim:
        return cut(total, size, range(0))
    size = size // rim * rim
    repeats, rest = divmod(total - first - last, size)
    rest = min(round_up(rest, rim), total - last - inside.start)
    spans = Run(first, size, repeats), Run(total - last - rest, rest), Run(total - last, last)
    return [run for run in (Run(0, first), *spans) if run.size and run.repeats]


def _source(image: View, spans: Tile, border: str, in_place: bool) -> View:
    """The pixels that a tile reads, with their border."""
    inside = all(is_inside(span, image.shape[axis]) for axis, span in spans.items())
    if inside and in_place:
        return image[spans]
    channels = image.shape["c"]
    shape = {"h": spans["h"].size, "w": spans["w"].size * channels}
    padded = recorder().allocate(image.dtype, shape).split("w", "c", channels)
    if border == "zeros" and not inside:
        clear_once(padded)
    copy_padded(padded, image, spans, border)
    return padded


def _is_interleaved(image: View) -> bool:
    return image.can_merge("w", "c") and _in_rows(image).contiguous_along("w")


def _in_rows(image: View) -> View:
    return image.merge("w", "c").rename("c", "w")
