"""Winograd is accurate, and an output depends on its own window alone."""

import math
import random

import pytest
import torch
from kernel_harness import check_conv, expected_conv, random_3x3, run_conv

import convpool
from convpool.cpu.conv import choosing as convolution
from convpool.cpu.conv.winograd import forward
from convpool.cpu.tiles.elementwise import fill
from convpool.geometry import Axis, Convolution
from convpool.simd import only_if, runs, tiles

ERROR = 2e-6
AXIS = Axis(14, 3, low=1, high=1)
CONV = Convolution(2, 32, 32, AXIS, AXIS)


def operands(conv=CONV):
    torch.manual_seed(0)
    shapes = conv.input_shape, conv.weight_shape, [conv.out_channels], conv.output_shape
    return [torch.randn(shape) for shape in shapes]


def both(x, w, bias, dy, conv=CONV):
    ours = run_conv(conv, x, w, bias, dy, "nchw", random.Random(0), "winograd")
    return [result.double() for result in ours], expected_conv(conv, x, w, bias, dy)


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes(seed, machine):
    conv = random_3x3(seed + 100 * machine.vector_bytes)
    check_conv(conv, random.Random(seed), algorithm="winograd", tolerance=ERROR)


def test_float64():
    check_conv(CONV, random.Random(0), torch.float64, "winograd", tolerance=1e-14)


@pytest.mark.parametrize("channels", [32, 512])
def test_error(channels):
    conv = Convolution(2, channels, channels, AXIS, AXIS)
    for got, want in zip(*both(*operands(conv), conv), strict=True):
        assert (got - want).norm() < ERROR * want.norm()


@pytest.mark.parametrize("outlier", [math.nan, math.inf, 1e30, 1e4])
@pytest.mark.parametrize("place", [(0, 0), (3, 4), (6, 6), (13, 12)])
def test_an_outlier_stays_in_its_windows(outlier, place):
    x, w, bias, dy = operands()
    x[1, 5, *place] = outlier
    (y, *_), (expected, *_) = both(x, w, bias, dy)
    torch.testing.assert_close(y, expected, rtol=1e-4, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize("outlier", [math.nan, math.inf, 1e30])
def test_an_outlier_in_a_corner_reaches_only_the_taps_that_meet_it(outlier):
    x, w, bias, dy = operands()
    x[0, 3, 0, 0] = outlier
    (_, _, dw, _), (_, _, expected, _) = both(x, w, bias, dy)
    assert expected[:, 3, 2, 2].abs().max() < 1e3
    torch.testing.assert_close(dw, expected, rtol=1e-4, atol=2e-4, equal_nan=True)


def test_zero_windows_give_exactly_the_bias_and_receptive_fields_are_sharp():
    x, w, bias, dy = operands()
    x[:, :, 5:, :], x[:, :, :, :3] = 0, 0
    spot = torch.zeros_like(dy)
    spot[0, :, 6, 7] = dy[0, :, 6, 7]
    (y, dx, _, _), (_, expected_dx, _, _) = both(x, w, bias, spot)
    assert (y[:, :, 6:] == bias.view(-1, 1, 1)).all()
    assert (y[:, :, :, :2] == bias.view(-1, 1, 1)).all()
    assert torch.equal(dx == 0, expected_dx == 0)


def test_numbers_near_the_top_of_the_range_do_not_overflow():
    x, w, bias, dy = operands()
    (y, *_), (expected, *_) = both(x * 5e37, w * 1e-3, bias, dy * 1e-9)
    assert (y - expected).norm() < ERROR * expected.norm()


def test_it_is_the_default_for_wide_layers_and_can_be_turned_off():
    x, w = torch.empty(4, 64, 28, 28), torch.empty(64, 64, 3, 3)
    assert "Winograd" in str(convpool.plan(convpool.conv2d, x, w, padding=1))
    assert "Winograd" not in str(convpool.plan(convpool.conv2d, x, w, algorithm="direct"))


def worst_error_beside_its_size(got, want):
    """A result that is small by cancellation counts as a typical one of its plane."""
    typical = want.abs().flatten(2).median(2).values[..., None, None]
    return ((got - want).abs() / want.abs().maximum(typical)).max()


@pytest.mark.parametrize("large", [[0], range(2, 32, 2)])
def test_a_channel_in_large_units_does_not_hide_a_spike_in_another(large, machine):
    x, w, bias, dy = operands()
    x[:, large], w[:, large] = x[:, large] * 1e6, w[:, large] * 1e-6
    x[0, 1, 6, 6] = 1e6
    (y, *_), (expected, *_) = both(x, w, bias, dy)
    assert worst_error_beside_its_size(y, expected) < 2e-5


def test_a_spike_in_a_channel_of_small_units_is_found():
    x, w, bias, dy = operands()
    x[:, 1], w[:, 1] = x[:, 1] * 1e-6, w[:, 1] * 1e6
    x[0, 1, 6, 6] = 1
    (y, *_), (expected, *_) = both(x, w, bias, dy)
    assert worst_error_beside_its_size(y, expected) < 2e-5


@pytest.mark.parametrize("side", [0, 1])
def test_large_units_do_not_hide_a_spike_from_the_weight_gradient(side):
    x, w, bias, dy = operands()
    spoiled = (dy, x)[side]
    spoiled[:, 0] *= 1e6
    spoiled[0, 1, 0, 0] = 1e6
    (_, _, dw, _), (_, _, expected, _) = both(x, w, bias, dy)
    assert worst_error_beside_its_size(dw, expected) < 2e-5


def test_huge_numbers_with_tiny_weights_do_not_overflow():
    x, w, bias, dy = operands()
    (y, *_), (expected, *_) = both(x * 5e37, w * 1e-30, bias, dy * 1e-9)
    assert (y - expected).norm() < ERROR * expected.norm()


def test_dead_and_sparse_channels_stay_on_winograds_path(monkeypatch):
    x, w, bias, dy = operands()
    x = (x - torch.linspace(0, 5, 32).view(-1, 1, 1)).relu()
    x[:, 7], x[0, 7, 0] = 0, 1
    # The direct path now shows, as NaN.
    monkeypatch.setattr(forward, "_redo_directly", spoil_the_doubtful)
    monkeypatch.setattr(convolution.weight_grad, "weight_grad", lambda p, *_: fill(p.w, math.nan))
    for got, want in zip(*both(x, w, bias, dy), strict=True):
        assert (got - want).norm() < ERROR * want.norm()


def spoil_the_doubtful(target, source, w, start, flags, finish):
    for patch in tiles({axis: runs(size, 1) for axis, size in flags.shape.items()}):
        with only_if(flags[patch]):
            fill(target, math.nan)


@pytest.mark.parametrize("loud", [slice(64), slice(-64, None)])
def test_output_channels_may_weigh_the_input_channels_differently(loud, machine):
    conv = Convolution(1, 32, 256, AXIS, AXIS)
    x, w, bias, dy = operands(conv)
    x[:, 0], w[:, 0] = x[:, 0] * 1e6, w[:, 0] * 1e-6
    w[loud, 0] *= 1e6
    x[0, 1, 6, 6] = 1e6
    (y, *_), (expected, *_) = both(x, w, bias, dy, conv)
    assert worst_error_beside_its_size(y, expected) < 2e-5


def test_a_spike_in_the_gradient_does_not_hide_one_in_a_corner_of_the_input():
    x, w, bias, dy = operands()
    x[0, 3, 0, 0], dy[1, 5, 6, 6] = 1e6, 1e6
    (_, _, dw, _), (_, _, expected, _) = both(x, w, bias, dy)
    assert worst_error_beside_its_size(dw, expected) < 2e-5


SMALL_MAP = Axis(7, 3, low=1, high=1)
HEAVY = Convolution(2, 100, 208, SMALL_MAP, SMALL_MAP)


@pytest.mark.parametrize("outlier", [1.0, math.nan, 1e30])
def test_heavy_weights_are_transformed_and_mended_on_the_spot(outlier, machine, monkeypatch):
    chunked, multiply = [], forward._multiply_in_chunks
    monkeypatch.setattr(
        forward, "_multiply_in_chunks", lambda *a: chunked.append(1) or multiply(*a)
    )
    # The whole gradient computed again would show as NaN.
    monkeypatch.setattr(convolution.weight_grad, "weight_grad", lambda p, *_: fill(p.w, math.nan))
    x, w, bias, dy = operands(HEAVY)
    x[1, 70, 0, 0] = outlier
    for got, want in zip(*both(x, w / 3, bias, dy, HEAVY), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-4, equal_nan=True)
    assert chunked
