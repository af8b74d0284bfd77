"""Saying what an accelerated model fused in its latest call, and what it left."""

import textwrap
from collections.abc import Iterator

from torch.nn import Module

from convpool.nn.acceleration.capture import Step
from convpool.nn.acceleration.sandbox import original
from convpool.nn.acceleration.twins import Twin, twin


def describe(model: Module) -> str:
    """What the latest call of an accelerated model fused, what it left, and why."""
    if not isinstance(model, Twin):
        return f"{type(model).__name__}: not accelerated, or with nothing in it to fuse"
    names = {id(module): name for name, module in original(model).named_modules()}
    return "\n".join(_module(original(model), names, ""))


def _module(module: Module, names: dict[int, str], reason: str) -> Iterator[str]:
    accelerated, kind = twin(module), type(module).__name__
    if "forward" in vars(module):
        reason = "its forward has been replaced"
    title = f"{names[id(module)]} ({kind})" if names.get(id(module)) else kind
    is_twin = isinstance(accelerated, Twin)
    latest = accelerated._captures.latest if is_twin else None
    if latest and latest.run:
        yield f"{title}: captured" + (f" by itself, because {reason}" if reason else "")
        lines = [line for step in latest.steps for line in _step(step, names)]
    else:
        if reason := (latest and latest.reason) or reason:
            yield f"{title}: not captured, because {reason}"
        elif is_twin and "forward" not in vars(type(accelerated)):
            yield f"{title}: convpool's layer"
        else:
            yield f"{title}: " + ("not called itself" if is_twin else "PyTorch's layer")
        lines = [line for child in module.children() for line in _module(child, names, "")]
    yield from (f"  {line}" for line in lines)


def _step(step: Step, names: dict[int, str]) -> Iterator[str]:
    if step.reason:
        yield from _module(step.calls[0][0], names, step.reason)
        return
    calls = [f"{names.get(id(owner), '')}:{name}".lstrip(":") for owner, name in step.calls]
    label = f"{step.kind:<9}"
    yield from textwrap.wrap(
        ", ".join(calls), 96, initial_indent=label, subsequent_indent=" " * len(label)
    )
