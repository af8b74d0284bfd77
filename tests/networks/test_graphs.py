"""Networks of any shape, through `accelerate` and `freeze`, against float64 PyTorch."""

import pytest
import torch
from awkward_data import DATA, outliers, units
from networks.graphs import fan, ladder, random_graph, start
from networks.judging import check_accelerated, check_frozen

import convpool
from convpool.simd import Program


def data(seed, shape):
    x = list(DATA.values())[seed % len(DATA)](shape)
    return x.contiguous(memory_format=torch.channels_last) if seed % 3 == 0 else x


@pytest.mark.parametrize("seed", range(24))
def test_accelerate(seed):
    model, shape = random_graph(seed)
    check_accelerated(model.train(seed % 5 > 0), data(seed, shape))


@pytest.mark.parametrize("seed", range(100, 108))
def test_freeze(seed):
    model, shape = random_graph(seed)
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
    check_accelerated(model, x)
    check_frozen(model, x)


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
