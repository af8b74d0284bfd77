"""Convolution, activation and pooling in one kernel, for windows that do not overlap.

For training it also writes `slopes`: how much each pooled result moves with each of the
convolution's outputs. The way back to the convolution is then one multiplication.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convpool.gpu.convolution import window_sums
from convpool.gpu.tiles import at, my_tile


class Ending(NamedTuple):
    """What follows the convolution."""

    ACTIVATION: tl.constexpr
    LOW: tl.constexpr  # the limits of "clamp"
    HIGH: tl.constexpr
    MODE: tl.constexpr
    HEIGHT: tl.constexpr  # of a pooling window
    WIDTH: tl.constexpr


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the subtraction would lose most digits, so a series takes over."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.03, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _activate(x: tl.tensor, ending: tl.tuple) -> tl.tuple:
    """The value and the slope."""
    if ending.ACTIVATION == "relu":
        y, slope = tl.where(x < 0, 0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ending.ACTIVATION == "clamp":
        y = tl.where(x < ending.LOW, ending.LOW, tl.where(x > ending.HIGH, ending.HIGH, x))
        slope = tl.where((x <= ending.LOW) | (x >= ending.HIGH), 0.0, 1.0)
    elif ending.ACTIVATION == "sigmoid":
        y = tl.sigmoid(x)
        slope = y * (1 - y)
    elif ending.ACTIVATION == "tanh":
        y = _tanh(x)
        slope = 1 - y * y
    elif ending.ACTIVATION == "silu":
        gate = tl.sigmoid(x)
        y, slope = x * gate, gate * (1 + x * (1 - gate))
    elif ending.ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # 1 / √2
        y, slope = x * gate, gate + x * tl.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / √(2π)
    elif ending.ACTIVATION == "gelu_tanh":
        scale: tl.constexpr = 1.5957691216057308  # √(8 / π)
        gate = tl.sigmoid(scale * x * (1 + 0.044715 * x * x))
        y, slope = x * gate, gate * (1 + x * (1 - gate) * scale * (1 + 3 * 0.044715 * x * x))
    else:
        y, slope = x, tl.full(x.shape, 1, x.dtype)
    return y, slope


@triton.jit
def block(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    y: tl.tuple,
    slopes: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    groups: tl.tuple,
    ending: tl.tuple,
    tiling: tl.tuple,
) -> None:
    n, k, h, w, has_pixel = my_tile(
        tiling, rows.outputs // ending.HEIGHT, columns.outputs // ending.WIDTH
    )
    exists = has_pixel & (k < tiling.channels)
    area: tl.constexpr = ending.HEIGHT * ending.WIDTH
    result = tl.zeros(exists.shape, tiling.SUM)
    winner, winning_slope = tl.zeros(exists.shape, tl.int32), result
    for place in range(area):
        row, column = _cell(h, w, place, ending)
        cells = (n, k, row, column, has_pixel)
        value, slope = _activate(
            window_sums(x, weight, bias, cells, rows, columns, groups, tiling), ending
        )
        if ending.MODE == "avg":
            result += value
            if slopes is not None:
                tl.store(at(slopes, n, k, row, column), slope / area, exists)
        else:
            wins = (value > result) | (value != value) | (place == 0)
            result, winner = tl.where(wins, value, result), tl.where(wins, place, winner)
            winning_slope = tl.where(wins, slope, winning_slope)
    tl.store(at(y, n, k, h, w), result / area if ending.MODE == "avg" else result, exists)
    if slopes is not None and ending.MODE == "max":
        for place in range(area):
            row, column = _cell(h, w, place, ending)
            tl.store(
                at(slopes, n, k, row, column), tl.where(winner == place, winning_slope, 0), exists
            )


@triton.jit
def _cell(h: tl.tensor, w: tl.tensor, place: tl.tensor, ending: tl.tuple) -> tl.tuple:
    place = tl.cast(place, tl.int32)
    return h * ending.HEIGHT + place // ending.WIDTH, w * ending.WIDTH + place % ending.WIDTH


@triton.jit
def block_grad(
    dy: tl.tuple,
    slopes: tl.tuple,
    out: tl.tuple,
    size: tl.tuple,
    ending: tl.tuple,
    tiling: tl.tuple,
) -> None:
    """The gradient of the convolution's outputs, whose planes have this `size`."""
    n, k, h, w, exists = my_tile(tiling, size[0], size[1])
    exists = exists & (k < tiling.channels)
    slope = tl.load(at(slopes, n, k, h, w), exists, 0)
    gradient = tl.load(
        at(dy, n, k, h // ending.HEIGHT, w // ending.WIDTH), exists & (slope != 0), 0
    )
    tl.store(at(out, n, k, h, w), slope * gradient, exists)
