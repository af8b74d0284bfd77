"""Each activation over its whole range: values and slopes, at its kinks and at odd numbers too."""

import math
from functools import partial

import pytest
import torch
from networks.tracing import fused
from torch.nn import functional as F

ACTIVATIONS = {
    **{f.__name__: f for f in (F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.selu, F.celu)},
    **{f.__name__: f for f in (F.hardswish, F.hardsigmoid, F.hardshrink, F.silu, F.gelu, F.mish)},
    **{f.__name__: f for f in (torch.sigmoid, torch.tanh, torch.abs, F.softplus, F.logsigmoid)},
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "clamp": partial(torch.clamp, min=-1, max=6),
    "clamp from below": partial(torch.clamp, min=-1),
    "clamp_max": partial(torch.clamp_max, max=3),
    "threshold": partial(F.threshold, threshold=0.5, value=-2),
    "prelu": lambda x: F.prelu(x, torch.tensor([0.25]).to(x)),
}
KINKS = [0.0, 0.5, 1.0, 3.0, 6.0, 20.0]
EXTREMES = [1e-30, 1e-4, 30.0, 87.0, 90.0, 1e4, 1e12]


def values_and_slopes(name, numbers):
    """Ours, and PyTorch's in float64. A pool of single cells makes it worth a program."""
    function, x = ACTIVATIONS[name], numbers.repeat(1, 1, 16, 1).requires_grad_()
    if name == "prelu":
        slope = torch.tensor([0.25])
        ours = fused(lambda x: F.prelu(F.max_pool2d(x, 1), slope), x)
    else:
        ours = fused(lambda x: function(F.max_pool2d(x, 1)), x)
    for run, given in (ours, x), (function, x.double()):
        y = run(given)
        yield y.detach()[0, 0, 0].double(), torch.autograd.grad(y.sum(), given)[0][0, 0, 0].double()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_finite_numbers(name):
    special = torch.tensor(KINKS + EXTREMES)
    numbers = torch.cat([torch.linspace(-12, 12, 4001), special, -special])
    ours, exact = values_and_slopes(name, numbers)
    # These pass through zero as a sum that cancels.
    atol = 1e-6 if name.startswith(("gelu", "hardsw", "hardsi")) else 1e-30
    torch.testing.assert_close(ours[0], exact[0], rtol=1e-6, atol=atol)
    torch.testing.assert_close(ours[1], exact[1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_infinities_and_nan(name):
    ours, exact = values_and_slopes(name, torch.tensor([math.inf, -math.inf, math.nan]))
    if name == "mish":  # its slope tends to 1, where PyTorch multiplies infinity by zero
        exact[1][0] = 1
    torch.testing.assert_close(ours, exact, rtol=1e-6, atol=1e-30, equal_nan=True)
