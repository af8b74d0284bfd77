"""Keeps Winograd local.

All 36 cells of a patch take part in each of its 16 outputs. Those outside an output's own window
cancel, but only up to rounding: a NaN or a huge number does not, and zeros do not stay zeros. So we
find the patches whose windows differ widely in magnitude, and compute those directly.

Channels may be in different units, so a number's magnitude is what it can add to a sum: itself
times the *gain* of its channel, the largest weight that it meets.

Magnitudes are compared as the integers that have the same bits. These are ordered as the floats
are, with infinity and then NaN on top, and their difference measures a ratio.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from convpool.cpu.tiles.axes import fitting_width, full_width
from convpool.cpu.tiles.elementwise import fill
from convpool.simd import (
    INT,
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
    only_if,
    recorder,
    reduce_lanes,
    round_up,
    run,
    select,
    when,
)

WIDEST_RATIO_BITS = 5  # windows in one patch may differ by a factor of 2⁵
HEADROOM_BITS = 28  # transforms and sums must not overflow where the direct sum would not
WIDEST_SPREAD_BITS = 7  # between a kernel's least and largest tap; chance alone gives about 4½
# What is added up over a channel's kernels: those not zero, their exponents, and their spreads.
TALLIES = ALIVE, LEVEL, SPREAD = range(3)
NEAR_GAINS = 4.0  # gains that differ by less than this are not worth a second look at the input
TRANSFORM_GROWTH = 256.0  # more than the transform of the inputs can multiply a number by


def _bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def _floats(magnitude: Value) -> np.finfo:
    return np.finfo(f"f{magnitude.type.dtype.itemsize}")


def _exponent(magnitude: Value) -> Value:
    return magnitude >> _floats(magnitude).nmant


def _is_too_large(most: Value) -> Value:
    return _exponent(most) >= 2 * _floats(most).maxexp - 1 - HEADROOM_BITS


def _is_doubtful(least: Value, most: Value) -> Value:
    too_wide = most - least > WIDEST_RATIO_BITS << _floats(most).nmant
    return _is_too_large(most) | too_wide | (least.equals(0) & (most > 0))


def _magnitude(x: Value) -> Value:
    return abs(x).reinterpret(_bits(x.type.dtype))


def _taps(w: Array, c: Value, k: Lanes) -> list[Value]:
    return [_magnitude(w[c, i, j, k]) for i in range(3) for j in range(3)]


@kernel("c cijk", fixed="k")
def _gains(out: Array, w: Array, *, width: int) -> None:
    with loop(w.shape[0]) as c:
        most = Variable(constant(0, _bits(w.dtype), width))
        with cover(w.shape[3], width) as k:
            most.value = maximum(_fold(maximum, _taps(w, c, Lanes(k, width))), most.value)
        out[c] = reduce_lanes(maximum, most.value).reinterpret(w.dtype)


def find_gains(gains: View, panels: View) -> None:
    """The largest weight that each input channel meets, in each panel of output channels."""
    run(_gains, gains, panels, width=full_width(panels))


@kernel("x c pc", fixed="c")
def _update_gains(changed: Array, held: Array, by_panel: Array, *, width: int) -> None:
    """Take over each gain that is far from the one held, and say whether there was any."""
    any_far = Variable(constant(0, changed.dtype, width))
    with cover(held.shape[0], width) as start:
        c, new = Lanes(start, width), Variable(constant(0, held.dtype, width))
        with loop(by_panel.shape[0]) as p:
            new.value = maximum(by_panel[p, c], new.value)
        near = (new.value <= NEAR_GAINS * held[c]) & (held[c] <= NEAR_GAINS * new.value)
        held[c] = select(near, held[c], new.value)
        any_far.value |= (~near).to(changed.dtype)
    changed[0] = reduce_lanes(maximum, any_far.value)


@kernel("hw hwc c", fixed="c")
def _cell_magnitudes(out: Array, x: Array, gains: Array, *, width: int) -> None:
    with loop(x.shape[0]) as h, loop(x.shape[1]) as w:
        most = Variable(constant(0, out.dtype, width))
        with cover(x.shape[2], width) as start:
            c = Lanes(start, width)
            # In this order, a number that overflows in the transform does so whatever its gain.
            most.value = maximum(_magnitude(x[h, w, c] * TRANSFORM_GROWTH * gains[c]), most.value)
        out[h, w] = reduce_lanes(maximum, most.value)


@kernel("x hw hwij hwIJ", fixed="jJ")
def _flag_patches(any_flag: Array, flags: Array, cells: Array, unused: Array) -> None:
    with loop(flags.shape[0]) as h, loop(flags.shape[1]) as w:
        rows = [_fold(maximum, [cells[h, w, i, Lanes(j, 4)] for j in range(3)]) for i in range(6)]
        windows = [_fold(maximum, rows[i : i + 3]) for i in range(4)]
        used = [maximum(windows[i], unused[h, w, i, Lanes(0, 4)]) for i in range(4)]
        least = reduce_lanes(minimum, _fold(minimum, used))
        flags[h, w] = _is_doubtful(least, reduce_lanes(maximum, _fold(maximum, windows)))
        any_flag[0] |= flags[h, w]


def _fold(function: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    return functools.reduce(function, values)


class PatchGuard:
    """For one padded input tile, of which rows × columns outputs are wanted."""

    def __init__(self, source: View, rows: int, columns: int) -> None:
        program, bits = recorder(), _bits(source.dtype)
        # Outputs past the edge of the image see nothing but zeros, and must not count.
        unused = np.full((round_up(rows, 4), round_up(columns, 4)), np.iinfo(bits).max, bits)
        unused[:rows, :columns] = 0
        self.source = source
        self.unused = program.table("hw", unused).split("h", "I", 4).split("w", "J", 4)
        patches = {**source.shape, **self.unused.shape}
        self.flags = program.allocate(bits, {axis: patches[axis] for axis in "nghw"})
        self.gains = program.allocate(source.dtype, {axis: source.shape[axis] for axis in "gc"})
        self.any_doubt = program.allocate(bits, {})
        fill(self.gains, math.nan)  # near no gain

    def doubtful_patches(self, gains: View) -> View:
        """A flag for each patch. Panels of weights with much the same gains share their flags."""
        program, source = recorder(), self.source
        width = fitting_width(source.shape["c"], full_width(source))
        changed = program.allocate(self.flags.dtype, {"x": 1})
        run(_update_gains, changed, self.gains, gains, width=width)
        with only_if(changed.at(x=0)):
            cells = program.allocate(self.flags.dtype, {a: source.shape[a] for a in "nghw"})
            run(_cell_magnitudes, cells, source, self.gains, width=width)
            patches = cells.windows("h", "i", 6, 4).windows("w", "j", 6, 4)
            fill(self.any_doubt)
            run(_flag_patches, self.any_doubt, self.flags, patches, self.unused)
        return self.flags


@kernel("y xc xk cijk", fixed="k")
def _tally_taps(flag: Array, by_c: Array, by_k: Array, dw: Array, *, width: int) -> None:
    """Doubt the gradient as a whole, and add up each channel's kernels for `_flag_channels`."""
    zero = constant(0, by_c.dtype, width)
    highest_least, highest_most = Variable(zero), Variable(zero)
    with loop(dw.shape[0]) as c:
        sums = [Variable(zero) for _ in TALLIES]
        with cover(dw.shape[3], width) as start:
            k = Lanes(start, width)
            taps = [_magnitude(dw[c, i, j, k]) for i in range(3) for j in range(3)]
            least, most = _fold(minimum, taps), _fold(maximum, taps)
            highest_least.value = maximum(least, highest_least.value)
            highest_most.value = maximum(most, highest_most.value)
            spread = minimum(_exponent(most) - _exponent(least), _floats(most).nmant)
            for x, tally in zip(TALLIES, [minimum(most, 1), _exponent(most), spread], strict=True):
                sums[x].value += tally
                by_k[x, k] += tally
        for x in TALLIES:
            by_c[x, c] = reduce_lanes(operator.add, sums[x].value)
    least, most = (reduce_lanes(maximum, each.value) for each in (highest_least, highest_most))
    with when(_is_doubtful(least, most)):
        flag[0] = 1


@kernel("y xc")
def _flag_channels(flag: Array, tallies: Array) -> None:
    """Doubt a channel that towers over a typical one, if its kernels' taps are far apart.

    Not every such channel: after a ReLU, many are zero at some taps, and harmlessly so. Means of
    exponents are geometric means, which a spike in another channel hardly moves.
    """
    levels, kernels = Variable(0), Variable(0)
    with loop(tallies.shape[1]) as c:
        levels.value += tallies[LEVEL, c].to(INT)
        kernels.value += tallies[ALIVE, c].to(INT)
    towering = levels.value // maximum(kernels.value, 1) + WIDEST_RATIO_BITS
    with loop(tallies.shape[1]) as c:
        alive, level, spread = (tallies[x, c].to(INT) for x in TALLIES)
        with when((level > towering * alive) & (spread > WIDEST_SPREAD_BITS * alive)):
            flag[0] = 1


def flag_doubtful_taps(flag: View, dw: View) -> None:
    """The same test for a weight gradient, whose nine taps are mixed as a patch's outputs are."""
    shape = {"g": dw.shape["g"], "x": len(TALLIES)}
    by_c, by_k = (recorder().allocate(_bits(dw.dtype), {**shape, a: dw.shape[a]}) for a in "ck")
    fill(by_k)
    run(_tally_taps, flag, by_c, by_k, dw, width=fitting_width(dw.shape["k"], full_width(dw)))
    run(_flag_channels, flag, by_c)
    run(_flag_channels, flag, by_k.rename("k", "c"))
