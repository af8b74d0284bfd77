"""A network's forward program and, when they are asked for, its backward ones."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convpool.cpu.plans import OPERATIONS_PER_ELEMENT, operations, threads_for
from convpool.network.blocks import in_blocks
from convpool.network.expressions import Summation
from convpool.network.fusion import fuse
from convpool.network.gradients import differentiate, learners, to_save
from convpool.network.graph import Node, in_order, rewrite
from convpool.network.kinds.convolution import ConvLayer, WeightGradient
from convpool.network.kinds.joining import Join
from convpool.network.kinds.leaves import Input
from convpool.network.kinds.views import Reshape, everything
from convpool.network.layer import Layer
from convpool.network.memory import Memory
from convpool.network.placement import dense_layout, order_of, place_all
from convpool.network.recording import record
from convpool.network.simplifying import average_before_mixing, pool_before_activating, undilate
from convpool.simd import Program, Recorder


class Network(NamedTuple):
    """A graph for inputs of certain shapes and strides, all in float32."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    layouts: Sequence[Tensor]  # for each output, a meta tensor without gaps
    updates: Mapping[Node, Node] = {}  # new contents for some of the inputs


@dataclass(frozen=True)
class Output(Join):
    """A node in the caller's memory."""

    position: int = 0


def _output(node: Node, like: Tensor, position: int) -> Node:
    order = order_of(like.shape, like.stride())
    if isinstance(node.kind, Reshape) and like.is_contiguous():  # its maker can write it there
        node = node.operands[0]
        order = tuple(range(node.rank))
    return Output(node.shape, (everything(node.shape),), layout=order, position=position)(node)


class Backward(NamedTuple):
    program: Program  # takes the addresses (memo, *inputs, *upstream gradients, *results)
    results: dict[int, Tensor]  # the position of each input that gets a gradient, and its layout
    reads: list[int]  # the positions of the inputs that it reads


class NetworkPlan:
    """`forward` takes the addresses (memo, *inputs, *outputs, *updated inputs).

    The memo is `memo_bytes` of memory, in which it leaves what the backward pass needs. What is
    made from constants is kept in `prepared`, for other plans.
    """

    def __init__(
        self, network: Network, learning: Collection[Node], prepared: dict[Hashable, Any]
    ) -> None:
        self._inputs, self._prepared, count = network.inputs, prepared, len(network.outputs)
        results = [*network.outputs, *network.updates.values()]
        self._threads = _threads_for(in_order(results))
        with Recorder(self._threads, prepared) as program:
            results = undilate(average_before_mixing(results))
            results = in_blocks(pool_before_activating(results) if learning else results)
            self._outputs, self._learning = results[:count], learners(results[:count], learning)
            self.learns = [node in self._learning for node in self._outputs]
            gradients = self._gradients(_upstream(network.layouts))
            saved = to_save(self._outputs, gradients) if gradients else []

            layouts = [*network.layouts, *(dense_layout(x.shape, (0,)) for x in network.updates)]
            outputs = list(map(_output, results, layouts, itertools.count()))
            steps = fuse([*outputs, *saved], given=())
            memory = Memory(place_all(steps, outputs, saved, known={}))
            memo = memory.take_arguments([*self._inputs, *outputs])
            self.memo_bytes = memory.lay_out_memo(saved, memo)
            self.forward = program.program("\n".join(record(steps, memory, [*outputs, *saved])))
        self._saved = memory.only(saved)
        self.saved_inputs = [i for i, x in enumerate(self._inputs) if x in self._saved.places]

    def _gradients(self, upstream: Sequence[Node | None]) -> dict[Node, Node]:
        pairs = zip(self._outputs, upstream, self.learns, strict=True)
        return differentiate([(y, dy) for y, dy, learns in pairs if dy and learns], self._learning)

    def backward(self, like_upstream: Sequence[Tensor | None], exact: bool = False) -> Backward:
        """For upstream gradients laid out so. `exact` forbids Winograd's weight gradient."""
        upstream, given = _upstream(like_upstream), self._saved.places
        gradients = self._gradients(upstream)
        results = _without_winograd(list(gradients.values())) if exact else gradients.values()
        layouts = [_like(node) for node in gradients]
        outputs = list(map(_output, results, layouts, itertools.count()))
        with Recorder(self._threads, self._prepared) as program:
            steps = fuse(outputs, given)
            memory = Memory(place_all(steps, outputs, saved=[], known=given))
            memory.take_arguments([*self._inputs, *upstream, *outputs])
            memory.buffers |= self._saved.buffers
            planned = program.program("\n".join(record(steps, memory, outputs)))
        if not exact:
            again = weakref.WeakMethod(self.backward)  # a cycle would keep the memory for longer
            planned.fallback = functools.cache(lambda: again()(like_upstream, True).program)  # type: ignore[misc]
        position = {node: index for index, node in enumerate(self._inputs)}
        reads = [position[node] for node in in_order(outputs, given) if node in position]
        return Backward(
            planned, dict(zip(map(position.__getitem__, gradients), layouts, strict=True)), reads
        )


def _upstream(layouts: Sequence[Tensor | None]) -> list[Node | None]:
    return [
        None if like is None else Input(-1 - index, tuple(like.shape), like.stride())()
        for index, like in enumerate(layouts)
    ]


def _like(node: Node) -> Tensor:
    """An input's gradient lies as the input does, or autograd would copy it."""
    assert isinstance(node.kind, Input)
    return torch.empty_like(torch.empty_strided(node.shape, node.kind.strides, device="meta"))


def _without_winograd(gradients: Sequence[Node]) -> list[Node]:
    def rule(old: Node, new: Node) -> Node:
        if isinstance(new.kind, WeightGradient):
            return replace(new.kind, algorithm="direct")(*new.operands)
        return new

    return rewrite(gradients, rule)


def _threads_for(nodes: Sequence[Node]) -> int:
    # A node too large for memory fails here, before a long planning.
    torch.empty(max(node.size for node in nodes), dtype=torch.float32, device="cpu")
    convolutions = [node.kind.conv for node in nodes if isinstance(node.kind, ConvLayer)]
    elements = sum(node.size for node in nodes if isinstance(node.kind, Layer | Summation))
    return threads_for(
        sum(map(operations, convolutions))
        + OPERATIONS_PER_ELEMENT * max(elements, *(node.size for node in nodes))
    )
