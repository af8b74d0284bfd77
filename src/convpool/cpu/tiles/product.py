"""The micro-kernel of every convolution that mixes channels: a matrix product through tables.

    out[place, k] = Σ over taps of  a[place, tap] × b[tap, k]

Convolution is this product with pixels as places and a window's cells as taps; its weight
gradient swaps the two. The matrix `a` is never built: `a[place, tap]` lies at the place's offset
plus the tap's, and two small tables hold those offsets. `multiplying` makes them from views.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from convpool.cpu.tiles.axes import ceil_div, even_share
from convpool.cpu.tiles.elementwise import Function, side_by_side
from convpool.cpu.tiles.prefetching import BURST, fetch_some
from convpool.simd import (
    INT,
    Array,
    Lanes,
    Machine,
    Value,
    Variable,
    constant,
    kernel,
    loop,
    minimum,
    recorder,
    resize,
)

MOST_ROWS = 8  # each row needs an address register, and x86 has few


class Registers(NamedTuple):
    """The sums that stay in registers: rows × columns vectors."""

    rows: int
    columns: int
    width: int
    last_width: int  # the lanes of the last column that `out` has room for


@kernel("gkl gkl gl gkl prx ty pz WX", fixed="klrxyzWX")
def product(
    out: Array,
    start: Array | None,
    a: Array,
    b: Array,
    places: Array,  # offsets into (a, out)
    taps: Array,  # offsets into (a, b)
    ends: Array,  # which of the taps each block of places takes
    wishes: Array | None,
    *,
    registers: Registers,
    add: bool,
    finish: Function,
) -> None:
    """A block of rows × columns sums stays in registers while the taps go by.

    Each tap loads rows + columns values and does rows × columns multiply-adds with them, which is
    what lets the multipliers, not the loads, set the pace. An operand whose lane stride is 0 is
    broadcast, so the same code serves whichever axis lies in the lanes. Along g lie separate
    products of one shape.
    """
    rows, columns, width, last_width = registers
    lanes, zero = Lanes(0, width), constant(0, out.dtype, width)
    with loop(out.shape[0]) as g, loop(places.shape[0]) as block:
        a_rows = [a.from_(g).shift(places[block, row, 0].to(INT)) for row in range(rows)]
        starts = [start[g, k, lanes] if start else zero for k in range(columns)]
        sums = [[Variable(value) for value in starts] for _ in range(rows)]

        b_of_g = b.from_(g)
        with _each_tap(ends[block, 0], ends[block, 1], wishes) as tap:
            a_offset, b_row = taps[tap, 0].to(INT), b_of_g.shift(taps[tap, 1].to(INT))
            a_value = functools.cache(lambda row: a_rows[row].shift(a_offset)[0, lanes])
            b_value = functools.cache(lambda k: b_row[0, k, lanes])
            for row, k in _cheapest_order(rows, columns):
                sums[row][k].add_product(a_value(row), b_value(k))

        out_rows = [out.from_(g).shift(places[block, row, 1].to(INT)) for row in range(rows)]
        cells = list(itertools.product(range(rows), range(columns)))
        kept = [width] * (columns - 1) + [last_width]
        if add:  # all loads come before any store, since the table may end by repeating a place
            for row, k in cells:
                sums[row][k].value += resize(out_rows[row][0, k, Lanes(0, kept[k])], width)
        results = side_by_side(finish, [sums[row][k].value for row, k in cells])
        for (row, k), result in zip(cells, results, strict=True):
            out_rows[row][0, k, Lanes(0, kept[k])] = resize(result, kept[k])


@contextmanager
def _each_tap(first: Value, end: Value, wishes: Array | None) -> Iterator[Value]:
    """A cache line for each tap is about as much as the memory can deliver."""
    with loop(end, start=first, step=BURST) if wishes else nullcontext(first) as start:
        fetch_some(wishes)
        with loop(minimum(start + BURST, end) if wishes else end, start=start) as tap:
            yield tap


def _cheapest_order(rows: int, columns: int) -> list[tuple[int, int]]:
    """Keep the shorter side in registers, and pass the longer through a single one."""
    cells = list(itertools.product(range(rows), range(columns)))
    return cells if columns <= rows else sorted(cells, key=lambda cell: cell[1])


def block_columns(machine: Machine, columns: int, b_is_vector: bool) -> int:
    """The width of the block in registers, when `out` has so many columns in all."""
    if machine.registers < 32:
        return even_share(columns, 2 + columns % 2 if b_is_vector else 6)
    if not b_is_vector or columns <= 5:
        return even_share(columns, 8)
    # These widths are about equally fast, so take one whose panels two workers can share evenly.
    return min((4, 5, 3), key=lambda width: ceil_div(columns, 2 * width) * width)


def block_rows(machine: Machine, columns: int) -> int:
    """As many rows as leave registers for the operands."""
    fits = range(1, MOST_ROWS + 1)
    return max(r for r in fits if r * columns + min(r, columns) + 1 <= machine.registers)


def rows_for(places: int, columns: int) -> int:
    """The last block repeats a place to fill itself up, so fewer rows may waste less."""
    most = even_share(places, block_rows(recorder().machine, columns))
    # A block costs about a fifth of a row more than its rows, and needs 16 sums to hide its loads.
    choices = [rows for rows in range(most, 0, -1) if rows == most or rows * columns >= 16]
    return min(choices, key=lambda rows: ceil_div(places, rows) * (rows + 0.2))


def panel_width(k: int, lanes: int) -> int:
    """How many output channels one block holds, when they lie in the lanes."""
    return lanes * block_columns(recorder().machine, ceil_div(k, lanes), b_is_vector=True)
