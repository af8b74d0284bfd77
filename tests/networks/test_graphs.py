"""Networks of any shape, through `accelerate` and `freeze`, against float64 PyTorch."""

import random

import pytest
import torch
from awkward_data import DATA, outliers, units
from networks.graphs import fan, ladder, random_graph, start
from networks.judging import check_accelerated, check_folded, check_frozen, check_trained

import convpool
from convpool.simd import Program


def data(seed, shape):
    x = list(DATA.values())[seed % len(DATA)](shape)
    if seed % 7 == 1:  # every other column of a wider image
        return x.repeat_interleave(2, 3)[..., 1::2]
    return x.contiguous(memory_format=torch.channels_last) if seed % 3 == 0 else x


def check_seed(seed):
    """Some weights and inputs do not learn, and some outputs get no gradient."""
    (model, shape), rng = random_graph(seed), random.Random(seed)
    x = data(seed, shape)
    if rng.random() < 0.25:
        model.to(memory_format=torch.channels_last)
    if rng.random() < 0.3:
        return check_folded(model, x)
    for weight in model.parameters():
        weight.requires_grad_(rng.random() < 0.85)
    unused = [index for index in range(len(model.outputs)) if rng.random() < 0.25]
    model.train(rng.random() < 0.8)
    return check_trained(model, x, learns_x=rng.random() < 0.6, unused=unused)


@pytest.mark.parametrize("seed", range(24))
def test_on_this_machine(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", range(8))
def test_on_other_machines(seed, machine):
    check_seed(seed + 100 * machine.vector_bytes)


@pytest.mark.parametrize("seed", range(100, 103))
def test_through_accelerate_and_freeze(seed):
    model, shape = random_graph(seed)
    check_accelerated(model, data(seed, shape))
    check_frozen(model, data(seed, shape))


@pytest.mark.parametrize("seed", range(200, 203))
def test_input_channels_in_very_different_units(seed):
    model, shape = random_graph(seed)
    scale = units(shape[1])
    model.layers[0].weight.data /= scale

    def in_common_units(results):
        results["gradient of x"] *= scale
        results["gradient of layers.0.weight"] /= scale
        return results

    x = outliers(shape) * scale
    check_accelerated(model, x, in_common_units=in_common_units)
    check_frozen(model, x)


@pytest.mark.parametrize(("kind", "count"), [(ladder, 15), (ladder, 100), (fan, 100)])
def test_a_value_with_many_readers_and_a_weight_with_many_uses(kind, count):
    net, first = start(0, (2, 3, 6, 5))
    model, x = net.graph(kind(net, first, count), first), torch.randn(2, 3, 6, 5)
    check_trained(model, x)
    check_folded(model, x)


@pytest.mark.parametrize("frozen", [False, True])
def test_these_graphs_do_run_as_fused_programs(frozen, monkeypatch):
    net, first = start(0)
    model, x = net.graph(ladder(net, first, 8)).eval(), torch.randn(net.values[0].shape)
    fast = convpool.freeze(model, x) if frozen else convpool.accelerate(model)
    fast(x)
    launched, launch = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *given: launched.append(launch(*given)))
    fast(x)
    assert 0 < len(launched) < 8
