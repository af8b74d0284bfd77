"""The input gradient: a convolution of the upstream gradient with the kernel turned around."""

import itertools
import operator

from convpool.cpu.conv.choosing import convolve
from convpool.cpu.conv.problem import Problem
from convpool.cpu.tiles.elementwise import apply
from convpool.cpu.tiles.epilogue import NO_EPILOGUE, Epilogue
from convpool.cpu.tiles.padding import segments
from convpool.cpu.tiles.sums import total
from convpool.cpu.tiles.sweeps import Sweep
from convpool.geometry import Axis, Convolution
from convpool.simd import Span, View, recorder, runs, tiles


def input_grad(
    conv: Convolution,
    dy: View,
    w: View,
    bias: View | None,
    dx: View,
    algorithm: str,
    epilogue: Epilogue = NO_EPILOGUE,
) -> str:
    """`dy` has its channels along c and `dx` along k, as the input and the output here.

    Only padding with zeros allows an epilogue.
    """

    def spread(target: View, rows: range, columns: range, bias: View | None, algorithm: str) -> str:
        sweeps = {
            "h": Sweep.transposed(conv.height, rows),
            "w": Sweep.transposed(conv.width, columns),
        }
        return convolve(
            Problem(dy, w.rename("kc", "ck"), target, sweeps, epilogue), bias, algorithm
        )

    description = spread(dx, range(conv.height.size), range(conv.width.size), bias, algorithm)
    if conv.padding_mode == "zeros":
        return description

    # Padding that repeats real cells has a gradient too, which belongs to the cells it repeats.
    for rows, columns in list(itertools.product(_zones(conv.height), _zones(conv.width)))[1:]:
        if rows and columns:
            recorder().barrier()
            shape = {**dx.shape, "h": len(rows), "w": len(columns)}
            strip = recorder().allocate(dx.dtype, {a: shape[a] for a in dx.order}, shared=True)
            spread(strip, rows, columns, None, "direct")
            recorder().barrier()
            _fold(dx, strip, rows, columns, conv.padding_mode)
    return description


def _zones(axis: Axis) -> list[range]:
    """The real cells, the padding before them and the padding after them."""
    return [range(axis.size), range(-axis.low, 0), range(axis.size, axis.size + axis.high)]


def _fold(dx: View, strip: View, rows: range, columns: range, mode: str) -> None:
    pieces = [
        segments(Span(cells.start, len(cells)), dx.shape[axis], mode)
        for axis, cells in zip("hw", (rows, columns), strict=True)
    ]
    for image in tiles({"n": runs(dx.shape["n"], 1)}, parallel=True):
        for pair in itertools.product(*pieces):
            target, source = dx[image], strip[image]
            for axis, (offset, size, start, step) in zip("hw", pair, strict=True):
                source = source.part(axis, offset, size)
                target = (
                    target.part(axis, start, size, step) if step else target.at(**{axis: start})
                )
            if target.size < source.size:
                total(target, source, add=True)
            else:
                apply(operator.add, target, target, source)
