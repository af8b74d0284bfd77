"""Results share memory where PyTorch's do, and writes in place reach the same readers."""

import itertools
import random

import pytest
import torch
from networks.graphs import Call
from networks.judging import check_trained, strides
from networks.tracing import traced
from torch import nn
from torch.nn import functional as F

STEPS = [
    lambda conv, x, y: conv(x),
    lambda conv, x, y: x.tanh(),
    lambda conv, x, y: x.tanh_(),
    lambda conv, x, y: x + y,
    lambda conv, x, y: x.add_(y * 2),
    lambda conv, x, y: x.clone(),
    lambda conv, x, y: x.contiguous(),
    lambda conv, x, y: x.detach(),
    lambda conv, x, y: x.transpose(1, 3),
    lambda conv, x, y: x.permute(0, 3, 1, 2),
    lambda conv, x, y: x.flatten(1).view(x.shape),
    lambda conv, x, y: x.to(memory_format=torch.channels_last),
    lambda conv, x, y: F.dropout(x, training=False),
    lambda conv, x, y: (x[:, 1:].mul_(0.5), y)[1],
]


def sharing(tensors):
    pairs = itertools.combinations(tensors, 2)
    return [a.untyped_storage() is b.untyped_storage() for a, b in pairs]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    rng, conv, x = random.Random(seed), nn.Conv2d(4, 4, 1), torch.randn(2, 4, 4, 4)
    program = [(rng.choice(STEPS), rng.randint(i // 2, i), rng.randint(0, i)) for i in range(1, 10)]
    returned = rng.sample(range(1, 11), 4)

    def model(x):
        values = [x, conv(x)]
        for step, first, second in program:
            values.append(step(conv, values[first], values[second]))
        return [values[index] for index in returned]

    with torch.no_grad():  # autograd forbids many of these programs
        run = traced(model, x.clone(), frozen=True)
        ours, theirs = ([x, *each(x)] for each, x in ((run, x.clone()), (model, x)))
    torch.testing.assert_close(ours, theirs)
    assert sharing(ours) == sharing(theirs)
    assert list(map(strides, ours)) == list(map(strides, theirs))


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.flatten(1),
        lambda y: y.permute(2, 0, 3, 1),
        lambda y: y.view(4, 3, 10).transpose(0, 2)[None],
    ],
)
def test_a_write_through_reshapes_and_permutes_is_fused(view):
    def write(y):
        seen = view(y)
        seen.mul_(torch.ones_like(seen).mean(0) + seen.detach().mean(-1, True)).relu_()
        return y

    check_trained(nn.Sequential(nn.Conv2d(3, 3, 1), Call(write)), torch.randn(2, 3, 4, 5))


def test_a_write_through_detach_changes_values_and_no_gradient():
    conv, x = nn.Conv2d(3, 3, 1), torch.randn(2, 3, 4, 5, requires_grad=True)

    def model(x):
        y = conv(x)
        y.detach().mul_(2)
        return y

    results = [each(x) for each in (traced(model, x), model)]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


def test_a_view_of_running_statistics_is_read_at_its_turn():
    def results(make):
        norm, x = nn.BatchNorm2d(3), torch.arange(24.0).view(2, 3, 2, 2)
        view = norm.running_mean.view(3, 1, 1)
        model = nn.Sequential(Call(lambda x: x + view), norm, Call(lambda x: x + view))
        return make(model, x)(x)

    torch.testing.assert_close(results(traced), results(lambda model, x: model))


def test_a_view_of_a_constant_can_be_a_programs_first_result():
    conv, table, x = nn.Conv2d(3, 3, 1), torch.randn(4, 5), torch.randn(2, 3, 5, 4)

    def model(x):
        return torch.atan2(table.t(), conv(x))

    torch.testing.assert_close(traced(model, x, frozen=True)(x), model(x))
