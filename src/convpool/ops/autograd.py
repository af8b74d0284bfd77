"""Running a pass so that autograd, forward-mode AD and torch.func all see it.

No one of PyTorch's routes serves them all at a low cost, so there are three: a lean Function for
ordinary training, a full one for the transforms, and the registered operator for the rest.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling

from convpool.internals import (
    forward_mode_enabled,
    has_dispatch_mode,
    is_transforming,
    unwatched_apply,
    version,
)
from convpool.ops.launch import Launcher, Layouts, launcher, layouts_of
from convpool.ops.on_gpu import TRITON
from convpool.ops.passes import Pass, Tensors
from convpool.ops.registry import call_registered


def apply(step: Pass, *tensors: Any) -> Tensors:
    """The outputs of a pass, differentiable in every way."""
    if is_dynamo_compiling():
        return call_registered(
            step.recording(compact=False) if needs_grad(tensors) else step, tensors
        )
    if is_transforming():
        return Transformed.apply(step.recording(compact=False), *tensors)
    if not needs_grad(tensors):
        return _compute(step, tensors)
    layouts = _layouts_for(step, tensors)
    if layouts is None:
        return call_registered(step.recording(compact=False), tensors)
    step = step.recording(compact=True)
    return record(step, launcher(step, layouts, torch.get_num_threads()), *tensors)


def needs_grad(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def ordinary_layouts(tensors: Tensors, cuda: bool = False) -> Layouts | None:
    """The tensors' layouts, if a kernel may be launched on them behind the dispatcher's back."""
    return None if has_dispatch_mode() else layouts_of(tensors, cuda)


def _layouts_for(step: Pass, tensors: Tensors) -> Layouts | None:
    """Only a Triton pass may be handed a GPU's memory."""
    return ordinary_layouts(tensors, step.algorithm == TRITON and tensors[0].is_cuda)


def _compute(step: Pass, tensors: Tensors) -> Tensors:
    layouts = _layouts_for(step, tensors)
    if layouts is None:
        return call_registered(step, tensors)
    return launcher(step, layouts, torch.get_num_threads())(tensors)


class Remembered:
    """Inputs that only `differentiate` reads. Until it does, changing them is no error."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._versions = [t if t is None else version(t) for t in tensors]

    def unchanged(self) -> Tensors:
        for tensor, expected in zip(self._tensors, self._versions, strict=True):
            if tensor is not None and version(tensor) != expected:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {tuple(tensor.shape)} is at version "
                    f"{version(tensor)}; expected version {expected} instead"
                )
        return self._tensors


def differentiate(
    function: Callable[..., Tensors], tensors: Tensors, gradients: Tensors
) -> Tensors:
    """A backward pass in differentiable operators, by running `function` once more."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the inputs apart, even if one is passed twice or made from another.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in tensors]
        outputs = function(*inputs)
    pairs = zip(outputs, gradients, strict=True)
    used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
    learning = [t is not None and t.requires_grad for t in inputs]
    ys, dys, wanted = [y for y, _ in used], [dy for _, dy in used], list(compress(inputs, learning))
    found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=create_graph, allow_unused=True))
    return [next(found) if learns else None for learns in learning]


class Convpool(Function):
    """The lean Function. It takes a pass, the launcher planned for it, and its inputs."""

    @staticmethod
    def forward(ctx: Any, step: Pass, launch: Launcher, *tensors: Any) -> Tensors:
        outputs = launch(tensors)
        ctx.step = step
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*step.saved(tensors, outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        return None, None, *_gradients(ctx, grads, ctx.needs_input_grad[2:])


record = unwatched_apply(Convpool)


class Transformed(Function):
    """The full Function, which is slow: PyTorch binds its signature anew on every call."""

    @staticmethod
    def forward(step: Pass, *tensors: Any) -> Tensors:
        return _compute(step, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.step = inputs[0]
        saved = ctx.step.saved(inputs[1:], output)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        return None, *_gradients(ctx, grads, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        # PyTorch turns forward mode off in here, which would make a jvp of this jvp zero. With it
        # on again, the saved tensors must shed the tangents that are being pushed through.
        with forward_mode_enabled():
            saved = [
                t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors
            ]
            return tuple(ctx.step.jvp(saved, tangents[1:]))

    @staticmethod
    def vmap(info: Any, in_dims: Any, step: Pass, *tensors: Any) -> tuple[Tensors, Any]:
        outputs = tuple(step.vmap(info.batch_size, tensors, in_dims[1:]))
        return outputs, tuple(None if output is None else 0 for output in outputs)


def _gradients(ctx: Any, grads: Tensors, needed: tuple[bool, ...]) -> Tensors:
    if grads[0] is None and grads[-1] is None:
        return [None] * len(needed)
    return ctx.step.backward(ctx.saved_tensors, grads, needed)
