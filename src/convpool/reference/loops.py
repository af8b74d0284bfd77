"""Each operator pads the image, slides a window over it and reduces each window to a number."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from torch import Tensor
from torch.nn.functional import pad

Size = int | Sequence[int]  # one number for both axes, or (height, width)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Each output is the sum of a window times a kernel, plus that kernel's bias.

    >>> import torch
    >>> conv2d(torch.arange(9.0).view(1, 1, 3, 3), torch.arange(4.0).view(1, 1, 2, 2))
    tensor([[[[19., 25.],
              [37., 43.]]]])
    """
    kernels, depth, *size = weight.shape
    if input.shape[1] != depth * groups:
        raise ValueError(f"the input has {input.shape[1]} channels, not {depth * groups}")
    padded = _surround(input, padding, 0)
    rows, columns = _windows(padded, size, stride, dilation)
    output = input.new_zeros(len(input), kernels, len(rows), len(columns))
    for n, k, i, j in _cells(output):
        group = k // (kernels // groups)
        channels = slice(group * depth, (group + 1) * depth)
        window = padded[n, channels, rows[i], columns[j]]
        output[n, k, i, j] = (window * weight[k]).sum() + (0 if bias is None else bias[k])
    return output


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
) -> Tensor:
    """Each output is the largest value in a window. Of equal values the first gets the gradient."""
    padded = _surround(input, padding, -math.inf)
    rows, columns = _windows(padded, kernel_size, stride or kernel_size, dilation)
    output = input.new_zeros(*input.shape[:2], len(rows), len(columns))
    for n, c, i, j in _cells(output):
        window = padded[n, c, rows[i], columns[j]].flatten()
        output[n, c, i, j] = window[window.argmax()]
    return output


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    *,
    dilation: Size = 1,
) -> Tensor:
    """Each output is the mean of a window, in which padding counts as zeros."""
    padded = _surround(input, padding, 0)
    rows, columns = _windows(padded, kernel_size, stride or kernel_size, dilation)
    output = input.new_zeros(*input.shape[:2], len(rows), len(columns))
    for n, c, i, j in _cells(output):
        output[n, c, i, j] = padded[n, c, rows[i], columns[j]].mean()
    return output


def _surround(image: Tensor, padding: Size, value: float) -> Tensor:
    rows, columns = _both(padding)
    return pad(image, (columns, columns, rows, rows), value=value)


def _windows(image: Tensor, size: Size, stride: Size, dilation: Size) -> list[list[slice]]:
    """The slices of rows, and those of columns, that a window covers as it slides."""
    axes = []
    for length, taps, step, gap in zip(
        image.shape[2:], _both(size), _both(stride), _both(dilation), strict=True
    ):
        reach = (taps - 1) * gap  # from the first tap to the last
        if reach >= length:
            raise ValueError(f"a window of {reach + 1} cells does not fit in {length}")
        starts = range(0, length - reach, step)
        axes.append([slice(start, start + reach + 1, gap) for start in starts])
    return axes


def _cells(tensor: Tensor) -> Iterator[tuple[int, ...]]:
    """Every index of `tensor`: one nested loop for each dimension."""
    return product(*map(range, tensor.shape))


def _both(size: Size) -> Sequence[int]:
    return (size, size) if isinstance(size, int) else size
