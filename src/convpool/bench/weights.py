"""Make a new network's random weights behave like trained ones."""

import torch
from torch import nn

from convpool.bench.cases import Shape


@torch.no_grad()
def scatter_constants(model: nn.Module) -> nn.Module:
    """Add noise to each parameter that starts as one repeated number.

    Many networks start with a scale of 0 or 1e-6 on each branch, which would hide a wrong branch.
    """
    for parameter in model.parameters():
        if parameter.numel() and parameter.min() == parameter.max():
            is_matrix = parameter.squeeze().dim() > 1
            spread = parameter[0].numel() ** -0.5 if is_matrix else 0.1
            parameter.add_(torch.randn_like(parameter), alpha=spread)
    return model


def settle_statistics(model: nn.Module, image_shape: Shape) -> nn.Module:
    """Give batch norm the statistics of random images, and return the model in eval mode.

    With the initial ones, a deep network's activations blow up, or fade into slow subnormals.
    """
    batches = [torch.randn(4, *image_shape[1:]) for _ in range(2)]
    torch.optim.swa_utils.update_bn(batches, model)
    return model.eval()
