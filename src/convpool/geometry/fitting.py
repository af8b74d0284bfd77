"""From the shapes and arguments of a call to its geometry, or to an error that says what would fit.

The messages keep the phrases of PyTorch's, which its users search for and its tests match.
"""

from collections.abc import Sequence
from typing import Any

from convpool.geometry.arguments import (
    PADDING_MODES,
    Padding,
    Size,
    flag,
    integer,
    is_uneven,
    one_of,
    pair,
    slide,
)
from convpool.geometry.axis import AdaptiveAxis, Axis
from convpool.geometry.errors import GeometryError, RankError
from convpool.geometry.operators import Convolution, Pooling

POOLING_MODES = ("max", "min", "avg")


def fit_convolution(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Convolution:
    """The geometry of `conv2d`.

    >>> fit_convolution((8, 1, 28, 28), (6, 1, 5, 5), padding=2).output_shape
    (8, 6, 28, 28)
    """
    batch, channels, *sizes = _batched(input_shape)
    groups = _check_weight(weight_shape, groups)
    height, width = slide(sizes, tuple(weight_shape[2:]), stride, padding, dilation)
    one_of("padding_mode", padding_mode, PADDING_MODES)
    _check_channels(channels, weight_shape[1] * groups, groups)
    _check_cells(batch, sizes)
    _check_room(height, width)
    return Convolution(batch, channels, weight_shape[0], height, width, groups, padding_mode)


def fit_transposed(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Size = 1,
    padding: Padding = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Convolution:
    """The convolution whose input gradient is `conv_transpose2d`: its input is that one's output.

    >>> fit_transposed((1, 8, 5, 5), (8, 3, 2, 2), stride=2).input_shape
    (1, 3, 10, 10)
    """
    batch, channels, *sizes = _batched(input_shape)
    groups = _check_weight(weight_shape, groups)
    height, width = spread(
        sizes, tuple(weight_shape[2:]), stride, padding, output_padding, dilation
    )
    _check_channels(channels, weight_shape[0], groups)
    _check_cells(batch, sizes)
    if height.size < 1 or width.size < 1:
        raise GeometryError(
            f"Output size is too small: padding={padding} leaves {height.size}×{width.size}; "
            "pad less, or give a larger input"
        )
    return Convolution(batch, weight_shape[1] * groups, channels, height, width, groups)


def spread(
    sizes: Sequence[int],
    kernel_size: Size,
    stride: Size,
    padding: Padding,
    output_padding: Size,
    dilation: Size,
) -> tuple[Axis, Axis]:
    """The two axes on which a window stops `sizes` times: `slide` in reverse."""
    strides, extras = pair("stride", stride), pair("output_padding", output_padding)
    # With padding="same", a transposed convolution multiplies the size by the stride.
    enlarged = [sizes[0] * strides[0], sizes[1] * strides[1]]
    axes = []
    for i, axis in enumerate(slide(enlarged, kernel_size, stride, padding, dilation)):
        if not 0 <= extras[i] < max(axis.stride, axis.dilation):
            raise GeometryError(
                "output padding must be smaller than either stride or dilation, and not negative, "
                f"but got output_padding={output_padding}, stride={stride}, dilation={dilation}"
            )
        covered = (sizes[i] - 1) * axis.stride + axis.span - axis.low
        size = (axis.size if padding == "same" else covered - axis.high) + extras[i]
        # The last window must end within a stride of the end, or there is room for one more.
        high = axis.high if size + axis.high - covered < axis.stride else covered - size
        axes.append(Axis(size, axis.kernel, axis.stride, axis.dilation, axis.low, high))
    return axes[0], axes[1]


def fit_pooling(
    input_shape: Sequence[int],
    mode: str,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Pooling:
    """The geometry of `max_pool2d` or `avg_pool2d`.

    >>> fit_pooling((1, 1, 5, 5), "max", 2, padding=1, ceil_mode=True).output_shape
    (1, 1, 3, 3)
    """
    one_of("pooling mode", mode, POOLING_MODES)
    batch, channels, *sizes = _batched(input_shape)
    if stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0):
        stride = kernel_size
    flag("ceil_mode", ceil_mode)
    flag("count_include_pad", count_include_pad)
    if divisor is not None:
        divisor = integer("divisor_override", divisor)
        if divisor == 0:
            raise GeometryError("divisor must be not zero")
    height, width = slide(sizes, kernel_size, stride, padding, dilation, ceil_mode)
    _check_pool_padding(height, mode, padding)
    _check_pool_padding(width, mode, padding)
    _check_planes(channels, sizes)
    _check_room(height, width)
    return Pooling(batch, channels, height, width, mode, count_include_pad, divisor)


def fit_adaptive(input_shape: Sequence[int], mode: str, output_size: Any) -> Pooling:
    """The geometry of an adaptive pool. An output size of None keeps the input's."""
    batch, channels, *sizes = _batched(input_shape)
    if not isinstance(output_size, (tuple, list)):
        output_size = (integer("output_size", output_size),) * 2
    if len(output_size) != 2:
        raise GeometryError(f"output_size must be 2 values or one integer, but got {output_size}")
    rows, columns = (
        sizes[i] if output_size[i] is None else integer("output_size", output_size[i])
        for i in range(2)
    )
    if rows < 0 or columns < 0:
        raise GeometryError(
            f"elements of output_size must be greater than or equal to 0, but got {output_size}"
        )
    _check_planes(channels, sizes)
    height, width = AdaptiveAxis(sizes[0], rows), AdaptiveAxis(sizes[1], columns)
    return Pooling(batch, channels, height, width, mode)


def _batched(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) not in (3, 4):
        raise RankError(
            "Input dimension should be at least 3 and at most 4, "
            f"(C, H, W) or (N, C, H, W), but it is {len(shape)}"
        )
    return tuple(shape) if len(shape) == 4 else (1, *shape)


def _check_weight(weight_shape: Sequence[int], groups: int) -> int:
    groups = integer("groups", groups)
    rank = len(weight_shape)
    if rank != 4:
        raise GeometryError(
            f"Expected {rank}-dimensional input for {rank}-dimensional weight; "
            "a 2-D convolution's weight has two dimensions of channels, a height and a width"
        )
    if groups < 1:
        raise GeometryError(f"non-positive groups is not supported, but got groups={groups}")
    if weight_shape[0] < groups or weight_shape[0] % groups != 0:
        raise GeometryError(
            f"with groups={groups}, expected weight to be at least {groups} at dimension 0 "
            f"and divisible by {groups}, but it is {weight_shape[0]}"
        )
    return groups


def _check_channels(given: int, expected: int, groups: int) -> None:
    if given != expected:
        raise GeometryError(
            f"with groups={groups}, this weight expected input to have {expected} channels, "
            f"but got {given} channels instead; give it an input of shape (N, {expected}, H, W), "
            f"or use a weight made for {given}"
        )


def _check_cells(batch: int, sizes: Sequence[int]) -> None:
    if batch != 0 and (sizes[0] == 0 or sizes[1] == 0):
        raise GeometryError(
            f"only the batch may be empty, but the planes are {sizes[0]}×{sizes[1]}"
        )


def _check_planes(channels: int, sizes: Sequence[int]) -> None:
    if channels == 0 or sizes[0] == 0 or sizes[1] == 0:
        raise GeometryError(
            "Expected 3D or 4D (batch mode) tensor with optional 0 dim batch size for input, "
            f"but got {channels} channels of {sizes[0]}×{sizes[1]}"
        )


def _check_pool_padding(axis: Axis, mode: str, padding: Padding) -> None:
    if isinstance(padding, str):
        return
    if is_uneven(padding):
        limit, rule = axis.span - 1, "less than the effective kernel size"
    else:
        # PyTorch's limit for max pooling takes no account of dilation.
        limit = (axis.span if mode == "avg" else axis.kernel) // 2
        rule = "at most half of effective kernel size"
    if axis.low > limit or axis.high > limit:
        raise GeometryError(f"pad should be {rule}: up to {limit} fits, but got padding={padding}")


def _check_room(height: Axis, width: Axis) -> None:
    if height.outputs < 1 or width.outputs < 1:
        rows, columns = (axis.low + axis.size + axis.high for axis in (height, width))
        more = tuple(max(0, (axis.span - axis.size + 1) // 2) for axis in (height, width))
        raise GeometryError(
            f"Output size is too small: the kernel covers {height.span}×{width.span}, but the "
            f"padded input is only {rows}×{columns}. Kernel size can't be greater than actual "
            f"input size: use a kernel of at most {rows}×{columns}, or padding={more}"
        )
