"""A network of layers that can run as one program, described without any shapes or tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from convpool.geometry.arguments import Padding, Size

ACTIVATIONS = ("relu", "clamp", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Conv:
    """Operands: image, weight, bias or None."""

    stride: Size = 1
    padding: Padding = 0
    dilation: Size = 1
    groups: int = 1
    padding_mode: str = "zeros"
    algorithm: str = "auto"


@dataclass(frozen=True)
class Linear:
    """Operands: features, weight, bias or None."""


@dataclass(frozen=True)
class BatchNorm:
    """Operands: input, then weight, bias, running mean and running variance, or None for any."""

    training: bool
    momentum: float = 0.1
    eps: float = 1e-5


@dataclass(frozen=True)
class Activation:
    """One of `ACTIVATIONS`. "clamp" is `hardtanh` between `low` and `high`: ReLU6 by default."""

    name: str
    low: float = 0.0
    high: float = 6.0


@dataclass(frozen=True)
class Pool:
    mode: str  # "max" or "avg"
    kernel_size: Size
    stride: Size | None = None
    padding: Padding = 0
    dilation: Size = 1
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None


@dataclass(frozen=True)
class AdaptivePool:
    mode: str
    output_size: Any


@dataclass(frozen=True)
class Flatten:
    """All dimensions but the first become one."""


@dataclass(frozen=True)
class Add:
    """Operands: two tensors."""


Layer = Conv | Linear | BatchNorm | Activation | Pool | AdaptivePool | Flatten | Add


class Node(NamedTuple):
    layer: Layer
    operands: tuple[int | None, ...]


@dataclass(frozen=True)
class Network:
    """Values are numbered: first the inputs, parameters among them, then each node's result."""

    inputs: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
