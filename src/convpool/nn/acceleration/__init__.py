"""Running a user's model on our kernels."""

import copy
from typing import TypeVar

import torch

from convpool.nn import convolution, pooling

M = TypeVar("M", bound=torch.nn.Module)


def accelerate(model: M) -> M:
    """The same model, with the same parameter objects, on convpool's layers."""
    twin = copy.copy(model)
    kind = type(model)
    ours = getattr(convolution, kind.__name__, None) or getattr(pooling, kind.__name__, None)
    if isinstance(ours, type) and ours.__base__ is kind:
        twin.__class__ = ours
    twin._modules = {name: child and accelerate(child) for name, child in model._modules.items()}
    return twin
