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
from torch.nn import functional as F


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


class Call(nn.Module):
    """`function(*inputs, *parameters)`, with random parameters of the given shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.rand(shape) + 0.5 for shape in shapes)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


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


ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU, nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.GELU, nn.LeakyReLU),
    *(nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.Hardswish, nn.Hardsigmoid, nn.Mish, nn.Softplus),
)


def activation(net, x):
    return net.add(net.rng.choice(ACTIVATIONS)(), x)


def norm(net, x):
    if math.prod(x.shape) < 4 * x.channels:
        return x
    return net.add(nn.BatchNorm2d(x.channels, affine=net.rng.random() < 0.8), x)


def other_norm(net, x):
    if x.shape[2] * x.shape[3] < 4:
        return x
    layers = [
        nn.GroupNorm(math.gcd(x.channels, net.rng.choice([1, 2, 8])), x.channels),
        nn.InstanceNorm2d(x.channels, affine=net.rng.random() < 0.5),
        nn.LayerNorm(x.shape[net.rng.choice([1, 2]) :]),
    ]
    return net.add(net.rng.choice(layers), x)


def on_channels(net, x):
    """ConvNeXt's way: a layer norm and linear layers, on a map that has its channels last."""
    wide = net.rng.choice([7, 32])
    layers = nn.LayerNorm(x.channels), nn.Linear(x.channels, wide), nn.GELU()
    y = net.add(Call(lambda x: x.permute(0, 2, 3, 1)), x)
    for layer in *layers[net.rng.randint(0, 1) :], nn.Linear(wide, x.channels):
        y = net.add(layer, y)
    y = net.add(Call(lambda y, scale: (y * scale).permute(0, 3, 1, 2), x.shape[1:2]), y)
    return net.add(Add(), *net.rng.sample([x, y], 2))


def excite(net, x):
    y = net.add(net.rng.choice([nn.AdaptiveAvgPool2d(1), Call(lambda x: x.mean((2, 3), True))]), x)
    for layer in nn.Conv2d(x.channels, 4, 1), nn.SiLU(), nn.Conv2d(4, x.channels, 1), nn.Sigmoid():
        y = net.add(layer, y)
    return net.add(Call(torch.mul), *net.rng.sample([x, y], 2))


def arithmetic(net, x):
    """With a parameter that is broadcast along some axes, or with a mean over some."""
    axes = net.rng.sample(range(4), net.rng.randint(1, 3))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    functions = [
        *(torch.add, torch.sub, torch.mul, torch.div),
        lambda x, w: 2 - w * x / 3,
        lambda x, w: x - x.mean(axes, keepdim=True) * w,
        lambda x, w: x / (x.square().sum(axes, keepdim=True) + w).sqrt(),
    ]
    return net.add(Call(net.rng.choice(functions), shape[net.rng.randint(0, 4) :]), x)


def join(net, x):
    axis = net.rng.choice([1, 1, 1, 1, 0, 2, 3])
    fitting = [v for v in net.values if _without(v.shape, axis) == _without(x.shape, axis)]
    parts = [x, *net.rng.choices(fitting, k=net.rng.randint(1, 2))]
    return net.add(Call(lambda *parts: torch.cat(parts, axis)), *net.rng.sample(parts, len(parts)))


def _without(shape, axis):
    return shape[:axis], shape[axis + 1 :]


def shuffle_unit(net, x):
    """ShuffleNet's: half the channels go through a layer, and then the halves are interleaved."""
    if x.channels % 2:
        return x
    kept, changed = (net.add(Call(lambda x, i=i: x.chunk(2, 1)[i]), x) for i in (0, 1))
    changed = net.add(same_conv(changed.channels, net.rng.choice([1, 3])), changed)
    both = net.add(Call(lambda *parts: torch.cat(parts, 1)), kept, changed)
    by_hand = Call(lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).contiguous().flatten(1, 2))
    return net.add(net.rng.choice([nn.ChannelShuffle(2), by_hand]), both)


def view(net, x):
    axis = net.rng.randrange(4)
    cells = slice(net.rng.randrange(x.shape[axis] // 2 + 1), None, net.rng.choice([1, 1, 2]))
    functions = [
        lambda x: x[(slice(None),) * axis + (cells,)],
        lambda x: x.transpose(2, 3),
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x.reshape(len(x), -1, 1, x.shape[3]),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, :1].expand(-1, 3, -1, -1),
    ]
    return net.add(Call(net.rng.choice(functions)), x)


def pad(net, x):
    mode = net.rng.choice(["constant", "constant", "reflect", "replicate", "circular"])
    widths = [net.rng.randint(0, min(2, *(side - 1 for side in x.shape[2:]))) for _ in range(4)]
    value = net.rng.choice([0, 0.5]) if mode == "constant" else None
    return net.add(Call(lambda x: F.pad(x, widths, mode, value)), x)


def enlarge(net, x):
    if x.shape[2] * x.shape[3] > 200:
        return x
    groups, stride = net.rng.choice([1, math.gcd(x.channels, 8)]), net.rng.choice([1, 2, 2])
    layers = [
        nn.ConvTranspose2d(x.channels, 8, net.rng.choice([3, 4]), stride, 1, stride - 1, groups),
        nn.ConvTranspose2d(x.channels, 16, 2, 2, bias=False),
        nn.Upsample(scale_factor=2),
        nn.Upsample((7, 11), mode="bilinear", align_corners=net.rng.random() < 0.5),
        nn.PixelShuffle(1 if x.channels % 4 else 2),
    ]
    return net.add(net.rng.choice(layers), x)


def pool(net, x):
    layers = [kind(3, net.rng.choice([1, 2]), 1) for kind in (nn.MaxPool2d, nn.AvgPool2d)] * 2
    layers += [nn.AdaptiveAvgPool2d((3, 4)), nn.MaxPool2d(7, 1, 3)]
    return net.add(net.rng.choice(layers), x)


def dropout(net, x):
    return net.add(net.rng.choice([nn.Dropout, nn.Dropout2d])(0.3), x)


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
KINDS = {
    **{convolution: 7, activation: 5, norm: 3, residual: 3, pool: 2, join: 2, view: 2, enlarge: 2},
    **{arithmetic: 2, other_norm: 2, fan: 1, ladder: 1, on_channels: 1, excite: 1, pad: 1},
    **{shuffle_unit: 1, dropout: 1},
}


def start(seed, shape=None):
    """A builder, and the result of the first layer: the one convolution that reads the input."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = shape or (
        rng.choice([1, 2, 3, 7, 16, 17]),
        rng.choice([1, 3, 16]),
        rng.randint(5, 12),
        9,
    )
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
