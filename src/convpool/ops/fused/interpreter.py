"""Runs a network layer by layer. This is its meaning, and serves whatever a program cannot."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from convpool.geometry.network import (
    Activation,
    AdaptivePool,
    Add,
    BatchNorm,
    Conv,
    Flatten,
    Layer,
    Linear,
    Network,
    Pool,
)
from convpool.ops import functional
from convpool.ops.passes import Tensors

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def interpret(network: Network, tensors: Tensors) -> tuple[Tensor, ...]:
    last_use = {value: index for index, node in enumerate(network.nodes) for value in node.operands}
    values = list(tensors)
    for index, (layer, operands) in enumerate(network.nodes):
        values.append(
            _run(layer, *[None if value is None else values[value] for value in operands])
        )
        for value in operands:
            if value is not None and last_use[value] == index and value not in network.outputs:
                values[value] = None
    return tuple(values[value] for value in network.outputs)


def _run(layer: Layer, x: Any, *others: Any) -> Tensor:
    match layer:
        case Conv(stride, padding, dilation, groups, mode, algorithm):
            weight, bias = others
            sizes = stride, padding, dilation, groups
            return functional.conv2d(
                x, weight, bias, *sizes, padding_mode=mode, algorithm=algorithm
            )
        case Linear():
            return F.linear(x, *others)
        case BatchNorm(training, momentum, eps):
            weight, bias, mean, variance = others
            return F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
        case Activation("clamp", low, high):
            return F.hardtanh(x, low, high)
        case Activation(name):
            return _ACTIVATIONS[name](x)
        case Pool("max", size, stride, padding, dilation, ceil_mode):
            return functional.max_pool2d(x, size, stride, padding, dilation, ceil_mode)
        case Pool(_, size, stride, padding, dilation, ceil_mode, count_padding, divisor):
            options = size, stride, padding, ceil_mode, count_padding, divisor
            return functional.avg_pool2d(x, *options, dilation=dilation)
        case AdaptivePool("max", size):
            return functional.adaptive_max_pool2d(x, size)
        case AdaptivePool(_, size):
            return functional.adaptive_avg_pool2d(x, size)
        case Flatten():
            return x.flatten(1)
        case Add():
            return x + others[0]
