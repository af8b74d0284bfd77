"""Arrays put together from others: `cat`, constant padding, and the gradient of a slice.

Where it can, a program has each part's maker write it straight into its place.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.epilogue import Epilogue
from convpool.cpu.tiles.sharing import everywhere
from convpool.network.graph import Dims, Node, aten, spelling
from convpool.network.kinds.views import Window, as_slices, everything, part, reshape
from convpool.network.layer import AXES, Layer
from convpool.simd import View, recorder

# mypy: disable-error-code="override"

Padding = tuple[str, list[tuple[int, int]]]  # a mode, and the widths before and after h and w


@dataclass(frozen=True)
class Join(Layer):
    """Each operand in its window of the result. The windows do not overlap."""

    sizes: Dims
    windows: tuple[Window, ...]
    filling: float = 0.0  # for what no window covers
    layout: Dims | None = None  # the order in memory, if it matters

    @property
    def is_covered(self) -> bool:
        return sum(math.prod(map(len, window)) for window in self.windows) == math.prod(self.sizes)

    def shape(self, *parts: Node) -> Dims:
        return self.sizes

    def reference(self, *parts: Tensor) -> Tensor:
        whole = parts[0].new_full(self.sizes, self.filling)
        for window, tensor in zip(self.windows, parts, strict=True):
            whole[as_slices(window)] = tensor
        return whole

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        return part(dy, self.windows[index])

    def order(self, *parts: Dims) -> Dims:
        return self.layout or next((order for order in parts if order[-1:] == (1,)), parts[0])

    def cut_with(self, y: Node, axis: int) -> Sequence[bool] | None:
        return [True] * len(y.operands) if self._spans(axis) else None

    def _spans(self, axis: int) -> bool:
        return all(window[axis] == range(self.sizes[axis]) for window in self.windows)

    def is_cat(self, axis: int) -> bool:
        others = (a for a in range(len(self.sizes)) if a != axis)
        return len(self.windows) > 1 and self.is_covered and all(map(self._spans, others))

    def padding(self) -> Padding | None:
        if len(self.windows) > 1 or self.filling or not (self._spans(0) and self._spans(1)):
            return None
        sides = zip(self.windows[0][2:], self.sizes[2:], strict=True)
        return "zeros", [(cells.start, size - cells.stop) for cells, size in sides]

    def record(self, results: Sequence[View], parts: Sequence[View], epilogue: Epilogue) -> str:
        (whole,) = results
        if not self.is_covered:
            everywhere(lambda tile: fill(tile, self.filling), whole)
            recorder().barrier()
        copies = 0
        for window, source in zip(self.windows, parts, strict=True):
            target = whole
            for axis, cells in enumerate(window):
                if not self._spans(axis):
                    target = target.part(AXES[axis], cells.start, len(cells), cells.step)
            if not target.is_same(source):
                everywhere(copy, target, source)
                copies += 1
        return f"copy of {copies} of {len(parts)} parts" if copies else ""


def laid_out(x: Node, order: Dims) -> Node:
    """The same array, with its axes in this order in memory."""
    return Join(x.shape, (everything(x.shape),), layout=order)(x)


@spelling(aten.cat)
def cat(parts: Sequence[Node], axis: int = 0) -> Node:
    """Joined two at a time, a list that grows as a DenseNet's does has each result in the next."""
    return functools.reduce(lambda a, b: _joined([a, b], axis)(a, b), parts)


def _joined(parts: Sequence[Node], axis: int) -> Join:
    shape, axis = parts[0].shape, axis % parts[0].rank
    edges = list(itertools.accumulate((x.shape[axis] for x in parts), initial=0))
    before, after = everything(shape[:axis]), everything(shape[axis + 1 :])
    windows = tuple((*before, range(*ends), *after) for ends in itertools.pairwise(edges))
    return Join((*shape[:axis], edges[-1], *shape[axis + 1 :]), windows)


@spelling(aten.stack)
def stack(parts: Sequence[Node], axis: int = 0) -> Node:
    shape, axis = parts[0].shape, axis % (parts[0].rank + 1)
    return cat([reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


@spelling(aten.constant_pad_nd)
def pad(x: Node, widths: Sequence[int], value: float = 0.0) -> Node:
    """`widths` are pairs, from the last axis backwards. A negative one crops."""
    pairs = [(0, 0)] * x.rank
    pairs[x.rank - len(widths) // 2 :] = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    sides = list(zip(x.shape, pairs, strict=True))
    x = part(x, tuple(range(max(-low, 0), n + min(high, 0)) for n, (low, high) in sides))
    shape = tuple(low + n + high for n, (low, high) in sides)
    starts = (max(low, 0) for low, _ in pairs)
    window = tuple(range(start, start + n) for start, n in zip(starts, x.shape, strict=True))
    return x if shape == x.shape else Join(shape, (window,), float(value))(x)


def embed(x: Node, shape: Dims, window: Window) -> Node:
    """Zeros, with x in a window."""
    return Join(shape, (window,))(x)


def merged(a: Node, b: Node) -> Node | None:
    """a + b without any arithmetic, if each is zero wherever the other is not."""
    first, second = a.kind, b.kind
    if not (isinstance(first, Join) and isinstance(second, Join)):
        return None
    pairs = itertools.product(first.windows, second.windows)
    if first.filling or second.filling or any(_overlap(*pair) for pair in pairs):
        return None
    return replace(first, windows=first.windows + second.windows)(*a.operands, *b.operands)


def _overlap(a: Window, b: Window) -> bool:
    return all(not set(these).isdisjoint(those) for these, those in zip(a, b, strict=True))
