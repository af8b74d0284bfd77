"""What `accelerate` and `freeze` do at the edges: odd values, odd arguments, and their own end."""

import gc
import math
import sys
from copy import deepcopy

import pytest
import torch
from ops.oracle import in_new_process, resident_megabytes
from torch import nn

import convpool
from convpool.simd import kernels


def pass_through(channels=1):
    """A convolution that changes nothing, so that the layers after it are worth fusing."""
    layer = nn.Conv2d(channels, channels, 1, bias=False)
    nn.init.dirac_(layer.weight)
    return layer


@pytest.mark.parametrize("place", [(0, 0, 0, 0), (3, 0, 100, 7), (-1, 0, -1, -1)])
@pytest.mark.parametrize("offset", [0, 10])
def test_batch_norm_wherever_an_outlier_lies(place, offset):
    x = torch.rand(4, 1, 512, 512) * 0.01 + offset
    x[place] = 1e4
    plain = nn.Sequential(pass_through(), nn.BatchNorm2d(1, momentum=1.0))
    fast, exact = convpool.accelerate(deepcopy(plain)), plain.double()
    got, want = fast(x), exact(x.double())
    assert (got - want).norm() < 3e-7 * want.norm()
    states = fast.state_dict(), exact.state_dict()
    torch.testing.assert_close(*states, rtol=3e-7, atol=0, check_dtype=False)


@pytest.mark.parametrize(("training", "eps"), [(True, 0.0), (True, -1.0), (False, -1.0)])
def test_batch_norm_refuses_the_eps_that_pytorch_does(training, eps):
    plain = nn.Sequential(pass_through(), nn.BatchNorm2d(1, eps), nn.ReLU()).train(training)
    x = torch.randn(4, 1, 5, 5)
    try:
        expected = deepcopy(plain)(x)
    except ValueError as refusal:
        with pytest.raises(ValueError, match=str(refusal)):
            convpool.accelerate(plain)(x)
    else:  # an older PyTorch
        torch.testing.assert_close(convpool.accelerate(plain)(x), expected, equal_nan=True)


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 0.0, 6.0, -1.0])
@pytest.mark.parametrize("kind", [nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.Sigmoid, nn.Tanh, nn.SiLU])
def test_activations_and_their_slopes_at_odd_numbers(kind, number):
    # Whole vectors: at NaN, PyTorch's scalar hardtanh has another slope than its vector one.
    x = torch.full((2, 1, 16, 16), number, requires_grad=True)
    plain = nn.Sequential(pass_through(), kind())
    outputs = [model(x) for model in (convpool.accelerate(deepcopy(plain)), plain)]
    slopes = [torch.autograd.grad(y.sum(), x) for y in outputs]
    torch.testing.assert_close(*zip(outputs, slopes, strict=True), equal_nan=True)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("changed", ["input", "weight", "bias"])
@pytest.mark.parametrize("batch", [2, 64])
def test_a_change_in_place_before_backward_raises_or_does_no_harm(batch, changed, create_graph):
    plain = nn.Sequential(nn.Conv2d(1, 6, 5), nn.Sigmoid(), nn.AvgPool2d(2))
    x, upstream = torch.randn(batch, 1, 12, 12), torch.randn(batch, 6, 4, 4)
    expected = torch.autograd.grad(plain(x), list(plain.parameters()), upstream)
    fast = convpool.accelerate(plain)
    y = fast(x)
    with torch.no_grad():
        {"input": x, "weight": plain[0].weight, "bias": plain[0].bias}[changed].zero_()
    try:
        got = torch.autograd.grad(y, list(fast.parameters()), upstream, create_graph=create_graph)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        assert create_graph or changed != "bias"
    else:
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may promise any memory")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_a_value_too_large_for_memory_is_refused(frozen, mode):
    conv = nn.Conv2d(64, 1024, 3, padding=10**5, padding_mode=mode)
    model = nn.Sequential(conv, nn.ReLU(), nn.AdaptiveAvgPool2d(1)).eval()
    x = torch.randn(1, 64, 8, 8)
    with pytest.raises(RuntimeError, match="allocate"):
        (convpool.freeze(model, x) if frozen else convpool.accelerate(model))(x)


def print_memory_of_a_large_model():
    def train(side, activation):
        layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), activation, nn.AdaptiveAvgPool2d(1)
        model = convpool.accelerate(nn.Sequential(*layers))
        model(torch.randn(8, 1, side, side)).sum().backward()
        return model

    _small, before = train(16, nn.Tanh()), resident_megabytes()
    large = train(512, nn.ReLU())
    _small(torch.randn(8, 1, 16, 16))
    del large
    gc.collect()
    print(resident_megabytes() - before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_models_memory_goes_with_it():
    """Each of its values takes 127 MB."""
    assert float(in_new_process(print_memory_of_a_large_model)) < 64


def drop_models_and_their_code_at_once():
    gc.disable()
    x = torch.randn(1, 3, 9, 9)
    for channels in range(1, 7):
        model = nn.Sequential(nn.Conv2d(3, channels, channels), nn.ReLU()).eval()
        cycle = [convpool.freeze(model, x)]
        cycle[0](x)
        cycle.append(cycle)
    del cycle
    kernels._compile.cache_clear()  # as a few hundred more models would
    print(gc.collect())


def test_the_collector_may_free_compiled_code_in_any_order():
    assert int(in_new_process(drop_models_and_their_code_at_once)) > 0
