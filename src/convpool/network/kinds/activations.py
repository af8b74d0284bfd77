"""Activation functions. Most are a line of arithmetic, from which their gradients follow."""

from __future__ import annotations

import functools
import math

import torch

from convpool import simd
from convpool.network.expressions import Map, Operand, add_up, detach, where_at_most, where_less
from convpool.network.graph import Node, aten, require, spelling
from convpool.network.kinds.arithmetic import absolute
from convpool.network.kinds.views import along, split
from convpool.network.layer import CHANNELS
from convpool.simd import functions

# The few that are instructions or series. A rule that mentions only `y` lets `x` be forgotten.
relu = Map(
    "relu", lambda x: simd.maximum(0, x), torch.relu, [lambda dy, y, x: where_at_most(y, 0, 0, dy)]
)
sigmoid = Map("sigmoid", functions.sigmoid, torch.sigmoid, [lambda dy, y, x: dy * (1 - y) * y])
tanh = Map("tanh", functions.tanh, torch.tanh, [lambda dy, y, x: dy * (1 - y * y)])
exp = Map("exp", functions.exp, torch.exp, [lambda dy, y, x: dy * y])
expm1 = Map("expm1", functions.expm1, torch.expm1, [lambda dy, y, x: dy * exp(x)])
log1p_exp = Map(
    "softplus",
    functions.softplus,
    lambda x: torch.logaddexp(x, x.new_zeros(())),
    [lambda dy, y, x: dy * sigmoid(x)],
)
normal_density = Map(
    "density",
    functions.normal_density,
    lambda x: torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    [lambda dy, y, x: -dy * x * y],
)
normal_below = Map(
    "normal", functions.normal_below, torch.special.ndtr, [lambda dy, y, x: dy * normal_density(x)]
)
between = Map(
    "clamp",
    functions.clamp,
    lambda x, low, high: torch.where(x <= low, low, torch.where(x >= high, high, x)).to(x.dtype),
    [lambda dy, y, x, low, high: where_less(low, y, where_less(y, high, dy, 0), 0), None, None],
)

spelling(aten.relu)(relu)
spelling(aten.sigmoid)(sigmoid)
spelling(aten.tanh)(tanh)
spelling(aten.exp)(exp)


@spelling(aten.hardtanh)
def hardtanh(x: Node, low: float = -1.0, high: float = 1.0) -> Node:
    require(low <= high, "its limits are crossed")
    return between(x, low, high)


@spelling(aten.clamp, aten.clamp_min)
def clamp(x: Node, low: float | None = None, high: float | None = None) -> Node:
    """Unlike `hardtanh`, it passes no gradient at a NaN, and before PyTorch 2.14 one at a limit."""
    require(not isinstance(low, Node) and not isinstance(high, Node), "its limits are tensors")
    lowest, highest = -math.inf if low is None else low, math.inf if high is None else high
    limited = detach(hardtanh(x, lowest, highest))
    where_within = where_less if torch.__version__ >= "2.14" else where_at_most
    y = x if high is None else where_within(x, high, x, limited)
    return y if low is None else where_within(low, x, y, limited)


@spelling(aten.clamp_max)
def clamp_max(x: Node, high: float) -> Node:
    return clamp(x, None, high)


@spelling(aten.leaky_relu)
def leaky_relu(x: Node, slope: Operand = 0.01) -> Node:
    return where_less(0, x, x, x * slope)


@spelling(aten.prelu)
def prelu(x: Node, slopes: Node) -> Node:
    require(x.rank > CHANNELS, "it has no channels")
    return leaky_relu(x, along(slopes, CHANNELS, x.rank))


@spelling(aten.threshold)
def threshold(x: Node, limit: float, value: float) -> Node:
    return where_at_most(x, limit, value, x)


@spelling(aten.elu)
def elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    below = where_less(0, x, 0, x)  # an overflow on the side not taken would spoil the gradient
    return where_less(0, x, x * scale, expm1(below * input_scale) * (alpha * scale))


@spelling(aten.celu)
def celu(x: Node, alpha: float = 1) -> Node:
    return elu(x, alpha, 1, 1 / alpha)


@spelling(aten.hardsigmoid)
def hardsigmoid(x: Node) -> Node:
    return between(x + 3, 0, 6) * (1 / 6)


@spelling(aten.hardswish)
def hardswish(x: Node) -> Node:
    return x * hardsigmoid(x)


@spelling(aten.hardshrink)
def hardshrink(x: Node, limit: float = 0.5) -> Node:
    small = where_at_most(absolute(x), limit, 0, detach(x))  # a NaN stays, and has no slope
    return where_less(limit, absolute(x), x, small)


@spelling(aten.silu)
def silu(x: Node) -> Node:
    return x * sigmoid(x)


@spelling(aten.gelu)
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return x * normal_below(x)
    return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


@spelling(aten.softplus)
def softplus(x: Node, beta: float = 1, limit: float = 20) -> Node:
    return where_less(limit, x * beta, x, log1p_exp(x * beta) * (1 / beta))


@spelling(aten.log_sigmoid)
def log_sigmoid(x: Node) -> Node:
    return -log1p_exp(-x)


@spelling(aten.mish)
def mish(x: Node) -> Node:
    """x × tanh(softplus(x)), with one exponential in place of two and a logarithm."""
    grown = exp(where_less(20, x, 20, x))
    ratio = grown * (grown + 2)
    return x * (ratio / (ratio + 2))


@spelling(aten.glu)
def glu(x: Node, axis: int = -1) -> Node:
    value, gate = split(x, x.shape[axis] // 2, axis)
    return value * sigmoid(gate)


@spelling(aten.softmax)
def softmax(x: Node, axis: int) -> Node:
    """Among a few branches, as selective kernels and split attention use it."""
    require(x.shape[axis] <= 4, "it is over more than 4 numbers")
    branches = split(x, 1, axis)
    largest = detach(functools.reduce(lambda a, b: where_less(a, b, b, a), branches))
    return exp(x - largest) / add_up(exp(branch - largest) for branch in branches)
