"""The pooling micro-kernels. Each lane pools a plane of its own, so no lane looks at another."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from convpool.simd import (
    Array,
    Lanes,
    Value,
    Variable,
    constant,
    fma,
    kernel,
    loop,
    minimum,
    select,
    when,
)

# Targets lie along h and w, and their sources along H and W. Both have planes along a and v.
TABLES = "hx ex wx fx"


class Block(NamedTuple):
    """Several vectors share each walk through the tables."""

    vectors: int
    width: int


@contextmanager
def _each_target(out: Array, block: Block) -> Iterator[tuple[Value, Value, Value, list[Lanes]]]:
    planes, height, width, length = out.shape
    with (
        loop(planes) as a,
        loop(height) as h,
        loop(width) as w,
        loop(length, step=block.vectors * block.width) as v,
    ):
        starts = [minimum(v + i * block.width, length - block.width) for i in range(block.vectors)]
        yield a, h, w, [Lanes(start, block.width) for start in starts]


@contextmanager
def _each_source(h: Value, w: Value, *tables: Array) -> Iterator[tuple[Value, Value, Value]]:
    """The row, the column and the code of each source that is linked to the target (h, w)."""
    row_ends, rows, column_ends, columns = tables
    first_column, end_column = column_ends[w, 0], column_ends[w, 1]
    with loop(row_ends[h, 1], start=row_ends[h, 0]) as i:
        row, row_code = rows[i, 0], rows[i, 1]
        with loop(end_column, start=first_column) as j:
            yield row, columns[j, 0], row_code + columns[j, 1]


@kernel(f"ahwv aHWv ahwv {TABLES}", fixed="vx")
def average(out: Array, x: Array, divisor: Array | None, *tables: Array, block: Block) -> None:
    with _each_target(out, block) as (a, h, w, vectors):
        sums = {v: Variable(constant(0, x.dtype, block.width)) for v in vectors}
        with _each_source(h, w, *tables) as (row, column, _):
            for v in vectors:
                sums[v].value += x[a, row, column, v]
        for v in vectors:
            out[a, h, w, v] = sums[v].value / divisor[a, h, w, v] if divisor else sums[v].value


@kernel(f"ahwv aHWv aHWv {TABLES}", fixed="vx")
def spread(dx: Array, dy: Array, share: Array | None, *tables: Array, block: Block) -> None:
    """The gradient of `average`: each cell collects its share from every window that holds it."""
    with _each_target(dx, block) as (a, h, w, vectors):
        sums = {v: Variable(constant(0, dx.dtype, block.width)) for v in vectors}
        with _each_source(h, w, *tables) as (row, column, _):
            for v in vectors:
                gradient, so_far = dy[a, row, column, v], sums[v].value
                sums[v].value = (
                    fma(gradient, share[a, row, column, v], so_far) if share else so_far + gradient
                )
        for v in vectors:
            dx[a, h, w, v] = sums[v].value


@kernel(f"ahwv aHWv ahwv {TABLES}", fixed="vx")
def choose(
    out: Array, x: Array, choices: Array | None, *tables: Array, block: Block, largest: bool
) -> None:
    """Max or min pooling. A NaN wins; of equal values the first does, as in PyTorch."""
    worst = constant(-math.inf if largest else math.inf, x.dtype, block.width)
    code_type = _code_type(x, choices)
    row_ends, rows, column_ends, columns = tables
    with _each_target(out, block) as (a, h, w, vectors):
        best = {v: Variable(worst) for v in vectors}
        first_code = Variable(-1)  # for a window without a real cell
        if choices:
            with when((row_ends[h, 0] < row_ends[h, 1]) & (column_ends[w, 0] < column_ends[w, 1])):
                first_code.value = rows[row_ends[h, 0], 1] + columns[column_ends[w, 0], 1]
        chosen = {v: Variable(first_code.value.to(code_type).splat(block.width)) for v in vectors}

        with _each_source(h, w, *tables) as (row, column, code):
            for v in vectors:
                value, so_far = x[a, row, column, v], best[v].value
                wins = (value > so_far if largest else value < so_far) | value.is_nan()
                best[v].value = select(wins, value, so_far)
                chosen[v].value = select(wins, code.to(code_type), chosen[v].value)
        for v in vectors:
            out[a, h, w, v] = best[v].value
            if choices:
                choices[a, h, w, v] = chosen[v].value


@kernel(f"ahwv aHWv aHWv {TABLES}", fixed="vx")
def route(dx: Array, dy: Array, choices: Array, *tables: Array, block: Block) -> None:
    """The gradient of `choose`: each cell collects from the windows that chose it."""
    code_type = _code_type(dx, choices)
    with _each_target(dx, block) as (a, h, w, vectors):
        sums = {v: Variable(constant(0, dx.dtype, block.width)) for v in vectors}
        with _each_source(h, w, *tables) as (row, column, code):
            for v in vectors:
                chosen = choices[a, row, column, v].to(code_type).equals(code.to(code_type))
                sums[v].value += select(chosen, dy[a, row, column, v], 0)
        for v in vectors:
            dx[a, h, w, v] = sums[v].value


def _code_type(x: Array, choices: Array | None) -> np.dtype:
    """In registers a code is as wide as a value, so that one comparison's result selects both."""
    return np.dtype(f"i{max(x.dtype.itemsize, choices.dtype.itemsize if choices else 0)}")
