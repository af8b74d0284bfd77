"""Records a network's forward program and, when it is asked for, the backward one."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from convpool.cpu.network.blocks import BlockSteps
from convpool.cpu.network.frame import FLOAT, Frame, Memo, Shape, copy_everywhere, temporary
from convpool.cpu.network.fusion import fuse
from convpool.cpu.network.steps import ConvStep, CopyStep, PoolStep, Step
from convpool.cpu.plans import operations, threads_for
from convpool.geometry.network_shapes import Fitted
from convpool.simd import Program, Recorder, View, recorder

Examples = Sequence[torch.Tensor]


class NetworkPlan:
    """The programs for one network and one set of float32 input layouts.

    `forward(memo, *inputs, *outputs)` takes addresses, of `memo_bytes` bytes for the first.
    `constants` are the network's last inputs, which never change and are no arguments. What is
    made from them is kept in `prepared`, for plans of other shapes.
    """

    def __init__(
        self,
        fitted: Fitted,
        inputs: Examples,
        outputs: Examples,
        learning: Sequence[bool] = (),
        constants: Examples = (),
        prepared: dict[Hashable, Any] | None = None,
    ) -> None:
        network = fitted.network
        self._network, self._inputs = network, inputs
        self._threads = threads_for(sum(map(operations, filter(None, fitted.geometry))))
        self.learning = {value for value, needed in enumerate(learning) if needed}
        for value, node in enumerate(network.nodes, network.inputs):
            self.learning |= {value, -value} if self.learning.intersection(node.operands) else set()
        shapes = {
            sign * value: _our_layout(shape)
            for value, shape in enumerate(fitted.shapes)
            for sign in (1, -1)
        }

        with Recorder(self._threads, prepared) as program:
            memo = Memo(program.argument(FLOAT, {}, []).buffer.region)
            views = [*map(_argument, inputs), *map(_constant, constants)]
            self._steps = self._in_our_layout(fuse(fitted, shapes, self.learning), views, shapes)
            saved = [step.saves(self.learning) for step in self._steps if step.y in self.learning]
            self._frame = Frame(
                shapes, dict(enumerate(views)), self.learning, set().union(*saved), memo.allocate
            )
            for step in self._steps:
                step.forward(self._frame)
            for value, output in zip(network.outputs, outputs, strict=True):
                copy_everywhere(_argument(output), self._frame.views[value])
            self.forward = program.program("\n".join(self._frame.notes))
        self.memo_bytes = memo.bytes
        self.saved_inputs = [value for value in range(len(inputs)) if value in self._frame.saved]

    def _in_our_layout(
        self, steps: list[Step], inputs: list[View], shapes: dict[int, Shape]
    ) -> list[Step]:
        """Convolutions and pools read any layout. The other steps get a copy of such an input."""
        result: list[Step] = []
        for step in steps:
            for role in ("x", "residual"):
                value = getattr(step, role)
                flexible = role == "x" and isinstance(
                    step, ConvStep | PoolStep | CopyStep | BlockSteps
                )
                if (
                    value in range(len(inputs))
                    and not flexible
                    and not inputs[value].contiguous_along("c")
                ):
                    copy = max(shapes) + 1
                    shapes[copy] = shapes[value]
                    self.learning |= {copy} if value in self.learning else set()
                    result.append(CopyStep(x=value, y=copy))
                    setattr(step, role, copy)
            result.append(step)
        return result

    def backward(
        self, gradients: Sequence[torch.Tensor | None], like_inputs: Examples, exact: bool = False
    ) -> tuple[Program, list[int]]:
        """A program to call with `(memo, *inputs, *gradients, *results)`, and what the results are.

        Each result is the gradient of the input with that number, laid out as in `like_inputs`.
        One input can come several times, and the caller adds those up.
        """
        results: list[int] = []

        def result_for(value: int) -> View:
            if value not in self.learning:  # a frozen weight, whose bias is not
                like = frame.views[value]
                return temporary({axis: like.shape[axis] for axis in like.order})
            results.append(value)
            return _argument(like_inputs[value])

        frame = replace(self._frame, gradients={}, shared_terms=set())
        frame.parameter_gradient = result_for
        with Recorder(self._threads) as program:
            for _ in range(1 + len(self._inputs)):  # the forward pass's views stand for these
                program.argument(FLOAT, {}, [])
            for value, gradient in zip(self._network.outputs, gradients, strict=True):
                given = program.argument(FLOAT, {}, []) if gradient is None else _argument(gradient)
                if gradient is not None and value in self.learning:
                    copy_everywhere(frame.new_term(value), given)
            for step in reversed(self._steps):
                if step.y in frame.gradients:
                    step.backward(frame, exact)
            for value in list(frame.gradients):
                copy_everywhere(result_for(value), frame.gradient(value))
            planned = program.program()
        planned.fallback = functools.cache(lambda: self.backward(gradients, like_inputs, True)[0])
        return planned, results


def _our_layout(shape: Sequence[int]) -> Shape:
    sizes = dict(zip("nchw", [*shape, 1, 1, 1, 1], strict=False))
    return {axis: sizes[axis] for axis in "nhwc"}


def _named(view: View) -> View:
    """Features become images of one pixel."""
    return view.with_axis("w").with_axis("h") if len(view.shape) == 2 else view


def _axes(tensor: torch.Tensor) -> str:
    return "c" if tensor.dim() == 1 else "nchw"[: tensor.dim()]


def _argument(tensor: torch.Tensor) -> View:
    shape = dict(zip(_axes(tensor), tensor.shape, strict=True))
    return _named(recorder().argument(FLOAT, shape, tensor.stride()))


def _constant(tensor: torch.Tensor) -> View:
    return _named(recorder().table(_axes(tensor), tensor.numpy()))
