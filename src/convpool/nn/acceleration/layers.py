"""Which calls in a captured graph are layers that can be fused."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.nn import functional as F

from convpool import ops
from convpool.geometry.network import (
    Activation,
    AdaptivePool,
    Add,
    BatchNorm,
    Conv,
    Flatten,
    Linear,
    Pool,
)
from convpool.nn.segments import Match

# Each reader has the signature of the functions that it reads, so Python binds the arguments.
# A pool's `algorithm` is dropped: in a network it follows the convolutions'.
# mypy: disable-error-code="no-untyped-def"


def _conv(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, **extras):
    return Match(Conv(stride, padding, dilation, groups, **extras), (input, weight, bias))


def _linear(input, weight, bias=None):
    return Match(Linear(), (input, weight, bias))


def _batch_norm(
    input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
):
    operands = input, weight, bias, running_mean, running_var
    return Match(BatchNorm(training, momentum, eps), operands)


def _activation(name, input, inplace=False):
    return Match(Activation(name), (input,), inplace)


def _hardtanh(input, min_val=-1.0, max_val=1.0, inplace=False):
    return Match(Activation("clamp", min_val, max_val), (input,), inplace)


def _gelu(input, approximate="none"):
    return _activation({"none": "gelu", "tanh": "gelu_tanh"}[approximate], input)


def _max_pool(
    input,
    kernel_size,
    stride=None,
    padding=0,
    dilation=1,
    ceil_mode=False,
    return_indices=False,
    algorithm="auto",
):
    layer = Pool("max", kernel_size, stride, padding, dilation, ceil_mode)
    return None if return_indices else Match(layer, (input,))


def _avg_pool(
    input,
    kernel_size,
    stride=None,
    padding=0,
    ceil_mode=False,
    count_include_pad=True,
    divisor_override=None,
    dilation=1,
    algorithm="auto",
):
    options = padding, dilation, ceil_mode, count_include_pad, divisor_override
    return Match(Pool("avg", kernel_size, stride, *options), (input,))


def _adaptive(mode, input, output_size, return_indices=False, algorithm="auto"):
    return None if return_indices else Match(AdaptivePool(mode, output_size), (input,))


def _flatten(input, start_dim=0, end_dim=-1):
    return Match(Flatten(), (input,)) if (start_dim, end_dim) == (1, -1) else None


def _add(input, other, *, inplace=False):
    return Match(Add(), (input, other), inplace)


def _forms(name: str) -> list[Any]:
    """The method of this name, and the functions."""
    return [name, *(getattr(home, name) for home in (torch, F, ops) if hasattr(home, name))]


# `clamp` is missing because, unlike `hardtanh`, it passes a gradient at its two limits.
_NAMED: dict[str, Callable[..., Match | None]] = {
    "conv2d": _conv,
    "linear": _linear,
    **{name: partial(_activation, name) for name in ("relu", "sigmoid", "tanh", "silu")},
    **{
        f"{name}_": partial(_activation, name, inplace=True) for name in ("relu", "sigmoid", "tanh")
    },
    "relu6": partial(_activation, "clamp"),
    "hardtanh": _hardtanh,
    "gelu": _gelu,
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "adaptive_avg_pool2d": partial(_adaptive, "avg"),
    "adaptive_max_pool2d": partial(_adaptive, "max"),
    "flatten": _flatten,
    "add": _add,
    "add_": partial(_add, inplace=True),
}
_READERS: dict[Any, Callable[..., Match | None]] = {
    **{form: reader for name, reader in _NAMED.items() for form in _forms(name)},
    F.batch_norm: _batch_norm,
    operator.add: _add,
    operator.iadd: _NAMED["add_"],
}


def read_layer(node: Node) -> Match | None:
    """The layer that a node calls, if its operands are nodes and its options are constants."""
    reader = _READERS.get(node.target) if node.op.startswith("call") else None
    if reader is None:
        return None
    try:
        match = reader(*_tuples(node.args), **{k: _tuples(v) for k, v in node.kwargs.items()})
    except (TypeError, KeyError):  # an argument that we lack, such as `alpha`
        return None
    if match is None or not all(x is None or isinstance(x, Node) for x in match.operands):
        return None
    options: list[Any] = []
    map_aggregate((match.in_place, *vars(match.layer).values()), options.append)
    return None if any(isinstance(option, Node) for option in options) else match


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
