"""The micro-kernel of every convolution that mixes channels: a matrix product through tables.

    out[place, k] = Σ over taps of  a[place, tap] × b[tap, k]

Convolution is this product with pixels as places and a window's cells as taps; its weight
gradient swaps the two. The matrix `a` is never built: `a[place, tap]` lies at the place's offset
plus the tap's, and two small tables hold those offsets.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from convpool.cpu.tiles.axes import ceil_div, even_share, fitting_width, full_width
from convpool.cpu.tiles.elementwise import Function, apply, identity, side_by_side
from convpool.cpu.tiles.product_tables import Real, Walk, tables
from convpool.simd import (
    INT,
    Array,
    Lanes,
    Machine,
    Run,
    Tile,
    Variable,
    View,
    constant,
    extremes,
    kernel,
    loop,
    recorder,
    resize,
    round_up,
    run,
    runs,
    tiles,
)

MOST_ROWS = 8  # each row needs an address register, and x86 has few


@kernel("kl kl l kl prx ty pz", fixed="klrxyz")
def _product(
    out: Array,
    start: Array | None,
    a: Array,
    b: Array,
    places: Array,  # offsets into (a, out)
    taps: Array,  # offsets into (a, b)
    ends: Array,  # which of the taps each block of places takes
    *,
    rows: int,
    columns: int,
    width: int,
    last_width: int,  # the lanes of the last column that `out` has room for
    add: bool,
    finish: Function,
) -> None:
    """A block of rows × columns sums stays in registers while the taps go by.

    Each tap loads rows + columns values and does rows × columns multiply-adds with them, which is
    what lets the multipliers, not the loads, set the pace. An operand whose lane stride is 0 is
    broadcast, so the same code serves whichever axis lies in the lanes.
    """
    lanes, zero = Lanes(0, width), constant(0, out.dtype, width)
    with loop(places.shape[0]) as block:
        a_rows = [a.shift(places[block, row, 0].to(INT)) for row in range(rows)]
        starts = [start[k, lanes] if start else zero for k in range(columns)]
        sums = [[Variable(value) for value in starts] for _ in range(rows)]

        with loop(ends[block, 1], start=ends[block, 0]) as tap:
            a_offset, b_row = taps[tap, 0].to(INT), b.shift(taps[tap, 1].to(INT))
            a_value = functools.cache(lambda row: a_rows[row].shift(a_offset)[lanes])
            b_value = functools.cache(lambda k: b_row[k, lanes])
            for row, k in _cheapest_order(rows, columns):
                sums[row][k].add_product(a_value(row), b_value(k))

        out_rows = [out.shift(places[block, row, 1].to(INT)) for row in range(rows)]
        cells = list(itertools.product(range(rows), range(columns)))
        kept = [width] * (columns - 1) + [last_width]
        if add:  # all loads come before any store, since the table may end by repeating a place
            for row, k in cells:
                sums[row][k].value += resize(out_rows[row][k, Lanes(0, kept[k])], width)
        results = side_by_side(finish, [sums[row][k].value for row, k in cells])
        for (row, k), result in zip(cells, results, strict=True):
            out_rows[row][k, Lanes(0, kept[k])] = resize(result, kept[k])


def _cheapest_order(rows: int, columns: int) -> list[tuple[int, int]]:
    """Keep the shorter side in registers, and pass the longer through a single one."""
    cells = list(itertools.product(range(rows), range(columns)))
    return cells if columns <= rows else sorted(cells, key=lambda cell: cell[1])


def block_columns(machine: Machine, columns: int, b_is_vector: bool) -> int:
    """The width of the block in registers, when `out` has so many columns in all."""
    if machine.registers >= 32:
        return even_share(columns, 4 if b_is_vector else 8)
    return even_share(columns, 2 + columns % 2 if b_is_vector else 6)


def block_rows(machine: Machine, columns: int) -> int:
    """As many rows as leave registers for the operands."""
    fits = range(1, MOST_ROWS + 1)
    return max(r for r in fits if r * columns + min(r, columns) + 1 <= machine.registers)


def panel_width(k: int, lanes: int) -> int:
    """How many output channels one block holds, when they lie in the lanes."""
    return lanes * block_columns(recorder().machine, ceil_div(k, lanes), b_is_vector=True)


def multiply(
    out: View,
    a: View,
    b: View,
    lanes: str,
    start: View | None = None,
    add: bool = False,
    chain: int = 1024,
    real: tuple[Real, ...] = (),
    finish: Function = identity,
) -> None:
    """out = finish(start + Σ a × b), or out += Σ a × b, over the axes that `out` lacks.

    `b` and `out` have the axis k, and `a` does not. A `b` that is packed into panels has k within
    a panel and an axis p across them. `lanes` names the axis to vectorise: k, an axis of places,
    or one of the summed axes, in which case `out` keeps the lanes' sums apart along its axis l.
    Rounding errors grow with the length of a running sum, so a new one starts every `chain` taps.
    Where `a` is known not to be `real`, and so zero, the product may skip it.
    """
    k, parts = out.shape["k"], [(out, a, b)]
    if lanes == "k":
        columns = b.shape["k"] if "p" in b.shape else panel_width(k, full_width(out))
    elif lanes in out.shape:
        columns = block_columns(recorder().machine, k, b_is_vector=False)
    else:
        columns, parts, lanes = even_share(k, 4), whole_vectors(out, a, b, lanes), "l"

    # The taps go by in chunks and k in panels, so that one piece of `b` stays in cache.
    for out, a, b in parts:
        taps = _tap_sizes(out, a, b, lanes, real)
        fitting = (
            2 * recorder().machine.l1_bytes // (columns * b.dtype.itemsize * b.shape.get("l", 1))
        )
        overlapping = lanes == "w"  # such lanes cannot be added to
        most = math.prod(taps.values()) if overlapping else min(fitting, chain)
        for chunk in tiles(_chunks(taps, most, first_apart=not add)):
            adding = add or any(extremes(span.start)[1] for span in chunk.values())
            cut = {axis for axis, span in chunk.items() if span.size < taps[axis]}
            known = tuple(axis for axis in real if not cut & {axis.position, axis.tap})
            for panel, b_panel in each_panel(b, k, columns):
                start_panel = None if adding or start is None else start[panel]
                operands = out[panel], start_panel, a[chunk], b_panel[chunk]
                _multiply_panel(
                    *operands, "".join(taps), lanes, adding, known, identity if cut else finish
                )
        if most < math.prod(taps.values()) and finish is not identity:
            apply(finish, out, out)


def _tap_sizes(out: View, a: View, b: View, lanes: str, real: tuple[Real, ...]) -> dict[str, int]:
    """The summed axes, in the order of the operand that is read as vectors."""
    order = [axis for axis in (b if lanes == "k" else a).order if axis not in out.shape]
    if real:  # chunks should cut across channels or images, and leave the windows whole
        order.sort(key=lambda axis: axis not in "cn")
    return {axis: a.shape[axis] for axis in order if axis in a.shape and axis in b.shape}


def whole_vectors(out: View, a: View, b: View, axis: str) -> list[tuple[View, View, View]]:
    """Split a summed axis into vectors, and a narrower one for what is left: none may overlap."""
    parts = []
    for first, size, count in runs(a.shape[axis], full_width(out)):
        a_part, b_part = (x.part(axis, first, size * count).split(axis, "l", size) for x in (a, b))
        parts.append((out.part("l", 0, size), a_part, b_part))
    return parts


def each_panel(b: View, k: int, columns: int) -> Iterator[tuple[Tile, View]]:
    """Loop over spans of k, and the part of `b` for each, whether or not it is packed."""
    for panel in tiles({"k": runs(k, columns)}):
        first, size = panel["k"]
        yield panel, b.at(p=first // columns).part("k", 0, size) if "p" in b.shape else b[panel]


def _chunks(taps: dict[str, int], most: int, first_apart: bool) -> dict[str, list[Run]]:
    cuts = {}
    for axis, size in reversed(taps.items()):
        piece = even_share(size, max(most, 1))
        most //= size
        apart = [Run(0, piece), *runs(size - piece, piece, piece)]
        cuts[axis] = apart if first_apart else runs(size, piece)
    return dict(reversed(cuts.items()))


def _multiply_panel(
    out: View,
    start: View | None,
    a: View,
    b: View,
    tap_axes: str,
    lanes: str,
    add: bool,
    real: tuple[Real, ...],
    finish: Function,
) -> None:
    width, k = full_width(out), out.shape["k"]
    if lanes == "k":  # these two come in whole vectors, even where `out` does not
        b, start = (
            b.part("k", 0, round_up(k, width)),
            start and start.part("k", 0, round_up(k, width)),
        )
    for view in filter(None, (out, a, b, start)):
        view.check_bounds()  # in full, since the kernel sees only their first elements
    if lanes == "k":
        out, b = (_in_vectors(view, k, width) for view in (out, b))
        start = start and _in_vectors(start, k, width)
    elif lanes == "l":
        width = out.shape["l"]
    else:
        width = fitting_width(out.shape[lanes], width)

    place_axes = [axis for axis in a.order if axis in out.shape and axis not in b.shape]
    if real:  # a block that runs across images or channels meets the padding all at once
        place_axes.sort(key=lambda axis: axis in "cn")
    places = tuple(_walk(axis, width if axis == lanes else 1, a, out) for axis in place_axes)
    count = math.prod(ceil_div(walk.size, walk.step) for walk in places)
    columns = out.shape["k"]
    rows = even_share(count, block_rows(recorder().machine, columns))
    found = tables(places, tuple(_walk(axis, 1, a, b) for axis in tap_axes), rows, real)

    if lanes in place_axes:
        out, a = (view.windows(lanes, "l", width, step=1) for view in (out, a))
    origin = dict.fromkeys([*place_axes, *tap_axes], 0)
    operands = out.at(**origin), start, a.at(**origin), b.at(**origin)
    lookups = map(recorder().table, ("prx", "ty", "pz"), found)
    run(
        _product,
        *operands,
        *lookups,
        rows=rows,
        columns=columns,
        width=width,
        last_width=out.shape["l"],
        add=add,
        finish=finish,
    )


def _in_vectors(view: View, k: int, width: int) -> View:
    """k then counts vectors, and l the lanes that all of them have."""
    return view.part("k", 0, k).windows("k", "l", (k - 1) % width + 1, step=width)


def _walk(axis: str, step: int, first: View, second: View) -> Walk:
    return Walk(axis, first.shape[axis], step, (first.strides[axis], second.strides[axis]))
