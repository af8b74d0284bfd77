"""LeNet (LeCun, Bottou, Bengio and Haffner, 1998), as today's textbooks build it."""

from collections.abc import Callable

import torch
from torch.nn import Flatten, Linear, Module, ReLU, Sequential, Sigmoid

from convpool.models.twins import MNIST_SHAPE, Backend, ImageShape, check_shape, layers_of


def lenet(
    classes: int = 10, image_shape: ImageShape = MNIST_SHAPE, *, backend: Backend = "convpool"
) -> Sequential:
    """Return LeNet for images of shape (N, *image_shape), with Xavier-uniform weights.

    `backend="torch"` builds its twin from PyTorch's convolution and pooling. The two have the
    same state_dict keys and, after the same `torch.manual_seed`, the same initial weights.
    """
    layers = layers_of(backend)
    return _lenet(classes, image_shape, layers.Conv2d, Sigmoid, layers.AvgPool2d)


def lenet_relu(
    classes: int = 10, image_shape: ImageShape = MNIST_SHAPE, *, backend: Backend = "convpool"
) -> Sequential:
    """Return `lenet` with ReLU for its sigmoids and max pooling for its averages."""
    layers = layers_of(backend)
    return _lenet(classes, image_shape, layers.Conv2d, ReLU, layers.MaxPool2d)


def _lenet(
    classes: int,
    image_shape: ImageShape,
    conv: Callable[..., Module],
    activation: Callable[[], Module],
    pool: Callable[..., Module],
) -> Sequential:
    check_shape(image_shape)
    channels, *sides = image_shape
    height, width = ((side // 2 - 4) // 2 for side in sides)
    model = Sequential(
        conv(channels, 6, kernel_size=5, padding=2),  # 6×28×28, from a 28×28 image
        activation(),
        pool(kernel_size=2, stride=2),  # 6×14×14
        conv(6, 16, kernel_size=5),  # 16×10×10
        activation(),
        pool(kernel_size=2, stride=2),  # 16×5×5
        Flatten(),
        Linear(16 * height * width, 120),
        activation(),
        Linear(120, 84),
        activation(),
        Linear(84, classes),
    )
    for layer in model:
        if isinstance(layer, torch.nn.Conv2d | Linear):
            torch.nn.init.xavier_uniform_(layer.weight)
    return model
