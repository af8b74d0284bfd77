"""Each element of each result is as accurate as its own terms allow, whatever lies elsewhere."""

import pytest
import torch
from awkward_data import DATA, units
from ops.oracle import leaves
from torch.nn import functional as F

import convpool

ERROR = 4e-6  # of the sum of the terms' magnitudes

# Each takes 32 channels. The weight's shape, and the axis of it that meets them.
CONVOLUTIONS = {
    "winograd": (lambda f, x, w: f.conv2d(x, w, padding=1), (32, 32, 3, 3), 1),
    "strided": (lambda f, x, w: f.conv2d(x, w, None, 2, 2), (8, 32, 5, 5), 1),
    "depthwise": (lambda f, x, w: f.conv2d(x, w, padding=1, groups=32), (32, 1, 3, 3), 0),
    "transposed": (lambda f, x, w: f.conv_transpose2d(x, w, None, 2), (32, 8, 3, 3), 0),
}
POOLS = {
    "average": lambda f, x: f.avg_pool2d(x, 3, 1, 1),
    "large average": lambda f, x: f.avg_pool2d(x, 9, 2, 4, False, False),
    "adaptive": lambda f, x: f.adaptive_avg_pool2d(x, (3, 5)),
    "global": lambda f, x: f.adaptive_avg_pool2d(x, 1),
}
SHAPE = 4, 32, 16, 15


def results(call, library, tensors, upstream):
    tensors = leaves(tensors)
    y = call(library, *tensors)
    return y, *torch.autograd.grad(y, tensors, upstream)


def magnitudes(images):
    """A number that is near zero by chance counts as a typical one of its channel."""
    images = images.double().abs()
    return images.maximum(images.transpose(0, 1).flatten(1).median(1).values.view(-1, 1, 1))


def check_each_element(call, tensors, make_upstream, mixes_taps=False):
    upstream = make_upstream(call(F, *tensors).shape)
    ours = results(call, convpool, tensors, upstream)
    exact = results(call, F, [t.double() for t in tensors], upstream.double())
    sizes = [magnitudes(tensors[0]), *(w.double().abs() for w in tensors[1:])]
    bounds = results(call, F, sizes, magnitudes(upstream))
    if mixes_taps:  # its guard lets some spikes' rounding reach the other taps of their own kernel
        bounds = *bounds[:2], bounds[2].amax((2, 3), keepdim=True)
    for name, got, want, bound in zip(["y", "dx", "dw"], ours, exact, bounds, strict=False):
        assert ((got - want).abs() <= ERROR * bound).all(), name


@pytest.mark.parametrize("in_units", [False, True])
@pytest.mark.parametrize("data", ["normal", "outliers", "offset"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, data, in_units):
    call, weight_shape, axis = CONVOLUTIONS[name]
    mixes_taps = name == "winograd" and data == "outliers"
    for _ in range(3):
        scale = units(32) if in_units else torch.ones(32, 1, 1)
        w = torch.randn(weight_shape) / (scale if axis else scale[:, None])
        check_each_element(call, [DATA[data](SHAPE) * scale, w], torch.randn, mixes_taps)
        check_each_element(call, [torch.randn(SHAPE) * scale, w], DATA[data], mixes_taps)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("name", POOLS)
def test_averages(name, data):
    check_each_element(POOLS[name], [DATA[data](SHAPE) * units(32)], DATA[data])


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("window", [2, 9])
def test_maxima(window, data):
    x = DATA[data](SHAPE) * units(32)
    call, upstream = (
        (lambda f, x: f.max_pool2d(x, window)),
        torch.randn(4, 32, 16 // window, 15 // window),
    )
    assert all(map(torch.equal, *(results(call, f, [x], upstream) for f in (convpool, F))))


def test_the_first_convolution_is_winograds():
    tensors = leaves([torch.empty(SHAPE), torch.empty(32, 32, 3, 3)])
    kernels = convpool.plan(convpool.conv2d, *tensors, padding=1).kernels
    assert len(kernels) == 3 and all("Winograd" in kernel for kernel in kernels.values())


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_a_window_of_a_hundred_million_holds_the_whole_plane(mode):
    x, side = torch.randn(2, 5, 6, 7, dtype=torch.float64), 10**8 + 1
    upstream = torch.randn_like(x)
    huge = results(
        lambda f, x: getattr(f, f"{mode}_pool2d")(x, side, 1, side // 2), convpool, [x], upstream
    )
    whole = torch.amax if mode == "max" else lambda x, *axes: torch.sum(x, *axes) / side**2
    expected = results(lambda f, x: whole(x, (2, 3), True).expand_as(x), F, [x], upstream)
    torch.testing.assert_close(huge, expected, rtol=1e-10, atol=0)
