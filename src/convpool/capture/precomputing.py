"""Works out, once, the calls on constants that programs cannot take, such as a spectral norm's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from convpool import internals
from convpool.capture.partition import Stretch, example, is_arithmetic, refusal
from convpool.capture.script import function_of
from convpool.capture.strides import tensors_in
from convpool.network.graph import require


def precomputed(
    nodes: Sequence[fx.Node], constants: Mapping[fx.Node, Tensor]
) -> tuple[list[fx.Node], dict[fx.Node, Any]]:
    """The calls that are left, and the values of all the nodes that are constants to them."""
    calls, known = [node for node in nodes if node.op.startswith("call")], dict(constants)
    if not constants:
        return calls, known
    for node in _wanted(calls, constants, results=nodes[-1].all_input_nodes):
        if all(x in known for x in node.all_input_nodes):
            known |= _evaluated(node, known)
    left = [node for node in calls if node not in known]
    read = {x for node in (*left, nodes[-1]) for x in node.all_input_nodes}
    return left, {node: value for node, value in known.items() if node in read}


def _wanted(
    calls: Sequence[fx.Node], constants: Mapping[fx.Node, Tensor], results: Sequence[fx.Node]
) -> list[fx.Node]:
    """Programs fold what they can take themselves, in float64 and once for all captures."""
    returned = {id(x.untyped_storage()) for node in results for x in _dense_tensors(node)}
    fixed = dict.fromkeys(constants)
    for node in calls:
        tensors = _dense_tensors(node)
        # What is overwritten later, by the model or by its caller, must be made anew each time.
        lasts = not any(
            internals.version(x) or id(x.untyped_storage()) in returned for x in tensors
        )
        if tensors and lasts and is_arithmetic(node) and fixed.keys() >= {*node.all_input_nodes}:
            fixed[node] = None
    wanted: set[fx.Node] = set()
    for node in reversed(calls):
        if node in fixed and (node in wanted or refusal(Stretch(), node)):
            wanted |= {node, *node.all_input_nodes}
    return [node for node in calls if node in wanted]


def _dense_tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in tensors_in(example(node)) if x.layout == torch.strided]


def _evaluated(node: fx.Node, known: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
    arguments, keywords = map_arg((node.args, node.kwargs), known.__getitem__)
    try:
        with torch.no_grad(), internals.Interception(_run_if_pure):
            value = function_of(node)(*arguments, **keywords)  # type: ignore[misc, arg-type]
    except Exception:  # it stays a call, which raises its error when its turn comes
        return {}
    # The graph may switch autocast on before this call.
    types = ([x.dtype for x in tensors_in(each)] for each in (value, example(node)))
    return {node: value} if next(types) == next(types) else {}


def _run_if_pure(operator: Any, arguments: Any, keywords: Any) -> Any:
    has_effect = internals.overwrites(operator) or internals.is_random(operator)
    require(operator.namespace == "aten" and not has_effect, "each call may differ")
    return operator(*arguments, **keywords)
