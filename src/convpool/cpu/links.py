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
from convpool.geometry import AdaptiveAxis, Axis
from convpool.simd import Span, View, extremes, recorder


class Tables(NamedTuple):
    """The links of a span of targets. Target t has `entries[ends[t, 0] : ends[t, 1]]`."""

    source: Span  # the part of the other side that they lead to
    ends: View
    entries: View  # a position within `source`, and the code of that choice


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
        axis = self.axis
        if not isinstance(axis, Axis) or self.absolute:
            return range(0)
        unclipped = range(
            ceil_div(axis.low, axis.stride), (axis.low + axis.size - axis.span) // axis.stride + 1
        )
        if not self.backward:
            return range(unclipped.start, min(unclipped.stop, axis.outputs))
        # These cells are held by unclipped windows only.
        first = (unclipped.start - 1) * axis.stride - axis.low + axis.span
        return range(max(first, 0), min(unclipped.stop * axis.stride - axis.low, axis.size))

    def sources_read(self, targets: int) -> int:
        """About how many positions on the other side so many targets lead to."""
        cells, outputs, span = self.axis.size, self.axis.outputs, longest_span(self.axis)
        if self.backward:
            return min(ceil_div((targets + span) * outputs, cells), outputs)
        return min((targets - 1) * cells // outputs + span, cells)

    def tables(self, targets: Span) -> Tables:
        first = extremes(targets.start)[0]
        lists = self._lists(range(first, first + targets.size))
        entries = np.array([entry for found in lists for entry in found] or [(0, 0)], np.int64)
        low, high = int(entries[:, 0].min()), int(entries[:, 0].max())
        entries[:, 0] -= low
        ends = list(itertools.accumulate(map(len, lists), initial=0))

        moved = targets.start + -first
        if isinstance(self.axis, Axis) and any(lists):
            moved = moved // self.axis.stride if self.backward else moved * self.axis.stride
        else:
            moved = 0
        table = recorder().table
        pairs = np.array([ends[:-1], ends[1:]]).T
        return Tables(Span(moved + low, high - low + 1), table("tx", pairs), table("ex", entries))

    def _lists(self, targets: range) -> list[list[tuple[int, int]]]:
        if not self.backward:
            return [self._cells(output) for output in targets]
        lists: list[list[tuple[int, int]]] = [[] for _ in targets]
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
