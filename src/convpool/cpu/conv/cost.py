"""A small cost model, in processor cycles, that picks the axis to put in the lanes.

Each choice wastes something. Lanes are idle when their axis is short, a tile must be transposed
when its axis is not the contiguous one, and small blocks wait for loads instead of multiplying.
"""

import math
from collections.abc import Mapping

from convpool.cpu.tiles.axes import ceil_div, even_share, fitting_width, full_width
from convpool.cpu.tiles.product import block_columns, block_rows
from convpool.cpu.tiles.sweeps import Sweep
from convpool.simd import View, recorder

LANE_NAMES = {"k": "output channels", "g": "channels", "w": "image width", "n": "the batch"}

# Cycles for one vector.
STORE, COPY, TRANSPOSE, LANE_SUM = 2.0, 1.5, 3.0, 10.0
CALL = 60.0  # for starting on a plane
UNALIGNED = 1.5  # loads that straddle cache lines take this much longer
LATENCY = 8  # independent multiply-adds that it takes to keep both units busy


def is_depthwise(w: View) -> bool:
    return w.shape["c"] == w.shape["k"] == 1


def uses_stencil(w: View, lanes: str) -> bool:
    """The product shares each input among output channels. Without those, the stencil is better."""
    return lanes == "g" or (lanes == "w" and w.shape["k"] == 1)


def slides_channels(w: View, y: View) -> bool:
    """So it is with just one vector of them, since a product would load an input for each sum."""
    return y.shape["k"] == full_width(y) and w.shape["j"] >= 3 and y.shape["w"] >= 7


def unfolds_columns(w: View, columns: Sweep, lanes: str) -> bool:
    """Whether to gather a strided row once for each tap, in place of once for each panel."""
    return lanes == "w" and columns.stride > 1 and w.shape["k"] >= 4


def real_share(sweeps: Mapping[str, Sweep]) -> float:
    return math.prod(sweep.real_share for sweep in sweeps.values())


def estimates(
    x: View, w: View, y: View, sweeps: Mapping[str, Sweep], weight_grad: bool = False
) -> dict[str, float]:
    """The cycles that each choice of lanes would take."""
    choices = "gw" if is_depthwise(w) else "kwng" if w.shape["g"] > 1 else "kwn"
    return {lanes: _cycles(x, w, y, sweeps, lanes, weight_grad) for lanes in choices}


def describe(cycles: Mapping[str, float]) -> str:
    best, *others = sorted(cycles, key=cycles.__getitem__)
    rivals = [f"{LANE_NAMES[lanes]} {cycles[lanes] / cycles[best]:.1f}×" for lanes in others]
    return f"{LANE_NAMES[best]} in the lanes (estimated time otherwise: {', '.join(rivals)})"


def _cycles(
    x: View, w: View, y: View, sweeps: Mapping[str, Sweep], lanes: str, weight_grad: bool
) -> float:
    width = full_width(y)
    period = sweeps["w"].period if lanes == "w" else 1
    length = ceil_div(y.shape[lanes], period)
    used = fitting_width(length, width) if lanes in "gw" and not weight_grad else width
    vectors = y.size / length * ceil_div(length, used)
    taps = w.shape["c"] * math.prod(
        w.shape[tap] / sweeps[axis].period for axis, tap in ("hi", "wj")
    )
    cycles = vectors * taps * _cycles_per_fma(w, y, sweeps["w"], lanes, weight_grad)
    if lanes in "kn":  # these skip most of the padding
        cycles *= min(real_share(sweeps) + 0.1, 1)
    if lanes in "wn" and not is_depthwise(w):
        cycles *= 1 + min(w.shape["c"] / 256, 0.5)  # their tiles outgrow the first-level cache
    if lanes == "g" or (lanes == "w" and weight_grad):
        cycles *= 1 + min((w.shape["c"] * w.shape["k"] - 1) / 40, 0.6)  # likewise
    if unfolds_columns(w, sweeps["w"], lanes):
        cycles += x.size / width * w.shape["j"] / sweeps["w"].stride * TRANSPOSE
    if lanes == "w":
        cycles += y.shape["n"] * y.shape["g"] * (w.shape["j"] * CALL if weight_grad else CALL)
    if weight_grad:
        cycles += w.size * (LANE_SUM if lanes in "wn" else TRANSPOSE / width) * recorder().workers
    else:
        cycles += vectors * (STORE if period == 1 else width)
        cycles += w.size / width * TRANSPOSE if lanes == "k" else 0

    padded = any(len(sweep.interior) < sweep.outputs for sweep in sweeps.values())
    return cycles + _staging(x, lanes, padded) + _staging(y, lanes, False)


def _cycles_per_fma(w: View, y: View, columns: Sweep, lanes: str, weight_grad: bool) -> float:
    """A core starts two multiply-adds and two loads in each cycle."""
    load = 1.0
    if lanes == "w" and not unfolds_columns(w, columns, lanes):
        load = UNALIGNED * (1 if columns.stride == 1 else min(2 * columns.stride, full_width(y)))
    if uses_stencil(w, lanes):
        reuse = max(w.shape["i" if lanes == "w" else "j"] / columns.stride, 1)
        return max(1, load / reuse + 0.25) / 2

    if lanes == "k" and not weight_grad and slides_channels(w, y):
        return 0.5
    machine, k = recorder().machine, y.shape["k"]
    if lanes == "k":
        across = block_columns(machine, ceil_div(k, full_width(y)), b_is_vector=True)
    else:
        across = even_share(k, 4) if weight_grad else block_columns(machine, k, b_is_vector=False)
    down = block_rows(machine, across)
    return max(down * across, down * load + across + 2, LATENCY) / (2 * down * across)


def _staging(view: View, lanes: str, must_copy: bool) -> float:
    if lanes in view.shape and not view.contiguous_along(lanes):
        return view.size / full_width(view) * TRANSPOSE
    return view.size / full_width(view) * COPY if must_copy else 0
