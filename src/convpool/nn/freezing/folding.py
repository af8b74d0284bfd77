"""Fold batch norm, and any other scaling and shifting of channels, into the weights before it."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convpool.nn.freezing.graphs import (
    add_constant,
    arguments,
    bypass,
    calls,
    example,
    first,
    is_constant,
    rewrite,
    value,
)

aten = torch.ops.aten

# The operators that have weights, and the rank at which their result's channels are dimension 1.
_RANKS: dict[Any, int] = {
    aten.conv2d.default: 4,
    aten.conv2d.padding: 4,
    aten.conv_transpose2d.input: 4,
    aten.linear.default: 2,
}
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}

Affine = tuple[Tensor, Tensor]  # each channel's scale and shift, in float64


def fold_into_weights(graph: Graph) -> None:
    for node in calls(graph):
        is_affine = node.target is aten.batch_norm.default or node.target in _ARITHMETIC
        if not is_affine or not _can_absorb(first(node), node):
            continue
        affine = _arithmetic(node) if node.target in _ARITHMETIC else _batch_norm(node)
        # An infinite scale would turn every zero of the input into a NaN.
        if affine and all(part.isfinite().all() for part in affine):
            _absorb(first(node), *affine)
            first(node).meta["val"] = example(node)
            bypass(node, first(node))


def has_constant_weights(node: Node) -> bool:
    named = arguments(node)
    return is_constant(named["weight"]) and (named["bias"] is None or is_constant(named["bias"]))


def _can_absorb(layer: Any, user: Node) -> bool:
    if not isinstance(layer, Node) or layer.target not in _RANKS or len(layer.users) > 1:
        return False
    before, after = example(layer), example(user)
    is_alike = before.dim() == after.dim() == _RANKS[layer.target] and before.dtype == after.dtype
    return is_alike and before.is_floating_point() and has_constant_weights(layer)


def _batch_norm(node: Node) -> Affine | None:
    named = arguments(node)
    operands = [named[name] for name in ("weight", "bias", "running_mean", "running_var")]
    if named["training"] or not all(each is None or is_constant(each) for each in operands):
        return None
    weight, bias, mean, variance = (each and value(each).double() for each in operands)
    scale = (1 if weight is None else weight) / (variance + named["eps"]).sqrt()
    return scale, (0 if bias is None else bias) - mean * scale


def _arithmetic(node: Node) -> Affine | None:
    named, result = arguments(node), example(first(node))
    other, alpha = value(named["other"]), named.get("alpha", 1)
    if not isinstance(other, Tensor | Real) or not isinstance(alpha, Real):
        return None
    other = torch.as_tensor(other, dtype=torch.float64, device=result.device)
    channels = int(result.shape[1])
    shape = (1,) * (result.dim() - other.dim()) + other.shape
    if other.numel() != shape[1] or shape[1] not in (1, channels):
        return None
    other = other.reshape(-1).expand(channels)
    ones, zeros = torch.ones_like(other), torch.zeros_like(other)
    affines: dict[Any, Affine] = {
        aten.add.Tensor: (ones, float(alpha) * other),
        aten.sub.Tensor: (ones, -float(alpha) * other),
        aten.mul.Tensor: (other, zeros),
        aten.div.Tensor: (1 / other, zeros),
    }
    return affines[node.target]


def _absorb(layer: Node, scale: Tensor, shift: Tensor) -> None:
    named = arguments(layer)
    weight, bias = value(named["weight"]), value(named["bias"])
    if bias is not None:
        shift = shift + scale * bias
    if layer.target is aten.conv_transpose2d.input:  # its weights are input channel first
        groups = named["groups"]
        scale = scale.reshape(groups, -1).repeat_interleave(len(weight) // groups, dim=0)
    scale = scale.reshape(scale.shape + (1,) * (weight.dim() - scale.dim()))
    scaled = torch.mul(weight, scale, out=torch.empty_like(weight))  # in float64, rounded once
    named["weight"] = add_constant(layer.graph, scaled)
    named["bias"] = add_constant(layer.graph, shift.to(weight.dtype))
    rewrite(layer, layer.target, *named.values())
