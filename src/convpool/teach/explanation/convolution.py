"""The scene of a convolution, or of a transposed one.

Either is a list of products, each of which ties one input, one weight and one output. Gather them
by output and you have the forward pass; by input or by weight, and you have that one's gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch

from convpool import ops
from convpool.geometry import Convolution, fit_convolution, fit_transposed
from convpool.teach.explanation.operands import Operands, leaf
from convpool.teach.explanation.scene import (
    Column,
    Index,
    Line,
    Moment,
    Perspective,
    Scene,
    ShownArray,
    bracketed,
    check_size,
    number,
    sliding_formula,
    spreading_formula,
)

FORWARD = (
    "The window stops once for each output. Every number under it is multiplied by the weight in "
    "the same place, and the products of all the channels are added up."
)
STAMPS = (
    "Each input scales the kernel and adds it onto a window of the output. The stride moves that "
    "window, and padding crops the output's border."
)
GATHERED = "An output is the sum of all that the windows covering it have left there."
INPUT_GRADIENT = (
    "An input reached some outputs, each through one weight. Its gradient is the sum of those "
    "outputs’ gradients, each times that weight."
)
KERNEL_GRADIENT = (
    "A weight was used at every stop. Its gradient is the sum of the inputs that it met, each "
    "times the gradient of the output that they made."
)


class ShownProduct(NamedTuple):
    x: Index
    w: Index
    y: Index


def convolution_scene(operands: Operands, setting: dict[str, Any], transposed: bool) -> Scene:
    x = leaf(operands.x)
    w = leaf(operands.weight.transpose(0, 1) if transposed else operands.weight)
    b = None if operands.bias is None else leaf(operands.bias)
    if transposed:
        setting = {**setting, "output_padding": operands.output_padding}
    geometry = (fit_transposed if transposed else fit_convolution)(x.shape, w.shape, **setting)
    axes = geometry.height, geometry.width
    terms = w.numel() * prod(geometry.output_shape[2:])
    check_size(axes, terms, "output" if transposed else "input")

    y = (ops.conv_transpose2d if transposed else ops.conv2d)(x, w, b, **setting)
    dy = operands.output_gradient(y)
    dx, dw, *db = torch.autograd.grad(y, [x, w] if b is None else [x, w, b], dy)

    scene = Scene((spreading_formula if transposed else sliding_formula)(axes))
    around_x, around_y = (None, axes) if transposed else (axes, None)
    drawn = _Drawn(
        scene,
        list(_products(geometry, transposed)),
        transposed,
        x=scene.add("x", "input", x, around_x, "0"),
        w=scene.add("w", "kernel", w),
        y=scene.add("y", "output", y, around_y),
        dx=scene.add("∂x", "input", dx, around_x),
        dw=scene.add("∂w", "kernel", dw),
        dy=scene.add("∂y", "output", dy, around_y, "0"),
        b=None if b is None else scene.add("b", "kernel", b),
        db=scene.add("∂b", "kernel", db[0]) if db else None,
    )
    scene.views = [drawn.stamps()] if transposed else []
    scene.views += [drawn.sums(), drawn.input_gradient(), drawn.kernel_gradient()]
    return scene


def _products(geometry: Convolution, transposed: bool) -> Iterator[ShownProduct]:
    """A transposed convolution has the same products, with input and output exchanged."""
    for k, i, j in product(*map(range, geometry.output_shape[1:])):
        rows, columns = enumerate(geometry.height.window(i)), enumerate(geometry.width.window(j))
        for c, (u, row), (v, column) in product(range(geometry.in_channels), rows, columns):
            under, weight, stop = (c, row, column), (k, c, u, v), (k, i, j)
            yield (
                ShownProduct(stop, weight, under)
                if transposed
                else ShownProduct(under, weight, stop)
            )


def _gather(
    products: Iterable[ShownProduct], key: Callable[[ShownProduct], Any]
) -> defaultdict[Any, list[ShownProduct]]:
    groups = defaultdict(list)
    for each in products:
        groups[key(each)].append(each)
    return groups


@dataclass
class _Drawn:
    """The tensors of one call and their gradients, as arrays of a scene."""

    scene: Scene
    products: list[ShownProduct]
    transposed: bool
    x: ShownArray
    w: ShownArray
    y: ShownArray
    dx: ShownArray
    dw: ShownArray
    dy: ShownArray
    b: ShownArray | None
    db: ShownArray | None

    def stamps(self) -> Perspective:
        steps = []
        for index, products in _gather(self.products, lambda p: p.x).items():
            cell, lines = self.x.cells[index], []
            for k, group in _gather(products, lambda p: p.y[0]).items():
                weights = [self.w.cells[p.w] for p in group]
                stamp = ", ".join(number(self._value([(cell, weight)])) for weight in weights)
                scale = f"{self.scene.texts[cell]} × ["
                terms: list[Index] = [(weight,) for weight in weights]
                lines.append(Line(f"onto y[{k}]", terms, f"] = [{stamp}]", scale, ", "))
            conclusion = "Where windows overlap, they add up."
            window = [self.y.cells[p.y] for p in products]
            steps.append(
                Moment(cell, self.scene.equation(self.x, index), lines, conclusion, window)
            )
        return Perspective("forward", "Forward", STAMPS, self._forward_columns(), steps)

    def sums(self) -> Perspective:
        steps, by_output = [], _gather(self.products, lambda p: p.y)
        for index in self.y.indices:
            parts = {
                f"channel {c}": [(self.x.cells[p.x], self.w.cells[p.w]) for p in group]
                for c, group in _gather(by_output[index], lambda p: p.x[0]).items()
            }
            bias = {"bias": [(self.b.cells[index[:1]],)]} if self.b else {}
            steps.append(self._sum(self.y, index, {**parts, **bias}, "No window covers it"))
        if self.transposed:
            return Perspective(
                "sums", "Forward, by output", GATHERED, self._forward_columns(), steps
            )
        return Perspective("forward", "Forward", FORWARD, self._forward_columns(), steps)

    def input_gradient(self) -> Perspective:
        steps, by_input = [], _gather(self.products, lambda p: p.x)
        for index in self.dx.indices:
            parts = {
                f"from y[{k}]": [(self.dy.cells[p.y], self.w.cells[p.w]) for p in group]
                for k, group in _gather(by_input[index], lambda p: p.y[0]).items()
            }
            steps.append(self._sum(self.dx, index, parts, "No window covers this input"))
        columns = [
            self.dy.column("Output gradient"),
            *self._kernels("Kernel", self.w, None),
            self.dx.column("Input gradient"),
        ]
        return Perspective("backward", "Input gradient", INPUT_GRADIENT, columns, steps)

    def kernel_gradient(self) -> Perspective:
        steps, by_weight = [], _gather(self.products, lambda p: p.w)
        for index in self.dw.indices:
            terms = [(self.x.cells[p.x], self.dy.cells[p.y]) for p in by_weight[index]]
            steps.append(self._sum(self.dw, index, {"every stop": terms}))
        if self.db:
            for (k,) in self.db.indices:
                outputs = [(self.dy.cells[index],) for index in self.dy.indices if index[0] == k]
                steps.append(self._sum(self.db, (k,), {f"all of ∂y[{k}]": outputs}))
        columns = [
            self.x.column("Input"),
            self.dy.column("Output gradient"),
            *self._kernels("Gradient", self.dw, self.db),
        ]
        return Perspective("kernel", "Kernel gradient", KERNEL_GRADIENT, columns, steps)

    def _sum(
        self, array: ShownArray, index: Index, parts: dict[str, Any], if_empty: str = ""
    ) -> Moment:
        """One of an operator's results, as the sum of `parts`: a list of terms under each label."""
        totals = [number(self._value(terms)) for terms in parts.values()]
        lines = [
            Line(label, terms, "" if label == "bias" else f" = {total}")
            for (label, terms), total in zip(parts.items(), totals, strict=True)
        ]
        conclusion = self.scene.equation(array, index)
        if len(parts) > 1:
            added = " + ".join([totals[0], *map(bracketed, totals[1:])])
            conclusion = conclusion.replace("=", f"= {added} =")
        reached = parts.keys() - {"bias"}
        return Moment(
            array.cells[index], array.at(index) if reached else if_empty, lines, conclusion
        )

    def _value(self, terms: Iterable[Index]) -> float:
        return sum(prod(self.scene.values[cell] for cell in term) for term in terms)

    def _forward_columns(self) -> list[Column]:
        kernels = self._kernels("Kernel", self.w, self.b)
        return [self.x.column("Input"), *kernels, self.y.column("Output")]

    def _kernels(
        self, heading: str, weights: ShownArray, biases: ShownArray | None
    ) -> list[Column]:
        """A column for each output channel, and one for the biases."""
        columns, axis = [], int(self.transposed)
        for (k,) in self.y.grids:
            grids = [grid for plane, grid in weights.grids.items() if plane[axis] == k]
            columns.append(Column(f"{heading} {k}", grids))
        return columns + ([biases.column("Bias")] if biases else [])
