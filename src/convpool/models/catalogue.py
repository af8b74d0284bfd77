"""The models by name. Checkpoints hold these names, so a changed network needs a new one."""

from collections.abc import Callable
from typing import Literal

import torch

from convpool.models.classic import lenet, lenet_relu
from convpool.models.modern import fast

ModelName = Literal["lenet", "lenet-relu", "fast"]

MODELS: dict[ModelName, Callable[..., torch.nn.Sequential]] = {
    "lenet": lenet,
    "lenet-relu": lenet_relu,
    "fast": fast,
}
