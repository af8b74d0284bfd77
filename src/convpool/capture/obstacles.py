"""What keeps a module from being captured, as far as can be told without trying."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import Module, Parameter

from convpool import internals
from convpool.capture.captures import Arguments, Keywords
from convpool.gpu.families import is_default
from convpool.ops.on_gpu import TRITON

WATCHED = "a tracer or a mode is watching"


def is_being_recorded() -> bool:
    """Whether a tool is making its own graph of the model, and so wants the original layers."""
    return bool(
        torch.compiler.is_exporting() or torch.jit.is_tracing() or internals.frame_compiler()
    )


def is_cpu_the_default_device() -> bool:
    """Whether the one mode is that of `torch.set_default_device("cpu")`, which changes nothing."""
    modes = internals.function_modes()
    is_device = [type(mode).__module__ for mode in modes] == ["torch.utils._device"]
    return is_device and modes[0].device.type == "cpu"


def in_the_call(module: Module, args: Arguments, kwargs: Keywords, algorithm: str | None) -> str:
    for value in _flattened((args, kwargs)):
        if isinstance(value, fx.Proxy):
            return WATCHED
        if not isinstance(value, Tensor):
            continue
        if type(value) not in (Tensor, Parameter):
            return f"an input is a {type(value).__name__}, not a plain tensor"
        if not (value.is_cpu or value.is_cuda) or value.layout != torch.strided or value.is_nested:
            return "an input is not a dense tensor on the CPU or on CUDA"
        if value.is_cuda and not _fuses_on_cuda(module, algorithm):
            return "on CUDA, fusing needs algorithm='triton'"
    return ""


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _flattened(each)
    else:
        yield value


def _fuses_on_cuda(module: Module, algorithm: str | None) -> bool:
    asked = [algorithm] if algorithm else [vars(m).get("algorithm") for m in module.modules()]
    return TRITON in asked or is_default("block")


def in_calling(module: Module) -> str:
    """Why calling this module is more than running its forward."""
    if module._forward_hooks or module._forward_pre_hooks:
        return "has a hook"
    if module._backward_hooks or module._backward_pre_hooks:
        return "has a backward hook"
    return ""


def hooked(module: Module, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The name of each submodule that is to be called as usual, and why."""
    for name, child in module._modules.items():
        if child is not None:
            if reason := in_calling(child):
                yield prefix + name, reason
            if child._modules:
                yield from hooked(child, f"{prefix}{name}.")


def is_stock(module: Any) -> bool:
    """Whether the module is PyTorch's or ours, so that its forward holds no surprises."""
    is_ours = type(module).__module__.startswith(("torch.nn.", "convpool.nn."))
    return is_ours and not isinstance(module, nn.RNNBase) and "forward" not in vars(module)
