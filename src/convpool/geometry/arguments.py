"""Reading sizes, strides and padding in all the ways that callers write them."""

import operator
from collections.abc import Sequence
from typing import Any

from convpool.geometry.axis import Axis
from convpool.geometry.errors import GeometryError

Pair = tuple[int, int]
Size = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")

# The product of two arguments below this limit fits the 64-bit offsets of a kernel.
_LIMIT = 2**31


def integer(name: str, value: Any) -> int:
    """`value` as an int. NumPy's and PyTorch's integers will do; floats and booleans will not."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} takes integers, but got {value!r}")
    number = value if isinstance(value, int) else operator.index(value)
    if not -_LIMIT < number < _LIMIT:
        raise GeometryError(f"{name} must be below 2**31 in size, but got {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but got {value!r}")
    return value


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise GeometryError(f"unknown {name} {value!r}; use one of {listed}")
    return value


def pair(name: str, value: Size) -> Pair:
    """One integer for the height and one for the width.

    >>> pair("stride", 2), pair("stride", [2, 3])
    ((2, 2), (2, 3))
    """
    height, width = _two(name, value)
    return integer(name, height), integer(name, width)


def positive_pair(name: str, value: Size) -> Pair:
    height, width = pair(name, value)
    if height < 1 or width < 1:
        raise GeometryError(
            f"non-positive {name} is not supported: "
            f"{name} should be greater than zero, but got {value}"
        )
    return height, width


def is_uneven(padding: Padding) -> bool:
    """Whether `padding` names the two sides of an axis separately."""
    return isinstance(padding, (tuple, list)) and any(
        isinstance(entry, (tuple, list)) for entry in padding
    )


def sides(padding: Padding) -> tuple[Pair, Pair]:
    """((top, bottom), (left, right)), for any padding but "same", which depends on the input.

    >>> sides((1, (0, 2)))
    ((1, 1), (0, 2))
    """
    if isinstance(padding, str):
        one_of("padding", padding, ("same", "valid"))
        return (0, 0), (0, 0)
    height, width = _two("padding", padding)
    rows, columns = pair("padding", height), pair("padding", width)
    if any(side < 0 for side in rows + columns):
        raise GeometryError(
            f"negative padding is not supported: pad must be non-negative, but got {padding}"
        )
    return rows, columns


def same_padding(size: int, span: int, stride: int) -> Pair:
    """TensorFlow's rule: just enough for ceil(size / stride) outputs, with the odd cell last.

    >>> same_padding(224, span=7, stride=2)
    (2, 3)
    """
    outputs = (size + stride - 1) // stride
    total = max((outputs - 1) * stride + span - size, 0)
    return total // 2, total - total // 2


def slide(
    sizes: Sequence[int],
    kernel_size: Size,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> tuple[Axis, Axis]:
    """How a window slides down and across a plane of `sizes`, which it may or may not fit."""
    dilations, strides = positive_pair("dilation", dilation), positive_pair("stride", stride)
    kernels, paddings = positive_pair("kernel size", kernel_size), sides(padding)
    axes = []
    for i in range(2):
        low, high = paddings[i]
        if isinstance(padding, str) and padding == "same":
            span = Axis(sizes[i], kernels[i], dilation=dilations[i]).span
            low, high = same_padding(sizes[i], span, strides[i])
        axes.append(Axis(sizes[i], kernels[i], strides[i], dilations[i], low, high, ceil_mode))
    return axes[0], axes[1]


def _two(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) not in (1, 2):
        raise GeometryError(f"{name} takes one value or two, but got {value}")
    return value[0], value[-1]
