"""The convolution layers.

TorchScript compiles only the `is_scripting` branches, so a scripted layer is PyTorch's.
"""

# PyTorch's annotations are narrower than what its layers hold and TorchScript accepts.
# mypy: disable-error-code="arg-type, assignment"

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from convpool import ops
from convpool.geometry import PADDING_MODES, GeometryError, Padding
from convpool.geometry.arguments import is_uneven, one_of, pair, sides
from convpool.geometry.fitting import spread
from convpool.ops.on_gpu import ALGORITHMS
from convpool.ops.textbook import as_bias, as_tensors, as_weight


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d`, with the extra paddings and the `algorithm` of `convpool.conv2d`."""

    algorithm = "auto"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Padding = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        one_of("padding_mode", padding_mode, PADDING_MODES)
        # PyTorch's constructor refuses the extras, so they are set after it.
        extra = is_uneven(padding) or (padding == "same" and pair("stride", stride) != (1, 1))
        stock: Any = 0 if extra else padding
        sizes = in_channels, out_channels, kernel_size, stride, stock, dilation, groups
        super().__init__(*sizes, bias, device=device, dtype=dtype)
        self.padding_mode = padding_mode
        self.algorithm = one_of("algorithm", algorithm, ALGORITHMS)
        if extra:
            self.padding = _stored(padding)

    @classmethod
    def from_weights(cls, weight: Any, bias: Any = None, **options: Any) -> Self:
        """A layer that starts from copies of these values, given as `corr2d` takes them.

        >>> Conv2d.from_weights([[1, -1]], stride=2)
        Conv2d(1, 1, kernel_size=(1, 2), stride=(2, 2), bias=False)
        """
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        (weight,) = as_tensors(weight)
        if weight.dim() not in (2, 3, 4):
            raise GeometryError(
                f"a weight is (kh, kw), (C, kh, kw) or (K, C, kh, kw), not {tuple(weight.shape)}"
            )
        weight = as_weight(weight)
        bias = as_bias(bias, weight)
        kernels, depth, *size = weight.shape
        if bias is not None and len(bias) != kernels:
            raise GeometryError(f"{kernels} kernels take {kernels} biases, but got {len(bias)}")
        channels = depth * options.get("groups", 1)
        # On the meta device, the initialisation that is about to be replaced draws no numbers.
        layer = cls(channels, kernels, size, bias=bias is not None, device="meta", **options)
        layer.weight = nn.Parameter(weight.detach().to(device, dtype, copy=True))
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(device, dtype, copy=True))
        return layer

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            if self.padding_mode == "zeros":
                return F.conv2d(
                    input, weight, bias, self.stride, self.padding, self.dilation, self.groups
                )
            if isinstance(self.padding, str):
                assert self.stride == (1, 1), "TorchScript lacks strided 'same'; use torch.export"
            padded = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            return F.conv2d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)
        else:
            return ops.conv2d(
                input,
                weight,
                bias,
                self.stride,
                self.padding,
                self.dilation,
                self.groups,
                padding_mode=self.padding_mode,
                algorithm=self.algorithm,
            )

    def extra_repr(self) -> str:
        return super().extra_repr() + _show(self.algorithm)


class ConvTranspose2d(nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the extras of `convpool.conv_transpose2d`."""

    algorithm = "auto"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Padding = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        extra = is_uneven(padding) or isinstance(padding, str)
        stock: Any = 0 if extra else padding
        sizes = in_channels, out_channels, kernel_size, stride, stock, output_padding, groups
        super().__init__(*sizes, bias, dilation, padding_mode, device, dtype)
        self.algorithm = one_of("algorithm", algorithm, ALGORITHMS)
        if extra:
            self.padding = _stored(padding)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if torch.jit.is_scripting():
            stride, padding, dilation = self.stride, self.padding, self.dilation
            extra = self._output_padding(
                input, output_size, stride, padding, self.kernel_size, 2, dilation
            )
            return F.conv_transpose2d(
                input, self.weight, self.bias, stride, padding, extra, self.groups, dilation
            )
        else:
            return ops.conv_transpose2d(
                input,
                self.weight,
                self.bias,
                self.stride,
                self.padding,
                self.output_padding if output_size is None else self._to_reach(output_size, input),
                self.groups,
                self.dilation,
                algorithm=self.algorithm,
            )

    def _to_reach(self, output_size: Any, input: Tensor) -> tuple[int, ...]:
        """The output padding that gives an output of `output_size`."""
        if not is_uneven(self.padding) and not isinstance(self.padding, str):
            options: Any = self.stride, self.padding, self.kernel_size, 2, self.dilation
            return tuple(self._output_padding(input, output_size, *options))
        axes = spread(
            input.shape[-2:], self.kernel_size, self.stride, self.padding, 0, self.dilation
        )
        return tuple(size - axis.size for size, axis in zip(output_size[-2:], axes, strict=True))

    def extra_repr(self) -> str:
        return super().extra_repr() + _show(self.algorithm)


def _stored(padding: Padding) -> Any:
    """Check a padding that PyTorch's constructor has not seen."""
    checked = sides(padding)
    return padding if isinstance(padding, str) else checked


def _show(algorithm: str) -> str:
    return "" if algorithm == "auto" else f", algorithm={algorithm}"
