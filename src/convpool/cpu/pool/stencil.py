"""Averages at stride 1 as a depthwise convolution with ones, which needs no transposing."""

import functools
import math

import numpy as np

from convpool.cpu.conv import direct
from convpool.cpu.conv.problem import Problem
from convpool.cpu.tiles.axes import full_width
from convpool.cpu.tiles.elementwise import Function
from convpool.cpu.tiles.epilogue import Epilogue
from convpool.cpu.tiles.sweeps import Sweep
from convpool.geometry import Axis, Pooling
from convpool.simd import View, recorder

MOST_TAPS = 25  # larger windows are better pooled axis by axis


def is_faster(pool: Pooling, x: View, y: View) -> bool:
    if pool.mode != "avg" or [axis.stride for axis in _axes(pool)] != [1, 1]:
        return False
    sweeps = _sweeps(pool).values()
    one_divisor = pool.count_include_pad or all(len(s.interior) == s.outputs for s in sweeps)
    in_rows = x.strides["w"] == y.strides["w"] == 1 and y.shape["w"] >= full_width(y)
    return one_divisor and in_rows and math.prod(_window(pool)) <= MOST_TAPS


def average(pool: Pooling, x: View, y: View) -> str:
    x, y = x.rename("c", "g").with_axis("c"), y.rename("c", "g").with_axis("k")
    ones = np.broadcast_to(np.ones(_window(pool), x.dtype), (x.shape["g"], 1, 1, *_window(pool)))
    divide = _division(pool.divisor or math.prod(_window(pool)))
    direct.convolve(
        Problem(x, recorder().table("gkcij", ones), y, _sweeps(pool), Epilogue(divide)), None, "w"
    )
    return "avg pooling as a stencil, image width in the lanes"


def _axes(pool: Pooling) -> list[Axis]:
    return [axis for axis in (pool.height, pool.width) if isinstance(axis, Axis)]


def _window(pool: Pooling) -> tuple[int, ...]:
    return tuple(axis.kernel for axis in _axes(pool))


def _sweeps(pool: Pooling) -> dict[str, Sweep]:
    return dict(zip("hw", map(Sweep.forward, _axes(pool)), strict=True))


@functools.lru_cache(64)
def _division(divisor: int) -> Function:
    return lambda total: total / divisor
