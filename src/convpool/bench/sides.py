"""The sides of a race on one network: ours, and PyTorch in each memory format."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import convpool
from convpool.bench.outcomes import OURS
from convpool.bench.workloads import Workload

TORCH_LAYOUTS = {"torch": torch.contiguous_format, "torch channels_last": torch.channels_last}
SIDES = [OURS, *TORCH_LAYOUTS]


def in_layout(model: Any, inputs: Sequence[Tensor], side: str) -> tuple[nn.Module, list[Tensor]]:
    """Converts the model in place. Our side gets both as they come."""
    if side == OURS:
        return model, list(inputs)
    layout = TORCH_LAYOUTS[side]
    images, *others = inputs
    return model.to(memory_format=layout), [images.to(memory_format=layout), *others]


def training_step(
    workload: Workload, model: nn.Module, inputs: Sequence[Tensor], side: str
) -> Callable[[], list[Tensor]]:
    wrap = convpool.accelerate if side == OURS else lambda model: model
    return workload.step(*in_layout(model, inputs, side), wrap)
