"""The pooling layers.

TorchScript compiles only the `is_scripting` branches, so a scripted layer is PyTorch's.
"""

# PyTorch's annotations are narrower than what its layers hold and TorchScript accepts.
# mypy: disable-error-code="arg-type, call-overload, no-untyped-def"

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from convpool import ops
from convpool.geometry.arguments import one_of
from convpool.ops.on_gpu import POOL_ALGORITHMS


class MaxPool2d(nn.MaxPool2d):
    """`torch.nn.MaxPool2d`, with the extra paddings of `convpool.max_pool2d`."""

    algorithm = "auto"

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        algorithm: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
        self.algorithm = one_of("algorithm", algorithm, POOL_ALGORITHMS)

    def forward(self, input: Tensor):  # TorchScript infers the return type
        if torch.jit.is_scripting():
            return F.max_pool2d(
                input,
                self.kernel_size,
                self.stride,
                self.padding,
                self.dilation,
                ceil_mode=self.ceil_mode,
                return_indices=self.return_indices,
            )
        else:
            return ops.max_pool2d(
                input,
                self.kernel_size,
                self.stride,
                self.padding,
                self.dilation,
                self.ceil_mode,
                self.return_indices,
                algorithm=self.algorithm,
            )


class AvgPool2d(nn.AvgPool2d):
    """`torch.nn.AvgPool2d`, with the extra paddings and the `dilation` of `convpool.avg_pool2d`."""

    dilation = 1
    algorithm = "auto"

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Any = 1,
        algorithm: str = "auto",
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        )
        self.dilation = dilation
        self.algorithm = one_of("algorithm", algorithm, POOL_ALGORITHMS)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            assert self.dilation == 1, "TorchScript lacks dilated averages; use torch.export"
            return F.avg_pool2d(
                input,
                self.kernel_size,
                self.stride,
                self.padding,
                self.ceil_mode,
                self.count_include_pad,
                self.divisor_override,
            )
        else:
            return ops.avg_pool2d(
                input,
                self.kernel_size,
                self.stride,
                self.padding,
                self.ceil_mode,
                self.count_include_pad,
                self.divisor_override,
                dilation=self.dilation,
                algorithm=self.algorithm,
            )

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.dilation == 1 else f", dilation={self.dilation}")


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """`torch.nn.AdaptiveAvgPool2d`."""

    algorithm = "auto"

    def __init__(self, output_size: Any, *, algorithm: str = "auto") -> None:
        super().__init__(output_size)
        self.algorithm = one_of("algorithm", algorithm, POOL_ALGORITHMS)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.adaptive_avg_pool2d(input, self.output_size)
        else:
            return ops.adaptive_avg_pool2d(input, self.output_size, algorithm=self.algorithm)


class AdaptiveMaxPool2d(nn.AdaptiveMaxPool2d):
    """`torch.nn.AdaptiveMaxPool2d`."""

    algorithm = "auto"

    def __init__(
        self, output_size: Any, return_indices: bool = False, *, algorithm: str = "auto"
    ) -> None:
        super().__init__(output_size, return_indices)
        self.algorithm = one_of("algorithm", algorithm, POOL_ALGORITHMS)

    def forward(self, input: Tensor):  # TorchScript infers the return type
        if torch.jit.is_scripting():
            return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)
        else:
            return ops.adaptive_max_pool2d(
                input, self.output_size, self.return_indices, algorithm=self.algorithm
            )
