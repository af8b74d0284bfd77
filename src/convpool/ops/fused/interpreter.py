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
from convpool.ops.fused.triton_block import NO_ACTIVATION, NO_POOLING, Layers, run_block
from convpool.ops.on_gpu import TRITON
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
    asked = any(getattr(layer, "algorithm", "") == TRITON for layer, _ in network.nodes)
    algorithm, values, index = TRITON if asked else "auto", list(tensors), 0
    while index < len(network.nodes):
        layer, operands = network.nodes[index]
        given: list[Any] = [None if value is None else values[value] for value in operands]
        chain = _chain(network, index, last_use) if asked or given[0].is_cuda else [layer]
        if len(chain) > 1:
            result = run_block(_as_block(chain), given, partial(_run_chain, chain, algorithm))
        else:
            result = _run(layer, algorithm, *given)
        values += [*[None] * (len(chain) - 1), result]
        for value in operands:
            if value is not None and last_use[value] == index and value not in network.outputs:
                values[value] = None
        index += len(chain)
    return tuple(values[value] for value in network.outputs)


def _chain(network: Network, first: int, last_use: dict[Any, int]) -> list[Layer]:
    """A layer and, after a convolution, the activation and the pooling that alone use it."""
    chain = [network.nodes[first].layer]
    for kind in (Activation, Pool) if isinstance(chain[0], Conv) else ():
        index = first + len(chain)
        value = network.inputs + index - 1
        used_once = last_use.get(value) == index and value not in network.outputs
        if used_once and isinstance(network.nodes[index].layer, kind):
            chain.append(network.nodes[index].layer)
    return chain


def _as_block(chain: list[Any]) -> Layers:
    found = {type(layer): layer for layer in chain}
    return found[Conv], found.get(Activation, NO_ACTIVATION), found.get(Pool, NO_POOLING)


def _run_chain(chain: list[Layer], algorithm: str, *operands: Any) -> Tensor:
    for layer in chain:
        operands = (_run(layer, algorithm, *operands),)
    return operands[0]


def _run(layer: Layer, pools: str, x: Any, *others: Any) -> Tensor:
    """`pools` is the algorithm for pooling."""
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
            return functional.max_pool2d(
                x, size, stride, padding, dilation, ceil_mode, algorithm=pools
            )
        case Pool(_, size, stride, padding, dilation, ceil_mode, count_padding, divisor):
            options = size, stride, padding, ceil_mode, count_padding, divisor
            return functional.avg_pool2d(x, *options, dilation=dilation, algorithm=pools)
        case AdaptivePool("max", size):
            return functional.adaptive_max_pool2d(x, size, algorithm=pools)
        case AdaptivePool(_, size):
            return functional.adaptive_avg_pool2d(x, size, algorithm=pools)
        case Flatten():
            return x.flatten(1)
        case Add():
            return x + others[0]
