"""Runs a graph node by node on tensors. This is what the graph means."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor

from convpool.network.expressions import CONVERSIONS
from convpool.network.graph import FLOAT, Node, in_order
from convpool.network.kinds.leaves import Number


def interpret(outputs: Sequence[Node], given: Mapping[Node, Tensor]) -> list[Tensor]:
    """The float32 nodes take the type of the `given` tensors, which may be float64."""
    nodes, tensors = in_order(outputs, given), dict(given)
    uses = Counter([*outputs, *(x for node in nodes if node not in given for x in node.operands)])
    like = next(iter(given.values()), None)
    for node in nodes:
        if node in given:
            continue
        tensor = node.kind.reference(*(tensors[x] for x in node.operands))
        is_retyped = node.kind is CONVERSIONS[FLOAT] or isinstance(node.kind, Number)
        tensors[node] = (
            tensor.to(like) if is_retyped and node.dtype == FLOAT and like is not None else tensor
        )
        uses.subtract(node.operands)
        for spent in {x for x in node.operands if not uses[x]}:
            del tensors[spent]
    return [tensors[node] for node in outputs]
