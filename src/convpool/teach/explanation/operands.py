"""The numbers to explain: the user's, with the default example for whatever is not given."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convpool.geometry import Size
from convpool.ops.textbook import as_bias, as_tensors, as_weight
from convpool.teach.explanation.scene import TooLarge

MOST_CHANNELS = 4

# fmt: off
INPUT = [
    [[0, 1, 1, 0, 2], [2, 2, 2, 2, 1], [1, 0, 0, 2, 0], [0, 1, 1, 0, 0], [1, 2, 0, 0, 2]],
    [[1, 0, 2, 2, 0], [0, 0, 0, 2, 0], [1, 2, 1, 2, 1], [1, 0, 0, 0, 0], [1, 2, 1, 1, 1]],
    [[2, 1, 2, 0, 0], [1, 0, 0, 1, 0], [0, 2, 1, 0, 1], [0, 1, 2, 2, 2], [2, 1, 0, 0, 1]],
]
KERNELS = [
    [[[-1, 1, 0], [0, 1, 0], [0, 1, 1]],
     [[-1, -1, 0], [0, 0, 0], [0, -1, 0]],
     [[0, 0, -1], [0, 1, 0], [1, -1, -1]]],
    [[[1, 1, -1], [-1, -1, 1], [0, -1, 1]],
     [[0, 1, 0], [-1, 0, -1], [-1, 1, 0]],
     [[-1, 0, 0], [-1, 0, 1], [-1, 0, 0]]],
]
# fmt: on
BIAS = [1, 0]
SETTING = {"stride": 2, "padding": 1}


@dataclass(frozen=True)
class Operands:
    x: Tensor  # (C, H, W)
    weight: Tensor  # (K, C, kh, kw), for a transposed convolution too
    bias: Tensor | None
    size: Size  # of a pooling window
    output_padding: Size = 0
    grad: Tensor | None = None

    def output_gradient(self, y: Tensor) -> Tensor:
        """The user's, or else 1, 2, 3, 4, 1...: among ones, you could not tell which went where."""
        if self.grad is not None:
            if self.grad.shape != y.shape:
                raise ValueError(
                    f"grad is {tuple(self.grad.shape)}, and must be the output's {tuple(y.shape)}"
                )
            return self.grad
        return (torch.arange(y.numel()) % 4 + 1).view(y.shape).to(y)


def read_operands(
    x: Any, kernel: Any, bias: Any, transposed: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input, the weight as (K, C, kh, kw), and the bias, all in float64."""
    if x is None and kernel is None and bias is None:
        bias = BIAS
    weight = None if kernel is None else _weight(kernel, transposed)
    if x is None:
        x = [INPUT[c % 3] for c in range(3 if weight is None else weight.shape[1])]
    x = read_planes("input", x)
    _check_channels("input", len(x))
    if weight is None:
        weight = _weight([[kernel[c % 3] for c in range(len(x))] for kernel in KERNELS], False)
    if bias is not None:
        bias = as_bias(_numbers("bias", bias), weight)
        if bias is not None and len(bias) != len(weight):
            raise ValueError(f"there are {len(bias)} biases for {len(weight)} output channels")
    return x, weight, bias


def read_planes(name: str, given: Any) -> Tensor:
    """(H, W), (C, H, W) or (1, C, H, W), as (C, H, W)."""
    planes = _numbers(name, given)
    if planes.dim() not in (2, 3, 4) or planes.shape[:-3].numel() != 1 or not planes.numel():
        raise ValueError(
            f"the {name} must be one image, (H, W), (C, H, W) or (1, C, H, W), "
            f"but it is {tuple(planes.shape)}"
        )
    return planes.reshape(-1, *planes.shape[-2:])


def _weight(given: Any, transposed: bool) -> Tensor:
    kernel = _numbers("kernel", given)
    if kernel.dim() not in (2, 3, 4) or not kernel.numel():
        raise ValueError(
            "the kernel must be (kh, kw), (C, kh, kw) or a layer's weight of four dimensions, "
            f"but it is {tuple(kernel.shape)}"
        )
    weight = kernel.transpose(0, 1) if transposed and kernel.dim() == 4 else as_weight(kernel)
    _check_channels("output", weight.shape[0])
    _check_channels("kernel", weight.shape[1])
    return weight


def _numbers(name: str, given: Any) -> Tensor:
    # The empty float64 tensor keeps Python's floats from being rounded to float32.
    tensor, _ = as_tensors(given, torch.empty(0, dtype=torch.float64))
    if tensor.is_complex() or not tensor.isfinite().all():
        raise ValueError(f"the {name} must hold real, finite numbers")
    return tensor.detach().cpu()


def _check_channels(name: str, channels: int) -> None:
    if channels > MOST_CHANNELS:
        raise TooLarge(
            f"the {name} has {channels} channels, too many to draw: up to {MOST_CHANNELS} fit, "
            "and they come before the height and width"
        )


def leaf(tensor: Tensor) -> Tensor:
    """A copy that collects its own gradient."""
    return tensor.clone().requires_grad_()
