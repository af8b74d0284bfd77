"""Random networks, as general graphs of plain `torch.nn` modules.

To add a kind of layer, write a function from a builder and a value to a new value, and give it a
row in `KINDS`.
"""

import math
import random
from typing import NamedTuple

import torch
from frozen_checks import trained
from torch import nn


class Graph(nn.Module):
    """Value 0 is the input, and each step makes the next from earlier ones."""

    def __init__(self, layers, steps, outputs):
        super().__init__()
        self.layers, self.steps, self.outputs = nn.ModuleList(layers), tuple(steps), tuple(outputs)

    def forward(self, x):
        values = [x]
        for layer, operands in self.steps:
            values.append(self.layers[layer](*[values[number] for number in operands]))
        return tuple(values[number] for number in self.outputs)


class Add(nn.Module):
    def forward(self, a, b):
        return a + b


class Value(NamedTuple):
    number: int
    shape: torch.Size

    @property
    def channels(self):
        return self.shape[1]


class Builder:
    def __init__(self, shape, rng):
        self.rng, self.layers, self.steps = rng, [], []
        self.values = [Value(0, torch.Size(shape))]

    def add(self, layer, *operands):
        """Apply a layer. One that has been added before shares its weights."""
        if layer not in self.layers:
            self.layers.append(layer)
        self.steps.append((self.layers.index(layer), tuple(value.number for value in operands)))
        with torch.no_grad():
            shape = layer.eval()(*(torch.zeros(value.shape) for value in operands)).shape
        self.values.append(Value(len(self.values), shape))
        return self.values[-1]

    def graph(self, *outputs):
        return trained(Graph(self.layers, self.steps, [value.number for value in outputs])).train()


def same_conv(channels, size=3):
    return nn.Conv2d(channels, channels, size, padding=size // 2)


def convolution(net, x):
    choice = net.rng.choice
    channels, size = choice([x.channels, x.channels, 5, 16, 24]), choice([1, 3, 3, 5])
    groups, dilation = choice([1, 1, math.gcd(channels, x.channels)]), choice([1, 1, 1, 2])
    options = choice([1, 1, 1, 2]), size // 2 * dilation, dilation, groups, choice([True, False])
    return net.add(nn.Conv2d(x.channels, channels, size, *options), x)


ACTIVATIONS = nn.ReLU, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.GELU


def activation(net, x):
    return net.add(net.rng.choice(ACTIVATIONS)(), x)


def norm(net, x):
    return net.add(nn.BatchNorm2d(x.channels, affine=net.rng.random() < 0.8), x)


def pool(net, x):
    return net.add(net.rng.choice([nn.MaxPool2d, nn.AvgPool2d])(3, net.rng.choice([1, 2]), 1), x)


def residual(net, x):
    other = net.rng.choice([value for value in net.values[1:] if value.shape == x.shape])
    return net.add(Add(), *net.rng.sample([x, other], 2))


def fan(net, x, readers=None):
    """Many layers read one value, some of them with one weight, and their results are added."""
    shared = same_conv(x.channels)
    total = net.add(shared, x)
    for _ in range((readers or net.rng.choice([2, 3, 20])) - 1):
        layer = net.rng.choice([shared, same_conv(x.channels, 1), net.rng.choice(ACTIVATIONS)()])
        total = net.add(Add(), total, net.add(layer, x))
    return total


def ladder(net, x, rungs=None):
    """One pair of convolutions, used again and again, with `x` added after each use."""
    layers, y = [nn.ReLU(), same_conv(x.channels), nn.ReLU(), same_conv(x.channels)], x
    for _ in range(rungs or net.rng.choice([2, 4])):
        for layer in layers:
            y = net.add(layer, y)
        y = net.add(Add(), y, x)
    return y


def head(net, x):
    """Features are no image, so only an output may be one."""
    if net.rng.random() < 0.5:
        x = net.add(nn.AdaptiveAvgPool2d(1), x)
    x = net.add(nn.Flatten(), x)
    return net.add(nn.Linear(x.channels, 7), x)


# How often each kind is drawn.
KINDS = {convolution: 5, activation: 4, norm: 3, residual: 3, pool: 2, fan: 1, ladder: 1}


def start(seed, shape=None):
    """A builder, and the result of the first layer: the one convolution that reads the input."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = shape or (rng.choice([2, 3, 16]), rng.choice([1, 3, 16]), rng.randint(5, 12), 9)
    net = Builder(shape, rng)
    return net, net.add(nn.Conv2d(shape[1], rng.choice([6, 16]), 3, padding=1), net.values[0])


def random_graph(seed):
    """A model with one to three outputs, and the shape of its input."""
    net, first = start(seed)
    rng, images = net.rng, [first]
    for kind in rng.choices(list(KINDS), list(KINDS.values()), k=rng.randint(4, 10)):
        images.append(kind(net, images[-1] if rng.random() < 0.85 else rng.choice(images)))
    last = head(net, images[-1]) if rng.random() < 0.5 else images[-1]
    return net.graph(last, *rng.sample(images[:-1], rng.randint(0, 2))), net.values[0].shape
