"""Receptive fields, found by following every value's reach through PyTorch's operators.

For each axis of the input, a tensor carries two marks: the last input cell that each of its values
depends on, and minus the first. Either way, a value made from several has the largest of their
marks. A mark has size 1 along the axes where it does not vary, which keeps it small.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from convpool.internals import tree_leaves

NOTHING, UNKNOWN = -math.inf, math.nan
LARGEST_MARK = 2**24

# Operators that treat each value alone, although PyTorch does not tag them as pointwise.
_POINTWISE = {
    *("_to_copy", "copy", "clone", "native_dropout", "_prelu_kernel", "rrelu_with_noise", "gelu"),
    *("hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "elu", "celu", "mish", "silu", "relu"),
    *("softplus", "softshrink", "hardshrink", "threshold", "log_sigmoid_forward", "masked_fill"),
    *("tril", "triu", "floor_divide", "fill"),
}
_REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "var", "std", "prod", "any", "all"}
_REARRANGEMENTS = {"flip", "roll", "repeat", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_LOOKUPS = {"gather", "index_select", "index_add", "scatter", "scatter_add", "scatter_reduce"}

MarkOf = Callable[[Tensor], Tensor]


def first_marks(shape: Sequence[int], axis: int) -> tuple[Tensor, Tensor]:
    """The marks of the input itself, where each value depends on its own cell."""
    cells = _on_axis(torch.arange(shape[axis], dtype=torch.float64), axis, len(shape))
    return cells, -cells


def uniform(value: float, rank: int) -> Tensor:
    return torch.full([1] * rank, value, dtype=torch.float64)


def extent(last: Tensor, minus_first: Tensor) -> int | None:
    """The most cells that one value spans, or None if that is unknown or nothing."""
    widest = float((last + minus_first).max()) + 1
    return int(widest) if math.isfinite(widest) else None


def is_window(name: str) -> bool:
    return "convolution" in name or "_pool" in name


def follow(op: Any, given: dict[str, Any], outputs: list[Tensor], mark_of: MarkOf) -> list[Tensor]:
    """One mark of each output of an ATen operator, whose arguments are `given` by name."""
    name = op.overloadpacket.__name__.rstrip("_")
    tensors = [value for value in tree_leaves(given) if isinstance(value, Tensor)]
    x, y = tensors[0], outputs[0]
    if y.numel() == 0:
        return [uniform(NOTHING, each.dim()) for each in outputs]
    if name in ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"):
        marks = [_reshape(mark_of(x), x.shape, y.shape)]
    elif (op.is_view and name != "as_strided") or name.startswith(("unsafe_split", "transpose")):
        marks = tree_leaves(op(mark_of(x).expand(x.shape), *list(given.values())[1:]))
    elif torch.Tag.pointwise in op.tags or name in _POINTWISE:
        marks = [_union(map(mark_of, tensors))]
    elif name == "cat":
        marks = [_concatenate([t for t in tensors if t.numel()], given["dim"], mark_of)]
    elif name == "stack":
        marks = [torch.stack(torch.broadcast_tensors(*map(mark_of, tensors)), given["dim"])]
    elif name in _PRODUCTS:
        *added, left, right = map(mark_of, tensors)
        marks = [_union([*added, left.amax(-1, True), right.amax(-2, True)])]
    else:
        mark = _follow_one(op, name, given, mark_of(x), x, y)
        # A weight, an index or a grid that depends on the input could bring in any part of it.
        others = [mark_of(other).max() for other in tensors[1:]]
        if mark is None:
            is_everywhere_alike = mark_of(x).numel() == 1
            mark = uniform(float(mark_of(x)) if is_everywhere_alike else UNKNOWN, y.dim())
        marks = [_union([mark, *others])]
    marks += marks[:1] * (len(outputs) - len(marks))
    return [_fit(mark, each.shape) for mark, each in zip(marks, outputs, strict=True)]


def _follow_one(
    op: Any, name: str, given: dict[str, Any], mark: Tensor, x: Tensor, y: Tensor
) -> Tensor | None:
    """The same for operators with one main argument, `x`. None means that there is no rule."""
    if "convolution" in name:
        mark = _mix_groups(mark, given["groups"], y.shape[1])
        return _slide(mark, given["weight"].shape[2:], given, x, y)
    if name.startswith(("max_pool", "avg_pool")):
        return _slide(mark, _each(given["kernel_size"], _window_rank(name)), given, x, y)
    if "adaptive" in name or "upsample" in name:
        for axis in range(-len(given["output_size"]), 0):
            if mark.shape[axis] > 1:
                sizes = x.shape[axis], y.shape[axis]
                cells = _shares(*sizes) if "adaptive" in name else _sources(op, given, axis, *sizes)
                mark = _gather(mark, axis, cells)
        return mark
    if "_pad" in name:  # of any kind: the padding is not a part of the input
        sides = given.get("pad") or given["padding"]
        sides = [side * (mark.shape[-1 - i // 2] > 1) for i, side in enumerate(sides)]
        return F.pad(mark, sides, value=NOTHING)
    if "batch_norm" in name:  # with its own statistics, as in instance norm, it sees whole planes
        return mark.amax([0, *range(2, x.dim())], True) if given.get("training") else mark
    if "group_norm" in name:
        return _mix_groups(mark, given["group"], y.shape[1]).amax(
            list(range(2, x.dim())) or [1], True
        )
    if "normalized_shape" in given:
        return mark.amax(list(range(-len(given["normalized_shape"]), 0)), True)
    if name in _REARRANGEMENTS or name == "im2col":
        return _rearrange(op, name, given, mark, x)
    if name in _LOOKUPS:
        return mark if x.dim() == y.dim() and mark.shape[given["dim"]] == 1 else None
    if "dim" in given or name in _REDUCTIONS:  # also softmax, sorting and Fourier transforms
        axes = given.get("dim")
        return mark.amax([] if axes is None else axes, keepdim=x.dim() == y.dim())
    return None


def _union(marks: Any) -> Tensor:
    return reduce(torch.maximum, marks)


def _on_axis(values: Tensor, axis: int, rank: int) -> Tensor:
    return values.view([-1 if each == axis % rank else 1 for each in range(rank)])


def _fit(mark: Tensor, shape: Sequence[int]) -> Tensor:
    """The smallest form of a mark, for a tensor of this shape."""
    mark = mark[(None,) * (len(shape) - mark.dim())]
    fits = mark.dim() == len(shape) and all(
        n in (1, size) for n, size in zip(mark.shape, shape, strict=True)
    )
    if not fits or not mark.numel():  # a by-product, such as a norm's statistics
        return uniform(float(mark.max()) if mark.numel() else NOTHING, len(shape))
    for axis in sorted(range(mark.dim()), key=mark.stride):
        first = mark.narrow(axis, 0, 1)
        if mark.stride(axis) == 0 or (mark.shape[axis] > 1 and bool((mark == first).all())):
            mark = first
    return mark


def _reshape(mark: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Axes fall into groups that the two shapes share. Only groups that vary are written out."""
    ends = [list(accumulate(shape, mul)) for shape in (before, after)]
    shared = sorted(set(ends[0]) & set(ends[1]))
    old, new = ([bisect_left(shared, end) for end in each] for each in ends)
    varying = {group for group, size in zip(old, mark.shape, strict=True) if size > 1}
    source = [size if group in varying else 1 for group, size in zip(old, before, strict=True)]
    target = [size if group in varying else 1 for group, size in zip(new, after, strict=True)]
    if math.prod(source) > LARGEST_MARK:
        is_flatten = len(after) == 2 and target[0] == 1  # a linear layer is about to mix them all
        return uniform(float(mark.max()) if is_flatten else UNKNOWN, len(after))
    return mark.expand(source).reshape(target)


def _concatenate(tensors: list[Tensor], axis: int, mark_of: MarkOf) -> Tensor:
    marks = [mark_of(tensor) for tensor in tensors]
    shape = [max(sizes) for sizes in zip(*(mark.shape for mark in marks), strict=True)]
    parts = []
    for mark, tensor in zip(marks, tensors, strict=True):
        shape[axis] = tensor.shape[axis]
        parts.append(mark.expand(shape))
    return torch.cat(parts, axis)


def _mix_groups(mark: Tensor, groups: int, channels: int) -> Tensor:
    if mark.shape[1] == 1:
        return mark
    return mark.unflatten(1, (groups, -1)).amax(2).repeat_interleave(channels // groups, 1)


def _rearrange(op: Any, name: str, given: dict[str, Any], mark: Tensor, x: Tensor) -> Tensor | None:
    """Operators that only move values can move the marks themselves."""
    options, shape = list(given.values())[1:], list(x.shape)
    if name == "flip":
        return op(mark, *options)
    if name == "roll" and given["dims"]:
        return op(mark, *options)
    if name.startswith("pixel") and mark.shape[-3] == 1:
        if name == "pixel_shuffle":
            for axis in (-2, -1):
                mark = mark.repeat_interleave(options[0] if mark.shape[axis] > 1 else 1, axis)
            return mark
        shape[:-3] = mark.shape[:-3]
    if math.prod(shape) > LARGEST_MARK:
        return None
    if name != "im2col":
        return op(mark.expand(shape), *options)
    is_real = op(torch.ones(shape), *options).bool()
    return op(mark.expand(shape), *options).where(is_real, NOTHING)


def _window_rank(name: str) -> int:
    return 3 if "3d" in name else 2  # 1-D pools reach ATen as 2-D ones


def _each(values: Sequence[int], rank: int) -> Sequence[int]:
    return list(values) * rank if len(values) == 1 else values


def _slide(
    mark: Tensor, kernel: Sequence[int], given: dict[str, Any], x: Tensor, y: Tensor
) -> Tensor:
    rank = len(kernel)
    options = given["stride"] or kernel, given["padding"], given.get("dilation", [1])
    strides, paddings, dilations = (_each(option, rank) for option in options)
    for axis in range(-rank, 0):
        if mark.shape[axis] == 1:
            continue
        places = torch.arange(y.shape[axis])[:, None]
        taps = torch.arange(kernel[axis]) * dilations[axis] - paddings[axis]
        if given.get("transposed"):
            spread = places - taps
            cells = (spread // strides[axis]).where(spread % strides[axis] == 0, -1)
        else:
            cells = places * strides[axis] + taps
        mark = _gather(mark, axis, cells)
    return mark


def _shares(size: int, outputs: int) -> Tensor:
    """The cells under each window of an adaptive pool."""
    places = torch.arange(outputs)[:, None]
    cells = places * size // outputs + torch.arange(size // outputs + 2)
    return cells.where(cells * outputs < (places + 1) * size, -1)


def _sources(op: Any, given: dict[str, Any], axis: int, size: int, outputs: int) -> Tensor:
    """The cells that each output of an interpolation reads, found by interpolating combs.

    Each comb's teeth are so far apart that an output can read only the nearest.
    """
    rank, radius = len(given["output_size"]), 3 * math.ceil(size / outputs) + 2
    period = min(2 * radius + 1, size)
    combs = F.one_hot(torch.arange(size) % period).T.double()
    # The other axes get two cells, since antialiasing goes wrong with one.
    combs = combs.view(1, period, *[1] * (rank - 1), size).expand(
        1, period, *[2] * (rank - 1), size
    )
    after = [outputs if each == axis else 2 for each in range(-rank, 0)]
    response = op(combs.movedim(-1, axis).contiguous(), after, *list(given.values())[2:])
    response = response.movedim(axis, -1).reshape(period, -1, outputs)[:, 0]
    places = torch.arange(outputs)[:, None]
    cells = places * size // outputs + torch.arange(-radius, radius + 1)
    return cells.where(response[cells % period, places].abs() > 1e-9, -1)


def _gather(mark: Tensor, axis: int, cells: Tensor) -> Tensor:
    """The largest mark in each row of `cells`. Cells outside the axis are padding."""
    size = mark.shape[axis]
    padded = F.pad(mark.movedim(axis, -1), (0, 1), value=NOTHING)
    cells = cells.where((cells >= 0) & (cells < size), size)
    cells = cells[:, (cells < size).any(0) | (cells == size).all()]  # drop taps that never land
    return padded[..., cells].amax(-1).movedim(-1, axis)
