"""Compiled networks against the same layers in float64 PyTorch."""

import math
import pickle
import random

import pytest
import torch
from convpool.cpu.network import fusion
from convpool.geometry.network import (
    ACTIVATIONS,
    Activation,
    AdaptivePool,
    Add,
    BatchNorm,
    Conv,
    Flatten,
    Linear,
    Network,
    Node,
    Pool,
)
from convpool.ops.fused import Frozen, Fused
from convpool.ops.fused.interpreter import interpret
from torch.nn import functional as F

FUNCTIONS = {
    "relu": F.relu,
    "clamp": F.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


class Builder:
    """Builds a network and, beside it, its float64 result."""

    def __init__(self):
        self.inputs, self.nodes, self.results, self.buffers = [], [], [], []

    def input(self, *shape, scale=1.0):
        self.inputs.append((torch.randn(shape) * scale).double().requires_grad_())
        return self.inputs[-1]

    def add(self, layer, result, *operands):
        self.nodes.append((layer, operands))
        self.results.append(result)
        return result

    def conv(self, x, channels, size=3, stride=1, groups=1, bias=True):
        depth = x.shape[1] // groups
        w = self.input(channels, depth, size, size, scale=(depth * size * size) ** -0.5)
        b = self.input(channels) if bias else None
        y = F.conv2d(x, w, b, stride, size // 2, 1, groups)
        return self.add(Conv(stride, size // 2, 1, groups), y, x, w, b)

    def linear(self, x, features):
        w, b = self.input(features, x.shape[1], scale=x.shape[1] ** -0.5), self.input(features)
        return self.add(Linear(), F.linear(x, w, b), x, w, b)

    def norm(self, x, training=True, affine=True):
        w, b = (self.input(x.shape[1]) if affine else None for _ in "wb")
        mean, variance = torch.randn(x.shape[1]).double(), (torch.rand(x.shape[1]) + 1).double()
        self.inputs += [mean, variance]
        updated = mean.clone(), variance.clone()
        self.buffers += zip((mean, variance), updated, strict=True)
        y = F.batch_norm(x, *updated, w, b, training)
        return self.add(BatchNorm(training), y, x, w, b, mean, variance)

    def activate(self, x, name):
        return self.add(Activation(name), FUNCTIONS[name](x), x)

    def pool(self, x, mode, *options):
        return self.add(Pool(mode, *options), getattr(F, f"{mode}_pool2d")(x, *options), x)

    def sum(self, a, b):
        return self.add(Add(), a + b, a, b)

    def flatten(self, x):
        return self.add(Flatten(), x.flatten(1).clone(), x)

    def network(self, *outputs):
        numbers = {id(t): i for i, t in enumerate(self.inputs + self.results)} | {id(None): None}
        nodes = [Node(layer, tuple(numbers[id(t)] for t in ts)) for layer, ts in self.nodes]
        return Network(len(self.inputs), tuple(nodes), tuple(numbers[id(y)] for y in outputs))


def close(got, want, scale=0.0):
    assert got.shape == want.shape and want.isfinite().all()
    assert (got - want).norm() <= 2e-5 * max(want.norm(), scale)


def check(builder, *outputs, frozen=(), channels_last=False):
    fused = Fused(builder.network(*outputs))
    ours = [t.detach().float() for t in builder.inputs]
    if channels_last:
        ours = [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in ours]
    before = [t.clone() for t in ours]
    learning = [i for i, t in enumerate(builder.inputs) if t.requires_grad and i not in frozen]
    for i in learning:
        ours[i].requires_grad_()
    assert "layer by layer" not in fused.describe(*ours)

    results = fused(*ours)
    for got, want in zip(results, outputs, strict=True):
        close(got, want)
    for start, updated in builder.buffers:
        close(ours[[id(t) for t in builder.inputs].index(id(start))], updated)
    used = [i for i, got in enumerate(results) if got.requires_grad]
    upstream = [torch.randn_like(results[i]) for i in used]
    unfused = [t.clone().requires_grad_(i in learning) for i, t in enumerate(before)]
    sides = (results, ours), (interpret(fused.network, unfused), unfused), (outputs, builder.inputs)
    gradients = [
        torch.autograd.grad(
            [ys[i] for i in used], [xs[i] for i in learning], upstream, allow_unused=True
        )
        for ys, xs in sides
    ]
    # Before batch norm a gradient is a sum that cancels, or nearly, and float32 gives mostly its
    # rounding noise. There the measure is the noise of the same layers run one by one.
    largest = max(want.norm() for want in gradients[2] if want is not None)
    for got, one_by_one, want in zip(*gradients, strict=True):
        assert (got is None) == (want is None)
        # Written so that a NaN, which fails every comparison, is not excused.
        if want is not None and not (got - want).norm() <= 2 * (one_by_one - want).norm():
            close(got, want, 0.05 * largest)

    snapshot = Frozen(fused.network, before[1:])
    for got, want in zip(snapshot(before[0]), outputs, strict=True):
        close(got, want)
    return fused


def lenet(batch, activation="sigmoid", pool="avg"):
    net = Builder()
    x = net.input(batch, 1, 12, 12)
    for channels in (6, 16):
        x = net.pool(net.activate(net.conv(x, channels, 5), activation), pool, 2)
    return net, net.linear(net.activate(net.linear(net.flatten(x), 30), activation), 10)


@pytest.mark.parametrize("batch", [1, 5, 61, 128])
@pytest.mark.parametrize(
    ("activation", "pool"), [("sigmoid", "avg"), ("relu", "max"), ("gelu", "max")]
)
@pytest.mark.parametrize("frozen", [(), (0,), (0, 1, 2, 3)])
def test_small_networks_in_and_out_of_blocks(batch, activation, pool, frozen, machine):
    check(*lenet(batch, activation, pool), frozen=frozen)


@pytest.mark.parametrize(("activation", "pool"), [("relu", "max"), ("tanh", "avg")])
def test_a_wide_first_layer_is_pooled_in_cache(activation, pool, monkeypatch):
    monkeypatch.setattr(fusion, "_images_in_cache", lambda conv: 3)
    net = Builder()
    x = net.input(14, 2, 9, 8)
    y = net.pool(net.activate(net.conv(x, 32), activation), pool, 2)
    check(net, y)
    assert "in blocks of 3" in Fused(net.network(y)).describe(*(t.float() for t in net.inputs))


def random_network(rng):
    net = Builder()
    seen = [net.input(rng.choice([2, 3, 16, 33]), rng.choice([1, 3, 16]), rng.randint(5, 14), 9)]
    for _ in range(rng.randint(2, 9)):
        x = seen[-1] if rng.random() < 0.85 else rng.choice(seen)
        kind = rng.choice(["conv", "conv", "norm", "activate", "activate", "sum", "sum", "pool"])
        if kind == "conv":
            channels = rng.choice([x.shape[1], x.shape[1], 5, 16, 24])
            groups = rng.choice([1, 1, math.gcd(channels, x.shape[1])])
            y = net.conv(
                x,
                channels,
                rng.choice([1, 3]),
                rng.choice([1, 1, 1, 2]),
                groups,
                rng.random() < 0.5,
            )
        elif kind == "norm":
            y = net.norm(x, rng.random() < 0.7, rng.random() < 0.8)
        elif kind == "activate":
            y = net.activate(x, rng.choice(ACTIVATIONS))
        elif kind == "sum":
            y = net.sum(*rng.sample([x, rng.choice([t for t in seen if t.shape == x.shape])], 2))
        else:
            y = net.pool(x, rng.choice(["max", "avg"]), 3, rng.choice([1, 2]), 1)
        seen.append(y)
    last = seen[-1]
    if rng.random() < 0.4:
        last = net.add(AdaptivePool("avg", 1), F.adaptive_avg_pool2d(last, 1), last)
    if rng.random() < 0.5:
        last = net.linear(net.flatten(last), 7)
    return net, last, *rng.sample(seen[1:-1], rng.random() < 0.3)


@pytest.mark.parametrize("seed", range(25))
def test_random_networks(seed, machine):
    rng = random.Random(seed + 100 * machine.vector_bytes)
    net, *outputs = random_network(rng)
    frozen = [i for i in range(1, len(net.inputs)) if rng.random() < 0.2]
    check(net, *outputs, frozen=frozen, channels_last=rng.random() < 0.3)


def test_a_residual_block_on_winograd():
    net = Builder()
    x = net.input(4, 32, 16, 16)
    y = net.activate(net.norm(net.conv(x, 32, bias=False)), "relu")
    y = net.activate(net.sum(net.norm(net.conv(y, 32, bias=False)), x), "relu")
    check(net, y)


def test_a_doubtful_winograd_gradient_is_redone_directly():
    net = Builder()
    x = net.input(4, 32, 16, 16)
    x.data[0, 0, 0, 0] = 1e20
    y = net.activate(net.conv(x, 32), "relu")
    ours = [t.detach().float().requires_grad_() for t in net.inputs]
    fused = Fused(net.network(y))
    assert "Winograd" in fused.describe(*ours)
    dy = torch.randn(y.shape)
    (got,), (want,) = (
        torch.autograd.grad(fused(*ours), ours[1], dy),
        torch.autograd.grad(y, net.inputs[1], dy),
    )
    close(got[:, :, 2, 2], want[:, :, 2, 2])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_whole_range(name):
    extremes = torch.tensor([0.0, 1e-30, 1e-4, 6.0, 30.0, 87.0, 90.0, 1e4, 1e12])
    x = torch.cat([torch.linspace(-12, 12, 4001), extremes, -extremes, torch.tensor([math.nan])])
    ours, exact = x[None].requires_grad_(), x[None].double().requires_grad_()
    (got,), want = (
        Fused(Network(1, (Node(Activation(name), (0,)),), (1,)))(ours),
        FUNCTIONS[name](exact),
    )
    atol = 1e-6 if "gelu" in name else 1e-30
    torch.testing.assert_close(got.double(), want, rtol=1e-6, atol=atol, equal_nan=True)
    slopes = [
        torch.autograd.grad(y.sum(), x)[0][0, :-1].double() for y, x in ((got, ours), (want, exact))
    ]
    torch.testing.assert_close(*slopes, rtol=1e-5, atol=1e-6)


def test_batch_norm_of_values_far_from_zero():
    net = Builder()
    x = net.input(64, 5, 20, 20)
    x.data = (x.data + 300).float().double()
    check(net, net.norm(x))


def test_two_forward_passes_before_a_backward_and_second_derivatives():
    net, y = lenet(32)
    fused = pickle.loads(pickle.dumps(Fused(net.network(y))))
    ours = [t.detach().float().requires_grad_() for t in net.inputs]
    (first,), (other,) = fused(*ours), fused(torch.randn_like(ours[0]), *ours[1:])
    close(
        torch.autograd.grad(first.square().sum(), ours[1], retain_graph=True)[0],
        torch.autograd.grad(y.square().sum(), net.inputs[1], retain_graph=True)[0],
    )
    assert not torch.equal(first, other)

    def penalty_gradient(y, inputs):
        (slope,) = torch.autograd.grad(y.square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs[1])[0]

    close(penalty_gradient(first, ours), penalty_gradient(y, net.inputs))


def test_changing_a_weight_before_backward_raises():
    net, y = lenet(2)
    ours = [t.detach().float().requires_grad_() for t in net.inputs]
    (result,) = Fused(net.network(y))(*ours)
    with torch.no_grad():
        ours[3].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
