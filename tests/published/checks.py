"""Hold a network on convpool to the same network in float64.

Deep networks in training magnify rounding, each by its own amount. So no constant bounds our error:
PyTorch's own float32 error on the same case does, tensor by tensor.
"""

import re
from copy import deepcopy

import torch

import convpool
from convpool.bench.steps import float_tensors
from convpool.bench.weights import settle_statistics

TIMES_TORCHS_ERROR = 10  # Winograd's method rounds a few times worse than a direct sum
FEWEST_BATCHES, MOST_BATCHES = 2, 8


class Errors:
    """Our distance from float64, and the distance allowed, for each tensor in each batch."""

    def __init__(self):
        self.ours, self.allowed = {}, {}

    def add(self, ours, torchs, exact):
        assert ours.keys() == exact.keys()
        for name, truth in exact.items():
            assert (ours[name].shape, ours[name].dtype) == (truth.shape, torchs[name].dtype), name
            truth = truth.double()
            assert ours[name].isfinite().all() and truth.isfinite().all(), name
            one_rounding = torch.finfo(torch.float32).eps * truth.norm()
            torchs_error = max((torchs[name] - truth).norm(), one_rounding)
            self.ours.setdefault(name, []).append(float((ours[name] - truth).norm()))
            self.allowed.setdefault(name, []).append(TIMES_TORCHS_ERROR * float(torchs_error))

    def too_large(self, over_batches=max):
        pairs = {
            name: (over_batches(self.ours[name]), max(self.allowed[name])) for name in self.ours
        }
        return [
            f"{name}: error {ours:.1e}, allowed {allowed:.1e}"
            for name, (ours, allowed) in pairs.items()
            if ours > allowed
        ]


def assert_trains_alike(model, draw_inputs):
    """Check outputs, buffers and gradients, and return the accelerated model.

    Now and then rounding moves a value across a ReLU's corner, on either side, and that changes
    gradients outright. A fault shows in every batch and such an accident does not, so a gradient
    must be right in one batch of several. Outputs and buffers must be right in all.
    """
    sides = convpool.accelerate(deepcopy(model)), model, deepcopy(model).double()
    values, gradients = Errors(), Errors()
    for batch in range(MOST_BATCHES):
        inputs = draw_inputs()
        their_values, their_gradients = zip(
            *(_step(side, inputs, batch) for side in sides), strict=True
        )
        values.add(*their_values)
        if batch:  # the first finds our buffers clean, which would hide a missing reset
            gradients.add(*their_gradients)
        if batch + 1 >= FEWEST_BATCHES and not gradients.too_large(min):
            break
    _assert_none("values", values.too_large())
    _assert_none("gradients", gradients.too_large(min))
    return sides[0]


def _step(model, inputs, seed):
    images, *others = inputs
    images = images.to(next(model.parameters()).dtype, copy=True).requires_grad_()
    model.zero_grad()
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)  # every side drops the same cells
        outputs = _numbered(model(images, *others))
    chance = torch.Generator().manual_seed(seed)
    upstream = [torch.randn(y.shape, generator=chance).to(y.dtype) for y in outputs.values()]
    torch.autograd.backward(list(outputs.values()), upstream)
    leaves = dict(model.named_parameters()) | {"images": images}
    values = {name: x.detach() for name, x in (outputs | model.state_dict()).items()}
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return values, gradients


@torch.no_grad()
def assert_freezes_alike(model, draw_inputs):
    """Check outputs on images other than the example, and return the snapshot."""
    settle_statistics(model, draw_inputs()[0].shape)
    frozen, exact, errors = (
        convpool.freeze(model, draw_inputs()),
        deepcopy(model).double(),
        Errors(),
    )
    for _ in range(FEWEST_BATCHES):
        images, *others = inputs = draw_inputs()
        outputs = frozen(*inputs), model(*inputs), exact(images.double(), *others)
        assert type(outputs[0]) is type(outputs[1])
        errors.add(*map(_numbered, outputs))
    _assert_none("values", errors.too_large())
    return frozen


def _numbered(output):
    tensors = float_tensors(output)
    assert tensors
    return {f"output {index}": tensor for index, tensor in enumerate(tensors)}


def _assert_none(what, faults):
    assert not faults, "\n".join([f"{len(faults)} wrong {what}", *faults[-10:]])


# A step of a description starts with who runs it. Names of modules, before a colon, do not count.
STEP = re.compile(r"^\s*(fused|convpool|PyTorch)\b", re.MULTILINE)
CONVOLUTION = re.compile(r"\b(conv2d|conv_transpose2d|convolution)\b(?![.\w]*:)|\(Conv\w*2d\)")


def assert_convolutions_are_fused(description, call):
    """`description` says that they are, and a profile of `call` finds none of PyTorch's."""
    _, *parts = STEP.split(description)
    steps = list(zip(parts[::2], parts[1::2], strict=True))
    assert any(runner == "fused" for runner, _ in steps), description
    left = [
        runner + text for runner, text in steps if runner != "fused" and CONVOLUTION.search(text)
    ]
    assert not left, f"convolutions left unfused:\n{''.join(left)}"
    with torch.autograd.profiler.profile() as profile:
        call()
    ran = {event.name for event in profile.function_events if "convolution" in event.name}
    assert not ran, f"PyTorch ran {ran}"
