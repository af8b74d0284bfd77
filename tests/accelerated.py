"""Comparing an accelerated model with a plain float64 copy of it."""

import copy
import random
import re

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import convpool


class Net(nn.Module):
    """A model whose forward is `function(self, ...)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def conv(channels=3):
    return nn.Conv2d(channels, 4, 3, padding=1)


def image(batch=3):
    return torch.randn(batch, 3, 8, 8)


def fused_steps(fast):
    """How many layers each fused program of the latest call holds."""
    report = re.sub(r",\s+", ",", convpool.describe(fast))
    return [calls.count(",") + 1 for calls in re.findall(r"^ *fused +(.*)", report, re.MULTILINE)]


def fused_layers(fast):
    """Like `fused_steps`, but counting only convolutions, norms, poolings and linear layers."""
    report = re.sub(r",\s+", ",", convpool.describe(fast))
    programs = re.findall(r"^ *fused +(.*)", report, re.MULTILINE)
    layer = r"(?:conv2d|batch_norm|pool2d|linear)(?:,|$)"
    return [count for calls in programs if (count := len(re.findall(layer, calls)))]


def agree(model, x, *args, **kwargs):
    """Accelerate a model and check two calls. Return the accelerated model."""
    plain, fast = copy.deepcopy(model).double(), convpool.accelerate(model)
    for _ in range(2):
        assert_same(fast, plain, x, *args, **kwargs)
    return fast


def assert_same(fast, plain, x, *args, **kwargs):
    """One call gives the same outputs, gradients and state, and does the same to its input."""
    ours, theirs = _observe(fast, x, args, kwargs), _observe(plain, x.double(), args, kwargs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, check_dtype=False)


def _observe(model, x, args, kwargs):
    random.seed(0)
    torch.manual_seed(0)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    given = leaf.clone()
    outputs = model(given, *args, **kwargs)
    for_loss = [y for y in tree_leaves(outputs) if torch.is_tensor(y) and y.requires_grad]
    if for_loss:
        sum((y * torch.randn(y.shape)).sum() for y in for_loss).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return outputs, given, leaf.grad, gradients, model.state_dict(), random.random()
