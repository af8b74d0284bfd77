"""Finds a convolution, its activation and its pooling, for Triton to run as one kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from convpool import ops
from convpool.capture.partition import Stretch, example, plain
from convpool.capture.script import Script, Statement
from convpool.gpu import families
from convpool.gpu.families import Activation
from convpool.network.graph import Node, Unsupported
from convpool.network.kinds import activations
from convpool.network.kinds.convolution import Convolve
from convpool.network.kinds.pooling import PoolWindows
from convpool.ops.on_gpu import TRITON
from convpool.ops.triton_block import Layers, run_block

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "none": lambda x: x,
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
    "silu": activations.silu,
    "gelu": activations.gelu,
    "gelu_tanh": functools.partial(activations.gelu, approximate="tanh"),
}


def with_triton_chains(lines: Sequence[Statement]) -> list[Statement]:
    done: list[Statement] = []
    index = 0
    while index < len(lines):
        chains = (lines[index : index + length] for length in (3, 2) if _is_wanted(lines[index]))
        chain = next(filter(_is_one_kernel, chains), None)
        done.append(TritonChain(chain).line if chain else lines[index])
        index += len(chain) if chain else 1
    return done


def _is_wanted(line: Statement) -> bool:
    if line.function is not ops.conv2d or not isinstance(line.results, fx.Node):
        return False
    by_default = example(line.results).is_cuda and families.is_default("block")
    return by_default or line.keywords.get("algorithm") == TRITON


def _is_one_kernel(lines: Sequence[Statement]) -> bool:
    nodes: list[Any] = [line.results for line in lines]
    if len(lines) < 2 or not all(isinstance(node, fx.Node) for node in nodes):
        return False
    for before, node in itertools.pairwise(nodes):
        if list(before.users) != [node] or node.all_input_nodes != [before]:
            return False
    operands = [example(node) for node in nodes[0].all_input_nodes]
    if not all(isinstance(x, Tensor) for x in operands):
        return False
    return _layers(nodes, tuple(tuple(map(plain, x.shape)) for x in operands)) is not None


class TritonChain:
    def __init__(self, lines: Sequence[Statement]) -> None:
        nodes: list[Any] = [line.results for line in lines]
        self.unfused = Script.of(lines, nodes[-1])
        self.layers = functools.lru_cache(256)(functools.partial(_layers, nodes))
        self.line = Statement(nodes[-1], self, tuple(self.unfused.inputs), {})

    def __call__(self, *tensors: Tensor) -> Tensor:
        layers = self.layers(tuple(x.shape for x in tensors))
        if layers is None:
            return self.unfused(*tensors)
        return run_block(
            layers, (*tensors, None)[:3], lambda *given: self.unfused(*given[: len(tensors)])
        )


def _layers(nodes: Sequence[fx.Node], shapes: Sequence[Sequence[int]]) -> Layers | None:
    """There is one node for each computation, so an activation is known by making it again."""
    stretch = Stretch()
    try:
        for node, shape in zip(nodes[0].all_input_nodes, shapes, strict=True):
            strides = torch.empty(shape, device="meta").stride()
            stretch.values[node] = stretch.importer.take(shape, strides)
        made = [_import(stretch, node) for node in nodes]
    except Unsupported:
        return None
    conv, last = made[0], made[-1]
    if not isinstance(conv.kind, Convolve) or list(conv.operands) != stretch.importer.inputs:
        return None
    pool = last.kind.pool if isinstance(last.kind, PoolWindows) else None
    activation = _activation(conv, last.operands[0] if pool else last)
    return activation and (conv.kind.conv, activation, pool)


def _import(stretch: Stretch, node: fx.Node) -> Node:
    stretch.add(node)
    return stretch.importer.meaning(stretch.values[node]).read()


def _activation(x: Node, y: Node) -> Activation | None:
    if y.kind is activations.between and y.operands[0] is x:
        return Activation("clamp", *(limit.kind.value for limit in y.operands[1:]))  # type: ignore[attr-defined]
    return next((Activation(name) for name, make in _ACTIVATIONS.items() if make(x) is y), None)
