"""Element-by-element work on a tile: `apply` a function, or `fill` with a number."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from convpool.cpu.tiles.axes import cast_roles, fitting_width, simplify
from convpool.simd import Array, Lanes, Value, View, join, kernel, loop, recorder, run, shuffle

Function = Callable[..., Value]


@kernel("abv", fixed="v")
def _apply(out: Array, *inputs: Array, function: Function, width: int) -> None:
    planes, rows, length = out.shape
    with loop(planes) as a, loop(rows) as b:
        # The last vector overlaps the one before. It is read first, in case `out` is an input.
        last = Lanes(length - width, width)
        last_result = function(*(x[a, b, last] for x in inputs))
        with loop(last.start, step=width) as start:
            v = Lanes(start, width)
            out[a, b, v] = function(*(x[a, b, v] for x in inputs))
            if function is identity and inputs[0].strides[2] == 1:
                inputs[0].from_(a, b, start).prefetch(ahead=4096)  # a copy only waits for memory
        out[a, b, last] = last_result


def apply(function: Function, out: View, *inputs: View) -> None:
    """out = function(*inputs). Code is cached by `function`, so it must not be a fresh lambda."""
    views, axes = simplify([out, *inputs])
    views = cast_roles(views, axes, "abv")
    lanes = min(recorder().machine.lanes(view.dtype) for view in views)
    width = fitting_width(views[0].shape.get("v", 1), min(lanes, 32))
    run(_apply, *views, function=function, width=width)


def side_by_side(function: Function, vectors: Sequence[Value]) -> Iterator[Value]:
    """`map`, a few at a time: one sigmoid is a long chain of steps that wait for each other."""
    width = vectors[0].type.lanes
    for first in range(0, len(vectors), 4):
        some = vectors[first : first + 4]
        results = function(join(some))
        yield from (shuffle([results], range(i * width, (i + 1) * width)) for i in range(len(some)))


def identity(x: Value) -> Value:
    return x


def number(value: float, dtype: np.dtype) -> View:
    """A view without axes, which stands for the same number everywhere."""
    return recorder().table("i", np.array([value], dtype)).at(i=0)


def fill(out: View, value: float = 0) -> None:
    apply(identity, out, number(value, out.dtype))
