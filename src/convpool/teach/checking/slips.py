"""Common mistakes, each as a recipe for making it.

A slip takes a way to solve a problem, and solves the problem wrongly with it, so slips combine.
One that does not apply to a problem may raise.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from convpool.teach.checking.cases import Exercise

Solve = Callable[[Exercise], Tensor]
Slip = Callable[[Solve, Exercise], Tensor]


def _with(**changes: Callable[[Exercise], Any]) -> Slip:
    """The slip of solving another problem."""
    return lambda solve, p: solve(replace(p, **{k: change(p) for k, change in changes.items()}))


def _padded(before: int = 1, after: int = 1, mode: str = "constant", fill: Any = None) -> Slip:
    def pad(p: Exercise) -> Tensor:
        sides = [cells * times for cells in reversed(p.padding) for times in (before, after)]
        usual = -torch.inf if p.mode == "max" else 0
        return F.pad(p.x, sides, mode, usual if fill is None else fill)

    return _with(x=pad, padding=lambda p: (0, 0))


def _bias_times(count: Callable[[Exercise], int]) -> Slip:
    return _with(bias=lambda p: None if p.bias is None else p.bias * count(p))


def _one_channel(index: int) -> Slip:
    return _with(x=lambda p: p.x[:, [index]], weight=lambda p: p.weight[:, [index]])


def _averages(change: Slip) -> Slip:
    return lambda solve, p: change(solve, p) if p.mode == "avg" else solve(p)


def _unmoved(solve: Solve, p: Exercise) -> Tensor:
    height, width = solve(p).shape[-2:]
    return solve(replace(p, stride=(1, 1)))[..., :height, :width]


def _unfilled(solve: Solve, p: Exercise) -> Tensor:
    return F.pad(solve(p)[..., :-1, :-1], (0, 1, 0, 1))


def _first_only(axis: int) -> Slip:
    def slip(solve: Solve, p: Exercise) -> Tensor:
        y = solve(p)
        return y.narrow(axis, 0, 1).expand_as(y)

    return slip


def _area(p: Exercise) -> int:
    return p.window[0] * p.window[1]


_EITHER: dict[str, Slip] = {
    "The stride is ignored: the window always moves by one cell.": _with(stride=lambda p: (1, 1)),
    "The stride is ignored in placing the window, which starts at i * stride, not at i.": _unmoved,
    "The padding is ignored.": _with(padding=lambda p: (0, 0)),
    "The dilation is ignored.": _with(dilation=lambda p: (1, 1)),
    "Height and width are swapped in the stride.": _with(stride=lambda p: p.stride[::-1]),
    "Height and width are swapped in the padding. F.pad takes the width first.": _with(
        padding=lambda p: p.padding[::-1]
    ),
    "Height and width are swapped in the input.": _with(x=lambda p: p.x.mT),
    "Height and width are swapped in the output.": lambda solve, p: solve(p).mT,
    "The padding is added only below and to the right. It belongs on all four sides.": _padded(
        0, 1
    ),
    "The padding is added only above and to the left. It belongs on all four sides.": _padded(1, 0),
    "All the padding lies below and to the right, so the input is not centred.": _padded(0, 2),
    "The padding is added twice.": _padded(2, 2),
    "The padding repeats the edge of the input.": _padded(mode="replicate"),
    "The padding mirrors the input.": _padded(mode="reflect"),
    "The padding wraps around to the far edge of the input.": _padded(mode="circular"),
    "The last row and column are never filled: the loops are off by one.": _unfilled,
    "Every example in the batch gets the first one's result.": _first_only(0),
    "Every output channel gets the first one's result.": _first_only(1),
}
CONVOLUTION: dict[str, Slip] = {
    "The kernel is flipped. That is convolution as mathematics defines it, but a network's layers "
    "cross-correlate: they lay the kernel on the input as it stands.": _with(
        weight=lambda p: p.weight.flip(2, 3)
    ),
    "The kernel is flipped upside down.": _with(weight=lambda p: p.weight.flip(2)),
    "The kernel is flipped left to right.": _with(weight=lambda p: p.weight.flip(3)),
    "Height and width are swapped in the kernel.": _with(weight=lambda p: p.weight.mT),
    "The bias is added once for each input channel. Add it once, after the sum.": _bias_times(
        lambda p: p.weight.shape[1]
    ),
    "The bias is added to every product. Add it once, after the sum.": _bias_times(
        lambda p: p.weight[0].numel()
    ),
    "The bias is added once for each cell of the kernel. Add it once.": _bias_times(_area),
    "The bias is ignored.": _bias_times(lambda p: 0),
    "The bias is added twice.": _bias_times(lambda p: 2),
    "The bias is subtracted.": _bias_times(lambda p: -1),
    "Every output channel gets the first bias.": _with(
        bias=lambda p: None if p.bias is None else p.bias[:1].expand_as(p.bias)
    ),
    "Only the first input channel counts. The channels' results are to be summed.": _one_channel(0),
    "Only the last input channel counts, as when = stands for +=.": _one_channel(-1),
    "The products are averaged, and should be summed.": _with(
        weight=lambda p: p.weight / p.weight[0].numel()
    ),
    "The weight's axes are mixed up: it is (out channels, in channels, height, width).": _with(
        weight=lambda p: p.weight.transpose(0, 1)
    ),
    "The input is always padded by half the kernel, whatever padding is asked for.": _with(
        padding=lambda p: (p.window[0] // 2, p.window[1] // 2)
    ),
    **_EITHER,
}
POOLING: dict[str, Slip] = {
    "It takes the maximum where the average is asked for.": _with(mode=lambda p: "max"),
    "It takes the average where the maximum is asked for.": _with(mode=lambda p: "avg"),
    "Maximum and average are swapped.": _with(mode=lambda p: "avg" if p.mode == "max" else "max"),
    "It takes the minimum, not the maximum.": lambda solve, p: -solve(replace(p, x=-p.x)),
    "The padding is zeros, which beat negative inputs to the maximum. Pad with -inf.": _padded(
        fill=0
    ),
    "The maximum starts from 0, which beats negative inputs. Start from -inf.": lambda solve, p: (
        solve(p).clamp(min=0) if p.mode == "max" else solve(p)
    ),
    "The window is summed, and never divided by its area.": _averages(
        lambda solve, p: solve(p) * _area(p)
    ),
    "The sum is divided by a side of the window, not by its area.": _averages(
        lambda solve, p: solve(p) * p.window[1]
    ),
    "The average is rounded down, as by //.": _averages(lambda solve, p: solve(p).floor()),
    "The average leaves the padding out, where PyTorch's counts its zeros.": _averages(
        lambda solve, p: solve(p) / solve(replace(p, x=torch.ones_like(p.x)))
    ),
    "The stride is ignored: the window always moves by its own size.": _with(
        stride=lambda p: p.window
    ),
    "Height and width are swapped in the window.": _with(window=lambda p: p.window[::-1]),
    **_EITHER,
}
