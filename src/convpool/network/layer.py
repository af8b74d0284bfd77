"""The kinds that have kernels of their own."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from convpool.cpu.tiles.epilogue import Epilogue
from convpool.network.graph import Dims, Kind, Node
from convpool.simd import View

# In a program, the axes of a node's view are named by their numbers.
AXES = "0123456789"
BATCH, CHANNELS, ROWS = range(3)


class Band(NamedTuple):
    """How a layer makes some rows of its result."""

    layer: Layer  # for an image of just the rows that it reads
    reads: range
    stride: int


class Layer(Kind):
    """A kind that records its own steps. All others are expressions, or views of their operand."""

    # Whether it can apply an epilogue, so that the expressions that follow cost no second pass.
    takes_epilogue: ClassVar[bool] = False
    # Whether the slices of `cut_with` all add to one result, in place of each having its own.
    accumulates: ClassVar[bool] = False

    @property
    def weight_bytes(self) -> int:
        """How much every slice has to read, however thin it is."""
        return 0

    def band(self, rows: range) -> Band | None:
        """For a layer that slides a window over its first operand, if it can do so in bands."""
        return None

    def runs_in_blocks(self, y: Node) -> bool:
        """Whether it is on blocks of images, which it takes one at a time."""
        return False

    @abstractmethod
    def order(self, *operands: Dims) -> Dims:
        """The result's axes from the outermost in memory to the innermost, given the operands'."""

    @abstractmethod
    def cut_with(self, y: Node, axis: int) -> Sequence[bool] | None:
        """Whether a slice along `axis` can be computed by itself, and if so, how.

        It takes the same slice of the operands for which this is true, and all of the others.
        """

    @abstractmethod
    def record(self, results: Sequence[View], operands: Sequence[View], epilogue: Epilogue) -> str:
        """Record the kernels that fill the result and any `Byproduct`, and say which they are."""


@dataclass(frozen=True)
class Byproduct(Kind):
    """A second result of the layer that is its operand, made only if something reads it."""

    type: np.dtype

    def shape(self, *operands: Node) -> Dims:
        return operands[0].shape

    def dtype(self, *operands: Node) -> np.dtype:
        return self.type

    def reference(self, *operands: Tensor) -> Tensor:
        raise NotImplementedError("a byproduct passes from one kernel to another")

    def gradient(self, y: Node, dy: Node, index: int) -> Node:
        raise NotImplementedError("a byproduct has no gradient")


def image_shape(shape: Sequence[int], like: Sequence[int]) -> Dims:
    """The (n, c, h, w) of a geometry, with the rank and the blocks of another array."""
    n, c, h, w = shape
    return {2: (n, c), 3: (n, c, w), 4: (n, c, h, w), 5: (*like[:2], c, h, w)}[len(like)]


def channels_last(rank: int) -> Dims:
    """Our layout for images. Five axes are blocks of images, which lie side by side in lanes."""
    return (0, 3, 4, 2, 1) if rank == 5 else (0, *range(2, rank), 1)


def as_image(view: View, rank: int, letters: str = "nchw") -> View:
    """Name the axes of a batch of features, signals, images or blocks of images."""
    names = {2: letters[:2], 3: letters[:2] + letters[3], 4: letters, 5: "b" + letters}
    named = view.rename(AXES[:rank], names[rank])
    return named.at(b=0)  # a worker takes one block at a time


def whole_image(view: View, letters: str = "nchw") -> View:
    """Like `as_image`, with a height and a width of 1 where there is none."""
    image = as_image(view, len(view.shape), letters)
    for axis in reversed(letters[2:]):
        image = image if axis in image.shape else image.with_axis(axis)
    return image
