"""Other ways to look at the same numbers. They cost nothing: only the strides change."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convpool.network.graph import SPELLINGS, Dims, Kind, Node, aten, require, spelling
from convpool.network.kinds.leaves import Number, number

# mypy: disable-error-code="override"

Window = tuple[range, ...]  # the positions along each axis


class Alias(Kind):
    """Its `reference` gives a view, from which a program learns the strides."""

    def order(self, x: Node, order: Dims) -> Dims:
        """The result's axes from the outermost in memory to the innermost, given those of x."""
        return order


def base(node: Node) -> Node:
    """The node that this one is a view of, or itself."""
    while isinstance(node.kind, Alias):
        node = node.operands[0]
    return node


@dataclass(frozen=True)
class Permute(Alias):
    axes: Dims

    def shape(self, x: Node) -> Dims:
        return tuple(x.shape[axis] for axis in self.axes)

    def reference(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        return permute(dy, inverse(self.axes))

    def order(self, x: Node, order: Dims) -> Dims:
        return tuple(map(self.axes.index, order))


def inverse(axes: Dims) -> Dims:
    return tuple(map(axes.index, range(len(axes))))


@spelling(aten.permute)
def permute(x: Node, axes: Sequence[int]) -> Node:
    if isinstance(x.kind, Permute):
        return permute(x.operands[0], [x.kind.axes[axis] for axis in axes])
    axes = tuple(axis % x.rank for axis in axes)
    return x if axes == tuple(range(x.rank)) or isinstance(x.kind, Number) else Permute(axes)(x)


@spelling(aten.transpose, aten.t)
def transpose(x: Node, first: int = 0, second: int = -1) -> Node:
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


@dataclass(frozen=True)
class Reshape(Alias):
    """Axes are either split or merged. Those that do not follow each other in memory are copied."""

    sizes: Dims

    def shape(self, x: Node) -> Dims:
        return self.sizes

    def reference(self, x: Tensor) -> Tensor:
        return x.reshape(self.sizes)

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        return reshape(dy, y.operands[0].shape)

    def order(self, x: Node, order: Dims) -> Dims:
        """Each axis lies where the longest of those that it comes from did."""
        old, new = (list(itertools.pairwise(_edges(shape))) for shape in (x.shape, self.sizes))

        def depth(axis: int) -> int:
            low, high = new[axis]
            parts = [a for a, (start, stop) in enumerate(old) if max(start, low) < min(stop, high)]
            return order.index(max(parts, key=x.shape.__getitem__)) if parts else -1

        return tuple(sorted(range(len(new)), key=depth))


def _edges(shape: Dims) -> list[int]:
    """Two shapes of one array cut it at the same place where these are equal."""
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    while isinstance(x.kind, Reshape):
        x = x.operands[0]
    if isinstance(x.kind, Number):
        return number(x.kind.value, x.dtype, len(shape))
    shape = tuple(shape)
    old, new = set(_edges(x.shape)), set(_edges(shape))
    if not (old <= new or new <= old):  # merge first, and then split
        x = Reshape(tuple(b // a for a, b in itertools.pairwise(sorted(old & new))))(x)
    return x if shape == x.shape else Reshape(shape)(x)


def with_rank(x: Node, rank: int) -> Node:
    return x if x.rank == rank else reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, made to broadcast along all axes but one."""
    return reshape(x, [x.size if a == axis else 1 for a in range(rank)])


def _spell_as_reshape(name: Any) -> None:
    def read(x: Node, *arguments: Any) -> Node:
        return reshape(x, name(torch.empty(x.shape, device="meta"), *arguments).shape)

    SPELLINGS[name] = read


for _name in aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze:
    _spell_as_reshape(_name)


@dataclass(frozen=True)
class Expand(Alias):
    sizes: Dims

    def shape(self, x: Node) -> Dims:
        return self.sizes

    def reference(self, x: Tensor) -> Tensor:
        return x.expand(self.sizes)

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        axes = [axis for axis, size in enumerate(y.operands[0].shape) if size < y.shape[axis]]
        return SPELLINGS[aten.sum](dy, axes, True)


@spelling(aten.expand)
def expand(x: Node, shape: Sequence[int], implicit: bool = False) -> Node:
    x = with_rank(x, len(shape))
    shape = tuple(own if size == -1 else size for own, size in zip(x.shape, shape, strict=True))
    x = x.operands[0] if isinstance(x.kind, Expand) else x
    return x if shape == x.shape else Expand(shape)(x)


@dataclass(frozen=True)
class Slice(Alias):
    window: Window

    def shape(self, x: Node) -> Dims:
        return tuple(map(len, self.window))

    def reference(self, x: Tensor) -> Tensor:
        return x[as_slices(self.window)]

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        from convpool.network.kinds.joining import embed  # each is the other's gradient

        return embed(dy, y.operands[0].shape, self.window)


def as_slices(window: Window) -> tuple[slice, ...]:
    return tuple(slice(cells.start, cells.stop, cells.step) for cells in window)


def everything(shape: Dims) -> Window:
    return tuple(map(range, shape))


def part(x: Node, window: Window) -> Node:
    require(math.prod(map(len, window)), "it is empty")
    if isinstance(x.kind, Slice):
        outer = zip(x.kind.window, as_slices(window), strict=True)
        return part(x.operands[0], tuple(cells[inner] for cells, inner in outer))
    return x if window == everything(x.shape) else Slice(window)(x)


@spelling(aten.slice)
def slice_along(
    x: Node, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Node:
    window = list(everything(x.shape))
    window[axis] = window[axis][start:stop:step]
    return part(x, tuple(window))


@spelling(aten.select)
def select(x: Node, axis: int, index: int) -> Node:
    axis, index = axis % x.rank, index % x.shape[axis]
    return reshape(slice_along(x, axis, index, index + 1), x.shape[:axis] + x.shape[axis + 1 :])


@spelling(aten.unbind)
def unbind(x: Node, axis: int = 0) -> list[Node]:
    return [select(x, axis, index) for index in range(x.shape[axis])]


@spelling(aten.split, aten.split_with_sizes)
def split(x: Node, sizes: int | Sequence[int], axis: int = 0) -> list[Node]:
    sizes = [sizes] * -(-x.shape[axis] // sizes) if isinstance(sizes, int) else sizes
    edges = itertools.accumulate(sizes, initial=0)
    return [slice_along(x, axis, start, stop) for start, stop in itertools.pairwise(edges)]


@spelling(aten.alias, aten.clone, aten._to_copy)
def itself(x: Node, device: Any = None, **how_to_store: Any) -> Node:
    """Nodes never change, so a copy is as good as the original."""
    require(device is None or device.type in ("cpu", "meta"), "it leaves the CPU")
    return x


@spelling(aten.repeat)
def repeat(x: Node, times: Sequence[int]) -> Node:
    """Before each axis comes a new one, along which the copies lie."""
    pairs = list(zip(times, with_rank(x, len(times)).shape, strict=True))
    require(min(times, default=0) > 0 and len(times) <= 4, "it has no elements, or too many axes")
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    repeated = expand(spaced, [n for pair in pairs for n in pair])
    return reshape(repeated, [count * size for count, size in pairs])


@spelling(aten.pixel_shuffle)
def pixel_shuffle(x: Node, factor: int) -> Node:
    require(x.rank == 4, "its input is not a batch of images")
    n, c, h, w = x.shape
    cells = reshape(x, (n, c // factor**2, factor, factor, h, w))
    return reshape(permute(cells, (0, 1, 4, 2, 5, 3)), (n, c // factor**2, h * factor, w * factor))


@spelling(aten.pixel_unshuffle)
def pixel_unshuffle(x: Node, factor: int) -> Node:
    require(x.rank == 4, "its input is not a batch of images")
    n, c, h, w = x.shape
    cells = reshape(x, (n, c, h // factor, factor, w // factor, factor))
    return reshape(permute(cells, (0, 1, 3, 5, 2, 4)), (n, c * factor**2, h // factor, w // factor))


@spelling(aten.channel_shuffle)
def channel_shuffle(x: Node, groups: int) -> Node:
    n, c, *sides = x.shape
    return reshape(transpose(reshape(x, (n, groups, c // groups, *sides)), 1, 2), x.shape)
