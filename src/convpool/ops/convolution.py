"""The three passes of a convolution, which differentiate into each other.

With x the input, w the weight and dy the gradient of the output, the number sum(conv(x, w) * dy)
is linear in each of the three. Each pass is its gradient with respect to one of them, computed
from the other two.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from convpool.geometry import Axis, Convolution
from convpool.ops.autograd import apply
from convpool.ops.on_gpu import planners
from convpool.ops.passes import Compiled, Pass, Tensors, empty, fold, unfold
from convpool.ops.registry import registered


@dataclass(frozen=True)
class ConvPass(Pass):
    conv: Convolution
    algorithm: str
    channels_last: bool  # the memory format of the images that it makes
    weight_channels_last: bool  # and that of the weight gradient
    with_bias: bool = False  # whether the weight gradient comes with the bias gradient

    settings = (
        "SymInt[] counts, SymInt[] height, SymInt[] width, str padding_mode, str algorithm, "
        "bool channels_last, bool weight_channels_last, bool with_bias"
    )

    def flatten(self) -> tuple[Any, ...]:
        conv = self.conv
        counts = [conv.batch, conv.in_channels, conv.out_channels, conv.groups]
        axes = [
            [a.size, a.kernel, a.stride, a.dilation, a.low, a.high]
            for a in (conv.height, conv.width)
        ]
        return counts, *axes, conv.padding_mode, *self._choices, self.with_bias

    @classmethod
    def unflatten(cls, *settings: Any) -> Self:
        (batch, inputs, outputs, groups), height, width, mode, *choices = settings
        conv = Convolution(batch, inputs, outputs, Axis(*height), Axis(*width), groups, mode)
        return cls(conv, *choices)

    @property
    def geometry(self) -> Convolution:
        return self.conv

    @property
    def _choices(self) -> tuple[str, bool, bool]:
        return self.algorithm, self.channels_last, self.weight_channels_last

    @cached_property
    def forward(self) -> "Forward":
        return Forward(self.conv, *self._choices)

    @cached_property
    def input_grad(self) -> "InputGrad":
        return InputGrad(self.conv, *self._choices)

    @cached_property
    def weight_grad(self) -> "WeightGrad":
        return WeightGrad(self.conv, *self._choices)

    @cached_property
    def weight_and_bias_grad(self) -> "WeightGrad":
        return WeightGrad(self.conv, *self._choices, with_bias=True)

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs[:2]

    def _side_by_side(self, count: int) -> Self:
        """`count` of these convolutions as one, with `count` times the groups."""
        conv = self.conv
        inputs, outputs, groups = conv.in_channels, conv.out_channels, conv.groups
        wide = replace(
            conv, in_channels=count * inputs, out_channels=count * outputs, groups=count * groups
        )
        return replace(self, conv=wide)


class _ImagePass(ConvPass):
    """A pass from an image, a weight and a bias to an image."""

    inputs = "Tensor image, Tensor weight, Tensor? bias"

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        (image, weight), (d_image, d_weight, d_bias) = saved, tangents
        terms = []
        if d_image is not None:
            terms.append(apply(self, d_image, weight, None)[0])
        if d_weight is not None:
            terms.append(apply(self, image, d_weight, None)[0])
        total = sum(terms[1:], terms[0]) if terms else self.empty_outputs(image)[0].zero_()
        return (total if d_bias is None else total + d_bias[:, None, None],)

    def vmap(self, count: int, inputs: Tensors, dims: Sequence[int | None]) -> Tensors:
        image, weight, bias = inputs
        if dims[1] is None and dims[2] is None:  # one weight for all: just a larger batch
            step = replace(self, conv=replace(self.conv, batch=count * self.conv.batch))
            (output,) = apply(step, fold(image, dims[0], count, 0), weight, bias)
            return (unfold(output, count, 0),)
        folded = [fold(inputs[i], dims[i], count, into) for i, into in enumerate((1, 0, 0))]
        return (unfold(apply(self._side_by_side(count), *folded)[0], count, 1),)


@registered
class Forward(_ImagePass):
    """y from x and w."""

    name = "conv_forward"

    def empty_outputs(self, like: Tensor) -> Tensors:
        return (empty(like, self.conv.output_shape, self.channels_last),)

    def kernel(self, inputs: Tensors, outputs: Tensors) -> Compiled:
        return _kernel(planners(self.algorithm).plan_conv, self, inputs, outputs)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
        (x, w), (dy,) = saved, grads
        dx = dw = db = None
        if needed[0]:
            (dx,) = apply(self.input_grad, dy, w, None)
        if needed[1]:
            dw, db = apply(self.weight_and_bias_grad if needed[2] else self.weight_grad, x, dy)
        elif needed[2]:
            db = dy.sum((0, 2, 3))
        return dx, dw, db

    def gradient_passes(self, inputs: Tensors) -> dict[str, tuple[Pass, Tensors]]:
        (x, w, bias), (dy,) = inputs, self.empty_outputs(inputs[0])
        weight_grad = self.weight_grad if bias is None else self.weight_and_bias_grad
        return {"input": (self.input_grad, (dy, w, None)), "weight": (weight_grad, (x, dy))}


@registered
class InputGrad(_ImagePass):
    """dx from dy and w. With a bias added, this is the transposed convolution."""

    name = "conv_input_grad"

    def empty_outputs(self, like: Tensor) -> Tensors:
        return (empty(like, self.conv.input_shape, self.channels_last),)

    def kernel(self, inputs: Tensors, outputs: Tensors) -> Compiled:
        return _kernel(planners(self.algorithm).plan_conv_input_grad, self, inputs, outputs)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
        (dy, w), (x,) = saved, grads
        return (
            apply(self.forward, x, w, None)[0] if needed[0] else None,
            apply(self.weight_grad, x, dy)[0] if needed[1] else None,
            x.sum((0, 2, 3)) if needed[2] else None,
        )

    def gradient_passes(self, inputs: Tensors) -> dict[str, tuple[Pass, Tensors]]:
        (dy, w, _), (x,) = inputs, self.empty_outputs(inputs[0])
        return {"input": (self.forward, (x, w, None)), "weight": (self.weight_grad, (x, dy))}


@registered
class WeightGrad(ConvPass):
    """dw from x and dy, and the bias gradient if it is wanted."""

    name = "conv_weight_grad"
    inputs = "Tensor image, Tensor output_grad"
    output_count = 2

    def empty_outputs(self, like: Tensor) -> Tensors:
        db = like.new_empty(self.conv.out_channels) if self.with_bias else None
        return empty(like, self.conv.weight_shape, self.weight_channels_last), db

    def kernel(self, inputs: Tensors, outputs: Tensors) -> Compiled:
        return _kernel(planners(self.algorithm).plan_conv_weight_grad, self, inputs, outputs)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
        (x, dy), (w, bias) = saved, grads
        if w is None:
            return None, bias[:, None, None].expand_as(dy)
        return (
            apply(self.input_grad, dy, w, None)[0] if needed[0] else None,
            apply(self.forward, x, w, bias if self.with_bias else None)[0] if needed[1] else None,
        )

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        (x, dy), (d_x, d_dy) = saved, tangents
        if d_dy is None:
            dw, db = (t if t is None else t.zero_() for t in self.empty_outputs(x))
        else:
            dw, db = apply(self, x, d_dy)
        return dw if d_x is None else dw + apply(self.weight_grad, d_x, dy)[0], db

    def vmap(self, count: int, inputs: Tensors, dims: Sequence[int | None]) -> Tensors:
        x, dy = (fold(inputs[i], dims[i], count, 1) for i in range(2))
        return [unfold(output, count, 0) for output in apply(self._side_by_side(count), x, dy)]


def _kernel(planner: Any, step: ConvPass, inputs: Tensors, outputs: Tensors) -> Compiled:
    check_dtypes(inputs)
    program = planner(step.conv, *inputs, *outputs, algorithm=step.algorithm)
    return Compiled(program, program.description, outputs)


def check_dtypes(tensors: Tensors) -> None:
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    if any(dtype != dtypes[0] for dtype in dtypes):
        listed = ", ".join(str(dtype) for dtype in dtypes)
        raise RuntimeError(
            f"the dtypes of input, weight and bias should be the same, but they are {listed}"
        )
