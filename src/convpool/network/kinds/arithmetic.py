"""Broadcast arithmetic, and sums and means over any axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from convpool import simd
from convpool.network import expressions
from convpool.network.expressions import Map, Operand, to, where_less, wide_sum
from convpool.network.graph import FLOAT, Node, aten, require, spelling
from convpool.network.kinds.leaves import number
from convpool.network.kinds.views import expand, reshape

Axes = Sequence[int] | None


@spelling(aten.add)
def add(a: Operand, b: Operand, alpha: float = 1) -> Node:
    return expressions.ADD(a, b if alpha == 1 else b * alpha)


@spelling(aten.sub)
def subtract(a: Operand, b: Operand, alpha: float = 1) -> Node:
    return expressions.SUBTRACT(a, b if alpha == 1 else b * alpha)


@spelling(aten.rsub)
def subtract_from(a: Node, b: Operand, alpha: float = 1) -> Node:
    return subtract(b, a, alpha)


@spelling(aten.addcmul)
def add_product(x: Node, a: Node, b: Node, value: float = 1) -> Node:
    return expressions.multiply_add(a if value == 1 else a * value, b, x)


@spelling(aten.div)
def divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    require(rounding_mode is None, "it rounds")
    return expressions.DIVIDE(a, b)


spelling(aten.mul)(expressions.MULTIPLY)
spelling(aten.neg)(expressions.NEGATE)
spelling(aten.detach)(expressions.detach)
spelling(aten.reciprocal)(lambda x: 1 / x)

sqrt = spelling(aten.sqrt)(
    Map("sqrt", lambda x: simd.intrinsic("sqrt", x), torch.sqrt, [lambda dy, y, x: dy / (y + y)])
)
inverse_sqrt = spelling(aten.rsqrt)(
    Map(
        "rsqrt",
        lambda x: 1.0 / simd.intrinsic("sqrt", x),
        torch.rsqrt,
        [lambda dy, y, x: dy * -0.5 * y * y * y],
    )
)
absolute = spelling(aten.abs)(
    Map("abs", abs, torch.abs, [lambda dy, y, x: where_less(0, x, dy, where_less(x, 0, -dy, 0))])
)
floor = spelling(aten.floor)(
    Map(
        "floor",
        lambda x: simd.intrinsic("floor", x),
        torch.floor,
        [lambda dy, y, x: expand(number(0), dy.shape)],
    )
)

_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    0.5: sqrt,
    -0.5: inverse_sqrt,
}


@spelling(aten.pow)
def power(x: Node, exponent: Any) -> Node:
    require(exponent in _POWERS, "its exponent is not one of ±1, ±½, 2 and 3")
    return _POWERS[exponent](x)


def wide_mean(x: Node, axes: Sequence[int]) -> Node:
    return wide_sum(x, axes) * (1 / math.prod(x.shape[axis] for axis in axes))


def listed(x: Node, axes: Axes) -> list[int]:
    """As PyTorch reads them: none means all."""
    return [axis % x.rank for axis in axes or range(x.rank)]


def reduced(x: Node, axes: Sequence[int], keep: bool) -> Node:
    """A result in float32, without the `axes` unless they are to be kept."""
    x = to(x, FLOAT)
    return x if keep else reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


@spelling(aten.sum)
def total(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return reduced(wide_sum(x, listed(x, axes)), listed(x, axes), keep)


@spelling(aten.mean)
def mean(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return reduced(wide_mean(x, listed(x, axes)), listed(x, axes), keep)


# The square root in a length or a deviation. At zero it has no slope, and PyTorch passes none.
root = Map(
    "sqrt",
    sqrt.on_vectors,
    lambda x: torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt()),
    [lambda dy, y, x: expressions.where_at_most(y, 0, 0, dy / (y + y))],
)


@spelling(aten.linalg_vector_norm)
def length(x: Node, order: float = 2, axes: Axes = None, keep: bool = False) -> Node:
    require(order == 2, "it is not the Euclidean norm")
    return reduced(root(wide_sum(x * x, listed(x, axes))), listed(x, axes), keep)


@spelling(aten._weight_norm)
def weight_norm(direction: Node, size: Node, axis: int = 0) -> Node:
    others = [a for a in range(direction.rank) if a != axis]  # all of them, for an axis of -1
    require(others and axis >= -1, "it normalises single numbers")
    return direction * (size / length(direction, 2, others, keep=True))
