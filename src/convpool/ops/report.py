"""`convpool.plan`: which kernels a call would run, and why."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convpool.ops.autograd import needs_grad
from convpool.ops.dispatch import OPERATORS, Function, route, show_call
from convpool.ops.launch import HALF_DTYPES, describe, examples, recast
from convpool.ops.passes import Pass, Tensors
from convpool.printing import printable


@dataclass(frozen=True, repr=False)
class Plan:
    """How one call is computed. Print it."""

    call: str
    backend: str  # "convpool" or "torch"
    summary: str
    kernels: dict[str, str] = field(default_factory=dict)  # by pass, "forward" first

    def __repr__(self) -> str:
        lines = [self.summary, *(f"{name}: {kernel}" for name, kernel in self.kernels.items())]
        return printable("\n  ".join([self.call, *lines]))


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan for `function(*args, **kwargs)`, which is not computed.

    `function` is one of convpool's functions or layers. Gradients are in the plan if the call would
    record them.
    """
    try:
        with _Interceptor():
            function(*args, **kwargs)
    except _Reached as reached:
        return _plan(*reached.args)
    raise TypeError(f"plan takes one of convpool's functions or layers, but got {function!r}")


class _Reached(Exception):
    """Carries an operator and its parameters out of the call that was about to compute it."""


class _Interceptor(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in OPERATORS:
            raise _Reached(func, args, tuple(kwargs.values()))
        return func(*args, **(kwargs or {}))


def _plan(function: Function, tensors: Tensors, arguments: tuple[Any, ...]) -> Plan:
    step = route(function, tensors, arguments)
    call = show_call(function, tensors)
    if isinstance(step, str):
        return Plan(call, "torch", f"runs on PyTorch: {step}")
    inputs, dtype = list(examples(describe(tensors))), tensors[0].dtype
    if inputs[0].dim() == 3:
        inputs[0] = inputs[0].unsqueeze(0)
    output = step.empty_outputs(inputs[0])[0]
    summary = f"output {tuple(output.shape[-tensors[0].dim() :])}, {dtype}".replace("torch.", "")
    if output.numel() == 0:
        return Plan(call, "convpool", f"{summary}: nothing to compute")
    if dtype in HALF_DTYPES:
        summary += " computed in float32 and rounded once"
        inputs = list(recast(inputs, dtype, torch.float32))
    passes: dict[str, tuple[Pass, Tensors]] = {"forward": (step, inputs)}
    if needs_grad(tensors):
        step = step.recording(compact=True)
        passes["forward"] = step, inputs
        for tensor, (name, gradient) in zip(
            tensors, step.gradient_passes(inputs).items(), strict=False
        ):
            if tensor.requires_grad:
                passes[f"{name} gradient"] = gradient
    kernels = {
        name: each.kernel(given, each.empty_outputs(given[0])).description
        for name, (each, given) in passes.items()
    }
    where = (
        f"on {tensors[0].device}" if tensors[0].is_cuda else f"threads: {torch.get_num_threads()}"
    )
    return Plan(call, "convpool", f"{summary}, {where}", kernels)
