"""Elementwise work and sums. Neither has a kernel: they are compiled into `formulas`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from convpool import simd
from convpool.network.graph import DOUBLE, FLOAT, Dims, Kind, Node, require
from convpool.network.kinds.leaves import Number, number
from convpool.network.kinds.views import Expand, Permute, expand, inverse, permute, with_rank

Operand = Node | float
Rule = Callable[..., Node]


@dataclass(frozen=True, eq=False)
class Map(Kind):
    """A function of numbers, applied at every position of its broadcast operands."""

    name: str
    on_vectors: Callable[..., simd.Value]
    on_tensors: Callable[..., Tensor]
    # For each operand, its gradient as a function of (dy, y, *operands), or None if it has none.
    rules: Sequence[Rule | None]
    result_type: np.dtype | None = None

    def shape(self, *operands: Node) -> Dims:
        return _broadcast(operands)

    def dtype(self, *operands: Node) -> np.dtype:
        return self.result_type or operands[0].dtype

    def reference(self, *operands: Tensor) -> Tensor:
        return self.on_tensors(*operands)

    def sources(self, y: Node) -> Sequence[Node]:
        return [operand for operand, rule in zip(y.operands, self.rules, strict=True) if rule]

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        rule = list(filter(None, self.rules))[index]
        return sum_to(rule(dy, y, *y.operands), self.sources(y)[index].shape)

    def __call__(self, *given: Operand) -> Node:
        """Numbers and narrower nodes take the type and the rank of the widest."""
        nodes = [x for x in given if isinstance(x, Node)]
        dtype = max((x.dtype for x in nodes), key=lambda dtype: dtype.itemsize, default=FLOAT)
        rank = max((x.rank for x in nodes), default=0)
        operands = [
            with_rank(to(x, dtype), rank) if isinstance(x, Node) else number(x, dtype, rank)
            for x in given
        ]
        # Views go last. Then no work is repeated, and expressions meet the layer before the view.
        shape = _broadcast(operands)
        if any(isinstance(x.kind, Expand) for x in operands):
            smaller = (x.operands[0] if isinstance(x.kind, Expand) else x for x in operands)
            return expand(self(*smaller), shape)
        first = next((x for x in operands if x.shape == shape), operands[0])
        if isinstance(first.kind, Permute) and first.shape == shape:
            axes = first.kind.axes
            return permute(self(*(permute(x, inverse(axes)) for x in operands)), axes)
        return super().__call__(*operands)


def _broadcast(operands: Iterable[Node]) -> Dims:
    sizes = [set(each) - {1} for each in zip(*(x.shape for x in operands), strict=True)]
    require(all(len(each) <= 1 for each in sizes), "its operands do not broadcast")
    return tuple(max(each, default=1) for each in sizes)


def _same(x: simd.Value) -> simd.Value:
    return x


def _unchanged(dy: Node, *_: Node) -> Node:
    return dy


ADD = Map("add", operator.add, operator.add, [_unchanged, _unchanged])
SUBTRACT = Map("sub", operator.sub, operator.sub, [_unchanged, lambda dy, y, a, b: -dy])
NEGATE = Map("neg", operator.neg, operator.neg, [lambda dy, y, x: -dy])
MULTIPLY = Map(
    "mul", operator.mul, operator.mul, [lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a]
)
DIVIDE = Map(
    "div",
    operator.truediv,
    operator.truediv,
    [lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -(dy * y) / b],
)
multiply_add = Map(
    "fma",
    simd.fma,
    lambda a, b, c: a * b + c,
    [lambda dy, y, a, b, c: dy * b, lambda dy, y, a, b, c: dy * a, _unchanged],
)


def _choice(compare: Callable) -> Map:
    """(a, b, yes, no) gives `yes` where a compares so with b, and `no` elsewhere, as at a NaN."""
    choice: Map = Map(
        "where",
        lambda a, b, yes, no: simd.select(compare(a, b), yes, no),
        lambda a, b, yes, no: torch.where(compare(a, b), yes, no),
        [
            *(None, None),
            lambda dy, y, a, b, yes, no: choice(a, b, dy, 0),
            lambda dy, y, a, b, yes, no: choice(a, b, 0, dy),
        ],
    )
    return choice


where_less, where_at_most = _choice(operator.lt), _choice(operator.le)


def _conversion(dtype: np.dtype, other: np.dtype) -> Map:
    return Map(
        "convert",
        lambda x: x.to(dtype),
        # A reference that is given float64 stays in it.
        lambda x: x.double() if dtype == DOUBLE else x,
        [lambda dy, y, x: to(dy, other)],
        result_type=dtype,
    )


CONVERSIONS = {FLOAT: _conversion(FLOAT, DOUBLE), DOUBLE: _conversion(DOUBLE, FLOAT)}


def to(x: Node, dtype: np.dtype) -> Node:
    if isinstance(x.kind, Number):
        return number(x.kind.value, dtype, x.rank)
    return x if x.dtype == dtype else CONVERSIONS[dtype](x)


detach = Map("detach", _same, Tensor.detach, [None])


@dataclass(frozen=True)
class Summation(Kind):
    """The sum over some axes, which stay with a size of 1. It is always in float64."""

    axes: Dims

    def shape(self, x: Node) -> Dims:  # type: ignore[override]
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def dtype(self, *operands: Node) -> np.dtype:
        return DOUBLE

    def reference(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return x.sum(self.axes, keepdim=True, dtype=torch.float64)

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        return expand(to(dy, y.operands[0].dtype), y.operands[0].shape)


def wide_sum(x: Node, axes: Iterable[int]) -> Node:
    """The sum over `axes` in float64. Runs of a few dozen terms are added in the type of `x`."""
    axes = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] > 1}))
    if isinstance(x.kind, Permute):
        return permute(wide_sum(x.operands[0], (x.kind.axes[a] for a in axes)), x.kind.axes)
    return Summation(axes)(x) if axes else to(x, DOUBLE)


def sum_to(dy: Node, shape: Dims) -> Node:
    """The gradient of what was broadcast from `shape`.

    A factor that is the same in all terms is taken out of the sum. That is what leaves the
    gradient of a norm with two sums, and no more.
    """
    axes = [axis for axis, size in enumerate(shape) if size < dy.shape[axis]]
    if not axes:
        return dy
    if isinstance(dy.kind, Permute):
        back = inverse(dy.kind.axes)
        return permute(sum_to(dy.operands[0], tuple(shape[a] for a in back)), dy.kind.axes)
    if dy.kind is NEGATE:
        return -sum_to(dy.operands[0], shape)
    for terms, factor in (dy.operands, dy.operands[::-1]) if dy.kind is MULTIPLY else ():
        if terms.shape == dy.shape and all(factor.shape[axis] == 1 for axis in axes):
            return sum_to(terms, shape) * factor
    return to(wide_sum(dy, axes), dy.dtype)


def add_up(terms: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def is_expression(node: Node) -> bool:
    return isinstance(node.kind, Map | Summation)
