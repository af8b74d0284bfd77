"""Whole programs: thin networks, Winograd, constants, plans and threads."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from frozen_checks import trained
from networks.graphs import Call, random_graph
from networks.judging import check_folded, check_trained, inference, training_step
from networks.tracing import fused, kernels, traced
from torch import nn
from torch.nn import functional as F

from convpool.capture import segment
from convpool.network import bands
from convpool.network.plan import NetworkPlan
from convpool.simd import host


def close(got, want):
    assert got.shape == want.shape and want.isfinite().all()
    assert (got - want).norm() <= 2e-5 * want.norm()


def lenet(activation=nn.Sigmoid, pool=nn.AvgPool2d):
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), activation(), pool(2)),
        *(nn.Conv2d(6, 16, 5, padding=2), activation(), pool(2)),
        *(nn.Flatten(), nn.Linear(144, 30), activation(), nn.Linear(30, 10)),
    )


@pytest.mark.parametrize("batch", [1, 5, 61, 128])
@pytest.mark.parametrize(
    "layers", [(nn.Sigmoid, nn.AvgPool2d), (nn.ReLU, nn.MaxPool2d), (nn.GELU, nn.MaxPool2d)]
)
def test_small_networks_in_and_out_of_blocks(batch, layers, machine):
    model, x = lenet(*layers), torch.randn(batch, 1, 12, 12)
    check_trained(model, x)
    check_trained(model, x, learns_x=False)
    for weight in list(model.parameters())[:3]:
        weight.requires_grad_(False)
    check_trained(model, x, learns_x=False)
    check_folded(model, x)


@pytest.mark.parametrize("layers", [(nn.ReLU(), nn.MaxPool2d(2)), (nn.Tanh(), nn.AvgPool2d(2))])
def test_a_wide_first_layer_is_pooled_in_cache(layers, machine):
    model = nn.Sequential(nn.Conv2d(2, 32, 3, padding=1), *layers)
    assert "at a time" in kernels(check_trained(model, torch.randn(18, 2, 9, 8)))


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu()


def test_a_residual_block_on_winograd():
    first, second = ([nn.Conv2d(32, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32)] for _ in "12")
    model, x = trained(Residual(*first, nn.ReLU(), *second)).train(), torch.randn(4, 32, 16, 16)
    assert "Winograd" in kernels(check_trained(model, x))
    check_folded(model, x)


def test_a_doubtful_winograd_gradient_is_redone_directly():
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())
    x, exact = torch.randn(4, 32, 16, 16), deepcopy(model).double()
    x[0, 0, 0, 0] = 1e20
    run = fused(model, x)
    sides = training_step(model, run, x), training_step(exact, exact, x.double())
    assert "Winograd" in kernels(run)
    close(*(side["gradient of 0.weight"][:, :, 2, 2] for side in sides))


def test_batch_norm_of_values_far_from_zero():
    check_trained(trained(nn.BatchNorm2d(5)).train(), torch.randn(64, 5, 20, 20) + 300)


def test_two_forward_passes_before_a_backward_and_second_derivatives():
    model, x = lenet(), torch.randn(32, 1, 12, 12, requires_grad=True)
    exact, run = deepcopy(model).double(), fused(model, x)
    first, other = run(x), run(torch.randn_like(x).requires_grad_())
    assert not torch.equal(first, other)

    def gradients(y, weight):
        loss = y.square().sum()
        (plain,) = torch.autograd.grad(loss, weight, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return plain, torch.autograd.grad(slope.square().sum(), weight)[0]

    ours, theirs = gradients(first, model[0].weight), gradients(exact(x.double()), exact[0].weight)
    for got, want in zip(ours, theirs, strict=True):
        close(got, want)


def test_changing_a_weight_before_backward_raises():
    model, x = lenet(), torch.randn(2, 1, 12, 12)
    result = fused(model, x)(x)
    with torch.no_grad():
        model[3].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_backward_program_that_lacks_an_input_gives_way_to_the_reference(monkeypatch):
    plan = NetworkPlan.backward
    monkeypatch.setattr(NetworkPlan, "backward", lambda *given: plan(*given)._replace(reads=[2]))
    check_trained(nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 5))


@pytest.mark.parametrize("batch", [1, 7])
def test_a_sum_over_channels_between_two_layers(batch):
    repeated = Call(lambda x: x[:, :1].expand(-1, 3, -1, -1))
    model = nn.Sequential(nn.Conv2d(5, 5, 1), repeated, nn.Conv2d(3, 5, 3, padding=1))
    check_trained(model, torch.randn(batch, 5, 7, 9))


@pytest.mark.parametrize("shape", [(), (4,), (4, 1), (4, 1, 1), (4, 1, 1, 1), (4, 4, 4)], ids=str)
def test_only_what_varies_by_channel_is_folded_into_weights(shape):
    for layer in nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 4, 1, groups=2), nn.Linear(4, 4):
        after = Call(lambda x, w: w - torch.addcmul(w, w, (w + x * w) / w - w), shape)
        check_folded(nn.Sequential(layer, after), torch.randn(4, 4, 4, 4))


def test_calls_on_constants_that_cannot_be_fused_are_made_once():
    conv, x = nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 4, 1)), torch.randn(2, 3, 4, 5)
    positions = Call(lambda x: x + torch.arange(5).sin().to(x.dtype))
    check_folded(nn.Sequential(conv, positions), x)


def test_constants_that_are_random_overwritten_or_returned_are_made_anew():
    conv, x = nn.Conv2d(3, 3, 1), torch.randn(2, 3, 4, 5)

    def model(x):
        total = torch.full(x.shape, 2.0).add_(conv(x))
        return total + torch.randint(9, x.shape), torch.arange(3.0)

    run = traced(model, x, frozen=True)
    run(x)[1].zero_()
    results = [(torch.manual_seed(0), each(x))[1] for each in (run, model)]
    torch.testing.assert_close(*results)


def test_plans_and_their_folded_tables_stay_within_the_bound(monkeypatch):
    monkeypatch.setattr(segment, "MOST_PLAN_BYTES", 1 << 20)
    conv, table, store = nn.Conv2d(1, 8, 1), torch.randn(1, 8, 4, 4), segment.Store()

    def model(x):
        return conv(x) + F.interpolate(table, x.shape[2:])

    for side in range(100, 108):  # each table takes a third of the bound
        x = torch.randn(1, 1, side, side)
        torch.testing.assert_close(fused(model, x, frozen=True, store=store)(x), model(x))
    assert len(store._plans) <= 3
    assert all(node.size < 100 for node in store.constants._known)


def test_weights_go_with_their_programs():
    model, x = (
        trained(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))),
        torch.randn(1, 3, 5, 5),
    )
    results = [fused(model, x, frozen=frozen)(x).sum() for frozen in (False, True)]
    memory = weakref.ref(model[0].weight.untyped_storage())
    del model, results
    gc.collect()
    assert memory() is None


def test_threads_may_plan_at_once():
    model, shape = random_graph(3)
    x = torch.randn(shape)
    expected = inference(model, model.eval(), x)
    runs = [traced(model, x, frozen=frozen) for frozen in (False, True, False, True)] * 2
    with ThreadPoolExecutor(len(runs)) as pool:
        for results in pool.map(lambda run: inference(model, run, x), runs):
            torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


def bottleneck(seed):
    """Expand, a window, and project, with the window's geometry drawn at random."""
    draw = random.Random(seed).choice
    size, stride, dilation = draw([2, 3, 5]), draw([1, 2, 3]), draw([1, 1, 2])
    padding = draw([0, size // 2])
    windows = [
        nn.Conv2d(48, 48, size, stride, padding * dilation, dilation, groups=48),
        nn.Conv2d(48, 48, size, stride, padding, groups=3),
        nn.MaxPool2d(size, stride, padding, ceil_mode=draw([False, True])),
        nn.AvgPool2d(size, stride, padding, draw([False, True]), draw([False, True])),
    ]
    first = draw([nn.Conv2d(2, 48, 1), nn.Conv2d(2, 48, 3, draw([1, 2]), 1)])
    last = draw([nn.Conv2d(48, 5, 1), nn.AdaptiveAvgPool2d(1)])
    return nn.Sequential(first, nn.SiLU(), windows[seed % 4], nn.ReLU(), last)


@pytest.mark.parametrize("seed", range(16))
def test_a_wide_value_goes_band_by_band(seed, monkeypatch):
    small = replace(host(), l2_bytes=64 << 10)
    monkeypatch.setattr(import_module("convpool.simd.recorder"), "host", lambda: small)
    monkeypatch.setattr(bands, "MOST_EXTRA_WORK", 1000)
    chains, record = [], bands.Chain.runs
    monkeypatch.setattr(bands.Chain, "runs", lambda chain: chains.append(chain) or record(chain))
    check_folded(bottleneck(seed), torch.randn(1 + seed % 3, 2, 131 + seed, 13))
    assert chains


@pytest.mark.parametrize(
    ("pool", "moves"),
    [
        (nn.AvgPool2d(2), True),
        (nn.AvgPool2d(3, 2, ceil_mode=True), True),
        (nn.AvgPool2d(3, 2, 1), False),
        (nn.AvgPool2d(2, divisor_override=3), False),
    ],
)
def test_a_plain_average_goes_before_a_pointwise_layer(pool, moves):
    model, x = nn.Sequential(nn.Conv2d(40, 32, 1), pool), torch.randn(2, 40, 8, 10)
    assert kernels(check_trained(model, x)).startswith("avg pooling") == moves
    check_folded(model, x)


@pytest.mark.parametrize(
    ("options", "sides", "is_split"),
    [
        ({"dilation": 2, "padding": 2}, (16, 24), True),
        ({"dilation": 3, "padding": "same", "bias": False}, (23, 34), True),
        ({"dilation": 2, "padding": 1}, (16, 24), False),
        ({"dilation": (2, 3), "padding": "same"}, (16, 24), False),
        ({"dilation": 2, "padding": 2, "padding_mode": "reflect"}, (16, 24), False),
        ({"dilation": 12, "padding": 12}, (16, 24), False),
    ],
)
def test_a_dilated_layer_becomes_a_plain_one_on_smaller_images(options, sides, is_split):
    model, x = nn.Sequential(nn.Conv2d(64, 80, 3, **options), nn.Tanh()), torch.randn(2, 64, *sides)
    assert ("Winograd" in kernels(check_trained(model, x))) == is_split
    check_folded(model, x)
