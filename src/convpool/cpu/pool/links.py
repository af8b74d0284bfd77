"""Which cells each pooling window holds along one axis, and which windows hold each cell.

Padding, dilation, `ceil_mode` and adaptive windows all end here, as ranges: the pooling
kernels only follow them. The backward pass follows the same links the other way.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convpool.cpu.pool.kernels import Pattern
from convpool.cpu.tiles.axes import ceil_div
from convpool.geometry import AdaptiveAxis, Axis
from convpool.simd import INT, Position, Span, View, extremes, recorder

# Beyond these, compiled-in links would make more code than they save time.
MOST_PATTERN_LINKS, LONGEST_PERIOD = 16, 4


class Sources(NamedTuple):
    """What one target is linked to. Being a range, a huge window costs no more than a small one."""

    positions: range
    first_code: int = 0
    code_step: int = 0

    def links(self) -> tuple[tuple[int, int], ...]:
        """The position and the code of each."""
        codes = (self.first_code + i * self.code_step for i in range(len(self.positions)))
        return tuple(zip(self.positions, codes, strict=True))

    def counted_from(self, origin: int) -> Sources:
        old = self.positions
        return self._replace(positions=range(old.start - origin, old.stop - origin, old.step))


class LinkedPiece(NamedTuple):
    """Some targets of a tile, with their links. Positions count from the tile's corner."""

    first: int
    sources: list[Sources]
    pattern: Pattern | None = None

    def table(self, axis: str) -> View:
        """A row for each target, with the columns that `kernels.py` names."""
        rows = [(len(at), at.start, at.step, code, step) for at, code, step in self.sources]
        return recorder().table(axis + "x", np.array(rows, INT))


class Linked(NamedTuple):
    source: Span  # the part of the other side that a span of targets leads to
    pieces: list[LinkedPiece]


# The links along an axis that a pass does not pool.
UNPOOLED = Linked(Span(0, 1), [LinkedPiece(0, [Sources(range(1))], Pattern((((0, 0),),), 1))])


@dataclass(frozen=True)
class WindowLinks:
    axis: Axis | AdaptiveAxis
    backward: bool = False
    code_step: int = 1  # a choice's code is its tap (or, if `absolute`, its cell) times this
    absolute: bool = False

    @property
    def targets(self) -> int:
        return self.axis.size if self.backward else self.axis.outputs

    @property
    def period(self) -> int:
        """Spans that start a multiple of this apart have the same links, within the `interior`."""
        return self.axis.stride if self.backward and isinstance(self.axis, Axis) else 1

    @property
    def interior(self) -> range:
        """The targets whose links repeat."""
        axis = self.axis
        if not isinstance(axis, Axis) or self.absolute:
            return range(0)
        if self.backward:  # cells that no window is missing from
            first, end = axis.span - axis.stride - axis.low, axis.outputs * axis.stride - axis.low
        else:  # windows that no cell is missing from
            first = ceil_div(axis.low, axis.stride)
            end = (axis.low + axis.size - axis.span) // axis.stride + 1
        return range(max(first, 0), min(end, self.targets))

    @property
    def far_from_edges(self) -> range:
        """The targets that have to do with whole windows only, which all have one divisor."""
        margin = longest_span(self.axis) if self.backward else 0
        return range(self.interior.start + margin, self.interior.stop - margin)

    def sources_read(self, targets: int) -> int:
        """About how many positions on the other side so many targets lead to."""
        cells, outputs, span = self.axis.size, self.axis.outputs, longest_span(self.axis)
        if self.backward:
            return min(ceil_div((targets + span) * outputs, cells), outputs)
        return min((targets - 1) * cells // outputs + span, cells)

    def link(self, targets: Span) -> Linked:
        first = extremes(targets.start)[0]
        find = self._windows_holding if self.backward else self._cells_of
        sources = [find(target) for target in range(first, first + targets.size)]
        linked = [each.positions for each in sources if each.positions]
        low = min((positions[0] for positions in linked), default=0)
        high = max((positions[-1] for positions in linked), default=0)

        start: Position = low
        if isinstance(self.axis, Axis) and linked:
            start = (targets.start + -first) // self.period * self._source_step + low
        pieces = self._pieces(first, [each.counted_from(low) for each in sources])
        return Linked(Span(start, high - low + 1), pieces)

    @property
    def _source_step(self) -> int:
        return 1 if self.backward or not isinstance(self.axis, Axis) else self.axis.stride

    def _pieces(self, first: int, sources: list[Sources]) -> list[LinkedPiece]:
        """Set the interior, where the links repeat, apart from the edges."""
        begin = max(self.interior.start - first, 0)
        periods = (min(self.interior.stop - first, len(sources)) - begin) // self.period
        end, repeating = begin + periods * self.period, sources[begin : begin + self.period]
        count = sum(len(each.positions) for each in repeating)
        if periods < 1 or self.period > LONGEST_PERIOD or not 0 < count <= MOST_PATTERN_LINKS:
            return [LinkedPiece(0, sources)]
        pattern = Pattern(tuple(each.links() for each in repeating), self._source_step)
        pieces = (
            LinkedPiece(0, sources[:begin]),
            LinkedPiece(begin, sources[begin:end], pattern),
            LinkedPiece(end, sources[end:]),
        )
        return [piece for piece in pieces if piece.sources]

    def _cells_of(self, output: int) -> Sources:
        cells = _within(self.axis.window(output), range(self.axis.size))
        return self._with_codes(cells, [self._code(output, cell) for cell in cells[:2]])

    def _windows_holding(self, cell: int) -> Sources:
        outputs = _outputs_over(self.axis, cell)
        return self._with_codes(outputs, [self._code(output, cell) for output in outputs[:2]])

    def _code(self, output: int, cell: int) -> int:
        return (cell if self.absolute else self.axis.window(output).index(cell)) * self.code_step

    @staticmethod
    def _with_codes(positions: range, first_two: list[int]) -> Sources:
        if not positions:
            return Sources(range(0))
        return Sources(positions, first_two[0], first_two[-1] - first_two[0])


def _within(cells: range, bounds: range) -> range:
    first, end = (ceil_div(edge - cells.start, cells.step) for edge in (bounds.start, bounds.stop))
    return cells[max(first, 0) : max(end, 0)]


def _outputs_over(axis: Axis | AdaptiveAxis, cell: int) -> range:
    """The windows that hold a cell."""
    if isinstance(axis, AdaptiveAxis):
        first = cell * axis.outputs // axis.size
        return range(first, ceil_div((cell + 1) * axis.outputs, axis.size))
    # Solve  output × stride + tap × dilation == place  in whole numbers.
    place, common = cell + axis.low, math.gcd(axis.stride, axis.dilation)
    if place % common:
        return range(0)
    step = axis.dilation // common
    first = place // common * pow(axis.stride // common, -1, step) % step
    near = range((place - axis.span) // axis.stride + 1, place // axis.stride + 1)
    return _within(range(first, axis.outputs, step), near)


def longest_span(axis: Axis | AdaptiveAxis) -> int:
    if isinstance(axis, Axis):
        return axis.span
    return ceil_div(axis.size, axis.outputs) + (axis.size % axis.outputs > 0)


def most_taps(axis: Axis | AdaptiveAxis) -> int:
    return axis.kernel if isinstance(axis, Axis) else longest_span(axis)


def counts(axis: Axis | AdaptiveAxis, outputs: Span, include_padding: bool) -> np.ndarray:
    """How many cells each window's average counts. What `ceil_mode` adds never counts."""
    counted = range(axis.size)
    if include_padding and isinstance(axis, Axis):
        counted = range(-axis.low, axis.size + axis.high)
    first = extremes(outputs.start)[0]
    windows = map(axis.window, range(first, first + outputs.size))
    return np.array([len(_within(window, counted)) for window in windows])
