"""Comparing our programs with the same model in float64 PyTorch."""

from copy import deepcopy
from functools import partial

import torch
from networks.tracing import fused

import convpool

ERROR = 2e-5  # relative, as a norm
JITTER = 1e-6  # about what float32 rounds by over a few layers


def training_step(model, run, x, learns_x=True, unused=(), order=1):
    """The outputs, the gradients under random upstream ones, and the buffers."""
    x, generator = x.detach().requires_grad_(learns_x), torch.Generator().manual_seed(0)
    torch.manual_seed(0)
    outputs = _listed(run(x))
    named = {name: t for name, t in [("x", x), *model.named_parameters()] if t.requires_grad}
    found = dict(enumerate(outputs)) | dict(model.named_buffers())
    ends = [y for index, y in enumerate(outputs) if index not in unused]
    for level in range(order, 0, -1):
        ends = [y for y in ends if y.requires_grad]
        upstream = [torch.randn(y.shape, generator=generator).to(y) for y in ends]
        if not ends:
            break
        options = {"materialize_grads": True, "create_graph": level > 1}
        ends = torch.autograd.grad(ends, list(named.values()), upstream, **options)
        prefix = "gradient of " * (order - level + 1)
        found |= {prefix + name: each for name, each in zip(named, ends, strict=True)}
    return found


@torch.no_grad()
def inference(model, run, x):
    return dict(enumerate(_listed(run(x))))


def _listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def jittered(model, sign):
    model, generator = deepcopy(model).double(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data *= 1 + sign * JITTER * torch.randn(weight.shape, generator=generator)
    return model


def check(make_fast, observe, model, x, in_common_units=lambda results: results):
    """Some results are uncertain by nature: a sum that cancels, or a ReLU's slope next to zero.

    Those may be off by a few times as much as they are in PyTorch's float32, or with weights that
    are off by a rounding. Every comparison is one that a NaN fails. Returns what was checked.
    """
    own, plain = deepcopy(model), deepcopy(model)
    runs = [(own, fast := make_fast(own), x), (plain, plain, x)]
    runs += [(wide, wide, x.double()) for wide in (jittered(model, sign) for sign in (0, 1, -1))]
    ours, single, exact, *nearby = (in_common_units(observe(*run)) for run in runs)
    assert ours.keys() == exact.keys()
    for name, want in exact.items():
        assert ours[name].shape == want.shape and ours[name].dtype == single[name].dtype, name
        error, *noise = ((each[name] - want).double().norm() for each in (ours, single, *nearby))
        allowed = ERROR * _scale(name, exact) + 4 * torch.stack(noise).max()
        assert error <= allowed and allowed.isfinite(), f"{name}: {error:.2g} of {want.norm():.2g}"
        if isinstance(name, int):
            assert strides(ours[name]) == strides(single[name]), f"strides of result {name}"
    return fast


def strides(tensor):
    """Along an axis of one cell, a stride means nothing."""
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _scale(name, results):
    """A bias before a norm has a gradient of zero, so its weight's tells what is small."""
    names = {name, str(name).replace(".bias", ".weight")} & results.keys()
    return max(results[each].double().norm() for each in names)


def check_trained(model, x, **how):
    """Nothing may be left to PyTorch. `how` goes to `training_step`."""
    return check(lambda model: fused(model, x), partial(training_step, **how), model, x)


def check_folded(model, x):
    return check(lambda model: fused(model, x, frozen=True), inference, deepcopy(model).eval(), x)


def check_accelerated(model, x, **options):
    check(convpool.accelerate, training_step, model, x, **options)


def check_frozen(model, x):
    check(lambda model: convpool.freeze(model, x), inference, deepcopy(model).eval(), x)
