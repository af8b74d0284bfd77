"""Keeps Winograd local.

All 36 cells of a patch take part in each of its 16 outputs. Those outside an output's own window
cancel, but only up to rounding: a NaN or a huge number does not, and zeros do not stay zeros. So we
find the patches whose windows differ widely in magnitude, and compute those directly.

Magnitudes are compared as the integers that have the same bits. These are ordered as the floats
are, with infinity and then NaN on top, and their difference measures a ratio.
"""

import functools
from collections.abc import Callable

import numpy as np

from convpool.cpu.axes import fitting_width, full_width
from convpool.simd import (
    Array,
    Lanes,
    Value,
    Variable,
    View,
    constant,
    cover,
    kernel,
    loop,
    maximum,
    minimum,
    recorder,
    reduce_lanes,
    run,
    when,
)

WIDEST_RATIO_BITS = 5  # windows in one patch may differ by a factor of 2⁵
HEADROOM_BITS = 28  # transforms and sums must not overflow where the direct sum would not


def _bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def _is_doubtful(least: Value, most: Value) -> Value:
    floats = np.finfo(f"f{most.type.dtype.itemsize}")
    infinity = (2 * floats.maxexp - 1) << floats.nmant
    too_large = most >= infinity - (HEADROOM_BITS << floats.nmant)
    too_wide = most - least > WIDEST_RATIO_BITS << floats.nmant
    return too_large | too_wide | (least.equals(0) & (most > 0))


@kernel("hw hwrv", fixed="v")
def _magnitudes(out: Array, x: Array, *, width: int) -> None:
    with loop(x.shape[0]) as h, loop(x.shape[1]) as w:
        most = Variable(constant(0, out.dtype, width))
        with loop(x.shape[2]) as r, cover(x.shape[3], width) as v:
            most.value = maximum(
                abs(x[h, w, r, Lanes(v, width)]).reinterpret(out.dtype), most.value
            )
        out[h, w] = reduce_lanes(maximum, most.value)


def _largest(x: View, rows: str, lanes: str) -> View:
    """The largest magnitude over two axes of x, at each position along the others."""
    shape = {axis: x.shape[axis] for axis in x.order if axis not in (rows, lanes, "w")}
    out = recorder().allocate(_bits(x.dtype), {**shape, "w": x.shape["w"]})
    width = fitting_width(x.shape[lanes], full_width(x))
    run(_magnitudes, out, x.rename(rows + lanes, "rv"), width=width)
    return out


@kernel("hw hwij hwIJ", fixed="jJ")
def _flag_patches(flags: Array, cells: Array, unused: Array) -> None:
    with loop(flags.shape[0]) as h, loop(flags.shape[1]) as w:
        rows = [_fold(maximum, [cells[h, w, i, Lanes(j, 4)] for j in range(3)]) for i in range(6)]
        windows = [_fold(maximum, rows[i : i + 3]) for i in range(4)]
        used = [maximum(windows[i], unused[h, w, i, Lanes(0, 4)]) for i in range(4)]
        least = reduce_lanes(minimum, _fold(minimum, used))
        flags[h, w] = _is_doubtful(least, reduce_lanes(maximum, _fold(maximum, windows)))


def _fold(function: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    return functools.reduce(function, values)


def doubtful_patches(source: View, rows: int, columns: int) -> View:
    """A flag for each patch of a padded input tile, of which rows × columns outputs are wanted."""
    cells = _largest(source, "r", "c").windows("h", "i", 6, 4).windows("w", "j", 6, 4)
    # Outputs past the edge of the image see nothing but zeros, and must not count.
    unused = np.full(
        (4 * cells.shape["h"], 4 * cells.shape["w"]), np.iinfo(cells.dtype).max, cells.dtype
    )
    unused[:rows, :columns] = 0
    table = recorder().table("hw", unused).split("h", "I", 4).split("w", "J", 4)
    flags = recorder().allocate(cells.dtype, {axis: cells.shape[axis] for axis in "nghw"})
    run(_flag_patches, flags, cells, table)
    return flags


@kernel("x hw")
def _flag_taps(flag: Array, magnitudes: Array) -> None:
    taps = [magnitudes[i, j] for i in range(3) for j in range(3)]
    with when(_is_doubtful(_fold(minimum, taps), _fold(maximum, taps))):
        flag[0] = 1


def flag_doubtful_taps(flag: View, dw: View) -> None:
    """The same test for a weight gradient, whose nine taps are mixed as a patch's outputs are."""
    run(_flag_taps, flag, _largest(dw.rename("ij", "hw"), "c", "k"))
