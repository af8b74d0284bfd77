"""What the tests of `freeze` share."""

from copy import deepcopy

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only


class Forward(nn.Module):
    """A model whose `forward` is `function(*inputs, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs, **keywords):
        return self.function(*inputs, *self.layers, **keywords)


@torch.no_grad()
def trained(model):
    """The model in eval mode, with batch norms that are far from doing nothing."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.weight, layer.running_var):
                if tensor is not None:
                    tensor.uniform_(0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                if tensor is not None:
                    tensor.normal_(0, 0.2)
    return model.eval()


@torch.no_grad()
def assert_matches(frozen, model, *arguments, **keywords):
    """Compare with the model in float64, relative to each result's largest value."""
    actual, nesting = tree_flatten(frozen(*arguments, **keywords))
    wide, wide_keywords = tree_map_only(torch.Tensor, torch.Tensor.double, (arguments, keywords))
    expected, expected_nesting = tree_flatten(deepcopy(model).double()(*wide, **wide_keywords))
    assert nesting == expected_nesting
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor) and theirs.is_floating_point() and theirs.numel():
            tolerance = 2e-5 * float(theirs.abs().max())
            torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance)
        else:
            torch.testing.assert_close(ours, theirs, check_dtype=False)


def steps(frozen, *arguments, **keywords):
    """The description of a call, less each network's list of kernels."""
    lines = frozen.describe(*arguments, **keywords).splitlines()
    return [line for line in lines if line and not line.startswith(" ")]
