"""Each operator that programs take, in the ways that it is written: values, gradients, strides."""

import pytest
import torch
from networks.graphs import Call
from networks.judging import check, check_folded, check_trained, strides, training_step
from networks.tracing import left_out, traced
from torch import nn
from torch.nn import functional as F

import convpool
from convpool.capture.partition import Stretch
from convpool.network.graph import SPELLINGS, Unsupported

SHAPE = 2, 4, 6, 5
W = 4, 1, 1  # the shape of the parameter `w`


def layer(module):
    """A function that makes the same call as a layer without weights."""
    return lambda x, w: module(x)


# Functions of an image, and of a positive parameter for each channel.
TAKEN = {
    "alpha": lambda x, w: torch.add(x, w, alpha=2) - torch.sub(w, x, alpha=-0.5),
    "numbers": lambda x, w: (1 - x) * 3 + True - 2 / (x * x + 1) + torch.rsub(x, w, alpha=2),
    "signs": lambda x, w: -x.abs() * w.reciprocal(),
    "addcmul": lambda x, w: torch.addcmul(w, x, x, value=0.5).addcmul(x, w),
    "powers": lambda x, w: x**2 + x**3 + x**1 + w**-1 + w**0.5 * w**-0.5 * w.rsqrt() * w.sqrt(),
    "exp and floor": lambda x, w: x.exp() + (w * 3).floor(),
    "detach": lambda x, w: x * x.detach() + w.detach(),
    "no dimensions": lambda x, w: x * w[0, 0, 0] / x.var() + x.mean(),
    "a number": lambda x, w: (x * w).sum(),
    "sums": lambda x, w: x.sum((0, -1)) + x.mean(dim=[3, 0], dtype=torch.float32),
    "sum of repeats": lambda x, w: (x[:, :1].expand(-1, 3, -1, -1).sum(1), w.expand_as(x).mean(3)),
    "variances": lambda x, w: (x.var(1), x.var((2, 3), False, True), x.var(0, correction=0.5)),
    "deviations": lambda x, w: (x.std(1, keepdim=True), *torch.std_mean(x, (1, 2)), x.std(False)),
    "var_mean": lambda x, w: torch.var_mean(x, (0, 2, 3), unbiased=False),
    "lengths": lambda x, w: (F.normalize(x), x.norm(dim=(2, 3), keepdim=True)),
    "weight norm": lambda x, w: torch._weight_norm(x[0], w, 0),
    "clamps": lambda x, w: x.clamp(-1, 0.5).clamp_min(-0.5).clamp_max(0.4) + x.clip(max=0),
    "relu": lambda x, w: (x.relu(), F.relu6(x), F.hardtanh(x), F.threshold(x, 0.1, 2)),
    "leaky": lambda x, w: (F.leaky_relu(x, 0.2), F.prelu(x, w.flatten()), F.hardshrink(x)),
    "elu": lambda x, w: (F.elu(x, 0.5), F.selu(x), F.celu(x, 2)),
    "hard": lambda x, w: (F.hardswish(x * 3), F.hardsigmoid(x * 3)),
    "smooth": lambda x, w: (F.silu(x), F.mish(x), F.gelu(x), F.gelu(x, approximate="tanh")),
    "logistic": lambda x, w: (x.sigmoid(), x.tanh(), F.softplus(x, 2, 3), F.logsigmoid(x)),
    "glu and softmax": lambda x, w: (F.glu(x, 1), x.softmax(1), F.softmax(x, 0)),
    "in place": lambda x, w: F.elu_((x * w).add_(1).div_(w).clamp_(max=2).mul_(x).neg_()),
    "cat": lambda x, w: (torch.cat([x, x * w, x], 1), torch.cat([x.contiguous(), x], -1)),
    "stack": lambda x, w: (torch.stack([x, -x], 1), torch.stack(x.unbind(2), -1)),
    "split": lambda x, w: (x.split([1, 3], 1)[1] * 2, x.chunk(4, -1)[-1] + x.narrow(3, 1, 1)),
    "slices": lambda x, w: x[-1, 1::2, None, -4:][..., ::3, :-1] * 2,
    "permutes": lambda x, w: (x.permute(3, 0, -2, 1) * 2, x.movedim(1, -1).mT + 1, x[0, 0].t() * 2),
    "mixed layouts": lambda x, w: (x.contiguous() + x, w * x, x.mean(1, True) * w, x[..., :1] + x),
    "reshapes": lambda x, w: (x.reshape(8, 3, 10) * 2, x.flatten().unsqueeze(0).squeeze() + 1),
    "aliases": lambda x, w: x[...] + x.transpose(0, 1).reshape(4, 2, 3, -1).sum(),
    "copies": lambda x, w: (x.clone(), x.contiguous(), x.to(memory_format=torch.channels_last)),
    "conversions": lambda x, w: x.to(w.dtype).type_as(w).cpu().to(w, copy=True),
    "repeat": lambda x, w: (x.repeat(1, 2, 1, 3), x.repeat_interleave(2, 1), w.repeat(2, 1, 3, 1)),
    "filled": lambda x, w: torch.cat([torch.ones_like(x), x + x.new_ones(5), x.new_zeros(SHAPE)]),
    "shuffles": lambda x, w: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)),
    "unshuffle": lambda x, w: F.pixel_unshuffle(x[..., :4], 2),
    "constant padding": lambda x, w: (F.pad(x, (1, -2, 0, 3, 1, 0), value=2), F.pad(x, (-1, 0))),
    "constant_pad_nd": lambda x, w: torch.constant_pad_nd(x, (1, 1)),
    "reflection": layer(nn.ReflectionPad2d((4, 0, 1, 5))),
    "replication": layer(nn.ReplicationPad2d((7, 0, 1, 2))),
    "wrapping": layer(nn.CircularPad2d((5, 1, 0, 6))),
    "nearest": lambda x, w: (F.interpolate(x, (9, 3)), F.interpolate(x, 11, mode="nearest-exact")),
    "bilinear": lambda x, w: F.interpolate(x, scale_factor=(1.7, 0.5), mode="bilinear"),
    "corners": lambda x, w: F.interpolate(x, (1, 12), mode="bilinear", align_corners=True),
    "max": lambda x, w: (F.max_pool2d(x, 3, 2, 1, 1, True), torch.max_pool2d(x, 2)),
    "wide max": lambda x, w: F.max_pool2d(x, 9, 1, 4),
    "adaptive max": lambda x, w: F.adaptive_max_pool2d(x, (None, 2)),
    "average": lambda x, w: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, (6, 5))),
    "adaptive": lambda x, w: (F.adaptive_avg_pool2d(x, 4), F.adaptive_avg_pool2d(x, 1)),
    "our pools": lambda x, w: (convpool.max_pool2d(x, 2), convpool.avg_pool2d(x, 2)),
    "our adaptive": lambda x, w: convpool.adaptive_max_pool2d(
        convpool.adaptive_avg_pool2d(x, 4), 3
    ),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w.flatten(), None, True),
    "group norm": lambda x, w: (F.group_norm(x, 2, w.flatten()), F.group_norm(x[..., 0, 0], 1)),
    "instance norm": lambda x, w: F.instance_norm(x, weight=w.flatten(), bias=x[0, :, 0, 0]),
    "layer norm": lambda x, w: (F.layer_norm(x, (6, 5)), F.layer_norm(x, x.shape[1:], x[0], x[1])),
    "conv2d": lambda x, w: F.conv2d(x, w[..., None].expand(4, 1, 2, 3), w.flatten(), groups=4),
    "by the image": lambda x, w: F.conv2d(x, x[..., :2, :2], padding="same"),
    "our conv2d": lambda x, w: convpool.conv2d(x, x[..., :3, :3], stride=2, padding=1),
    "conv1d": lambda x, w: F.conv1d(x.flatten(2), x[0, :, :4], stride=2, padding=1),
    "transposed": lambda x, w: F.conv_transpose2d(x, x[0, :, None, :3, :2], None, 2, 1, 1, 2),
    "our transposed": lambda x, w: convpool.conv_transpose2d(x, w[..., None], stride=2),
    "linear": lambda x, w: (F.linear(x, x[0, 0]), F.linear(x[0], x[1, 0, :4], w.flatten())),
}

LEFT = {
    "it needs cumsum, which programs do not have": lambda x, w: x.cumsum(1),
    "it is given a tensor to write to": lambda x, w: torch.add(x.data, 1, out=torch.empty_like(x)),
    "it rounds": lambda x, w: x.div(0.7, rounding_mode="floor"),
    "its exponent is not one of ±1, ±½, 2 and 3": lambda x, w: (-2.0) ** x.detach().floor(),
    "its limits are tensors": lambda x, w: x.clamp(max=w),
    "its limits are crossed": lambda x, w: x.clamp(1, 0.5),
    "it is over more than 4 numbers": lambda x, w: x.softmax(2),
    "a tensor has no elements": lambda x, w: torch.cat([x, x[:, :0]], 1),
    "a tensor has more than 8 dimensions": lambda x, w: x[(None,) * 7].mT + 1,
    "programs take only float32 on the CPU": lambda x, w: x * (x > 0),
    "programs do not take it with these arguments": lambda x, w: x.sum().sum(0),
    "PyTorch's own kernels disagree about this scale factor": layer(nn.Upsample(None, 2.1)),
}


def after_a_layer(function):
    return nn.Sequential(nn.Conv2d(4, 4, 1), Call(function, W))


@pytest.mark.parametrize("name", TAKEN)
def test_values_and_gradients(name):
    check_trained(after_a_layer(TAKEN[name]), torch.randn(SHAPE))


@pytest.mark.parametrize("name", sorted(TAKEN)[::3])
def test_with_constants(name):
    check_folded(after_a_layer(TAKEN[name]), torch.randn(SHAPE))


# PyTorch has no second derivative of the first two, and its own for the last fails `gradgradcheck`.
@pytest.mark.parametrize("name", sorted(TAKEN.keys() - {"hard", "shuffles", "weight norm"}))
def test_second_derivatives(name):
    """They come from each kind's `reference`."""
    check_trained(after_a_layer(TAKEN[name]).insert(1, nn.Tanh()), torch.randn(SHAPE), order=2)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch last": lambda x: x.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2),
    "sliced": lambda x: torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)[:, :4],
}


def imported(function, *tensors):
    """The importer's results. They are meta tensors, so this compiles nothing."""
    importer = Stretch().importer
    return importer.call(function, [importer.take(x.shape, x.stride()) for x in tensors], {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_pytorchs_strides(layout):
    tensors, wrong = (LAYOUTS[layout](torch.randn(SHAPE)), torch.rand(W)), []
    for name, function in TAKEN.items():
        if not name.startswith(
            ("our", "adaptive max")
        ):  # the importer knows these by their functions
            sides = function(*tensors), imported(function, *tensors)
            theirs, ours = ([strides(y) for y in torch.utils._pytree.tree_leaves(s)] for s in sides)
            wrong += [(name, theirs, ours)] * (ours != theirs)
    assert not wrong


def test_every_spelling_is_tested(monkeypatch):
    used = set()

    def noting(name, read):
        return lambda *given, **named: used.add(name) or read(*given, **named)

    for name, read in SPELLINGS.items():
        monkeypatch.setitem(SPELLINGS, name, noting(name, read))
    for function in TAKEN.values():
        for layout in "contiguous", "channels last":
            traced(after_a_layer(function), LAYOUTS[layout](torch.randn(SHAPE)))
    assert not {name for name in SPELLINGS.keys() - used if hasattr(name, "overloads")}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_to_pytorch_says_why(reason):
    x = torch.randn(SHAPE)
    model = after_a_layer(LEFT[reason])
    assert reason in left_out(check(lambda own: traced(own, x), training_step, model, x))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("rows", [1, 130])  # PyTorch has another kernel for large results
def test_resizing_reads_the_cells_that_pytorch_does(mode, rows):
    sizes = [(old, {"size": (rows, new)}) for old in range(1, 30, 3) for new in range(1, 90, 4)]
    factors = 0.3, 0.5, 1, 1.02, 1.1, 1.5, 2, 2.05, 7 / 3, 3
    sizes += [(old, {"scale_factor": (1, f)}) for old in range(4, 40, 5) for f in factors]
    taken = 0
    for old, options in sizes:
        x, importer = torch.randn(1, 1, rows, old), Stretch().importer
        try:
            y = importer.call(
                F.interpolate, [importer.take(x.shape, x.stride())], {**options, "mode": mode}
            )
        except Unsupported:
            continue
        ours, taken = importer.meaning(y).read().kind.reference(x), taken + 1
        theirs = F.interpolate(x.double() if mode == "bilinear" else x, mode=mode, **options)
        torch.testing.assert_close(ours, theirs.float(), msg=f"{old} {options}")
    assert taken > 0.9 * len(sizes)
