"""Every kernel, on every kind of machine, against guard pages and exact float64 results."""

import random

import pytest
import torch
from kernel_harness import check_conv, random_conv

from convpool.cpu.conv import cost
from convpool.geometry import Axis, Convolution


@pytest.fixture(params=["k", "w", "n"])
def lanes(request, monkeypatch):
    """Overrule the cost model. Depthwise layers have g where the others have k or n."""
    estimates = cost.estimates

    def only(*arguments):
        cycles = estimates(*arguments)
        choice = request.param if request.param in cycles else "g"
        return {choice: cycles[choice]}

    monkeypatch.setattr(cost, "estimates", only)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed, machine, lanes):
    check_conv(random_conv(seed + 100 * machine.vector_bytes), random.Random(seed))


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_float64(seed, machine):
    check_conv(random_conv(seed), random.Random(seed), torch.float64)


@pytest.mark.parametrize("axis", ["batch", "channels", "depthwise", "height", "width"])
def test_sizes_around_every_block_edge(axis, lanes):
    for size in [*range(1, 19), 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65]:
        sizes = {"batch": 2, "channels": 3, "height": 5, "width": 9, axis: size}
        groups = sizes.get("depthwise", 1)
        channels = sizes.get("depthwise", sizes["channels"])
        height, width = (Axis(sizes[name], 3, low=1, high=1) for name in ("height", "width"))
        conv = Convolution(sizes["batch"], channels, channels, height, width, groups)
        check_conv(conv, random.Random(size))


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("channels", "size"), [(1, 400), (20, 60)])
def test_planes_large_enough_to_be_read_in_place(channels, size, stride, mode):
    height, width = Axis(size // 2, 3, stride, 1, 1, 1), Axis(size + 3, 3, stride, 1, 1, 1)
    for seed in range(3):
        conv = Convolution(1, channels, channels, height, width, channels, mode)
        check_conv(conv, random.Random(seed))


def test_weights_larger_than_the_image():
    axis = Axis(3, 3, low=1, high=1)
    check_conv(Convolution(2, 200, 168, axis, axis), random.Random(0))


@pytest.mark.parametrize("seed", range(16))
def test_windows_that_lie_mostly_in_the_padding(seed, lanes):
    rng = random.Random(seed)

    def sparse_axis():
        size, kernel = rng.randint(1, 20), rng.choice([1, 2, 3, 5])
        stride, dilation = rng.choice([1, 1, 2, 6, 40]), rng.choice([1, 4, 9, 30])
        low = rng.choice([0, dilation, 70])
        high = max(rng.choice([0, dilation, 70]), (kernel - 1) * dilation + 1 - size - low)
        return Axis(size, kernel, stride, dilation, low, high)

    check_conv(Convolution(2, 3, 5, sparse_axis(), sparse_axis()), rng)
