"""LeNet (LeCun, Bottou, Bengio and Haffner, 1998), as today's textbooks build it."""

from types import ModuleType
from typing import Literal

import torch

from convpool import nn

Backend = Literal["convpool", "torch"]

LENET_INPUT = (1, 28, 28)

_LAYERS: dict[Backend, ModuleType] = {"convpool": nn, "torch": torch.nn}


def lenet(classes: int = 10, *, backend: Backend = "convpool") -> torch.nn.Sequential:
    """Return LeNet for images of shape (N, 1, 28, 28), with Xavier-uniform weights.

    `backend="torch"` builds its twin from PyTorch's convolution and pooling. The two have the
    same state_dict keys and, after the same `torch.manual_seed`, the same initial weights.
    """
    if backend not in _LAYERS:
        raise ValueError(f"backend must be one of {', '.join(_LAYERS)}, not {backend!r}")
    layers = _LAYERS[backend]
    model = torch.nn.Sequential(
        layers.Conv2d(1, 6, kernel_size=5, padding=2),  # 6×28×28
        torch.nn.Sigmoid(),
        layers.AvgPool2d(kernel_size=2, stride=2),  # 6×14×14
        layers.Conv2d(6, 16, kernel_size=5),  # 16×10×10
        torch.nn.Sigmoid(),
        layers.AvgPool2d(kernel_size=2, stride=2),  # 16×5×5
        torch.nn.Flatten(),
        torch.nn.Linear(16 * 5 * 5, 120),
        torch.nn.Sigmoid(),
        torch.nn.Linear(120, 84),
        torch.nn.Sigmoid(),
        torch.nn.Linear(84, classes),
    )
    for layer in model:
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.xavier_uniform_(layer.weight)
    return model
