"""The nodes that have no operands."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from convpool.network.graph import FLOAT, Dims, Kind, Node


class Leaf(Kind):
    def dtype(self, *operands: Node) -> np.dtype:
        return FLOAT

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        raise IndexError("a leaf has no operands")


@dataclass(frozen=True)
class Input(Leaf):
    """A tensor that each call passes: an image, a parameter or an upstream gradient."""

    position: int
    sizes: Dims
    strides: Dims

    def shape(self, *operands: Node) -> Dims:
        return self.sizes

    def reference(self, *operands: Tensor) -> Tensor:
        raise KeyError(f"input {self.position} was not given")


@dataclass(frozen=True, eq=False)
class Constant(Leaf):
    """A tensor that never changes."""

    tensor: Tensor

    def shape(self, *operands: Node) -> Dims:
        return tuple(self.tensor.shape)

    def reference(self, *operands: Tensor) -> Tensor:
        return self.tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.tensor is other.tensor

    def __hash__(self) -> int:
        return id(self.tensor)


@dataclass(frozen=True)
class Number(Leaf):
    text: str  # as a float, -0.0 would equal 0.0, and NaN not even itself
    type: np.dtype
    rank: int

    @property
    def value(self) -> float:
        return float(self.text)

    def shape(self, *operands: Node) -> Dims:
        return (1,) * self.rank

    def dtype(self, *operands: Node) -> np.dtype:
        return self.type

    def reference(self, *operands: Tensor) -> Tensor:
        return torch.full(self.shape(), self.value, dtype=torch.float64, device="cpu")


def number(value: float, dtype: np.dtype = FLOAT, rank: int = 0) -> Node:
    return Number(repr(float(value)), dtype, rank)()
