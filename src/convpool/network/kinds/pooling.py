"""Max and average pooling, fixed and adaptive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convpool import ops
from convpool.cpu.pool.links import most_taps
from convpool.cpu.pool.pooling import is_global, pool_keeping_choices, record_pooling
from convpool.cpu.tiles.epilogue import Epilogue
from convpool.geometry import Axis, Pooling, fit_adaptive, fit_pooling
from convpool.network.graph import Dims, Node, aten, require, spelling
from convpool.network.kinds.arithmetic import mean
from convpool.network.layer import (
    BATCH,
    Band,
    Byproduct,
    Layer,
    channels_last,
    image_shape,
    whole_image,
)
from convpool.ops import pooling
from convpool.ops.autograd import apply
from convpool.simd import View

# mypy: disable-error-code="override"

MOST_TAPS = 25  # a larger maximum is taken along the rows, and then down the columns
# Which cell of its window each maximum came from.
CHOICES = Byproduct(np.dtype(np.uint8))


@dataclass(frozen=True)
class PoolLayer(Layer):
    pool: Pooling

    def order(self, x: Dims, *choices: Dims) -> Dims:
        return channels_last(len(x))

    def cut_with(self, y: Node, axis: int) -> Sequence[bool] | None:
        return [True] * len(y.operands) if axis == BATCH else None

    def runs_in_blocks(self, y: Node) -> bool:
        return y.operands[0].rank == 5

    def _record(self, source: View, target: View, choices: Sequence[View], backward: bool) -> str:
        source, target, *kept = (_planes(view) for view in (source, target, *choices))
        pool = replace(self.pool, batch=target.shape["n"], channels=target.shape["c"])
        if kept:
            return pool_keeping_choices(pool, source, target, kept[0], backward)
        return record_pooling(pool, source, target, None, True, backward)


def _planes(view: View) -> View:
    """A block of images is one image with that many more planes."""
    image = whole_image(view)
    if len(view.shape) < 5:
        return image
    assert image.can_merge("c", "n")
    return image.merge("c", "n").rename("n", "c").with_axis("n")


class PoolWindows(PoolLayer):
    def shape(self, x: Node) -> Dims:
        return image_shape(self.pool.output_shape, x.shape)

    def reference(self, x: Tensor) -> Tensor:
        y = apply(pooling.Pool(self.pool, False), x.reshape(self.pool.input_shape))[0]
        return y.reshape(image_shape(y.shape, x.shape))

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        return Unpool(self.pool)(dy, *([] if self.pool.mode == "avg" else [CHOICES(y)]))

    def band(self, rows: range) -> Band | None:
        if not isinstance(self.pool.height, Axis):
            return None
        height, reads = self.pool.height.part(rows)
        return Band(PoolWindows(replace(self.pool, height=height)), reads, height.stride)

    def record(self, results: Sequence[View], operands: Sequence[View], epilogue: Epilogue) -> str:
        return self._record(operands[0], results[0], results[1:], backward=False)


class Unpool(PoolLayer):
    """The gradient of `PoolWindows`. Only backward programs hold it."""

    def shape(self, dy: Node, *choices: Node) -> Dims:
        return image_shape(self.pool.input_shape, dy.shape)

    def reference(self, *operands: Tensor) -> Tensor:
        raise NotImplementedError("only the kernels can read a pool's choices")

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        raise NotImplementedError("second derivatives come from the reference of `PoolWindows`")

    def record(self, results: Sequence[View], operands: Sequence[View], epilogue: Epilogue) -> str:
        return self._record(operands[0], results[0], operands[1:], backward=True)


def pooled(x: Node, pool: Pooling) -> Node:
    require(x.rank == 4 and all(pool.output_shape), "its input is not a batch")
    if is_global(pool) and pool.divisor is None and _is_unpadded(pool):
        return mean(x, (2, 3), keep=True)
    rows, columns = most_taps(pool.height), most_taps(pool.width)
    if pool.mode == "avg" or rows * columns <= MOST_TAPS:
        return PoolWindows(pool)(x)
    require(max(rows, columns) <= 256, "its window is over 256 cells long")
    x = PoolWindows(replace(pool, height=Axis(pool.height.size, 1)))(x)
    return PoolWindows(replace(pool, width=Axis(pool.width.outputs, 1)))(x)


def _is_unpadded(pool: Pooling) -> bool:
    return not any(isinstance(a, Axis) and (a.low or a.high) for a in (pool.height, pool.width))


@spelling(aten.max_pool2d, ops.max_pool2d)
def max_pool2d(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    algorithm: str = "auto",
) -> Node:
    require(not return_indices, "it returns indices")
    options = kernel_size, stride, padding, dilation, ceil_mode
    return pooled(input, fit_pooling(input.shape, "max", *options))


@spelling(aten.avg_pool2d, ops.avg_pool2d)
def avg_pool2d(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: Any = 1,
    algorithm: str = "auto",
) -> Node:
    options = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    return pooled(input, fit_pooling(input.shape, "avg", *options))


@spelling(aten.adaptive_avg_pool2d, ops.adaptive_avg_pool2d)
def adaptive_avg_pool2d(input: Node, output_size: Any, algorithm: str = "auto") -> Node:
    return pooled(input, fit_adaptive(input.shape, "avg", output_size))


@spelling(torch.nn.functional.adaptive_max_pool2d, ops.adaptive_max_pool2d)
def adaptive_max_pool2d(
    input: Node, output_size: Any, return_indices: bool = False, algorithm: str = "auto"
) -> Node:
    """ATen's operator always makes the indices too, so this one is known by its function."""
    require(not return_indices, "it returns indices")
    return pooled(input, fit_adaptive(input.shape, "max", output_size))
