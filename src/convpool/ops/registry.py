"""Passes as registered operators, for torch.compile and for tensors that only PyTorch can open."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from convpool.ops.launch import DTYPES, launch
from convpool.ops.passes import Pass, Tensors

_library = torch.library.Library("convpool", "DEF")

P = TypeVar("P", bound=type[Pass])


def call_registered(step: Pass, tensors: Tensors) -> Tensors:
    """Run a pass through PyTorch's dispatcher."""
    outputs = getattr(torch.ops.convpool, step.name).default(*tensors, *step.flatten())
    if step.output_count == 1:
        return (outputs,)
    return outputs[0], outputs[1] if outputs[1].dim() > 0 else None


def registered(kind: P) -> P:
    """Define `torch.ops.convpool.<name>` for a kind of pass."""
    count = kind.inputs.count("Tensor")

    def compute(*arguments: Any) -> Any:
        tensors = arguments[:count]
        if tensors[0].dtype not in DTYPES:
            raise TypeError(f"convpool::{kind.name} does not take {tensors[0].dtype}")
        return _present(launch(kind.unflatten(*arguments[count:]), tensors))

    def describe(*arguments: Any) -> Any:
        return _present(kind.unflatten(*arguments[count:]).empty_outputs(arguments[0]))

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.step = kind.unflatten(*inputs[count:])
        outputs = (output,) if kind.output_count == 1 else output
        ctx.save_for_backward(*ctx.step.saved(inputs[:count], outputs))

    def backward(ctx: Any, *grads: Tensor) -> Any:
        needed = ctx.needs_input_grad
        results = ctx.step.backward(ctx.saved_tensors, grads, needed[:count])
        return *results, *[None] * (len(needed) - count)

    returns = ", ".join(["Tensor"] * kind.output_count)
    _library.define(
        f"{kind.name}({kind.inputs}, {kind.settings}) -> ({returns})",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    for device in "CPU", "CUDA":
        _library.impl(kind.name, compute, device)
    name = f"convpool::{kind.name}"
    torch.library.register_fake(name, describe, lib=_library)
    torch.library.register_autograd(name, backward, setup_context=save, lib=_library)
    return kind


def _present(outputs: Tensors) -> Any:
    """An operator cannot return None, so a scalar stands in for an absent second output."""
    if len(outputs) == 1:
        return outputs[0]
    return outputs[0], outputs[0].new_zeros(()) if outputs[1] is None else outputs[1]
