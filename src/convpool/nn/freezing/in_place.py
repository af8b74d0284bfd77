"""The quick way to rid a graph of `relu_`, `+=` and their kin, where nobody can tell."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convpool.nn.freezing.graphs import arguments, bypass, calls, example, first, schema, storages

aten = torch.ops.aten

_DROPOUTS = {
    getattr(aten, name + suffix).default
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for suffix in ("", "_")
}
_ALIASES = {aten.alias.default, aten.detach.default, aten.detach_.default}
_ARITHMETIC = "add", "sub", "mul", "div", "clamp", "clamp_min", "clamp_max"
_RECTIFIERS = "relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "threshold"
_CURVES = "sigmoid", "tanh", "silu", "gelu", "mish", "elu", "selu", "celu"
_TWINS = {f"aten::{name}_": getattr(aten, name) for name in _ARITHMETIC + _RECTIFIERS + _CURVES}


def remove_in_place(graph: Graph) -> bool:
    """Whether that left a graph in which nothing is overwritten."""
    for node in calls(graph):
        if node.target in _ALIASES or (node.target in _DROPOUTS and not arguments(node)["train"]):
            bypass(node, first(node))
    sharing: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "get_attr":
            return False  # a subgraph, as for torch.cond, may hide anything
        if isinstance(node.target, torch._ops.OpOverload) and schema(node).is_mutable:
            twin = _out_of_place(node)
            aliases = [alias for storage in storages(node) for alias in sharing.get(storage, [])]
            if twin is None or not aliases or any(_is_seen_after(a, node) for a in aliases):
                return False
            node.target = twin
        for storage in storages(node):
            sharing.setdefault(storage, []).append(node)
    return True


def _is_seen_after(alias: Node, node: Node) -> bool:
    return alias.op == "placeholder" or any(user > node for user in alias.users)


def _out_of_place(node: Node) -> Any:
    """The operator that returns what this one writes over its first argument, if it is known."""
    operands = [example(operand) for operand in node.all_input_nodes]
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Tensor)}
    if schema(node).name not in _TWINS or len(dtypes) > 1:  # the twin would promote the dtype
        return None
    return getattr(_TWINS[schema(node).name], schema(node).overload_name or "default", None)
