"""Strided views with named axes, for planning. They describe memory and never touch it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convpool.simd.runtime import ABSOLUTE, FIRST_ARGUMENT

CACHE_LINE = 64
PRIVATE, SHARED = -1, -2  # the parts of scratch: each worker's own, and then what they share


class Counter(NamedTuple):
    """A loop's counter. It runs through `range(count)` when the program does."""

    slot: int
    count: int  # type: ignore[assignment]


@dataclass(slots=True)
class Moving:
    """A position that moves with loops: `base` + the sum of counter × step."""

    base: int
    steps: tuple[tuple[Counter, int], ...]

    def __add__(self, other: Position) -> Moving:
        if isinstance(other, Moving):
            return Moving(self.base + other.base, self.steps + other.steps)
        return Moving(self.base + other, self.steps)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Moving:
        return Moving(self.base * factor, tuple((c, step * factor) for c, step in self.steps))

    def __floordiv__(self, divisor: int) -> Moving:
        """For a position that moves by multiples of `divisor`."""
        return Moving(self.base // divisor, tuple((c, step // divisor) for c, step in self.steps))


Position = int | Moving


def extremes(position: Position) -> tuple[int, int]:
    """The lowest and the highest value that a position takes."""
    if not isinstance(position, Moving):
        return position, position
    low = high = position.base
    for counter, step in position.steps:
        if step < 0:
            low += step * (counter.count - 1)
        else:
            high += step * (counter.count - 1)
    return low, high


class Span(NamedTuple):
    """`size` consecutive positions along an axis."""

    start: Position
    size: int


Tile = Mapping[str, Span]


@dataclass(slots=True)
class Buffer:
    """`length` elements, `offset` bytes into one of a program's regions of memory."""

    region: int
    offset: int
    length: int
    dtype: np.dtype
    owner: object = None  # what keeps a table's memory alive

    @property
    def room(self) -> int:
        """Its size in bytes, in whole cache lines."""
        return round_up(self.length * self.dtype.itemsize, CACHE_LINE)

    @property
    def is_table(self) -> bool:
        return self.region == ABSOLUTE

    @property
    def is_private(self) -> bool:
        return self.region == PRIVATE

    @property
    def is_argument(self) -> bool:
        return self.region >= FIRST_ARGUMENT


@dataclass(slots=True)
class View:
    """Like a NumPy array, but each axis is named by a letter. An axis it lacks is broadcast."""

    buffer: Buffer
    offset: Position
    shape: dict[str, int]
    strides: dict[str, int]

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape.values())

    @property
    def order(self) -> str:
        """The axes, from the outermost in memory to the innermost."""
        place = {a: (abs(self.strides[a]), size) for a, size in self.shape.items()}
        return "".join(sorted(place, key=place.__getitem__, reverse=True))

    def is_same(self, other: View) -> bool:
        """Whether the two name the same elements in the same order."""
        strides = ({a: v.strides[a] for a in v.shape if v.shape[a] > 1} for v in (self, other))
        alike = self.offset == other.offset and self.shape == other.shape
        return self.buffer is other.buffer and alike and next(strides) == next(strides)

    def contiguous_along(self, axis: str) -> bool:
        return self.strides.get(axis) == 1 or self.shape.get(axis) == 1

    def __getitem__(self, tile: Tile) -> View:
        offset, shape = self.offset, dict(self.shape)
        for axis, (start, size) in tile.items():
            if axis in shape:
                offset, shape[axis] = offset + start * self.strides[axis], size
        return View(self.buffer, offset, shape, self.strides)

    def part(self, axis: str, start: Position, size: int, step: int = 1) -> View:
        """`size` positions along one axis, `step` apart."""
        if axis not in self.shape:
            return self
        stride = self.strides[axis]
        shape, strides = {**self.shape, axis: size}, {**self.strides, axis: stride * step}
        return View(self.buffer, self.offset + start * stride, shape, strides)

    def crop(self, shape: Mapping[str, int]) -> View:
        """The leading corner, no larger than `shape`."""
        cropped = {a: min(size, shape.get(a, size)) for a, size in self.shape.items()}
        return View(self.buffer, self.offset, cropped, self.strides)

    def at(self, **positions: Position) -> View:
        """Pick one position along some axes, which disappear."""
        offset, shape, strides = self.offset, dict(self.shape), dict(self.strides)
        for axis, position in positions.items():
            if axis in shape:
                del shape[axis]
                offset = offset + position * strides.pop(axis)
        return View(self.buffer, offset, shape, strides)

    def only(self, axes: str) -> View:
        """Keep these axes, and take the first position along the others."""
        return self.at(**{axis: 0 for axis in self.shape if axis not in axes})

    def without_ones(self) -> View:
        """Drop the axes of size 1, so that the view broadcasts along them."""
        return self.at(**{axis: 0 for axis, size in self.shape.items() if size == 1})

    def rename(self, old: str, new: str) -> View:
        """Give each letter of `old` the name that has its place in `new`."""
        names = dict(zip(old, new, strict=True))
        shape = {names.get(a, a): size for a, size in self.shape.items()}
        strides = {names.get(a, a): stride for a, stride in self.strides.items()}
        assert len(shape) == len(self.shape), f"two axes of {self.shape} would share a name"
        return View(self.buffer, self.offset, shape, strides)

    def windows(self, axis: str, inner: str, size: int, step: int, spacing: int = 1) -> View:
        """Windows of `size` taps, `spacing` apart, that start every `step` along `axis`.

        `axis` then counts the windows and `inner` the taps. No data is repeated: only strides are.
        """
        if axis not in self.shape:
            return self
        count = (self.shape[axis] - (size - 1) * spacing - 1) // step + 1
        stride = self.strides[axis]
        shape = {**self.shape, axis: count, inner: size}
        strides = {**self.strides, axis: stride * step, inner: stride * spacing}
        return View(self.buffer, self.offset, shape, strides)

    def split(self, axis: str, inner: str, size: int) -> View:
        """Cut `axis` into blocks. It then counts the blocks, and `inner` runs within one."""
        return self.windows(axis, inner, size, step=size)

    def can_merge(self, outer: str, inner: str) -> bool:
        if self.shape.get(outer) == 1 or self.shape.get(inner) == 1:
            return True
        return self.strides.get(outer, 0) == self.strides.get(inner, 0) * self.shape.get(inner, 1)

    def merge(self, outer: str, inner: str) -> View:
        """Undo a split, if `can_merge`. The merged axis has the name of `inner`."""
        if outer not in self.shape:
            return self
        if self.shape.get(inner, 1) == 1:
            return self.at(**{inner: 0}).rename(outer, inner)
        return self.at(**{outer: 0}).part(inner, 0, self.shape[outer] * self.shape[inner])

    def with_axis(self, axis: str) -> View:
        """One more axis, of size 1."""
        reach = sum(size * abs(self.strides[a]) for a, size in self.shape.items())
        return View(
            self.buffer, self.offset, {axis: 1, **self.shape}, {axis: reach, **self.strides}
        )

    def check_bounds(self) -> None:
        """Kernels use raw pointers, so every view is checked against its buffer beforehand."""
        low, high = extremes(self.offset)
        for axis, size in self.shape.items():
            reach = (size - 1) * self.strides[axis]
            if reach < 0:
                low += reach
            else:
                high += reach
        if low < 0 or high >= self.buffer.length or min(self.shape.values(), default=1) < 1:
            raise IndexError(
                f"a view of shape {self.shape} reaches elements {low} to {high} "
                f"of a buffer of {self.buffer.length}"
            )


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def dense(shape: Mapping[str, int]) -> dict[str, int]:
    """The strides of an array without gaps, whose axes lie in the order given."""
    sizes = list(shape.values())
    return {axis: math.prod(sizes[i + 1 :]) for i, axis in enumerate(shape)}
