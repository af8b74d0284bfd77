"""Compute what is constant, and give each operation a single spelling."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convpool import ops
from convpool.nn.freezing.graphs import (
    add_constant,
    arguments,
    bypass,
    calls,
    example,
    first,
    is_constant,
    rewrite,
    schema,
    storages,
    value,
)

aten = torch.ops.aten

_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "squeeze"}


def simplify(graph: Graph) -> None:
    for node in calls(graph):
        _respell(node)
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        _compute_if_constant(node)
    _copy_shared_results(graph)


def same(left: Any, right: Any) -> bool:
    """Whether two sizes, or tuples of sizes, are equal for every input that the graph takes."""
    # This module loads SymPy, which is too slow for every `import convpool`.
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(left, right))


def _respell(node: Node) -> None:
    named = arguments(node)
    match schema(node).name.removeprefix("aten::"):
        case "_assert_tensor_metadata":  # a call's signature has been checked already
            node.graph.erase_node(node)
        case "clone" if named["memory_format"] is None and not _is_returned(node):
            bypass(node, first(node))
        case "to" if example(node).dtype == example(first(node)).dtype and _is_view(node):
            bypass(node, first(node))
        case "constant_pad_nd":
            rewrite(node, aten.pad.default, first(node), named["pad"], "constant", named["value"])
        case "_native_batch_norm_legit_no_training" if _only_first_is_used(node):
            *tensors, momentum, eps = named.values()
            _keep_first(node, aten.batch_norm.default, *tensors, False, momentum, eps, False)
        case "max_pool2d_with_indices" if _only_first_is_used(node):
            _keep_first(node, aten.max_pool2d.default, *named.values())
        case "adaptive_max_pool2d" if _only_first_is_used(node):
            _keep_first(node, ops.adaptive_max_pool2d, *named.values())
        case "mean" if _spans_planes(node, named.get("dim")) and named["dtype"] is None:
            _respell_mean(node, named["keepdim"])
        case name if name in _RESHAPES and "dtype" not in named:
            _respell_reshape(node)


def _is_view(node: Node) -> bool:
    return storages(node) == storages(first(node))


def _is_returned(node: Node) -> bool:
    results = node.graph.output_node().all_input_nodes
    return any(storages(node) & storages(result) for result in results)


def _only_first_is_used(node: Node) -> bool:
    return all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)


def _keep_first(node: Node, target: Any, *args: Any) -> None:
    """Replace an operator of several results by one that gives only the first."""
    rewrite(node, target, *args)
    node.meta["val"] = example(node)[0]
    for user in list(node.users):
        bypass(user, node)


def _spans_planes(node: Node, dimensions: Any) -> bool:
    return example(first(node)).dim() == 4 and sorted(d % 4 for d in dimensions or ()) == [2, 3]


def _respell_mean(node: Node, keeps_dimensions: bool) -> None:
    if keeps_dimensions:
        rewrite(node, aten.adaptive_avg_pool2d.default, first(node), [1, 1])
        return
    with node.graph.inserting_before(node):
        pool = node.graph.call_function(aten.adaptive_avg_pool2d.default, (first(node), [1, 1]))
    pool.meta["val"] = example(node)[:, :, None, None]
    rewrite(node, aten.flatten.using_ints, pool, 1)


def _respell_reshape(node: Node) -> None:
    before, after = example(first(node)).shape, example(node).shape
    if len(before) == 4 and len(after) == 2 and same(before[0], after[0]):
        rewrite(node, aten.flatten.using_ints, first(node), 1)
    elif len(before) == len(after) and same(tuple(before), tuple(after)):
        bypass(node, first(node))
    elif node.target is aten.view.default:
        # Real strides can differ from those that were traced, and only `view` would mind.
        node.target = aten.reshape.default


def _compute_if_constant(node: Node) -> None:
    """Weight normalisation, for one, is then done once."""
    target: Any = node.target
    is_operator = isinstance(target, torch._ops.OpOverload)
    if not (is_operator or target is operator.getitem) or node.is_impure():
        return
    operands = node.all_input_nodes
    is_random = is_operator and torch.Tag.nondeterministic_seeded in target.tags
    if is_random or not operands or not all(map(is_constant, operands)):
        return
    result = target(*map_arg(node.args, value), **map_arg(node.kwargs, value))
    if isinstance(result, Tensor | tuple | list):
        constant = add_constant(node.graph, result)
        constant.meta["val"] = example(node)
        bypass(node, constant)


def _copy_shared_results(graph: Graph) -> None:
    """A result belongs to the caller, so it must not be a view of a constant or an input."""
    output = graph.output_node()
    shared = {storage for node in graph.find_nodes(op="placeholder") for storage in storages(node)}
    for result in output.all_input_nodes:
        if storages(result) & shared:
            with graph.inserting_before(output):
                output.replace_input_with(result, graph.call_function(torch.clone, (result,)))
