"""Labelled images, held in memory."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Examples:
    """Images of shape (N, C, H, W) and their N class numbers.

    Pixels stay bytes until a batch is taken, which needs a quarter of the memory of floats.
    """

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.images.to(device), self.labels.to(device))

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chosen images, scaled to [0, 1], and their labels."""
        images = self.images.index_select(0, indices).float().div_(255)
        return images, self.labels.index_select(0, indices)


@dataclass(frozen=True)
class Dataset:
    """Examples to learn from, examples to test on, and words that say where they came from."""

    train: Examples
    test: Examples
    classes: int
    source: str

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.train.images.shape[1:])
