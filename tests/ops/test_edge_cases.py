"""Inputs that other implementations have got wrong."""

import math

import pytest
import torch
from ops.oracle import channels_last, check, row
from torch.nn import functional as F

import convpool


def test_a_window_may_not_start_in_the_trailing_padding():
    y = convpool.max_pool2d(row(1, 2, 3, 4, 5), (1, 2), 2, (0, 1), ceil_mode=True)
    assert y.flatten().tolist() == [1, 3, 5]


def test_the_overhang_is_never_counted():
    y = convpool.avg_pool2d(row(1, 2, 3, 4, 5), (1, 2), 2, ceil_mode=True)
    assert y.flatten().tolist() == [1.5, 3.5, 5]


def test_the_divisor_overrides_the_count():
    y = convpool.avg_pool2d(
        torch.ones(1, 2, 2), 2, 2, 1, count_include_pad=False, divisor_override=2
    )
    assert y.flatten().tolist() == [0.5] * 4


@pytest.mark.parametrize("mode", ["max", "min"])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_nan_anywhere_wins_its_window(mode, tracked):
    x = torch.randn(9, 9)
    x.fill_diagonal_(math.nan).requires_grad_(tracked)
    assert convpool.pool2d(x.view(9, 3, 3), 3, mode).isnan().all()


@pytest.mark.parametrize("value", [1.0, -math.inf])
@pytest.mark.parametrize("return_indices", [False, True])
def test_the_first_real_cell_wins_a_tie(value, return_indices):
    x = torch.full((1, 1, 2, 2), value, requires_grad=True)
    y = convpool.max_pool2d(x, 3, 1, 1, return_indices=return_indices)
    if return_indices:
        y, indices = y
        assert indices.flatten().tolist() == [0] * 4
    y.backward(torch.ones_like(y))
    assert x.grad.flatten().tolist() == [4, 0, 0, 0]


def test_dilated_max_pooling_with_padding():
    y, indices = convpool.max_pool2d(row(1, 9, 2, 8, 3), (1, 2), 1, (0, 1), 2, return_indices=True)
    assert y.flatten().tolist() == [9, 2, 9, 3, 8]
    assert indices.flatten().tolist() == [1, 2, 1, 4, 3]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_window_of_nothing_but_padding_passes_no_gradient(create_graph):
    x = torch.ones(2, 3, 1, 1, requires_grad=True)
    y = convpool.max_pool2d(x, 2, 1, 1, 2)
    upstream = torch.ones_like(y, requires_grad=True)
    (grad,) = torch.autograd.grad(y, x, upstream, create_graph=create_graph)
    assert (y == -math.inf).all() and not grad.any()
    if create_graph:
        assert not torch.autograd.grad(grad.sum(), upstream)[0].any()


def test_the_odd_cell_of_same_padding_goes_right_and_down():
    assert convpool.conv2d(row(1, 2, 3), row(1, 1), padding="same").flatten().tolist() == [3, 5, 3]
    assert convpool.conv2d(row(1, 2, 3).mT, row(1, 1).mT, padding="same").flatten().tolist() == [
        3,
        5,
        3,
    ]


def test_strided_same_padding_is_tensorflows():
    y = check(
        lambda x, w: convpool.conv2d(x, w, stride=2, padding="same"),
        lambda x, w: F.conv2d(F.pad(x, (2, 3)), w, stride=2),
        torch.randn(1, 1, 1, 224),
        torch.randn(1, 1, 1, 7),
    )
    assert y.shape[-1] == 112


@pytest.mark.parametrize(
    ("mode", "added"),
    [("circular", [3, 1, 2, 3]), ("reflect", [1, 2, 3, 2]), ("symmetric", [3, 3, 2, 1])],
)
def test_padding_wider_than_the_input(mode, added):
    y = convpool.conv2d(row(1, 2, 3), row(1), padding=((0, 0), (4, 0)), padding_mode=mode)
    assert y.flatten().tolist() == [*added, 1, 2, 3]


def test_one_input_channel_with_channels_last_weights():
    x, w = torch.randn(2, 1, 6, 6), channels_last(torch.randn(3, 1, 3, 3))
    assert check(convpool.conv2d, F.conv2d, x, w).stride() == F.conv2d(x, w).stride()


def test_a_channels_last_column():
    options = {"stride": (3, 2), "padding": (4, 1), "dilation": (1, 2)}
    check(
        lambda x, w: convpool.conv2d(x, w, **options),
        lambda x, w: F.conv2d(x, w, **options),
        channels_last(torch.randn(3, 33, 26, 1)),
        torch.randn(3, 33, 2, 1),
    )


@pytest.mark.parametrize("train_weight", [False, True])
def test_bfloat16_sums_in_float32(train_weight):
    layer = convpool.nn.Conv2d(1, 2, 3, 2, 1, dtype=torch.bfloat16)
    layer.weight.requires_grad_(train_weight)
    layer(torch.randn(1, 1, 80, 80, dtype=torch.bfloat16)).sum().backward()
    assert layer.bias.grad.tolist() == [1600, 1600]


@pytest.mark.parametrize(("channels", "size", "kernel"), [(1, 200, 31), (64, 40, 3)])
def test_a_nan_reaches_only_the_windows_that_cover_it(channels, size, kernel):
    x = torch.randn(1, channels, size, size)
    x[0, 0, 35, 33] = math.nan
    y = convpool.conv2d(x, torch.randn(channels, channels, kernel, kernel))
    covered = torch.zeros_like(y, dtype=torch.bool)
    covered[..., 36 - kernel : 36, 34 - kernel : 34] = True
    assert torch.equal(y.isnan(), covered)
