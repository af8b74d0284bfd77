"""Labelled images, held in memory."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from convpool.models.twins import ImageShape

MAX_BYTES = 8 * 2**30  # 180 times Fashion-MNIST's training images
MOST_PIXELS = 4096 * 4096  # in one image, as a model takes it


def to_floats(pixels: Tensor) -> Tensor:
    """Scale bytes to the numbers from 0 to 1 that a model takes."""
    return pixels.float().div_(255)


@dataclass(frozen=True)
class Preprocessing:
    """What an image file is made into before a model sees it."""

    channels: int  # 1 for grey, 3 for RGB, or the bands of a scientific TIFF
    height: int
    width: int
    # The levels that become black and white in images of over 8 bits, as shares of the largest
    # integer of their type. A 12-bit camera fills only a sixteenth of a 16-bit file's range.
    black: float = 0.0
    white: float = 1.0
    # Whether those levels apply before resizing, so that an outlier cannot spread to its
    # neighbours. Runs begun in format version 1 apply them afterwards.
    levels_first: bool = False

    def __post_init__(self) -> None:
        if self.channels < 1 or not 0 < self.white - self.black < math.inf:
            raise ValueError(f"images need a channel and black below white, unlike {self}")
        most = MOST_PIXELS * 3 // max(self.channels, 3)  # many bands leave room for fewer
        if self.height * self.width > most:
            raise ValueError(
                f"images of {self.height}×{self.width} pass the limit of {most:,} pixels"
            )

    @property
    def shape(self) -> ImageShape:
        return self.channels, self.height, self.width


@dataclass(frozen=True)
class Examples:
    """Images of shape (N, C, H, W), their N class numbers, and the files they came from, if any.

    Pixels stay bytes until a batch is taken, which needs a quarter of the memory of floats.
    """

    images: Tensor
    labels: Tensor
    files: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.images.to(device), self.labels.to(device), self.files)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chosen images, scaled to [0, 1], and their labels."""
        return to_floats(self.images.index_select(0, indices)), self.labels.index_select(0, indices)


@dataclass(frozen=True)
class Dataset:
    """Examples to learn from, examples to test on, and words that say where they came from."""

    train: Examples
    test: Examples
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    source: str

    @cached_property
    def checksum(self) -> int:
        """Changes with any pixel or label, and with their order."""
        checksum = 0
        for examples in (self.train, self.test):
            for tensor in (examples.images, examples.labels):
                checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
        return checksum
