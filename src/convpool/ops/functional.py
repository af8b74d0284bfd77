"""torch.nn.functional's 2-D convolution and pooling: the same signatures, and some extras.

Wherever there is a `padding`, it may also be "same" at any stride, "valid", or
((top, bottom), (left, right)). On CUDA tensors, `algorithm="triton"` selects our GPU kernels.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from convpool.geometry import Padding, Size
from convpool.ops import choose, stock
from convpool.ops.dispatch import autocast, call, operator

OutputSize = int | Sequence[int | None]


@operator(choose.conv2d, stock.conv2d)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
) -> Tensor:
    """Cross-correlate an (N, C, H, W) input with a (K, C / groups, kh, kw) weight.

    `padding_mode` is "zeros", "reflect", "replicate", "circular" or "symmetric", and the padding
    may be wider than the input. `algorithm` is "auto", "direct", "winograd" or "triton".
    """
    options = stride, padding, dilation, groups, padding_mode, algorithm
    return call(conv2d, autocast(input, weight, bias), options)


@operator(choose.conv_transpose2d, stock.conv_transpose2d)
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    algorithm: str = "auto",
) -> Tensor:
    """Spread an (N, C, H, W) input through a (C, K / groups, kh, kw) weight.

    This is the gradient of `conv2d` with respect to its input. With `padding="same"` the output is
    `stride` times the size of the input.
    """
    options = stride, padding, output_padding, groups, dilation, algorithm
    return call(conv_transpose2d, autocast(input, weight, bias), options)


@operator(choose.max_pool2d, stock.max_pool2d)
def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    algorithm: str = "auto",
) -> Any:
    """The largest value in each window, and with `return_indices` its place in its plane."""
    options = kernel_size, stride, padding, dilation, ceil_mode, return_indices, algorithm
    return call(max_pool2d, (input,), options)


@operator(choose.min_pool2d, stock.min_pool2d)
def min_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    *,
    algorithm: str = "auto",
) -> Tensor:
    """The smallest value in each window."""
    return call(min_pool2d, (input,), (kernel_size, stride, padding, algorithm))


@operator(choose.avg_pool2d, stock.avg_pool2d)
def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    algorithm: str = "auto",
) -> Tensor:
    """The mean of each window."""
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
    return call(avg_pool2d, (input,), (*options, algorithm))


@operator(choose.adaptive_avg_pool2d, stock.adaptive_avg_pool2d)
def adaptive_avg_pool2d(
    input: Tensor, output_size: OutputSize, *, algorithm: str = "auto"
) -> Tensor:
    """The means of a grid of `output_size` windows that together cover each plane."""
    return call(adaptive_avg_pool2d, (input,), (output_size, algorithm))


@operator(choose.adaptive_max_pool2d, stock.adaptive_max_pool2d)
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False, *, algorithm: str = "auto"
) -> Any:
    """The largest values in a grid of `output_size` windows that together cover each plane."""
    return call(adaptive_max_pool2d, (input,), (output_size, return_indices, algorithm))
