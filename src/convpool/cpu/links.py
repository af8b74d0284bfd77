"""Which cells each pooling window holds along one axis, and which windows hold each cell.

Padding, dilation, `ceil_mode` and adaptive windows all end here, as short lists: the pooling
kernels only follow them. The backward pass follows the same links the other way.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convpool.cpu.axes import ceil_div
from convpool.cpu.pool_kernels import Pattern
from convpool.geometry import AdaptiveAxis, Axis
from convpool.simd import Position, Span, View, extremes, recorder

Lists = list[list[tuple[int, int]]]  # for each target, the position and code of each source

# Beyond these, compiled-in links would make more code than they save time.
MOST_PATTERN_LINKS, LONGEST_PERIOD = 16, 4


class Piece(NamedTuple):
    """Some targets of a tile, with their links. Positions count from the tile's corner."""

    first: int
    lists: Lists
    pattern: Pattern | None = None

    def tables(self) -> tuple[View, View]:
        """Target t has the links `entries[ends[t, 0] : ends[t, 1]]`."""
        entries = [entry for found in self.lists for entry in found] or [(0, 0)]
        ends = list(itertools.accumulate(map(len, self.lists), initial=0))
        table = recorder().table
        return table("tx", np.column_stack([ends[:-1], ends[1:]])), table("ex", np.array(entries))


class Linked(NamedTuple):
    source: Span  # the part of the other side that a span of targets leads to
    pieces: list[Piece]


# The links along an axis that a pass does not pool.
UNPOOLED = Linked(Span(0, 1), [Piece(0, [[(0, 0)]], Pattern((((0, 0),),), 1))])


@dataclass(frozen=True)
class Links:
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
        lists = self._lists(range(first, first + targets.size))
        low = min((found[0][0] for found in lists if found), default=0)
        high = max((found[-1][0] for found in lists if found), default=0)
        lists = [[(source - low, code) for source, code in found] for found in lists]

        start: Position = low
        if isinstance(self.axis, Axis) and any(lists):
            start = (targets.start + -first) // self.period * self._source_step + low
        return Linked(Span(start, high - low + 1), self._pieces(first, lists))

    @property
    def _source_step(self) -> int:
        return 1 if self.backward or not isinstance(self.axis, Axis) else self.axis.stride

    def _pieces(self, first: int, lists: Lists) -> list[Piece]:
        """Set the interior, where the links repeat, apart from the edges."""
        begin = max(self.interior.start - first, 0)
        periods = (min(self.interior.stop - first, len(lists)) - begin) // self.period
        end, repeating = begin + periods * self.period, lists[begin : begin + self.period]
        count = sum(map(len, repeating))
        if periods < 1 or self.period > LONGEST_PERIOD or not 0 < count <= MOST_PATTERN_LINKS:
            return [Piece(0, lists)]
        pattern = Pattern(tuple(map(tuple, repeating)), self._source_step)
        pieces = (
            Piece(0, lists[:begin]),
            Piece(begin, lists[begin:end], pattern),
            Piece(end, lists[end:]),
        )
        return [piece for piece in pieces if piece.lists]

    def _lists(self, targets: range) -> Lists:
        if not self.backward:
            return [self._cells(output) for output in targets]
        lists: Lists = [[] for _ in targets]
        for output in self._outputs_near(targets):
            for cell, code in self._cells(output):
                if cell in targets:
                    lists[cell - targets.start].append((output, code))
        return lists

    def _cells(self, output: int) -> list[tuple[int, int]]:
        """A window's real cells, each with its code."""
        size, step = self.axis.size, self.code_step
        taps = enumerate(self.axis.window(output))
        return [
            (cell, (cell if self.absolute else tap) * step)
            for tap, cell in taps
            if 0 <= cell < size
        ]

    def _outputs_near(self, cells: range) -> range:
        axis = self.axis
        if isinstance(axis, Axis):
            first = (cells.start + axis.low - axis.span) // axis.stride
            last = (cells.stop + axis.low) // axis.stride
        else:
            first, last = (cell * axis.outputs // axis.size for cell in (cells.start, cells.stop))
        return range(max(first, 0), min(last + 1, axis.outputs))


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
    return np.array([sum(cell in counted for cell in window) for window in windows])
