"""Rewriting the other ways in which people spell a layer, so that it is recognised."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional as F

from convpool import ops
from convpool.geometry.arguments import sides
from convpool.geometry.network import Add, Conv, Flatten
from convpool.nn.acceleration.layers import read_layer
from convpool.nn.acceleration.shapes import RESHAPES, example, shape

_WINDOWS = ("conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d")
_OURS = {
    getattr(F, name): getattr(ops, name)
    for name in (*_WINDOWS, "adaptive_avg_pool2d", "adaptive_max_pool2d")
}


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not node.op.startswith("call"):
            continue
        node.target = _OURS.get(node.target, node.target)
        if node.target in RESHAPES and node.args:
            _flatten(node)
        elif node.target in ("mean", torch.mean) and node.args:
            _global_average(node, *node.args, **node.kwargs)
        elif node.target is ops.conv2d and node.args:
            _absorb_padding(node)
        elif "checks_rank" in node.meta:
            _hoist_check(node)


def _flatten(node: Node) -> None:
    """`x.view(x.size(0), -1)`, `x.view(-1, 400)`, and whatever else comes to the same shape."""
    source: Any = node.args[0]
    before, after = shape(source), shape(node)
    if not before or len(before) < 2 or after != (before[0], math.prod(before[1:])):
        return
    if example(source).dtype != example(node).dtype:
        return
    _call(node, torch.flatten, source, 1)
    if source.target in ("contiguous", "squeeze") and _leads_only_to(source, node):
        earlier = source.args[0]
        is_private = read_layer(earlier) and len(earlier.users) == 1
        if is_private and (shape(earlier) or ())[:1] == before[:1]:
            _call(node, torch.flatten, earlier, 1)
            node.graph.erase_node(source)


def _global_average(node: Node, x: Any, dim: Any = None, keepdim: Any = False, **rest: Any) -> None:
    """`x.mean((2, 3))`."""
    if rest or not isinstance(dim, list | tuple) or len(node.all_input_nodes) != 1:
        return
    size = shape(x)
    if not size or len(size) != 4 or 0 in size or not example(x).is_floating_point():
        return
    if sorted(d + 4 if d < 0 else d for d in dim) != [2, 3]:
        return
    if keepdim:
        _call(node, ops.adaptive_avg_pool2d, x, 1)
        return
    with node.graph.inserting_before(node):
        pooled = node.graph.call_function(ops.adaptive_avg_pool2d, (x, 1))
    pooled.meta["owner"] = node.meta["owner"]
    _call(node, torch.flatten, pooled, 1)


def _absorb_padding(node: Node) -> None:
    """A convolution of `F.pad(x, ...)` pads for itself, with no copy."""
    pad: Any = node.args[0]
    match = read_layer(node)
    if not match or pad.target is not F.pad or not _leads_only_to(pad, node):
        return
    conv, found = match.layer, _read_pad(*pad.args, **pad.kwargs)
    assert isinstance(conv, Conv)
    if not found or len(pad.all_input_nodes) != 1 or isinstance(conv.padding, str):
        return
    x, (left, right, top, bottom), mode = found
    (above, below), (before, after) = sides(conv.padding)
    if any((above, below, before, after)) and {mode, conv.padding_mode} != {"zeros"}:
        return
    padding = (top + above, bottom + below), (left + before, right + after)
    options = conv.stride, padding, conv.dilation, conv.groups
    _call(node, ops.conv2d, x, *match.operands[1:], *options)
    node.kwargs = {"padding_mode": mode, "algorithm": conv.algorithm}
    node.graph.erase_node(pad)


def _hoist_check(node: Node) -> None:
    """Batch norm can check the rank before the layers that keep it, and so not end a segment."""
    source: Any = node.args[0]
    while (match := read_layer(source)) and not isinstance(match.layer, Add | Flatten):
        source = match.operands[0]
    node.args = (source,)
    source.append(node)


def _read_pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if not isinstance(pad, list | tuple) or len(pad) != 4 or value not in (None, 0):
        return None
    if not all(isinstance(side, int) and side >= 0 for side in pad):
        return None
    return input, pad, "zeros" if mode == "constant" else mode


def _leads_only_to(node: Node, user: Node) -> bool:
    """Whether `user` alone reads `node`, and so soon that nothing can have changed."""
    following = node.next
    while following is not user and following.meta.get("is_state"):
        following = following.next
    return following is user and len(node.users) == 1


def _call(node: Node, function: Any, *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, {}
