"""PyTorch's graph made ready to run: programs of ours, and between them the calls that are left."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from convpool import ops
from convpool.capture.partition import Left, Stretch, example, partition
from convpool.capture.precomputing import precomputed
from convpool.capture.script import Script, Statement, attribute, function_of
from convpool.capture.segment import FusedSegment, Store
from convpool.capture.strides import tensors_in
from convpool.capture.triton_chains import with_triton_chains
from convpool.ops.on_gpu import TRITON

__all__ = ["Lowered", "Part", "Store"]

# Outside programs, these still run on our kernels, one at a time. Their signatures are ours.
_NAMES = "conv2d conv_transpose2d max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d"
_OURS = {getattr(home, name): getattr(ops, name) for name in _NAMES.split() for home in (F, ops)}


class Part(NamedTuple):
    how: str  # "fused", "convpool" or "PyTorch"
    nodes: list[fx.Node]
    reason: str  # why it is not fused
    kernels: str  # a line for each that a fused part ran in its latest call


class Lowered:
    """Does what `graph.forward` does, for any sizes that the graph is right for.

    The nodes among `constants` never change. They are folded and packed once.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        store: Store,
        constants: Mapping[fx.Node, Tensor] = {},
        algorithm: str | None = None,
    ) -> None:
        self._graph, self._algorithm = graph, algorithm
        nodes = list(graph.graph.nodes)
        calls, constants = precomputed(nodes, constants)
        self._pieces: list[FusedSegment | Left] = [
            FusedSegment(piece, constants, store, self._unfused(piece))
            if isinstance(piece, Stretch)
            else piece
            for piece in self._partition(calls)
        ]
        lines = with_triton_chains(list(map(self._line, self._pieces)))
        read = {*nodes[-1].all_input_nodes, *(node for line in lines for node in line.reads)}
        held = [node for node in nodes if node.op == "get_attr" or node in constants]
        fetches = [_fetch(node, constants) for node in held if node in read]
        inputs = [node for node in nodes if node.op == "placeholder"]
        self._script = Script(inputs, [*fetches, *lines], nodes[-1].args[0])

    def _partition(self, calls: Sequence[fx.Node]) -> Sequence[Stretch | Left]:
        if self._algorithm == TRITON:
            return [Left(node, f"the algorithm is {TRITON!r}") for node in calls]
        return partition(calls)

    def __call__(self, *inputs: Any) -> Any:
        return self._script(*inputs)

    def _unfused(self, stretch: Stretch) -> Script:
        return Script.of([self._line(Left(node, "")) for node in stretch.calls], stretch.escaping())

    def _line(self, piece: FusedSegment | Left) -> Statement:
        if isinstance(piece, FusedSegment):
            return Statement(tuple(piece.outputs), piece, tuple(piece.inputs), {})
        node = piece.node
        if not self._is_ours(node):
            return Statement(node, function_of(node), node.args, node.kwargs)
        wish = {"algorithm": self._algorithm} if self._algorithm else {}
        return Statement(node, _OURS[node.target], node.args, {**node.kwargs, **wish})

    def _is_ours(self, node: fx.Node) -> bool:
        """PyTorch computes in half precision, where we would only convert."""
        if node.op != "call_function" or node.target not in _OURS:
            return False
        is_half = tensors_in(example(node))[0].dtype in (torch.bfloat16, torch.float16)
        return node.target is _OURS[node.target] or not is_half or self._algorithm == TRITON

    def parts(self) -> list[Part]:
        """What the latest call ran, in order. Neighbours that were left for one reason are one."""
        parts: list[Part] = []
        for part in (part for piece in self._pieces for part in self._parts_of(piece)):
            is_alike = parts and (part.how, part.reason) == (parts[-1].how, parts[-1].reason)
            if is_alike and part.how != "fused":
                parts[-1].nodes.extend(part.nodes)
            else:
                parts.append(part)
        return parts

    def _parts_of(self, piece: FusedSegment | Left) -> list[Part]:
        if isinstance(piece, Left):
            left = [piece]
        elif isinstance(piece.latest, str):
            left = [Left(node, piece.latest) for node in piece.calls]
        else:
            return [Part("fused", _notable(piece.calls), "", piece.latest.runnable.description)]
        return [
            Part("convpool" if self._is_ours(node) else "PyTorch", [node], reason, "")
            for node, reason in left
            if _notable([node])
        ]


def _fetch(node: fx.Node, constants: Mapping[fx.Node, Tensor]) -> Statement:
    look_up: Any = constants.get if node in constants else attribute
    return Statement(node, functools.partial(look_up, node), (), {})


def _notable(calls: Sequence[fx.Node]) -> list[fx.Node]:
    """Arithmetic on sizes, and a norm's count of its batches, would only clutter a report."""
    return [
        node
        for node in calls
        if any(x.is_floating_point() or x.dim() for x in tensors_in(example(node)))
    ]
