"""The pooling micro-kernels. Each lane pools a plane of its own, so no lane looks at another.

Each kernel visits its targets, and combines the sources that are linked to each. Away from the
edges the links repeat, and are compiled in as a `Pattern`; elsewhere they are read from tables.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from convpool.simd import (
    Array,
    Lanes,
    Number,
    Value,
    Variable,
    constant,
    cover,
    fma,
    kernel,
    like,
    loop,
    maximum,
    select,
)

# Targets lie along h and w, and their sources along H and W. Both have planes along a and v.
TABLES = "hx wx"
COUNT, FIRST, STEP, FIRST_CODE, CODE_STEP = range(5)  # the columns (x) of those tables


class Pattern(NamedTuple):
    """The links of a few targets along one axis. The next few have the same, `step` further on."""

    links: tuple[tuple[tuple[int, int], ...], ...]  # for each target: (source, code), ...
    step: int


class PlaneWalk(NamedTuple):
    width: int  # lanes in a vector
    block: int  # planes that are pooled together, in several vectors
    patterns: tuple[Pattern, Pattern] | None


class Target(NamedTuple):
    place: tuple[Number, Number, Number]
    vectors: list[Lanes]
    sources: Iterator[tuple[tuple[Number, Number, Number], Number]]  # the place and code of each
    first_code: Number


def _targets(out: Array, tables: tuple[Array, ...], walk: PlaneWalk) -> Iterator[Target]:
    planes, height, width, length = out.shape
    periods = [len(pattern.links) for pattern in walk.patterns] if walk.patterns else [1, 1]
    with (
        loop(planes) as a,
        loop(height // periods[0]) as h,
        loop(width // periods[1]) as w,
        cover(length, walk.block) as v,
    ):
        offsets = [min(i, walk.block - walk.width) for i in range(0, walk.block, walk.width)]
        vectors = [Lanes(v + offset, walk.width) for offset in offsets]
        if walk.patterns:
            yield from _from_patterns(a, h, w, vectors, *walk.patterns)
        else:
            yield Target(
                (a, h, w), vectors, _from_tables(a, h, w, *tables), _first_code(h, w, *tables)
            )


def _from_patterns(
    a: Number, h: Number, w: Number, vectors: list[Lanes], rows: Pattern, columns: Pattern
) -> Iterator[Target]:
    for (i, row_links), (j, column_links) in itertools.product(
        enumerate(rows.links), enumerate(columns.links)
    ):
        sources = [
            ((a, h * rows.step + row, w * columns.step + column), row_code + column_code)
            for (row, row_code), (column, column_code) in itertools.product(row_links, column_links)
        ]
        place = a, h * len(rows.links) + i, w * len(columns.links) + j
        yield Target(place, vectors, iter(sources), sources[0][1] if sources else -1)


def _from_tables(
    a: Number, h: Number, w: Number, *tables: Array
) -> Iterator[tuple[tuple[Number, Number, Number], Number]]:
    rows, columns = tables
    down, across = ([row[0, x] for x in range(5)] for row in (rows.from_(h), columns.from_(w)))
    with _each_link(down) as (row, row_code), _each_link(across) as (column, column_code):
        yield (a, row, column), row_code + column_code


@contextmanager
def _each_link(links: list[Value]) -> Iterator[tuple[Value, Value]]:
    position, code = Variable(links[FIRST]), Variable(links[FIRST_CODE])
    with loop(links[COUNT]):
        yield position.value, code.value
        position.value += links[STEP]
        # Where adaptive pooling enlarges, a cell is tap 1 of one window and tap 0 of several.
        code.value = maximum(code.value + links[CODE_STEP], 0)


def _first_code(h: Number, w: Number, rows: Array, columns: Array) -> Number:
    has_a_cell = (rows[h, COUNT] > 0) & (columns[w, COUNT] > 0)
    return select(has_a_cell, rows[h, FIRST_CODE] + columns[w, FIRST_CODE], -1)


@kernel(f"ahwv aHWv ahwv {TABLES}", fixed="vx")
def average(out: Array, x: Array, divisor: Array | None, *tables: Array, walk: PlaneWalk) -> None:
    for target, vectors, sources, _ in _targets(out, tables, walk):
        sums = {v: Variable(constant(0, x.dtype, walk.width)) for v in vectors}
        for source, _ in sources:
            for v in vectors:
                sums[v].value += x[*source, v]
        for v in vectors:
            out[*target, v] = sums[v].value / divisor[*target, v] if divisor else sums[v].value


@kernel(f"ahwv aHWv aHWv {TABLES}", fixed="vx")
def spread(dx: Array, dy: Array, share: Array | None, *tables: Array, walk: PlaneWalk) -> None:
    """The gradient of `average`: each cell collects its share from every window that holds it."""
    for target, vectors, sources, _ in _targets(dx, tables, walk):
        sums = {v: Variable(constant(0, dx.dtype, walk.width)) for v in vectors}
        for source, _ in sources:
            for v in vectors:
                sums[v].value = fma(
                    dy[*source, v], share[*source, v] if share else 1, sums[v].value
                )
        for v in vectors:
            dx[*target, v] = sums[v].value


@kernel(f"ahwv aHWv ahwv {TABLES}", fixed="vx")
def choose(
    out: Array, x: Array, choices: Array | None, *tables: Array, walk: PlaneWalk, largest: bool
) -> None:
    """Max or min pooling. A NaN wins; of equal values the first does, as in PyTorch."""
    worst = constant(-math.inf if largest else math.inf, x.dtype, walk.width)
    code_type = _code_type(x, choices)
    for target, vectors, sources, first_code in _targets(out, tables, walk):
        best = {v: Variable(worst) for v in vectors}
        chosen = {v: Variable(_code(first_code, code_type).splat(walk.width)) for v in vectors}
        for source, code in sources:
            for v in vectors:
                value, so_far = x[*source, v], best[v].value
                wins = (value > so_far if largest else value < so_far) | value.is_nan()
                best[v].value = select(wins, value, so_far)
                chosen[v].value = select(wins, _code(code, code_type), chosen[v].value)
        for v in vectors:
            out[*target, v] = best[v].value
            if choices:
                choices[*target, v] = chosen[v].value


@kernel(f"ahwv aHWv aHWv {TABLES}", fixed="vx")
def route(dx: Array, dy: Array, choices: Array, *tables: Array, walk: PlaneWalk) -> None:
    """The gradient of `choose`: each cell collects from the windows that chose it."""
    code_type = _code_type(dx, choices)
    for target, vectors, sources, _ in _targets(dx, tables, walk):
        sums = {v: Variable(constant(0, dx.dtype, walk.width)) for v in vectors}
        for source, code in sources:
            for v in vectors:
                chosen = choices[*source, v].to(code_type).equals(_code(code, code_type))
                sums[v].value += select(chosen, dy[*source, v], 0)
        for v in vectors:
            dx[*target, v] = sums[v].value


def _code_type(x: Array, choices: Array | None) -> np.dtype:
    """In registers a code is as wide as a value, so that one comparison's result selects both."""
    return np.dtype(f"i{max(x.dtype.itemsize, choices.dtype.itemsize if choices else 0)}")


def _code(code: Number, dtype: np.dtype) -> Value:
    return like(constant(0), code).to(dtype)
