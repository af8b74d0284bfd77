"""Where a network's values and their gradients lie while it runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from convpool.cpu.network.activations import With, add_up, gate_sum
from convpool.cpu.tiles.axes import ceil_div, simplify
from convpool.cpu.tiles.copying import copy
from convpool.cpu.tiles.elementwise import Function, apply
from convpool.geometry.network import Activation
from convpool.simd import Buffer, Run, View, dense, recorder, round_up, runs, tiles

FLOAT = np.dtype(np.float32)
Shape = dict[str, int]


class Memo:
    """The memory in which a forward pass leaves what its backward pass needs."""

    def __init__(self, region: int) -> None:
        self.region, self.bytes = region, 0

    def allocate(self, shape: Shape, dtype: np.dtype = FLOAT) -> View:
        buffer = Buffer(self.region, self.bytes, math.prod(shape.values()), dtype)
        self.bytes += buffer.room
        return View(buffer, 0, shape, dense(shape))


def temporary(shape: Shape, dtype: np.dtype = FLOAT) -> View:
    """Without gaps, so that elementwise steps see one long row."""
    flat = recorder().allocate(dtype, {"i": math.prod(shape.values())}, shared=True)
    return View(flat.buffer, 0, shape, dense(shape))


@dataclass
class Frame:
    """Values have the axes n, c, h and w; features are images of one pixel."""

    shapes: dict[int, Shape]  # with the axes in the order that they have in memory
    views: dict[int, View]
    learning: set[int]  # the values that need a gradient
    saved: set[int]  # and those that the backward pass reads
    keep: Callable[..., View]  # allocates memory that lasts until then
    notes: list[str] = field(default_factory=list)
    gradients: dict[int, list[View]] = field(default_factory=dict)  # the terms of each one's sum
    shared_terms: set[int] = field(default_factory=set)  # buffers that two values have as terms
    placed: dict[int, View] = field(default_factory=dict)  # values whose memory is given
    parameter_gradient: Callable[[int], View] = field(init=False)

    def create(self, value: int) -> View:
        allocate = self.keep if value in self.saved else temporary
        self.views[value] = self.placed.get(value) or allocate(self.shapes[value])
        return self.views[value]

    def optional(self, value: int | None) -> View | None:
        return None if value is None else self.views[value]

    def new_term(self, value: int) -> View:
        """Memory for one more term of a value's gradient."""
        term = temporary(self.shapes[value])
        self.gradients.setdefault(value, []).append(term)
        return term

    def pass_on(self, value: int | None, term: View, shared: bool) -> None:
        if value in self.learning:
            self.gradients.setdefault(value, []).append(term)  # type: ignore[arg-type]
            self.shared_terms |= {id(term.buffer)} if shared else set()

    def gradient(self, value: int, activation: Activation | None = None, seen: int = 0) -> View:
        """The sum of a value's terms and, with an `activation`, the gradient before that."""
        terms = self.gradients.pop(value)
        if activation is None and len(terms) == 1:
            return terms[0]
        result = self.in_place_of(terms[0])
        if activation is None:
            apply_everywhere(add_up, result, *terms)
        else:
            apply_everywhere(With(gate_sum, activation), result, self.views[seen], *terms)
        return result

    def in_place_of(self, term: View) -> View:
        """Overwriting a term that nobody else will read saves fetching fresh memory."""
        return temporary(term.shape) if id(term.buffer) in self.shared_terms else term


def shares(view: View, axes: str) -> dict[str, list[Run]]:
    """Cut the outermost of `axes` that is long enough into a share for each worker."""
    workers = recorder().workers
    axis = next(
        (a for a in axes if view.shape[a] >= 8 * workers or view.shape[a] % workers == 0), None
    )
    axis = axis or max(axes, key=view.shape.__getitem__, default="")
    if not axis:
        return {}
    size = view.shape[axis]
    return {
        axis: runs(size, round_up(ceil_div(size, workers), 16 if view.strides[axis] == 1 else 1))
    }


def _everywhere(action: Callable[..., None], *views: View) -> None:
    """A stage in which the workers share an elementwise action."""
    simple, axes = simplify(views)
    for tile in tiles(shares(simple[0], axes), parallel=True):
        action(*(view[tile] for view in simple))
    recorder().barrier()


def apply_everywhere(function: Function, out: View, *inputs: View) -> None:
    _everywhere(lambda *views: apply(function, *views), out, *inputs)


def copy_everywhere(target: View, source: View) -> None:
    _everywhere(copy, target, source)
