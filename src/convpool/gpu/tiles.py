"""What all the kernels share. Each program works on one tile of [channels, pixels].

Pixels are numbered straight through the batch, so small maps waste no threads. Triton lays its
threads along whichever axis is contiguous in memory, so one kernel serves both memory formats.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Images(NamedTuple):
    """A tensor and its four strides. For weights, n counts the kernels."""

    data: Any
    n: int
    c: int
    h: int
    w: int


class Window(NamedTuple):
    """How the window slides along one axis. Capitals are compiled in, and sizes are not."""

    size: int
    outputs: int
    low: int
    TAPS: tl.constexpr
    STRIDE: tl.constexpr
    DILATION: tl.constexpr


class Tiling(NamedTuple):
    """The channels and pixels to be covered, and the tile that one program takes."""

    channels: int
    pixels: int
    CHANNELS: tl.constexpr
    PIXELS: tl.constexpr
    INDEX: tl.constexpr  # int32 where that can reach every element, since it is much quicker
    SUM: tl.constexpr  # float32 or float64


@triton.jit
def channels_of(tile: tl.tensor, tiling: tl.tuple) -> tl.tensor:
    """A column of channel numbers."""
    return tile.to(tiling.INDEX) * tiling.CHANNELS + tl.arange(0, tiling.CHANNELS)[:, None]


@triton.jit
def pixels_of(tile: tl.tensor, tiling: tl.tuple, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Rows of each pixel's image, row and column, and of whether it exists."""
    pixel = tile.to(tiling.INDEX) * tiling.PIXELS + tl.arange(0, tiling.PIXELS)[None, :]
    line = pixel // width
    return line // height, line % height, pixel % width, pixel < tiling.pixels


@triton.jit
def my_tile(tiling: tl.tuple, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """This program's n, c, h and w, and which pixels exist. Neighbours share their pixels."""
    across = tl.cdiv(tiling.channels, tiling.CHANNELS)
    channel = channels_of(tl.program_id(0) % across, tiling)
    n, h, w, exists = pixels_of(tl.program_id(0) // across, tiling, height, width)
    return n, channel, h, w, exists


@triton.jit
def at(images: tl.tuple, n: tl.tensor, c: tl.tensor, h: tl.tensor, w: tl.tensor) -> tl.tensor:
    return images.data + (n * images.n + h * images.h + w * images.w + c * images.c)


@triton.jit
def cell_under(window: tl.tuple, output: tl.tensor, tap: tl.tensor) -> tl.tuple:
    """The input cell that a tap of an output's window meets, and whether it is no padding."""
    cell = output * window.STRIDE - window.low + tap * window.DILATION
    return cell, (cell >= 0) & (cell < window.size)


@triton.jit
def output_over(window: tl.tuple, cell: tl.tensor, tap: tl.tensor) -> tl.tuple:
    """The other way round: the output whose tap meets this cell, and whether there is one."""
    distance = cell + window.low - tap * window.DILATION
    output = distance // window.STRIDE
    return output, (distance >= 0) & (distance % window.STRIDE == 0) & (output < window.outputs)
