"""Comparing `accelerate` and `freeze` with the same model in float64 PyTorch."""

from copy import deepcopy

import torch

import convpool

ERROR = 2e-5  # relative, as a norm
JITTER = 1e-6  # about what float32 rounds by over a few layers


def training_step(model, x):
    """The outputs, the gradients under random upstream ones, and the buffers."""
    x, generator = x.clone().requires_grad_(), torch.Generator().manual_seed(0)
    outputs, named = model(x), {"x": x, **dict(model.named_parameters())}
    upstream = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    gradients = torch.autograd.grad(outputs, list(named.values()), upstream, materialize_grads=True)
    found = {f"gradient of {name}": each for name, each in zip(named, gradients, strict=True)}
    return found | dict(enumerate(outputs)) | dict(model.named_buffers())


@torch.no_grad()
def inference(model, x):
    return dict(enumerate(model(x)))


def jittered(model, sign):
    model, generator = deepcopy(model).double(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data *= 1 + sign * JITTER * torch.randn(weight.shape, generator=generator)
    return model


def check(make_fast, observe, model, x, in_common_units=lambda results: results):
    """Some results are uncertain by nature: a sum that cancels, or a ReLU's slope next to zero.

    Those may be off by a few times as much as they are in PyTorch's float32, or with weights that
    are off by a rounding. Every comparison is one that a NaN fails.
    """
    runs = [(make_fast(deepcopy(model)), x), (deepcopy(model), x)]
    runs += [(jittered(model, sign), x.double()) for sign in (0, 1, -1)]
    ours, single, exact, *nearby = (in_common_units(observe(*run)) for run in runs)
    assert ours.keys() == exact.keys()
    for name, want in exact.items():
        assert ours[name].shape == want.shape and ours[name].dtype == single[name].dtype, name
        error, *noise = ((each[name] - want).double().norm() for each in (ours, single, *nearby))
        allowed = ERROR * _scale(name, exact) + 4 * torch.stack(noise).max()
        assert error <= allowed and allowed.isfinite(), name


def _scale(name, results):
    """A bias before a norm has a gradient of zero, so its weight's tells what is small."""
    names = {name, str(name).replace(".bias", ".weight")} & results.keys()
    return max(results[each].double().norm() for each in names)


def check_accelerated(model, x, **options):
    check(convpool.accelerate, training_step, model, x, **options)


def check_frozen(model, x):
    check(lambda model: convpool.freeze(model, x), inference, deepcopy(model).eval(), x)
