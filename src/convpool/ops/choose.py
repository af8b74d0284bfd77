"""The first pass of each public function, from its tensors and arguments.

Each of these takes what the public function takes, in order, and reads only the tensors' shapes,
strides and dtypes. It returns a pass or, for an oddity that is best left to PyTorch, the reason.
"""

from typing import Any

from torch import Tensor

from convpool.geometry import (
    Convolution,
    GeometryError,
    Pooling,
    fit_adaptive,
    fit_convolution,
    fit_pooling,
    fit_transposed,
)
from convpool.geometry.arguments import one_of
from convpool.ops.convolution import ConvPass, Forward, InputGrad, check_dtypes
from convpool.ops.on_gpu import ALGORITHMS, POOL_ALGORITHMS
from convpool.ops.passes import Pass, is_channels_last
from convpool.ops.pooling import Pool


def conv2d(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Pass | str:
    *options, algorithm = arguments
    conv = fit_convolution(x.shape, w.shape, *options)
    return convolve(Forward, conv, conv.out_channels, algorithm, x, w, bias)


def conv_transpose2d(x: Tensor, w: Tensor, bias: Tensor | None, *arguments: Any) -> Pass | str:
    *options, algorithm = arguments
    conv = fit_transposed(x.shape, w.shape, *options)
    return convolve(InputGrad, conv, conv.in_channels, algorithm, x, w, bias)


def max_pool2d(x: Tensor, *arguments: Any) -> Pass:
    *options, return_indices, algorithm = arguments
    return _pool(fit_pooling(x.shape, "max", *options), x, algorithm, return_indices)


def min_pool2d(x: Tensor, *arguments: Any) -> Pass:
    *options, algorithm = arguments
    return _pool(fit_pooling(x.shape, "min", *options), x, algorithm)


def avg_pool2d(x: Tensor, kernel_size: Any, stride: Any, padding: Any, *arguments: Any) -> Pass:
    *options, dilation, algorithm = arguments
    pool = fit_pooling(x.shape, "avg", kernel_size, stride, padding, dilation, *options)
    return _pool(pool, x, algorithm)


def adaptive_avg_pool2d(x: Tensor, output_size: Any, algorithm: str) -> Pass | str:
    if x.dim() not in (3, 4) and output_size in (1, (1, 1), [1, 1]):
        return f"this is a plain mean of a tensor of {x.dim()} dimensions"
    if 0 in x.shape[-3:]:
        return "the input's planes are empty"
    return _pool(fit_adaptive(x.shape, "avg", output_size), x, algorithm)


def adaptive_max_pool2d(x: Tensor, output_size: Any, return_indices: bool, algorithm: str) -> Pass:
    return _pool(fit_adaptive(x.shape, "max", output_size), x, algorithm, return_indices)


def convolve(
    kind: type[ConvPass],
    conv: Convolution,
    channels: int,
    algorithm: str,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
) -> Pass | str:
    one_of("algorithm", algorithm, ALGORITHMS)
    check_dtypes((x, w, bias))
    if bias is not None and tuple(bias.shape) != (channels,):
        raise GeometryError(f"expected bias to be 1-dimensional with {channels} elements")
    if conv.in_channels == 0:
        return "there are no channels"
    weight_channels_last = is_channels_last(w)
    channels_last = conv.batch != 0 and (weight_channels_last or is_channels_last(x))
    return kind(conv, algorithm, channels_last, weight_channels_last)


def _pool(pool: Pooling, x: Tensor, algorithm: str, return_indices: bool = False) -> Pass:
    one_of("algorithm", algorithm, POOL_ALGORITHMS)
    return Pool(pool, is_channels_last(x), "indices" if return_indices else None, algorithm)
