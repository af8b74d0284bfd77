"""Convolution and pooling as a textbook writes them: on lists, arrays or tensors of any rank."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from convpool.geometry import POOLING_MODES, GeometryError, Padding, Size
from convpool.geometry.arguments import one_of
from convpool.ops.functional import avg_pool2d, conv2d, max_pool2d, min_pool2d


def corr2d(
    x: Any,
    kernel: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Padding = 0,
    *,
    padding_mode: str = "zeros",
) -> Tensor:
    """Slide `kernel` over `x`, and sum the products at each stop.

    - A (kh, kw) kernel filters every (H, W) plane of `x`.
    - A (C, kh, kw) kernel sums over channels too: (C, H, W) gives (H', W').
    - A (K, C, kh, kw) kernel is K of those: (C, H, W) gives (K, H', W').

    The last two also take a batch, (N, C, H, W).

    >>> corr2d([[0, 1, 2], [3, 4, 5], [6, 7, 8]], [[0, 1], [2, 3]])
    tensor([[19., 25.],
            [37., 43.]])
    """
    if isinstance(x, Proxy):  # torch.fx cannot follow the tests of rank below
        arguments = x, kernel, bias, stride, padding
        return handle_torch_function(corr2d, (x,), *arguments, padding_mode=padding_mode)
    x, kernel = as_tensors(x, kernel)
    rank = kernel.dim()
    try:
        if rank not in (2, 3, 4) or (x.dim() < 2 if rank == 2 else x.dim() not in (3, 4)):
            raise GeometryError(
                "a (kh, kw) kernel takes x of shape (..., H, W), and a (C, kh, kw) or "
                "(K, C, kh, kw) kernel takes (C, H, W) or (N, C, H, W)"
            )
        images, weight = _planes(x) if rank == 2 else x, as_weight(kernel)
        bias = as_bias(bias, weight)
        y = conv2d(images, weight, bias, stride, padding, padding_mode=padding_mode)
    except GeometryError as error:
        raise error.during(f"corr2d of x {tuple(x.shape)}, kernel {tuple(kernel.shape)}") from None
    if rank == 2:
        return y.view(*x.shape[:-2], *y.shape[-2:])
    return y.squeeze(-3) if rank == 3 else y


def pool2d(x: Any, size: Size, mode: str = "max", stride: Size = 1, padding: Padding = 0) -> Tensor:
    """The "max", "min" or "avg" of each window of `size`, in every (H, W) plane of `x`.

    >>> pool2d([[0, 1, 2], [3, 4, 5], [6, 7, 8]], 2, "avg")
    tensor([[2., 3.],
            [5., 6.]])
    """
    if isinstance(x, Proxy):
        return handle_torch_function(pool2d, (x,), x, size, mode, stride, padding)
    (x,) = as_tensors(x)
    try:
        one_of("pooling mode", mode, POOLING_MODES)
        if x.dim() < 2:
            raise GeometryError("x needs a height and a width, (..., H, W)")
        pool: Any = max_pool2d if mode == "max" else min_pool2d if mode == "min" else avg_pool2d
        if x.dim() == 4:
            return pool(x, size, stride, padding)
        y = pool(_planes(x), size, stride, padding)
    except GeometryError as error:
        raise error.during(f"pool2d of x {tuple(x.shape)}") from None
    return y.view(*x.shape[:-2], *y.shape[-2:])


def as_tensors(*values: Any) -> Sequence[Tensor]:
    """Tensors on one device, in the widest dtype of the arrays and tensors that hold fractions.

    Integers and Python's floats have no say in the dtype. If nothing has, it is float32.
    """
    if _are_alike(values):
        return values
    tensors = [_as_tensor(value) for value in values]
    dtypes = [
        tensor.dtype
        for value, tensor in zip(values, tensors, strict=True)
        if isinstance(value, (Tensor, np.ndarray))
        if tensor.is_floating_point() or tensor.is_complex()
    ]
    dtype = reduce(torch.promote_types, dtypes) if dtypes else torch.float32
    devices = [value.device for value in values if isinstance(value, Tensor) and not value.is_cpu]
    device = devices[0] if devices else None
    return [tensor.to(device=device, dtype=dtype) for tensor in tensors]


def as_weight(kernel: Tensor) -> Tensor:
    """A (kh, kw), (C, kh, kw) or (K, C, kh, kw) kernel in the last of those shapes."""
    return kernel if kernel.dim() == 4 else kernel[(None,) * (4 - kernel.dim())]


def as_bias(bias: Any, weight: Tensor) -> Tensor | None:
    """One bias for each kernel, in the weight's dtype. A single number serves them all."""
    if bias is None:
        return None
    bias = _as_tensor(bias).to(weight)
    return bias.expand(len(weight)) if bias.dim() == 0 else bias.flatten()


def _are_alike(values: tuple[Any, ...]) -> bool:
    """Whether all are already CPU tensors of one floating dtype, as in a training loop."""
    first = values[0]
    for value in values:
        if not (isinstance(value, Tensor) and value.is_cpu and value.dtype == first.dtype):
            return False
    return first.is_floating_point()


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple)) and not _is_plain(value):
        return torch.stack([_as_tensor(entry) for entry in value])
    if _is_plain(value):
        return torch.tensor(value, dtype=torch.float64)
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"expected numbers, but got {value!r:.60}")
    # PyTorch takes no array that is read-only, reversed or in the other byte order.
    if not array.flags.writeable or any(
        step < 0 or step % array.itemsize for step in array.strides
    ):
        array = array.copy()
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _is_plain(value: Any) -> bool:
    """Whether this is a Python number, or nested lists of them."""
    if isinstance(value, (list, tuple)):
        return all(_is_plain(entry) for entry in value)
    return isinstance(value, (int, float))


def _planes(x: Tensor) -> Tensor:
    """Every (H, W) plane as an image of one channel."""
    return x.reshape(x.shape[:-2].numel(), 1, *x.shape[-2:])
