"""One pooling pass over one tile: stage its operands, and launch the kernel on each piece."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from convpool.cpu.pool.kernels import Pattern, PlaneWalk, average, choose, route, spread
from convpool.cpu.pool.links import LONGEST_PERIOD, UNPOOLED, Linked, LinkedPiece
from convpool.cpu.tiles.axes import ceil_div, even_share, fitting_width, full_width
from convpool.cpu.tiles.staging import staged_input, staged_output
from convpool.simd import Span, View, run

MOST_VECTORS = 4
MOST_UNROLLED = 64  # links times vectors


class Sides(NamedTuple):
    """What a pooling kernel works on."""

    targets: View
    sources: View
    extra: View | None  # the choices of max pooling, or the divisors of average pooling

    def part(self, spans: dict[str, Span]) -> Sides:
        return Sides(self.targets[spans], self.sources[spans], self.extra and self.extra[spans])


@dataclass(frozen=True)
class PoolingPass:
    """One pooling over some of the axes h and w, with `lane_axis` in the lanes."""

    axes: str
    lane_axis: str
    mode: str
    backward: bool

    def record(self, out: View, x: View, extra: View | None, links: dict[str, Linked]) -> None:
        with ExitStack() as staging:
            sides = self._as_kernels_name_them(self._staged(Sides(out, x, extra), staging))
            rows, columns = (links[axis] if axis in self.axes else UNPOOLED for axis in "hw")
            for some_rows, some_columns in itertools.product(rows.pieces, columns.pieces):
                part = sides.part({"h": _targets(some_rows), "w": _targets(some_columns)})
                self._launch(part, some_rows, some_columns)

    def _staged(self, sides: Sides, staging: ExitStack) -> Sides:
        """Each is made contiguous along the lanes. What is written goes back when staging ends."""
        sources, extra = staged_input(sides.sources, self.lane_axis), sides.extra
        targets = staging.enter_context(staged_output(sides.targets, self.lane_axis))
        if extra and self.mode != "avg":
            if self.backward:  # the forward pass writes the choices, and this one reads them
                extra = staged_input(extra, self.lane_axis)
            else:
                extra = staging.enter_context(staged_output(extra, self.lane_axis))
        return Sides(targets, sources, extra)

    def _as_kernels_name_them(self, sides: Sides) -> Sides:
        """A kernel knows an axis by the part that it plays, and not by what it counts.

        v     the planes that lie side by side in the lanes
        a     the longest other axis that is not pooled; any more (A, B) are loops around it
        h, w  the pooled axes of the targets
        H, W  those of the sources, which have other sizes
        """
        shape = sides.targets.shape
        planes = [axis for axis in shape if axis not in self.axes + self.lane_axis]
        planes.sort(key=shape.__getitem__, reverse=True)
        for_targets = {self.lane_axis: "v", **dict(zip(planes, "aAB", strict=False))}
        for_sources = for_targets | {axis: axis.upper() for axis in self.axes}
        # There is a choice or a divisor for each window, and backwards the windows are the sources.
        for_extra = for_sources if self.backward else for_targets
        return Sides(
            _renamed(sides.targets, for_targets),
            _renamed(sides.sources, for_sources),
            sides.extra and _renamed(sides.extra, for_extra),
        )

    def _launch(self, sides: Sides, rows: LinkedPiece, columns: LinkedPiece) -> None:
        """Links that repeat are compiled into the kernel. It looks up any others in tables."""
        if rows.pattern and columns.pattern and _links(rows, columns) <= MOST_UNROLLED:
            (down, top), (across, left) = _from_zero(rows.pattern), _from_zero(columns.pattern)
            sides = sides.part({"H": _sources(rows, top), "W": _sources(columns, left)})
            vectors = min(MOST_VECTORS, MOST_UNROLLED // _links(rows, columns))
            self._run(sides, [], _walk(sides.targets, vectors, (down, across)))
        else:
            tables = [rows.table("h"), columns.table("w")]
            self._run(sides, tables, _walk(sides.targets, MOST_VECTORS, None))

    def _run(self, sides: Sides, tables: list[View], walk: PlaneWalk) -> None:
        if self.mode == "avg":
            run(spread if self.backward else average, *sides, *tables, walk=walk)
        elif self.backward:
            run(route, *sides, *tables, walk=walk)
        else:
            run(choose, *sides, *tables, walk=walk, largest=self.mode == "max")


def _renamed(view: View, names: dict[str, str]) -> View:
    return view.rename("".join(names), "".join(names.values()))


def _walk(targets: View, most_vectors: int, patterns: tuple[Pattern, Pattern] | None) -> PlaneWalk:
    planes = targets.shape["v"]
    width = fitting_width(planes, full_width(targets))
    vectors = even_share(ceil_div(planes, width), most_vectors)
    return PlaneWalk(width, min(planes, width * vectors), patterns)


def _links(rows: LinkedPiece, columns: LinkedPiece) -> int:
    """How many the kernel would unroll. A target that has none still takes a store."""
    assert rows.pattern and columns.pattern
    down, across = (sum(max(len(x), 1) for x in p.links) for p in (rows.pattern, columns.pattern))
    return down * across


def _from_zero(pattern: Pattern) -> tuple[Pattern, int]:
    """The pattern with its first source at 0, so that tiles share its code; and where that was."""
    first = min(source for links in pattern.links for source, _ in links)
    moved = tuple(
        tuple((source - first, code) for source, code in links) for links in pattern.links
    )
    return pattern._replace(links=moved), first


def _targets(piece: LinkedPiece) -> Span:
    return Span(piece.first, len(piece.sources))


def _sources(piece: LinkedPiece, first: int) -> Span:
    last = max(each.positions[-1] for each in piece.sources[-LONGEST_PERIOD:] if each.positions)
    return Span(first, last - first + 1)
