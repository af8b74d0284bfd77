"""Max, min and average pooling, fixed or adaptive, and their gradients.

The gradient gathers: each input cell visits the windows that may hold it. So nothing is added
atomically.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convpool.gpu.tiles import at, my_tile


class Windows(NamedTuple):
    """The windows along one axis. Adaptive ones have a stride of 0."""

    size: int
    outputs: int
    low: int
    high: int
    TAPS: tl.constexpr  # the most that a window has
    OVERLAP: tl.constexpr  # the most windows that reach over one cell
    STRIDE: tl.constexpr
    DILATION: tl.constexpr


class Rule(NamedTuple):
    MODE: tl.constexpr
    COUNTS_PADDING: tl.constexpr
    DIVISOR: tl.constexpr  # 0 unless one is given
    INDICES: tl.constexpr  # whether a winner is named by its place in the plane, or in its window


@triton.jit
def _extent(windows: tl.tuple, output: tl.tensor) -> tl.tuple:
    """A window's first cell, and the one after its last."""
    if windows.STRIDE == 0:
        start = output.to(tl.int64) * windows.size
        stop = tl.cdiv(start + windows.size, windows.outputs)
        return (start // windows.outputs).to(output.dtype), stop.to(output.dtype)
    else:
        first = output * windows.STRIDE - windows.low
        return first, first + (windows.TAPS - 1) * windows.DILATION + 1


@triton.jit
def _last_window(windows: tl.tuple, cell: tl.tensor) -> tl.tensor:
    """The last window that starts at or before this cell."""
    if windows.STRIDE == 0:
        return (((cell.to(tl.int64) + 1) * windows.outputs - 1) // windows.size).to(cell.dtype)
    else:
        return (cell + windows.low) // windows.STRIDE


@triton.jit
def _taps_before(windows: tl.tuple, start: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return tl.cdiv(tl.maximum(cell - start, 0), windows.DILATION)


@triton.jit
def _count(windows: tl.tuple, output: tl.tensor, rule: tl.tuple) -> tl.tensor:
    """The cells that an average counts. What ceil_mode hangs over the padding is never one."""
    start, stop = _extent(windows, output)
    if rule.COUNTS_PADDING:
        return _taps_before(windows, start, tl.minimum(stop, windows.size + windows.high))
    else:
        inside = _taps_before(windows, start, tl.minimum(stop, windows.size))
        return inside - _taps_before(windows, start, 0)


@triton.jit
def _divisor(
    rows: tl.tuple, columns: tl.tuple, h: tl.tensor, w: tl.tensor, rule: tl.tuple
) -> tl.tensor:
    if rule.DIVISOR != 0:
        return tl.full(h.shape, rule.DIVISOR, tl.int64)
    else:
        return tl.maximum(_count(rows, h, rule), 1) * tl.maximum(_count(columns, w, rule), 1)


@triton.jit
def _name(
    top: tl.tensor,
    left: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    rule: tl.tuple,
) -> tl.tensor:
    if rule.INDICES:
        return (top + i * rows.DILATION) * columns.size + left + j * columns.DILATION
    else:
        return tl.zeros_like(top) + i * columns.TAPS + j


@triton.jit
def pool(
    x: tl.tuple,
    y: tl.tuple,
    kept: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    rule: tl.tuple,
    tiling: tl.tuple,
) -> None:
    n, c, h, w, exists = my_tile(tiling, rows.outputs, columns.outputs)
    exists = exists & (c < tiling.channels)
    top, bottom = _extent(rows, h)
    left, right = _extent(columns, w)
    worst: tl.constexpr = (
        0 if rule.MODE == "avg" else float("-inf" if rule.MODE == "max" else "inf")
    )
    result = tl.full(exists.shape, worst, tiling.SUM)
    # If nothing beats an infinity, the first real cell wins.
    i, j = _taps_before(rows, top, 0), _taps_before(columns, left, 0)
    winner = tl.broadcast_to(_name(top, left, i, j, rows, columns, rule), exists.shape)
    for down in range(rows.TAPS):
        row = top + down * rows.DILATION
        has_row = exists & (row >= 0) & (row < tl.minimum(bottom, rows.size))
        for across in range(columns.TAPS):
            column = left + across * columns.DILATION
            real = has_row & (column >= 0) & (column < tl.minimum(right, columns.size))
            value = tl.load(at(x, n, c, row, column), real, worst)
            if rule.MODE == "avg":
                result += value
            else:
                wins = (value > result if rule.MODE == "max" else value < result) | (value != value)
                result = tl.where(wins, value, result)
                winner = tl.where(wins, _name(top, left, down, across, rows, columns, rule), winner)
    if rule.MODE == "avg":
        result /= _divisor(rows, columns, h, w, rule).to(tiling.SUM)
    tl.store(at(y, n, c, h, w), result, exists)
    if kept is not None:
        tl.store(at(kept, n, c, h, w), winner, exists)


@triton.jit
def _window_over(windows: tl.tuple, cell: tl.tensor, earlier: tl.tensor) -> tl.tuple:
    """One of the windows that may hold a cell: its number, its start, the tap, and if it does."""
    output = _last_window(windows, cell) - earlier
    start, stop = _extent(windows, output)
    meets = (cell < stop) & ((cell - start) % windows.DILATION == 0)
    holds = meets & (output >= 0) & (output < windows.outputs)
    return output, start, (cell - start) // windows.DILATION, holds


@triton.jit
def pool_grad(
    dy: tl.tuple,
    dx: tl.tuple,
    kept: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    rule: tl.tuple,
    tiling: tl.tuple,
) -> None:
    n, c, row, column, exists = my_tile(tiling, rows.size, columns.size)
    exists = exists & (c < tiling.channels)
    total = tl.zeros(exists.shape, tiling.SUM)
    for up in range(rows.OVERLAP):
        h, top, i, has_row = _window_over(rows, row, up)
        for back in range(columns.OVERLAP):
            w, left, j, has_column = _window_over(columns, column, back)
            holds = exists & has_row & has_column
            gradient = tl.load(at(dy, n, c, h, w), holds, 0)
            if rule.MODE == "avg":
                total += gradient / _divisor(rows, columns, h, w, rule).to(tiling.SUM)
            else:
                winner = tl.load(at(kept, n, c, h, w), holds, 0)
                total += tl.where(
                    winner == _name(top, left, i, j, rows, columns, rule), gradient, 0
                )
    tl.store(at(dx, n, c, row, column), total, exists)
