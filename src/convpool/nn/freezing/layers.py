"""Which of an exported graph's operators are layers of ours."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node

from convpool import ops
from convpool.geometry import Padding
from convpool.geometry.arguments import pair
from convpool.geometry.network import (
    Activation,
    AdaptivePool,
    Add,
    BatchNorm,
    Conv,
    Flatten,
    Layer,
    Linear,
    Pool,
)
from convpool.nn.freezing.folding import has_constant_weights
from convpool.nn.freezing.graphs import (
    arguments,
    calls,
    example,
    first,
    is_constant,
    rewrite,
    schema,
)
from convpool.nn.freezing.simplify import same
from convpool.nn.segments import Match

aten = torch.ops.aten

_CONVOLUTIONS = {aten.conv2d.default, aten.conv2d.padding}

# What to call for an operator of ours that is part of no network. The arguments are the same.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.conv2d.default: ops.conv2d,
    aten.conv2d.padding: ops.conv2d,
    aten.conv_transpose2d.input: ops.conv_transpose2d,
}


def recognise(node: Node) -> Match | None:
    if node.op != "call_function" or not node.args or not _is_features(first(node)):
        return None
    if node.target is ops.adaptive_max_pool2d and len(node.all_input_nodes) == 1:
        size: Any = node.args[1]
        return Match(AdaptivePool("max", tuple(size)), [first(node)])
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return None
    named = arguments(node)
    if node.target in _CONVOLUTIONS:
        return _convolution(node) if has_constant_weights(node) else None
    if node.target is aten.add.Tensor:
        return _sum(first(node), named["other"]) if named["alpha"] == 1 else None
    if not all(is_constant(other) for other in node.all_input_nodes[1:]):
        return None  # a setting that is computed from the input
    if node.target is aten.linear.default and example(node).dim() == 2:
        return Match(Linear(), list(named.values()))
    if node.target is aten.batch_norm.default and not named["training"]:
        return Match(BatchNorm(False, eps=named["eps"]), list(named.values())[:5])
    name = schema(node).name.removeprefix("aten::")
    layer = _layer(name, named) if len(node.all_input_nodes) == 1 else None
    return None if layer is None else Match(layer, [first(node)])


def use_our_functions(graph: Graph) -> None:
    for node in calls(graph):
        if node.target in _FUNCTIONS and _is_features(first(node)):
            algorithm = node.meta.get("algorithm", "auto")
            rewrite(node, _FUNCTIONS[node.target], *arguments(node).values(), algorithm=algorithm)


def _is_features(node: Any) -> bool:
    """Whether this is a batch of maps or vectors that our kernels take."""
    x = example(node) if isinstance(node, Node) and not is_constant(node) else None
    is_native = isinstance(x, Tensor) and x.is_cpu and x.dtype in (torch.float32, torch.float64)
    return is_native and x is not None and x.dim() in (2, 4)


def _sum(left: Node, right: Any) -> Match | None:
    if not _is_features(right):
        return None
    x, y = example(left), example(right)
    is_alike = x.dtype == y.dtype and x.dim() == y.dim() and same(tuple(x.shape), tuple(y.shape))
    return Match(Add(), [left, right]) if is_alike else None


def _convolution(node: Node) -> Match | None:
    image, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    if len(node.all_input_nodes) > 2 + (bias is not None):
        return None  # a setting that is computed from the input
    mode = "zeros"
    if padding != "same":
        own = pair("padding", 0 if padding == "valid" else padding)
        image, padding, mode = _through_padding(image, own)
    algorithm = node.meta.get("algorithm", "auto")
    layer = Conv(tuple(stride), padding, tuple(dilation), groups, mode, algorithm)
    return Match(layer, [image, weight, bias])


def _through_padding(image: Node, own: tuple[int, int]) -> tuple[Node, Padding, str]:
    """Take over the work of a padding call just before a convolution."""
    if image.target is aten.pad.default and len(image.all_input_nodes) == 1:
        source, widths, mode, fill = arguments(image).values()
        left, right, top, bottom = [*widths, 0, 0, 0, 0][:4]
        is_zeros = mode == "constant" and not fill
        is_border = mode != "constant" and own == (0, 0)
        if (is_zeros or is_border) and min(widths, default=0) >= 0 and not any(widths[4:]):
            rows, columns = (top + own[0], bottom + own[0]), (left + own[1], right + own[1])
            return source, (rows, columns), "zeros" if is_zeros else mode
    return image, own, "zeros"


def _layer(name: str, named: dict[str, Any]) -> Layer | None:
    """The layers that take one tensor."""
    settings: list[Any] = [tuple(v) if isinstance(v, list) else v for v in named.values()]
    match name, settings[1:]:
        case "relu" | "sigmoid" | "tanh" | "silu", []:
            return Activation(name)
        case "gelu", [approximation]:
            return Activation("gelu_tanh" if approximation == "tanh" else "gelu")
        case "relu6", []:
            return _clamp(0, 6)
        case "hardtanh" | "clamp" | "clip" | "clamp_min" | "clamp_max", _:
            low, high = (named.get(end, named.get(f"{end}_val")) for end in ("min", "max"))
            return _clamp(-math.inf if low is None else low, math.inf if high is None else high)
        case "max_pool2d", [size, stride, *rest]:
            return Pool("max", size, stride or None, *rest)
        case "avg_pool2d", [size, stride, padding, *rest]:
            return Pool("avg", size, stride or None, padding, 1, *rest)
        case "adaptive_avg_pool2d", [size]:
            return AdaptivePool("avg", size)
        case "flatten", [1, -1]:
            return Flatten()
    return None


def _clamp(low: float, high: float) -> Activation | None:
    if (low, high) == (0, math.inf):
        return Activation("relu")
    return Activation("clamp", float(low), float(high)) if low <= high else None
