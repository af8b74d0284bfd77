"""The strides that PyTorch's CPU kernels give their results.

A model can tell: they decide whether `view` raises, whether `reshape` copies, and which cells
dropout drops. Meta tensors do not know them, so the rules are here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from convpool.network.graph import Dims, aten
from convpool.ops.passes import is_channels_last

_ALWAYS_CONTIGUOUS = {
    *(aten.linear, aten.layer_norm, aten.instance_norm, aten._weight_norm),
    *(aten.softmax, aten.log_sigmoid, aten.repeat, aten._unsafe_view),
    *(aten.sum, aten.mean, aten.var, aten.std, aten.var_mean, aten.std_mean),
    aten.linalg_vector_norm,
}
_LIKE_THE_FIRST = {aten.clone, aten._to_copy, aten.hardtanh, aten.prelu}
_PADS = {aten.pad, aten.constant_pad_nd}
_UNTAGGED_POINTWISE = {aten.hardswish, aten.glu, aten.rsub}


def result_like(shape: Dims, operator: Any, arguments: Any, keywords: Any) -> Tensor:
    """A meta tensor. `operator` is one of ATen's, or a function that has a spelling."""
    wish = keywords.get("memory_format")
    if wish not in (None, torch.preserve_format):
        return torch.empty(shape, dtype=torch.float32, device="meta", memory_format=wish)
    order = _order(shape, operator, arguments, tensors_in((arguments, keywords)))
    return torch.empty_permuted(shape, order, dtype=torch.float32, device="meta")


def _order(shape: Dims, operator: Any, arguments: Any, operands: Sequence[Tensor]) -> Dims:
    """The result's axes, from the outermost in memory to the innermost."""
    name, rank = getattr(operator, "overloadpacket", operator), len(shape)
    if name in _LIKE_THE_FIRST or (name in _PADS and _only_crops(*arguments)):
        return _elementwise_order(operands[:1], shape)
    if name in _UNTAGGED_POINTWISE or torch.Tag.pointwise in getattr(operator, "tags", ()):
        return _elementwise_order(operands, shape)
    if name is aten.stack:
        return _stacked_order(*arguments)
    if name is aten.conv1d:  # it is a 2-D one, whose input has been made contiguous
        return _format(rank, is_channels_last(operands[1].unsqueeze(2)))
    if name in _ALWAYS_CONTIGUOUS or (name is aten.pad and "circular" in arguments[2:3]):
        return tuple(range(rank))
    # A layer's result is channels-last if its image is, or its weight.
    formats = [x.dim() == rank and _is_channels_last(x) for x in operands]
    return _format(rank, all(formats) if name is aten.cat else any(formats))


def _format(rank: int, has_channels_last: bool) -> Dims:
    return (0, *range(2, rank), 1) if has_channels_last else tuple(range(rank))


def _stacked_order(parts: Sequence[Tensor], axis: int = 0) -> Dims:
    """It is a `cat` along the axis that is there, which is then split, or along a new last one."""
    rank = parts[0].dim()
    axis %= rank + 1
    if axis == rank:
        return _format(rank + 1, all(_is_channels_last(x.unsqueeze(-1)) for x in parts))
    joined = _format(rank, all(map(_is_channels_last, parts)))
    return tuple(
        new for old in joined for new in range(old + (old > axis), old + (old >= axis) + 1)
    )


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return [x for x in found if isinstance(x, Tensor)]


def _only_crops(x: Tensor, widths: Sequence[int], mode: Any = "constant", *_: Any) -> bool:
    return max(widths, default=0) <= 0 and (mode == "constant" or not isinstance(mode, str))


def _is_channels_last(x: Tensor) -> bool:
    if x.dim() == 5:
        return x.is_contiguous(memory_format=torch.channels_last_3d) and not x.is_contiguous()
    return is_channels_last(x)


def _elementwise_order(operands: Sequence[Tensor], shape: Dims) -> Dims:
    """TensorIterator's insertion sort of the axes. The first operand to tell two apart decides."""
    rank = len(shape)
    if operands and all(x.shape == operands[0].shape for x in operands):
        if all(x.is_contiguous() for x in operands):
            return tuple(range(rank))
        if all(x.is_contiguous(memory_format=torch.channels_last) for x in operands):
            return _format(rank, has_channels_last=True)
    all_strides = [_broadcast_strides(x, shape) for x in operands]

    def is_outside(a: int, b: int) -> bool | None:
        for strides in all_strides:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return strides[a] >= strides[b]
        return None

    inner_first = list(reversed(range(rank)))
    for moving in range(1, rank):
        for other in reversed(range(moving)):
            verdict = is_outside(inner_first[other], inner_first[moving])
            if verdict:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif verdict is not None:
                break
    return tuple(reversed(inner_first))


def _broadcast_strides(x: Tensor, shape: Sequence[int]) -> list[int]:
    missing = len(shape) - x.dim()
    own = zip(x.shape, shape[missing:], x.stride(), strict=True)
    return [0] * missing + [stride if size >= full else 0 for size, full, stride in own]
