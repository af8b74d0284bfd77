"""Subclasses of torch.nn's layers, with the same arguments, initialisation and state_dict."""

from convpool.nn.convolution import Conv2d, ConvTranspose2d
from convpool.nn.pooling import AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d

__all__ = [
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool2d",
    "AvgPool2d",
    "Conv2d",
    "ConvTranspose2d",
    "MaxPool2d",
]
