import random

import pytest
import torch
from kernel_harness import check_pool, random_pool

from convpool.geometry import AdaptiveAxis, Axis, Pooling


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes(seed, machine):
    dtype = torch.float64 if seed % 5 == 0 else torch.float32
    check_pool(random_pool(seed + 100 * machine.vector_bytes), random.Random(seed), dtype)


@pytest.mark.parametrize("mode", ["max", "avg"])
def test_channels_around_every_block_edge(mode):
    axis = Axis(7, 3, 2, low=1, high=1)
    for channels in [*range(1, 19), 31, 32, 33, 63, 64, 65]:
        check_pool(Pooling(1, channels, axis, axis, mode), random.Random(channels))


@pytest.mark.parametrize("seed", range(6))
def test_more_taps_than_a_byte_can_name(seed):
    check_pool(Pooling(2, 5, Axis(3, 1), Axis(310, 300, 3), "max"), random.Random(seed))


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize(("size", "outputs"), [(2, 9), (3, 11), (5, 7)])
def test_adaptive_windows_that_enlarge(mode, size, outputs):
    axis = AdaptiveAxis(size, outputs)
    for seed in range(4):
        check_pool(Pooling(2, 5, axis, axis, mode), random.Random(seed))
