"""Upsampling, and padding that repeats cells: each output is a weighted sum of a few pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convpool.cpu.tiles.epilogue import Epilogue
from convpool.cpu.tiles.gathering import Links, gather
from convpool.cpu.tiles.padding import NUMPY_MODES
from convpool.network.graph import Dims, Node, aten, require, spelling
from convpool.network.kinds.joining import Padding, pad
from convpool.network.layer import BATCH, Layer, channels_last, whole_image
from convpool.simd import View

# mypy: disable-error-code="override"


@dataclass(frozen=True)
class Nearest:
    size: int
    outputs: int
    step: float  # from one output to the next, in cells of the input
    centred: bool

    def links(self) -> Links:
        places = (np.arange(self.outputs) + 0.5 * self.centred).astype(np.float32)
        cells = np.floor(places * np.float32(self.step)).astype(int).clip(max=self.size - 1)
        return Links(np.arange(self.outputs), cells, np.ones(self.outputs))


@dataclass(frozen=True)
class Bilinear:
    size: int
    outputs: int
    step: float
    centred: bool

    def links(self) -> Links:
        outputs, half = np.arange(self.outputs), 0.5 * self.centred
        places = ((outputs + half) * self.step - half).clip(0, self.size - 1)
        before = places.astype(int)
        after, share = (before + 1).clip(max=self.size - 1), places - before
        links = np.r_[outputs, outputs], np.r_[before, after], np.r_[1 - share, share]
        # A cell whose weight is zero is not in the window: an infinity there must not spread.
        return Links(*(column[links[2] > 0] for column in links))


@dataclass(frozen=True)
class Repeated:
    size: int
    outputs: int
    low: int
    mode: str

    @property
    def sides(self) -> tuple[int, int]:
        return self.low, self.outputs - self.size - self.low

    def links(self) -> Links:
        cells = np.pad(np.arange(self.size), self.sides, NUMPY_MODES[self.mode])  # type: ignore[call-overload]
        return Links(np.arange(self.outputs), cells, np.ones(self.outputs))


@dataclass(frozen=True)
class Resample(Layer):
    axes: tuple[Nearest | Bilinear | Repeated, ...]  # the height's and the width's
    backward: bool = False  # the gradient follows the same links the other way

    def _links(self) -> list[Links]:
        found = [axis.links() for axis in self.axes]
        return [links.reversed() for links in found] if self.backward else found

    def shape(self, x: Node) -> Dims:
        return *x.shape[:2], *self._sides

    @property
    def _sides(self) -> list[int]:
        return [axis.size if self.backward else axis.outputs for axis in self.axes]

    def reference(self, x: Tensor) -> Tensor:
        for side, links in zip(self._sides, self._links(), strict=True):
            targets, sources, weights = map(torch.from_numpy, links)
            terms = x[:, :, sources] * weights.to(x.dtype)[:, None]
            x = x.new_zeros(*x.shape[:2], side, x.shape[3]).index_add(2, targets, terms).mT
        return x

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        return replace(self, backward=not self.backward)(dy)

    def order(self, x: Dims) -> Dims:
        return channels_last(4)

    def cut_with(self, y: Node, axis: int) -> Sequence[bool] | None:
        return [True] if axis == BATCH else None

    def record(self, results: Sequence[View], operands: Sequence[View], epilogue: Epilogue) -> str:
        gather(whole_image(results[0]), whole_image(operands[0]), *self._links())
        return f"resampling: {type(self.axes[0]).__name__.lower()}"

    def padding(self) -> Padding | None:
        axes = [axis for axis in self.axes if isinstance(axis, Repeated)]
        return (axes[0].mode, [axis.sides for axis in axes]) if axes else None


def _resize(x: Node, kind: Any, size: Any, factors: Any, centred: bool) -> Node:
    require(x.rank == 4 and not isinstance(factors, float), "it is not spelt as `interpolate`")
    axes = []
    for index, old in enumerate(x.shape[2:]):
        new = size[index] if size else int(old * factors[index])
        # PyTorch steps by the factor that it was given, even if the size is then rounded...
        step = 1 / factors[index] if factors else old / new
        # ...except that some of its kernels, and not others, look for these two sizes first.
        is_clear = new not in (old, 2 * old) or step == old / new
        require(is_clear, "PyTorch's own kernels disagree about this scale factor")
        if kind is Bilinear and not centred:  # the corners meet
            step = (old - 1) / max(new - 1, 1)
        axes.append(kind(old, new, step, centred))
    return Resample(tuple(axes))(x)


@spelling(aten.upsample_nearest2d)
def nearest(x: Node, size: Any, factors: Any = None) -> Node:
    return _resize(x, Nearest, size, factors, centred=False)


@spelling(aten._upsample_nearest_exact2d)
def nearest_exact(x: Node, size: Any, factors: Any = None) -> Node:
    return _resize(x, Nearest, size, factors, centred=True)


@spelling(aten.upsample_bilinear2d)
def bilinear(x: Node, size: Any, align_corners: bool, factors: Any = None) -> Node:
    return _resize(x, Bilinear, size, factors, centred=not align_corners)


@spelling(aten.pad)
def padded(x: Node, widths: Sequence[int], mode: str = "constant", value: Any = None) -> Node:
    if mode == "constant":
        return pad(x, widths, value or 0.0)
    require(x.rank == len(widths) == 4 and min(widths) >= 0, "it does not pad a batch of images")
    sides = zip(x.shape[2:], (widths[2:], widths[:2]), strict=True)
    return Resample(tuple(Repeated(n, low + n + high, low, mode) for n, (low, high) in sides))(x)
