"""The shapes and dtypes of a graph's values, found on demand with tensors that hold no data."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from convpool.geometry import fit_adaptive, fit_convolution, fit_pooling
from convpool.geometry.network import AdaptivePool, Add, Conv, Flatten, Layer, Linear, Pool
from convpool.nn.acceleration.layers import read_layer

RESHAPES = ("view", "reshape", "flatten", "squeeze", torch.reshape, torch.flatten, torch.squeeze)


def like(tensor: Tensor, shape: Any = None) -> Tensor:
    return torch.empty(tensor.shape if shape is None else shape, dtype=tensor.dtype, device="meta")


def example(node: Node) -> Any:
    """What the node would give for inputs without data, or None if that cannot be known."""
    pending, unknown = [node], set()
    while pending:
        if "example" not in (other := pending.pop()).meta and other not in unknown:
            unknown.add(other)
            pending += other.all_input_nodes
    for other in sorted(unknown):
        try:
            other.meta["example"] = _evaluate(other)
        except Exception:  # it depends on data, or is a mistake that the real call will report
            other.meta["example"] = None
    return node.meta["example"]


def shape(node: Any) -> torch.Size | None:
    found = example(node) if isinstance(node, Node) else None
    return found.shape if isinstance(found, Tensor) else None


def are_alike(first: Any, second: Any) -> bool:
    """Whether two nodes give tensors of one shape and dtype."""
    if shape(first) is None or shape(first) != shape(second):
        return False
    return bool(example(first).dtype == example(second).dtype)


def _evaluate(node: Node) -> Any:
    if any(source.meta["example"] is None for source in node.all_input_nodes):
        return None
    # PyTorch's own rules take a second to import, which a network of plain layers is spared.
    match = read_layer(node)
    if match and (not isinstance(match.layer, Add) or are_alike(*match.operands)):
        operands: list[Any] = [None if n is None else example(n) for n in match.operands]
        x, *others = operands
        return like(x, _output_shape(match.layer, x.shape, *others))
    args: Any = map_arg(node.args, example)
    kwargs: Any = map_arg(node.kwargs, example)
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    if node.target in (*RESHAPES, "contiguous"):  # one number, repeated, can take any shape
        repeated = torch.empty((), dtype=args[0].dtype, device="cpu").expand(args[0].shape)
        return (
            args[0]
            if node.target == "contiguous"
            else like(function(repeated, *args[1:], **kwargs))
        )
    # A call such as torch.rand(3) must draw no numbers.
    with torch.device("meta"):
        return function(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))


def _output_shape(layer: Layer, size: torch.Size, weight: Any = None, *_: Any) -> Any:
    match layer:
        case Conv():
            options = layer.stride, layer.padding, layer.dilation, layer.groups
            return fit_convolution(size, weight.shape, *options).output_shape[-len(size) :]
        case Pool(mode, kernel, stride, padding, dilation, ceil_mode):
            pooling = fit_pooling(size, mode, kernel, stride, padding, dilation, ceil_mode)
            return pooling.output_shape[-len(size) :]
        case AdaptivePool(mode, output_size):
            return fit_adaptive(size, mode, output_size).output_shape[-len(size) :]
        case Linear():
            return *size[:-1], *weight.shape[:-1]
        case Flatten():
            return size[0], math.prod(size[1:])
    return size
