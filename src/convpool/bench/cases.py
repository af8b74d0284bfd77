"""A case is one call of one operator: its shapes and options, with no data yet."""

import csv
from dataclasses import dataclass
from enum import StrEnum
from importlib.resources import files
from math import prod
from typing import Any

from convpool.geometry import Axis

Pair = tuple[int, int]
Shape = tuple[int, ...]


class TimedOperator(StrEnum):
    """Each value names a function of both `convpool` and `torch.nn.functional`."""

    CONV = "conv2d"
    TRANSPOSED = "conv_transpose2d"
    MAX = "max_pool2d"
    AVG = "avg_pool2d"
    ADAPTIVE_MAX = "adaptive_max_pool2d"
    ADAPTIVE_AVG = "adaptive_avg_pool2d"

    @property
    def has_weights(self) -> bool:
        return self in (TimedOperator.CONV, TimedOperator.TRANSPOSED)

    @property
    def is_adaptive(self) -> bool:
        return self in (TimedOperator.ADAPTIVE_MAX, TimedOperator.ADAPTIVE_AVG)


@dataclass(frozen=True)
class Case:
    operator: TimedOperator
    input_shape: Shape
    out_channels: int
    kernel: Pair  # for adaptive pooling, the size of the output
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    family: str = "custom"
    name: str = "custom"

    @property
    def options(self) -> dict[str, Any]:
        """The operator's keyword arguments."""
        if self.operator.is_adaptive:
            return {"output_size": self.kernel}
        options: dict[str, Any] = {"stride": self.stride, "padding": self.padding}
        if self.operator is not TimedOperator.AVG:
            options["dilation"] = self.dilation
        if self.operator.has_weights:
            return options | {"groups": self.groups}
        return options | {"kernel_size": self.kernel}

    @property
    def weight_shape(self) -> Shape:
        """A transposed convolution stores its weights input channel first."""
        first, second = self.out_channels, self.input_shape[1]
        if self.operator is TimedOperator.TRANSPOSED:
            first, second = second, first
        return first, second // self.groups, *self.kernel

    @property
    def output_shape(self) -> Shape:
        return self.input_shape[0], self.out_channels, self._outputs(0), self._outputs(1)

    def _outputs(self, axis: int) -> int:
        if self.operator.is_adaptive:
            return self.kernel[axis]
        size, stride, padding = self.input_shape[2 + axis], self.stride[axis], self.padding[axis]
        window = Axis(size, self.kernel[axis], stride, self.dilation[axis], padding, padding)
        if self.operator is TimedOperator.TRANSPOSED:
            return (size - 1) * stride + window.span - 2 * padding
        return window.outputs

    @property
    def weights(self) -> int:
        return prod(self.weight_shape) if self.operator.has_weights else 0

    @property
    def elements(self) -> int:
        """The numbers that the forward pass must read or write."""
        return prod(self.input_shape) + self.weights + prod(self.output_shape)

    @property
    def flops(self) -> int:
        """The forward pass's multiplies and adds, computed directly. Pooling counts as none."""
        transposed = self.operator is TimedOperator.TRANSPOSED
        batch, _, height, width = self.input_shape if transposed else self.output_shape
        return 2 * batch * height * width * self.weights

    def __str__(self) -> str:
        words = [self.operator.value, "x".join(map(str, self.input_shape))]
        if self.operator.is_adaptive:
            return " ".join([*words, f"to {_pair(self.kernel)}"])
        if self.operator.has_weights:
            words.append(f"to {self.out_channels}")
        words.append(f"k{_pair(self.kernel)}")
        optional = [
            ("s", _pair(self.stride), "1"),
            ("p", _pair(self.padding), "0"),
            ("d", _pair(self.dilation), "1"),
            ("g", str(self.groups), "1"),
        ]
        words += [letter + value for letter, value, default in optional if value != default]
        return " ".join(words)


def _pair(pair: Pair) -> str:
    return str(pair[0]) if pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"


def listed_cases() -> list[Case]:
    """Layers of well-known networks: a sample of each family."""
    table = files("convpool.bench").joinpath("shapes.csv").read_text(encoding="utf-8")
    return [_from_row(*row) for row in list(csv.reader(table.splitlines()))[1:]]


def _from_row(family: str, name: str, operator: str, *numbers: str) -> Case:
    *shape, out_channels, kh, kw, stride, padding, dilation, groups = map(int, numbers)
    window = (kh, kw), (stride, stride), (padding, padding), (dilation, dilation)
    return Case(TimedOperator(operator), tuple(shape), out_channels, *window, groups, family, name)
