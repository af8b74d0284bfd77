"""Each public function in terms of PyTorch's own operators.

These run where our kernels cannot, as on other devices and dtypes, and they are what an exported
graph holds. Arguments that PyTorch understands reach it untouched, symbolic sizes included.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from convpool.geometry import PADDING_MODES, Axis, Padding, Size, fit_pooling, slide
from convpool.geometry.arguments import is_uneven, one_of, pair
from convpool.geometry.fitting import spread


def conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Any,
    dilation: Size,
    groups: int,
    padding_mode: str,
    algorithm: str,
) -> Tensor:
    strided_same = padding == "same" and pair("stride", stride) != (1, 1)
    if padding_mode != "zeros" or strided_same or is_uneven(padding):
        one_of("padding_mode", padding_mode, PADDING_MODES)
        kernel_size = int(w.shape[-2]), int(w.shape[-1])
        height, width = slide(x.shape[-2:], kernel_size, stride, padding, dilation)
        x, padding = _pad(x, height, width, padding_mode), 0
    return F.conv2d(x, w, bias, stride, padding, dilation, groups)


def conv_transpose2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Any,
    output_padding: Size,
    groups: int,
    dilation: Size,
    algorithm: str,
) -> Tensor:
    if _is_stock(padding):
        return F.conv_transpose2d(x, w, bias, stride, padding, output_padding, groups, dilation)
    kernel_size = int(w.shape[-2]), int(w.shape[-1])
    height, width = spread(x.shape[-2:], kernel_size, stride, padding, output_padding, dilation)
    y = F.conv_transpose2d(x, w, None, stride, 0, 0, groups, dilation)
    bottom, right = height.low + height.size - y.shape[-2], width.low + width.size - y.shape[-1]
    y = F.pad(y, (0, right, 0, bottom))[..., height.low :, width.low :].clone()
    return y if bias is None else y + bias[:, None, None].to(y.dtype)


def max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    return_indices: Any,
    algorithm: str,
) -> Any:
    if _is_stock(padding):
        return F.max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    pool: Any = fit_pooling(x.shape, "max", kernel_size, stride, padding, dilation, ceil_mode)
    height, width = pool.height, pool.width
    lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    padded = F.pad(x, (width.low, _overhang(width), height.low, _overhang(height)), value=lowest)
    if not return_indices:
        return F.max_pool2d(padded, kernel_size, stride, 0, dilation)
    y, indices = F.max_pool2d(padded, kernel_size, stride, 0, dilation, return_indices=True)
    row = _real_cell(indices // padded.shape[-1], height)
    return y, row * width.size + _real_cell(indices % padded.shape[-1], width)


def min_pool2d(
    x: Tensor, kernel_size: Size, stride: Size | None, padding: Padding, algorithm: str
) -> Tensor:
    return -max_pool2d(-x, kernel_size, stride, padding, 1, False, False, algorithm)


def avg_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    dilation: Size,
    algorithm: str,
) -> Tensor:
    options = ceil_mode, count_include_pad, divisor
    if _is_stock(padding) and pair("dilation", dilation) == (1, 1):
        return F.avg_pool2d(x, kernel_size, stride or kernel_size, padding, *options)
    pool: Any = fit_pooling(x.shape, "avg", kernel_size, stride, padding, dilation, *options)
    height, width = pool.height, pool.width
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    sums = _window_sums(_pad(wide, height, width, "zeros"), height, width)
    if divisor is not None:
        return (sums / divisor).to(x.dtype)
    sides = width.low, width.high, height.low, height.high
    counted = F.pad(wide.new_ones(x.shape[-2:]), sides, value=int(count_include_pad))
    return (sums / _window_sums(counted, height, width).clamp(min=1)).to(x.dtype)


def adaptive_avg_pool2d(x: Tensor, output_size: Any, algorithm: str) -> Tensor:
    return F.adaptive_avg_pool2d(x, output_size)


def adaptive_max_pool2d(x: Tensor, output_size: Any, return_indices: Any, algorithm: str) -> Any:
    return F.adaptive_max_pool2d(x, output_size, return_indices)


def _is_stock(padding: Padding) -> bool:
    return not isinstance(padding, str) and not is_uneven(padding)


def _pad(x: Tensor, height: Axis, width: Axis, mode: str) -> Tensor:
    sides = width.low, width.high, height.low, height.high
    if mode == "zeros":
        return F.pad(x, sides)
    narrow = all(axis.low < axis.size and axis.high < axis.size for axis in (height, width))
    if mode != "symmetric" and narrow:
        return F.pad(x, sides, mode)
    rows, columns = _sources(height, mode, x.device), _sources(width, mode, x.device)
    return x.index_select(-2, rows).index_select(-1, columns)


def _sources(axis: Axis, mode: str, device: torch.device) -> Tensor:
    """The cell that each cell of a padded axis copies, as in numpy.pad."""
    cells = torch.arange(-axis.low, axis.size + axis.high, device=device)
    if mode == "replicate" or axis.size == 1:
        return cells.clamp(0, axis.size - 1)
    if mode == "circular":
        return cells % axis.size
    repeats_edge = int(mode == "symmetric")
    period = 2 * (axis.size - 1 + repeats_edge)
    return torch.minimum(cells % period, period - repeats_edge - cells % period)


def _overhang(axis: Axis) -> int:
    """How far the last window reaches past the input: less than zero if it stops short."""
    return (axis.outputs - 1) * axis.stride + axis.span - axis.low - axis.size


def _real_cell(padded_cell: Tensor, axis: Axis) -> Tensor:
    """Padding wins a window only by coming first in a tie, so move on to the first real tap."""
    cell = padded_cell - axis.low
    return torch.where(cell < 0, cell % axis.dilation, cell)


def _window_sums(padded: Tensor, height: Axis, width: Axis) -> Tensor:
    sums = F.pad(padded, (0, _overhang(width) - width.high, 0, _overhang(height) - height.high))
    for axis in (width, height):
        length = (axis.outputs - 1) * axis.stride + 1
        starts = range(0, axis.span, axis.dilation)
        taps = [sums[..., start : start + length : axis.stride] for start in starts]
        sums = sum(taps[1:], taps[0]).transpose(-2, -1)
    return sums.contiguous()
