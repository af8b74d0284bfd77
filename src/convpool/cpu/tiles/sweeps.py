"""Which inputs each output reads along one axis, for a convolution or for its transpose.

The input gradient of a convolution is itself a convolution. With a stride of s, every s-th cell is
reached by the same taps; so it is s small convolutions, the *phases*, whose outputs interleave.
Describing both directions alike lets one driver and one set of kernels serve both.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from convpool.cpu.tiles.axes import ceil_div
from convpool.geometry import Axis
from convpool.simd import Span, View


class Phase(NamedTuple):
    taps: range  # which of the kernel's taps it uses, in the order in which they meet the input
    first: int  # the cell under the first of them, for the phase's first output


@dataclass(frozen=True)
class Sweep:
    inputs: int
    outputs: int
    stride: int
    dilation: int
    phases: tuple[Phase, ...]
    padding_mode: str = "zeros"

    @staticmethod
    def forward(axis: Axis, padding_mode: str = "zeros") -> Sweep:
        phase = Phase(range(axis.kernel), -axis.low)
        return Sweep(axis.size, axis.outputs, axis.stride, axis.dilation, (phase,), padding_mode)

    @staticmethod
    def transposed(axis: Axis, cells: range) -> Sweep:
        """From the convolution's outputs back to these `cells`, which may lie in the padding."""
        common = math.gcd(axis.stride, axis.dilation)
        phases = []
        for cell in cells[: axis.stride]:
            # Tap t of output o covers the cell when o × stride + t × dilation - low == cell.
            strides = [cell + axis.low - tap * axis.dilation for tap in range(axis.kernel)]
            hits = [tap for tap, distance in enumerate(strides) if distance % axis.stride == 0]
            taps = range(hits[-1], -1, -axis.stride // common) if hits else range(0)
            phases.append(Phase(taps, strides[hits[-1]] // axis.stride if hits else 0))
        return Sweep(axis.outputs, len(cells), 1, axis.dilation // common, tuple(phases))

    @property
    def period(self) -> int:
        return len(self.phases)

    @functools.cached_property
    def reach(self) -> range:
        """The cells that the first output of every phase reads, and those in between."""
        used = [phase for phase in self.phases if phase.taps]
        ends = [first + (len(taps) - 1) * self.dilation + 1 for taps, first in used]
        return range(min((phase.first for phase in used), default=0), max(ends, default=1))

    @property
    def interior(self) -> range:
        """The outputs that need no padding."""
        first = max(ceil_div(-self.reach.start, self.stride), 0)
        last = (self.inputs - self.reach.stop) // self.stride
        return range(first * self.period, min((last + 1) * self.period, self.outputs))

    @property
    def blank(self) -> list[range]:
        """The outputs at either end that read nothing but zeros."""
        if self.padding_mode != "zeros":
            return []
        before = (-self.reach.stop // self.stride + 1) * self.period
        after = ceil_div(self.inputs - self.reach.start, self.stride) * self.period
        return [range(min(before, self.outputs)), range(max(after, 0), self.outputs)]

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads its own cell and no other."""
        simple = self.stride == self.period == 1 and self.inputs == self.outputs
        return simple and self.phases[0] == Phase(range(1), 0)

    @functools.cached_property
    def real_share(self) -> float:
        """How many of all the outputs' taps meet a real cell, and not the zeros around them."""
        real = total = 0
        for index, (taps, first) in enumerate(self.phases):
            count = ceil_div(self.outputs - index, self.period)
            for cell in range(first, first + len(taps) * self.dilation, self.dilation):
                start, stop = (ceil_div(edge - cell, self.stride) for edge in (0, self.inputs))
                real, total = real + len(range(max(start, 0), min(stop, count))), total + count
        return real / total if total and self.padding_mode == "zeros" else 1.0

    def without_idle_taps(self) -> Sweep:
        """Drop the taps that a dilation takes so far out that they meet nothing but zeros."""
        if self.dilation == 1 or self.padding_mode != "zeros":
            return self
        travel = (ceil_div(self.outputs, self.period) - 1) * self.stride
        phases = []
        for taps, first in self.phases:
            start = max(ceil_div(-travel - first, self.dilation), 0)
            kept = taps[start : max(ceil_div(self.inputs - first, self.dilation), 0)]
            if not kept and self.period == 1:  # one stays, so that the weights are never empty
                start, kept = 0, taps[:1]
            phases.append(Phase(kept, first + start * self.dilation))
        return replace(self, phases=tuple(phases))

    def thinned(self) -> tuple[Sweep, range]:
        """The same sweep over only every so many cells, if it reads no others; and those cells."""
        taps, first = self.phases[0]
        step = self.stride if len(taps) == 1 else math.gcd(self.stride, self.dilation)
        cells = range(first % step, self.inputs, step)
        mirrored = self.padding_mode != "zeros" and len(self.interior) < self.outputs
        if step == 1 or mirrored or not cells:
            return self, range(self.inputs)
        stride, dilation = self.stride // step, ceil_div(self.dilation, step)
        phase = Phase(taps, first // step)
        return Sweep(len(cells), self.outputs, stride, dilation, (phase,), self.padding_mode), cells

    def cells_read(self, outputs: int) -> int:
        return (ceil_div(outputs, self.period) - 1) * self.stride + len(self.reach)

    def source(self, outputs: Span) -> Span:
        """The cells, padding included, that a span of outputs reads. It starts on a period."""
        start = outputs.start // self.period * self.stride + self.reach.start
        return Span(start, self.cells_read(outputs.size))

    def windows(self, source: View, axis: str, tap_axis: str, phase: Phase, count: int) -> View:
        """One phase's first `count` windows, in a tile that holds just the cells of `source()`."""
        length = (count - 1) * self.stride + (len(phase.taps) - 1) * self.dilation + 1
        cells = source.part(axis, phase.first - self.reach.start, length)
        return cells.windows(axis, tap_axis, len(phase.taps), self.stride, self.dilation)
