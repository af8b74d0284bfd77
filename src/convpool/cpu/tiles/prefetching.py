"""Fetches what a later kernel will need while an earlier one multiplies.

A product keeps the multipliers busy and leaves the memory idle, and a copy does the opposite. So
a plan names the arrays that it is `expecting`, and the product will `fetch_some` of them as it
goes. These are only hints: no address can do harm, and no result depends on them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from convpool.cpu.tiles.axes import simplify
from convpool.simd import CACHE_LINE, INT, Array, Tile, View, kernel, recorder, run, when

BURST = 8  # cache lines that are asked for at a time
MOST_WISHES = 16
LEAST_BYTES = 8 << 10  # of an array that is worth the trouble

# Each worker has a stack of wishes, each for some rows of bytes. Entry 0 holds the stack's height.
ADDRESS, ROW_END, ROWS_LEFT, ROW_BYTES, ROW_STEP = range(5)

# The stack, and how many wishes the enclosing code has on it.
_wishes: ContextVar[tuple[View | None, int]] = ContextVar("wishes", default=(None, 0))


def wishes() -> View | None:
    """For a kernel to pass to `fetch_some`."""
    return _wishes.get()[0]


@contextmanager
def expecting(*views: View) -> Iterator[None]:
    """The kernels recorded inside fetch these in turn. They may reach past their buffers."""
    stack, height = _wishes.get()
    large = [view for view in views if view.size * view.dtype.itemsize >= LEAST_BYTES]
    for view in reversed(large[: MOST_WISHES - height]):
        stack = stack or recorder().allocate(INT, {"W": 1 + MOST_WISHES, "X": 5})
        height += 1
        _wish_for(view, stack, height)
    token = _wishes.set((stack, height))
    yield
    _wishes.reset(token)


def following(view: View, tile: Tile, axis: str) -> View:
    """The tile after this one along an axis."""
    size = tile[axis].size
    return view[tile].part(axis, size, size)


def _wish_for(view: View, stack: View, height: int) -> None:
    """Only the two innermost axes count, after those that follow each other are merged."""
    (flat,), axes = simplify([view])
    size, row, rows = view.dtype.itemsize, axes[-1], axes[-2:-1]
    lengths = flat.shape.get(rows, 1), flat.shape[row] * flat.strides[row] * size
    buffer = view.buffer
    # The view may start past the end, so the kernel is given its place apart from its buffer.
    shift = view.offset if isinstance(view.offset, int) else view.offset.base
    anchor = View(buffer, view.offset + -shift, {}, {})
    settings = [height, shift * size, *lengths, flat.strides.get(rows, 0) * size]
    run(_push, stack, anchor, recorder().table("i", np.array(settings, INT)))


@kernel("WX i i", fixed="WX")
def _push(stack: Array, anchor: Array, settings: Array) -> None:
    height, shift, rows, row_bytes, row_step = (settings[i] for i in range(5))
    stack[0, 0], start = height, anchor.address + shift
    wish = [start, start + row_bytes, rows, row_bytes, row_step]
    for column, number in enumerate(wish):
        stack[height, column] = number


def fetch_some(stack: Array | None) -> None:
    """Inside a kernel: ask for the next few lines of the latest wish."""
    if stack is None:
        return
    height = stack[0, 0]
    with when(height > 0):
        wish = stack.from_(height)
        address = wish[0, ADDRESS]
        for line in range(BURST):
            Array.at_address(address, INT).prefetch(line * CACHE_LINE, level=2)
        wish[0, ADDRESS] = address + BURST * CACHE_LINE
        with when(address + BURST * CACHE_LINE >= wish[0, ROW_END]):
            wish[0, ROW_END] += wish[0, ROW_STEP]
            wish[0, ADDRESS] = wish[0, ROW_END] - wish[0, ROW_BYTES]
            wish[0, ROWS_LEFT] -= 1
            with when(wish[0, ROWS_LEFT] <= 0):
                stack[0, 0] = height - 1
