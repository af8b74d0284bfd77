"""One pooling pass over one tile: stage its operands, and launch the kernel on each piece."""

import itertools
from dataclasses import dataclass

from convpool.cpu.pool import kernels as pool_kernels
from convpool.cpu.pool.kernels import Pattern, Walk
from convpool.cpu.pool.links import LONGEST_PERIOD, UNPOOLED, Linked, Piece
from convpool.cpu.tiles.axes import ceil_div, even_share, fitting_width, full_width
from convpool.cpu.tiles.staging import staged_input, staged_output
from convpool.simd import Span, View, run

MOST_VECTORS = 4
MOST_UNROLLED = 64  # links times vectors


@dataclass(frozen=True)
class Pass:
    """One pooling over some of the axes h and w, with the axis `lanes` in the lanes."""

    axes: str
    lanes: str
    mode: str
    backward: bool

    def record(self, out: View, x: View, extra: View | None, links: dict[str, Linked]) -> None:
        """`extra` holds the choices of max pooling, or the divisors of average pooling."""
        x = staged_input(x, self.lanes)
        with staged_output(out, self.lanes) as target:
            if extra is None or self.mode == "avg":
                self._each_piece(target, x, extra, links)
            elif self.backward:
                self._each_piece(target, x, staged_input(extra, self.lanes), links)
            else:
                with staged_output(extra, self.lanes) as choices:
                    self._each_piece(target, x, choices, links)

    def _each_piece(self, out: View, x: View, extra: View | None, links: dict[str, Linked]) -> None:
        # An axis that this pass does not pool is one more axis of planes.
        others = [axis for axis in out.shape if axis not in self.axes + self.lanes]
        others.sort(key=out.shape.__getitem__, reverse=True)
        old, new = self.lanes + "".join(others), "vaAB"[: 1 + len(others)]
        out, x = out.rename(old, new), x.rename(old, new).rename("hw", "HW")
        extra = extra and extra.rename(old, new).rename("hw", "HW" if self.backward else "hw")

        pieces = ((links[axis] if axis in self.axes else UNPOOLED).pieces for axis in "hw")
        for rows, columns in itertools.product(*pieces):
            part = {
                "h": Span(rows.first, len(rows.sources)),
                "w": Span(columns.first, len(columns.sources)),
            }
            self._launch(out[part], x, extra and extra[part], rows, columns)

    def _launch(self, out: View, x: View, extra: View | None, rows: Piece, columns: Piece) -> None:
        tables: list[View] = []
        patterns, vectors = None, MOST_VECTORS
        if (
            rows.pattern
            and columns.pattern
            and (size := _size(rows.pattern) * _size(columns.pattern)) <= MOST_UNROLLED
        ):
            (down, top), (across, left) = _from_zero(rows.pattern), _from_zero(columns.pattern)
            patterns, vectors = (down, across), min(vectors, MOST_UNROLLED // size)
            part = {"H": _sources(rows, top), "W": _sources(columns, left)}
            x, extra = x[part], extra and extra[part]
        else:
            tables = [rows.table("h"), columns.table("w")]

        length = out.shape["v"]
        width = fitting_width(length, full_width(out))
        walk = Walk(
            width, min(length, width * even_share(ceil_div(length, width), vectors)), patterns
        )
        if self.mode == "avg":
            run(
                pool_kernels.spread if self.backward else pool_kernels.average,
                out,
                x,
                extra,
                *tables,
                walk=walk,
            )
        elif self.backward:
            run(pool_kernels.route, out, x, extra, *tables, walk=walk)
        else:
            run(pool_kernels.choose, out, x, extra, *tables, walk=walk, largest=self.mode == "max")


def _size(pattern: Pattern) -> int:
    return sum(max(len(links), 1) for links in pattern.links)


def _from_zero(pattern: Pattern) -> tuple[Pattern, int]:
    """The pattern with its first source at 0, so that tiles share its code; and where that was."""
    first = min(source for links in pattern.links for source, _ in links)
    moved = tuple(
        tuple((source - first, code) for source, code in links) for links in pattern.links
    )
    return pattern._replace(links=moved), first


def _sources(piece: Piece, first: int) -> Span:
    last = max(each.positions[-1] for each in piece.sources[-LONGEST_PERIOD:] if each.positions)
    return Span(first, last - first + 1)
