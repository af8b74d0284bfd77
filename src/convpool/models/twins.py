"""What every model is built from: a choice of layers, and the size of its images."""

from types import ModuleType
from typing import Literal

import torch

from convpool import nn

Backend = Literal["convpool", "triton", "torch"]
ImageShape = tuple[int, int, int]  # channels, height, width

MNIST_SHAPE = (1, 28, 28)
SMALLEST_SIDE = 12  # LeNet's last map is then a single pixel

_LAYERS: dict[Backend, ModuleType] = {"convpool": nn, "triton": nn, "torch": torch.nn}


def layers_of(backend: Backend) -> ModuleType:
    """Return the module that holds this backend's convolution and pooling layers."""
    if backend not in _LAYERS:
        raise ValueError(f"backend must be one of {', '.join(_LAYERS)}, not {backend!r}")
    return _LAYERS[backend]


def check_shape(image_shape: ImageShape) -> None:
    _, height, width = image_shape
    if min(height, width) < SMALLEST_SIDE:
        raise ValueError(
            f"the models take images of at least {SMALLEST_SIDE}×{SMALLEST_SIDE} pixels, "
            f"not {height}×{width}"
        )
