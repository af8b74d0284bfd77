"""The scene of max or average pooling."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import torch

from convpool import ops
from convpool.geometry import fit_pooling
from convpool.teach.explanation.operands import Operands, leaf
from convpool.teach.explanation.scene import (
    Index,
    Line,
    Moment,
    Perspective,
    Scene,
    ShownArray,
    check_size,
    number,
    sliding_formula,
)

# The captions of the forward pass, of the routes back, and of the input gradient.
MAX = (
    "Each output is the largest number in its window. Channels stay apart, and padding counts as "
    "−∞, so that it never wins.",
    "An output’s gradient goes back, whole, to the cell that won its window. Of equal numbers, the "
    "first wins. The others get nothing.",
    "An input’s gradient is the sum of the gradients of the windows that it won.",
)
AVERAGE = (
    "Each output is the mean of its window. Channels stay apart, and padding counts as zeros.",
    "An output’s gradient goes back in equal shares to every cell of its window.",
    "An input’s gradient is the sum of its shares from all the windows that cover it.",
)


def pooling_scene(operands: Operands, setting: dict[str, Any], mode: str) -> Scene:
    x = leaf(operands.x)
    geometry: Any = fit_pooling(x.shape, mode, operands.size, **setting)
    height, width = axes = geometry.height, geometry.width
    check_size(axes, prod(geometry.output_shape) * height.kernel * width.kernel)

    stops = list(product(*map(range, geometry.output_shape[1:])))
    windows: dict[Index, list[Index]] = {
        (c, i, j): list(product([c], height.window(i), width.window(j))) for c, i, j in stops
    }
    if mode == "max":
        y, places = ops.max_pool2d(x, operands.size, **setting, return_indices=True)
        winners = [divmod(place, width.size) for place in places.flatten().tolist()]
        routes = {
            stop: [index for index in windows[stop] if index[1:] == winner]
            for stop, winner in zip(stops, winners, strict=True)
        }
    else:
        y, routes = ops.avg_pool2d(x, operands.size, **setting), windows
    dy = operands.output_gradient(y)
    [dx] = torch.autograd.grad(y, x, dy)

    scene = Scene(sliding_formula(axes))
    drawn = _DrawnPooling(
        scene,
        windows,
        routes,
        divisor=None if mode == "max" else height.kernel * width.kernel,
        x=scene.add("x", "input", x, axes, "−∞" if mode == "max" else "0"),
        y=scene.add("y", "output", y),
        dx=scene.add("∂x", "input", dx, axes),
        dy=scene.add("∂y", "output", dy),
    )
    scene.views = drawn.views(MAX if mode == "max" else AVERAGE)
    return scene


@dataclass
class _DrawnPooling:
    """The tensors of one call and their gradients, as arrays of a scene."""

    scene: Scene
    windows: dict[Index, list[Index]]  # the inputs under each output
    routes: dict[Index, list[Index]]  # those of them that its gradient goes to
    divisor: int | None  # None for a maximum
    x: ShownArray
    y: ShownArray
    dx: ShownArray
    dy: ShownArray

    def views(self, captions: tuple[str, str, str]) -> list[Perspective]:
        sources = defaultdict(list)
        for stop, route in self.routes.items():
            for index in route:
                sources[index].append(stop)
        forward = [self.x.column("Input"), self.y.column("Output")]
        backward = [forward[0], self.dy.column("Output gradient"), self.dx.column("Input gradient")]
        pooled = [self._pooled(stop) for stop in self.windows]
        routed = [self._routed(stop) for stop in self.windows]
        gathered = [self._gathered(index, sources[index]) for index in self.dx.indices]
        return [
            Perspective("forward", "Forward", captions[0], forward, pooled),
            Perspective("backward", "Backward", captions[1], backward, routed),
            Perspective("sums", "Backward, by input", captions[2], backward, gathered),
        ]

    def _pooled(self, stop: Index) -> Moment:
        conclusion = self.scene.equation(self.y, stop)
        lines, winners = [self._window(stop)], self._winners(stop, self.x)
        return Moment(self.y.cells[stop], self.y.at(stop), lines, conclusion, winners=winners)

    def _routed(self, stop: Index) -> Moment:
        cell, route = self.dy.cells[stop], self.routes[stop]
        title, targets = self.scene.equation(self.dy, stop), [self.dx.cells[at] for at in route]
        if self.divisor:
            share = number(self.scene.values[cell] / self.divisor)
            line = Line("a share", [(cell,)], f" / {self.divisor} = {share}")
            return Moment(cell, title, [line], f"Every cell of the window gets {share}.", targets)
        # A dilated window can straddle the input, and hold nothing but padding.
        winner = self.dx.at(route[0]) if route else "no cell"
        conclusion = f"{self.scene.texts[cell]} goes to {winner}."
        winners = self._winners(stop, self.x, self.dx)
        return Moment(cell, title, [self._window(stop)], conclusion, targets, winners)

    def _gathered(self, index: Index, stops: list[Index]) -> Moment:
        cell, conclusion = self.dx.cells[index], self.scene.equation(self.dx, index)
        also, result = [self.x.cells[index]], f" = {self.scene.texts[cell]}"
        if not stops:
            title = "No window covers this input" if self.divisor else "This input won no window"
            return Moment(cell, title, [], conclusion, also)
        terms: list[Index] = [(self.dy.cells[stop],) for stop in stops]
        line = Line("windows won", terms, result)
        if self.divisor:
            line = Line("shares", terms, f") / {self.divisor}{result}", "(")
        return Moment(cell, self.dx.at(index), [line], conclusion, also)

    def _window(self, stop: Index) -> Line:
        terms: list[Index] = [(self.x.cells[index],) for index in self.windows[stop]]
        label, result = f"channel {stop[0]}", f" = {self.scene.text(self.y, stop)}"
        if self.divisor:
            return Line(label, terms, f") / {self.divisor}{result}", "(")
        return Line(label, terms, f"){result}", "max(", ", ")

    def _winners(self, stop: Index, *arrays: ShownArray) -> list[int]:
        route = [] if self.divisor else self.routes[stop]
        return [array.cells[index] for array in arrays for index in route]
