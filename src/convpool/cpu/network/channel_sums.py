"""Sums over all the pixels of each channel, accurate enough for statistics."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from convpool.cpu.network.frame import FLOAT, shares
from convpool.cpu.tiles.axes import cast_roles, fitting_width, full_width, simplify
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.sums import total
from convpool.simd import (
    CACHE_LINE,
    Array,
    Lanes,
    Value,
    Variable,
    View,
    constant,
    kernel,
    loop,
    minimum,
    recorder,
    repeat,
    run,
    tiles,
)

DOUBLE = np.dtype(np.float64)
ROWS_AT_ONCE = 32  # summed in the type of the terms, and then added to sums in float64


Terms = Callable[..., tuple[Value, Value]]


@kernel("mc arc", fixed="c")
def _add_to_sums(sums: Array, *inputs: Array, terms: Terms, dtype: np.dtype, width: int) -> None:
    planes, rows, channels = inputs[0].shape

    def new_sums(a: Value, first_row: Value, lanes: Lanes) -> list[Value]:
        partial = [Variable(constant(0, dtype, width)) for _ in range(2)]
        with loop(minimum(first_row + ROWS_AT_ONCE, rows), start=first_row) as r:
            for so_far, term in zip(partial, terms(*(x[a, r, lanes] for x in inputs)), strict=True):
                so_far.value += term
            # The processor does not foresee this walk down the columns.
            for x, line in itertools.product(inputs, range(0, width, CACHE_LINE // FLOAT.itemsize)):
                x.from_(a, r + ROWS_AT_ONCE, lanes.start + line).prefetch()
        return [sums[m, lanes] + so_far.value.to(DOUBLE) for m, so_far in enumerate(partial)]

    with loop(planes) as a, loop(rows, step=ROWS_AT_ONCE) as first_row:
        # The last vector overlaps the one before, so it must be read before that is written.
        last = Lanes(channels - width, width)
        last_sums = new_sums(a, first_row, last)
        with loop(last.start, step=width) as c:
            lanes = Lanes(c, width)
            sums[0, lanes], sums[1, lanes] = new_sums(a, first_row, lanes)
        sums[0, last], sums[1, last] = last_sums


def channel_sums(terms: Terms, x: View, *others: View, dtype: np.dtype = FLOAT) -> View:
    """A stage in which each worker (q) sums two terms (m) for each channel, over its pixels."""
    program = recorder()
    sums = program.allocate(DOUBLE, {"q": program.workers, "m": 2, "c": x.shape["c"]}, shared=True)
    with repeat([program.workers], parallel=True) as (worker,):
        fill(sums.at(q=worker))
    # The channels are kept out of `simplify`, which would drop a single one.
    images = [view for view in (x, *others) if "n" in view.shape]
    flat, axes = simplify([view.at(c=0) for view in images])
    shaped = iter(
        View(v.buffer, v.offset, {**v.shape, "c": x.shape["c"]}, {**v.strides, "c": 1})
        for v in flat
    )
    views = [next(shaped) if "n" in view.shape else view for view in (x, *others)]
    width = fitting_width(x.shape["c"], 2 * full_width(x))
    for tile in tiles(shares(views[0], axes), parallel=True):
        operands = cast_roles([view[tile] for view in views], axes, "ar")
        run(
            _add_to_sums,
            sums.at(q=program.worker),
            *operands,
            terms=terms,
            dtype=dtype,
            width=width,
        )
    program.barrier()
    return sums


def over_workers(sums: View) -> View:
    result = recorder().allocate(DOUBLE, {axis: sums.shape[axis] for axis in "mc"})
    total(result, sums)
    return result
