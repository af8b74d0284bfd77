"""Convolution, transposed convolution and linear layers: three passes that are each other's
gradients. A linear layer is a convolution whose window is a single pixel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from convpool import ops
from convpool.cpu.conv.choosing import convolve, convolve_weight_grad
from convpool.cpu.conv.input_grad import input_grad
from convpool.cpu.conv.problem import Problem, sweeps
from convpool.cpu.tiles.epilogue import Epilogue
from convpool.geometry import Axis, Convolution, fit_convolution, fit_transposed
from convpool.network.expressions import sum_to
from convpool.network.graph import FLOAT, Dims, Node, aten, require, spelling
from convpool.network.kinds.joining import Join
from convpool.network.kinds.resampling import Resample
from convpool.network.kinds.views import inverse, permute, reshape
from convpool.network.layer import (
    BATCH,
    ROWS,
    Band,
    Layer,
    as_image,
    channels_last,
    image_shape,
    whole_image,
)
from convpool.ops import convolution as passes
from convpool.ops.autograd import apply
from convpool.simd import View

# mypy: disable-error-code="override"


@dataclass(frozen=True)
class ConvLayer(Layer):
    conv: Convolution
    algorithm: str = "auto"

    @property
    def is_pointwise(self) -> bool:
        return all(axis == Axis(axis.size, 1) for axis in (self.conv.height, self.conv.width))

    def cut_with(self, y: Node, axis: int) -> Sequence[bool] | None:
        is_free = axis == BATCH or (axis == ROWS and self.is_pointwise)
        return self._which_are_images(y) if is_free else None

    @property
    def weight_bytes(self) -> int:
        shape = self.conv.weight_shape
        may_be_winograd = shape[2:] == (3, 3) and min(shape[:2]) >= 16
        return math.prod(shape) * FLOAT.itemsize * (4 if may_be_winograd else 1)

    def runs_in_blocks(self, y: Node) -> bool:
        return y.operands[0].rank == 5

    def _which_are_images(self, y: Node) -> list[bool]:
        return [index == 0 for index in range(len(y.operands))]

    def order(self, x: Dims, *others: Dims) -> Dims:
        return channels_last(len(x))

    def _for(self, image: View) -> Convolution:
        """The geometry of the slice that a worker has."""
        if not self.is_pointwise:
            return self.conv
        return replace(self.conv, **_single_pixel_windows(image.shape["h"], image.shape["w"]))

    def _grouped(self, view: View, letter: str) -> View:
        """The channels as groups (g), with `letter` within each."""
        if "c" not in view.shape:
            return view
        return view.rename("c", "g").split("g", letter, view.shape["c"] // self.conv.groups)

    def _kernels(self, weight: View) -> View:
        kernels = whole_image(weight, "gcij")
        return kernels.split("g", "k", self.conv.out_channels // self.conv.groups)

    def _run(self, kind: Any, *tensors: Tensor | None) -> Sequence[Tensor]:
        return apply(kind(self.conv, self.algorithm, False, False), *tensors)


class ImageLayer(ConvLayer):
    """From an image, a weight and perhaps a bias to an image."""

    @property
    def takes_epilogue(self) -> bool:  # type: ignore[override]
        return isinstance(self, Convolve) or self.conv.padding_mode == "zeros"

    def record(self, results: Sequence[View], operands: Sequence[View], epilogue: Epilogue) -> str:
        x, y, rank = whole_image(operands[0]), whole_image(results[0]), len(results[0].shape)
        bias = self._grouped(operands[2].rename("0", "c"), "k") if operands[2:] else None
        epilogue = epilogue.viewed(lambda view: self._grouped(as_image(view, rank), "k"))
        views = self._grouped(x, "c"), self._kernels(operands[1]), self._grouped(y, "k")
        how = self._record(self._for(x), *views, bias, epilogue)
        return f"{'×'.join(map(str, self.conv.weight_shape))}: {how}"

    def _record(
        self, conv: Convolution, x: View, w: View, y: View, bias: View | None, epilogue: Epilogue
    ) -> str:
        return convolve(Problem(x, w, y, sweeps(conv), epilogue), bias, self.algorithm)

    def _bias_gradient(self, y: Node, dy: Node) -> Node:
        channels = y.operands[2].size
        ones = [1] * y.rank
        ones[2 if y.rank == 5 else 1] = channels
        return reshape(sum_to(dy, tuple(ones)), (channels,))


class Convolve(ImageLayer):
    def shape(self, x: Node, *others: Node) -> Dims:
        return image_shape(self.conv.output_shape, x.shape)

    def reference(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        image, kernels = x.reshape(self.conv.input_shape), w.reshape(self.conv.weight_shape)
        (y,) = self._run(passes.Forward, image, kernels, bias)
        return y.reshape(image_shape(y.shape, x.shape))

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        x, w = y.operands[:2]
        if index == 0:
            return Spread(self.conv, self.algorithm)(dy, w)
        return _weight_gradient(self, w, x, dy) if index == 1 else self._bias_gradient(y, dy)

    def band(self, rows: range) -> Band | None:
        if self.conv.padding_mode != "zeros":
            return None
        height, reads = self.conv.height.part(rows)
        return Band(replace(self, conv=replace(self.conv, height=height)), reads, height.stride)


class Spread(ImageLayer):
    """The input gradient. With a bias, it is the transposed convolution."""

    def shape(self, dy: Node, *others: Node) -> Dims:
        return image_shape(self.conv.input_shape, dy.shape)

    def reference(self, dy: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        image, kernels = dy.reshape(self.conv.output_shape), w.reshape(self.conv.weight_shape)
        (dx,) = self._run(passes.InputGrad, image, kernels, bias)
        return dx.reshape(image_shape(dx.shape, dy.shape))

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        x, w = y.operands[:2]
        if index == 0:
            return Convolve(self.conv, self.algorithm)(dy, w)
        return _weight_gradient(self, w, dy, x) if index == 1 else self._bias_gradient(y, dy)

    def cut_with(self, y: Node, axis: int) -> Sequence[bool] | None:
        return super().cut_with(y, axis) if self.takes_epilogue else None

    def _record(
        self, conv: Convolution, x: View, w: View, y: View, bias: View | None, epilogue: Epilogue
    ) -> str:
        return input_grad(conv, x, w, bias, y, self.algorithm, epilogue)


@dataclass(frozen=True)
class WeightGradient(ConvLayer):
    """From a convolution's input and its upstream gradient."""

    sizes: Dims = ()
    accumulates = True

    def shape(self, x: Node, dy: Node) -> Dims:
        return self.sizes

    def reference(self, x: Tensor, dy: Tensor) -> Tensor:
        images = x.reshape(self.conv.input_shape), dy.reshape(self.conv.output_shape)
        return self._run(passes.WeightGrad, *images)[0].reshape(self.sizes)

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        kind = Spread if index == 0 else Convolve
        return kind(self.conv, self.algorithm)(y.operands[1 - index], dy)

    def order(self, x: Dims, dy: Dims) -> Dims:
        return tuple(range(len(self.sizes)))

    def _which_are_images(self, y: Node) -> list[bool]:
        return [True, True]

    def record(self, results: Sequence[View], operands: Sequence[View], epilogue: Epilogue) -> str:
        x, dy = map(whole_image, operands)
        views = self._grouped(x, "c"), self._kernels(results[0]), self._grouped(dy, "k")
        return convolve_weight_grad(Problem(*views, sweeps(self._for(x))), None, self.algorithm)


def _weight_gradient(layer: ConvLayer, w: Node, x: Node, dy: Node) -> Node:
    return WeightGradient(layer.conv, layer.algorithm, w.shape)(x, dy)


def _single_pixel_windows(height: int, width: int) -> dict[str, Any]:
    return {"height": Axis(height, 1), "width": Axis(width, 1)}


def _layer(kind: ImageLayer, x: Node, w: Node, bias: Node | None) -> Node:
    require(bias is None or bias.rank == 1, "its bias is not a vector")
    return kind(x, w, *filter(None, [bias]))


@spelling(aten.conv2d, ops.conv2d)
def conv2d(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
) -> Node:
    require(input.rank == 4, "its input is not a batch")
    options = stride, padding, dilation, groups, padding_mode
    x, conv = _take_padding(input, fit_convolution(input.shape, weight.shape, *options))
    return _layer(Convolve(conv, algorithm), x, weight, bias)


def _take_padding(x: Node, conv: Convolution) -> tuple[Node, Convolution]:
    """A convolution pads each tile as it goes, so a padded copy need not be made for it."""
    padding = x.kind.padding() if isinstance(x.kind, Join | Resample) else None
    if padding is None:
        return x, conv
    mode, sides = padding
    axes = conv.height, conv.width
    if any(axis.low or axis.high for axis in axes) and not mode == conv.padding_mode == "zeros":
        return x, conv
    height, width = (
        replace(axis, size=axis.size - low - high, low=axis.low + low, high=axis.high + high)
        for axis, (low, high) in zip(axes, sides, strict=True)
    )
    return x.operands[0], replace(conv, height=height, width=width, padding_mode=mode)


@spelling(aten.conv1d)
def conv1d(
    x: Node,
    w: Node,
    bias: Node | None = None,
    stride: Any = (1,),
    padding: Any = (0,),
    dilation: Any = (1,),
    groups: int = 1,
) -> Node:
    require(x.rank == 3, "its input is not a batch")
    image, kernels = ((*node.shape[:2], 1, node.shape[2]) for node in (x, w))
    padding = padding if isinstance(padding, str) else (0, *padding)
    conv = fit_convolution(image, kernels, (1, *stride), padding, (1, *dilation), groups)
    return _layer(Convolve(conv), x, w, bias)


@spelling(aten.conv_transpose2d, ops.conv_transpose2d)
def conv_transpose2d(
    input: Node, weight: Node, bias: Node | None = None, *options: Any, **named: Any
) -> Node:
    require(input.rank == 4, "its input is not a batch")
    algorithm = named.pop("algorithm", "auto")
    conv = fit_transposed(input.shape, weight.shape, *options, **named)
    return _layer(Spread(conv, algorithm), input, weight, bias)


@spelling(aten.linear)
def linear(x: Node, w: Node, bias: Node | None = None) -> Node:
    require(2 <= x.rank <= 4 and w.rank == 2, "its input is not a batch of up to 4 dimensions")
    channels_first = 0, x.rank - 1, *range(1, x.rank - 1)
    x = permute(x, channels_first)
    batch, channels, *sides = x.shape
    conv = Convolution(batch, channels, w.shape[0], **_single_pixel_windows(*[1, 1, *sides][-2:]))
    return permute(_layer(Convolve(conv), x, w, bias), inverse(channels_first))
