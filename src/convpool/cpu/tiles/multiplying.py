"""From views with named axes to calls of the `product` kernel.

The axes that `out` lacks are summed over: they are the taps. `b` and `out` have the axis k, and
`a` does not. Those that `a` shares with `out` alone are the places. Any of the three kinds can lie
in the lanes, and there is a method for each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convpool.cpu.tiles.axes import ceil_div, even_share, fitting_width, full_width
from convpool.cpu.tiles.elementwise import Function, apply, identity
from convpool.cpu.tiles.prefetching import wishes
from convpool.cpu.tiles.product import Registers, block_columns, panel_width, product, rows_for
from convpool.cpu.tiles.product_tables import Real, Walk, tables
from convpool.simd import Run, Tile, View, extremes, recorder, round_up, run, runs, tiles


@dataclass(frozen=True)
class Product:
    """out = finish(start + Σ a × b) or, with `add`, out += Σ a × b.

    A `b` that is packed into panels has k within a panel, and an axis p across them.
    """

    out: View
    a: View
    b: View
    start: View | None = None
    finish: Function = identity
    add: bool = False
    chain: int = 1024  # rounding errors grow with a running sum, so it restarts this often
    real: tuple[Real, ...] = ()  # elsewhere `a` is known to be zero, and may be skipped

    def record(self, lanes: str) -> None:
        if lanes == "k":
            self._with_k_in_lanes()
        elif lanes in self.out.shape:
            self._with_places_in_lanes(lanes)
        else:
            self._with_taps_in_lanes(lanes)

    def _with_k_in_lanes(self) -> None:
        """`a` is broadcast. `b` and `start` come in whole vectors, even where `out` does not."""
        width = full_width(self.out)
        panel = (
            self.b.shape["k"] if "p" in self.b.shape else panel_width(self.out.shape["k"], width)
        )
        for piece in self._pieces(panel, follow=self.b):
            k = piece.out.shape["k"]
            for view in filter(None, (piece.b, piece.start)):
                view.part("k", 0, round_up(k, width)).check_bounds()
            out, b = _in_vectors(piece.out, k), _in_vectors(piece.b, k)
            replace(piece, out=out, b=b, start=piece.start and _in_vectors(piece.start, k)).launch(
                width
            )

    def _with_places_in_lanes(self, axis: str) -> None:
        """`b` is broadcast. The last vector of places may overlap its neighbour."""
        width = fitting_width(self.out.shape[axis], full_width(self.out))
        columns = block_columns(recorder().machine, self.out.shape["k"], b_is_vector=False)
        overlaps = self.out.shape[axis] % width > 0  # then nothing can be added twice
        for piece in self._pieces(columns, follow=self.a, in_one_go=overlaps):
            piece.launch(width, axis)

    def _with_taps_in_lanes(self, axis: str) -> None:
        """Nothing is broadcast. `out` keeps the lanes' sums apart, along its axis l."""
        for out, a, b in whole_vectors(self.out, self.a, self.b, axis):
            part = replace(self, out=out, a=a, b=b)
            for piece in part._pieces(even_share(out.shape["k"], 4), follow=a):
                piece.launch(out.shape["l"])

    def _pieces(self, columns: int, follow: View, in_one_go: bool = False) -> Iterator[Piece]:
        """k goes by in panels and the taps in chunks, so that one piece of `b` stays in cache."""
        taps = self._taps(follow)
        tap_bytes = columns * self.b.dtype.itemsize * self.b.shape.get("l", 1)
        most = min(_room_for_b() // tap_bytes, self.chain)
        is_cut = not in_one_go and most < math.prod(taps.values())
        chunks = _chunks(taps, most, first_apart=not self.add) if is_cut else {}
        whole, k = (
            Piece(
                self.out,
                self.a,
                self.b,
                self.start,
                self.finish,
                self.add,
                "".join(taps),
                self.real,
            ),
            self.out.shape["k"],
        )
        # Separate products go one after another, unless one call of the kernel can do them all.
        separate = [
            x for x in self.out.shape if x in self.a.shape and x in self.b.shape and x != "l"
        ]
        for one in tiles(
            {x: runs(self.out.shape[x], 1) for x in separate if is_cut or k > columns}
        ):
            for panel, b in each_panel(self.b[one], k, columns):
                piece = replace(
                    whole,
                    out=self.out[one][panel],
                    a=self.a[one],
                    b=b,
                    start=self.start and self.start[one][panel],
                )
                yield from (piece.over(chunk) for chunk in tiles(chunks)) if is_cut else [piece]
        if is_cut and self.finish is not identity:
            apply(self.finish, self.out, self.out)

    def _taps(self, follow: View) -> dict[str, int]:
        """The summed axes, in the order of the operand that is read as vectors."""
        order = [axis for axis in follow.order if axis not in self.out.shape]
        if self.real:  # chunks should cut across channels or images, and leave the windows whole
            order.sort(key=lambda axis: axis not in "cn")
        return {x: self.a.shape[x] for x in order if x in self.a.shape and x in self.b.shape}


@dataclass(frozen=True)
class Piece:
    """As much of a product as one call of the kernel does."""

    out: View
    a: View
    b: View
    start: View | None
    finish: Function
    add: bool
    tap_axes: str
    real: tuple[Real, ...]

    def over(self, chunk: Tile) -> Piece:
        """Just some of the taps. All chunks but the first add to what is there."""
        add = self.add or any(extremes(span.start)[1] for span in chunk.values())
        cut = {axis for axis, span in chunk.items() if span.size < self.a.shape[axis]}
        real = tuple(axis for axis in self.real if not cut & {axis.position, axis.tap})
        start = None if add else self.start
        return Piece(
            self.out, self.a[chunk], self.b[chunk], start, identity, add, self.tap_axes, real
        )

    def launch(self, width: int, place_in_lanes: str = "") -> None:
        out, a, b = self.out, self.a, self.b
        for view in (out, a, b):
            view.check_bounds()  # in full, since the kernel sees only their first elements
        place_axes = [axis for axis in a.order if axis in out.shape and axis not in b.shape]
        if self.real:  # a block that runs across images or channels meets the padding all at once
            place_axes.sort(key=lambda axis: axis in "cn")
        places = tuple(_walk(x, width if x == place_in_lanes else 1, a, out) for x in place_axes)
        taps = tuple(_walk(axis, 1, a, b) for axis in self.tap_axes)
        rows = rows_for(math.prod(ceil_div(w.size, w.step) for w in places), out.shape["k"])
        lookups = map(recorder().table, ("prx", "ty", "pz"), tables(places, taps, rows, self.real))

        if place_in_lanes:
            out, a = (view.windows(place_in_lanes, "l", width, step=1) for view in (out, a))
        origin = dict.fromkeys([*place_axes, *self.tap_axes], 0)
        operands = out.at(**origin), self.start, a.at(**origin), b.at(**origin), *lookups
        registers = Registers(rows, out.shape["k"], width, out.shape["l"])
        run(product, *operands, wishes(), registers=registers, add=self.add, finish=self.finish)


def _room_for_b() -> int:
    return recorder().machine.l1_bytes * 2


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


def _in_vectors(view: View, k: int) -> View:
    """k then counts vectors, and l the lanes that all of them have."""
    width = full_width(view)
    return view.part("k", 0, k).windows("k", "l", (k - 1) % width + 1, step=width)


def _walk(axis: str, step: int, first: View, second: View) -> Walk:
    return Walk(axis, first.shape[axis], step, (first.strides[axis], second.strides[axis]))
