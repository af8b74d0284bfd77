"""Choosing, at each call of a module, between a captured forward and its own."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import _has_any_global_hook

from convpool.internals import is_watched
from convpool.nn.acceleration.capture import Capture, capture
from convpool.nn.acceleration.sandbox import is_constant

_SHAPES = 128  # the sets of input shapes that are remembered
_VARIANTS = 6  # and for each, the states: training or not, hooked or not
# A model that changes at every step would spend its time being captured. So once it has been
# captured `_BURST` times in quick succession, it is captured only every `_PRICE` calls.
_BURST, _PRICE = 16, 50


class Captures:
    """The captured forwards of one module."""

    def __init__(self, module: Module, twin: Callable[[Module], Module]) -> None:
        self.module, self.twin = module, twin
        self.latest: Capture | None = None
        self._variants: Any = lru_cache(_SHAPES)(lambda shapes: deque(maxlen=_VARIANTS))
        self._credit = _BURST * _PRICE

    def call(self, python: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Do what `python(*args, **kwargs)` does."""
        values = (*args, *kwargs.values())
        tensors = [value for value in values if type(value) in (Tensor, Parameter)]
        constants = [value for value in values if type(value) not in (Tensor, Parameter)]
        if reason := _reason_for_python(tensors, constants):
            found = Capture((), (), reason=reason)
        else:
            shapes = tuple((tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in tensors)
            # repr tells 1 from 1.0 and from True.
            options = tuple(map(type, values)), tuple(kwargs), repr(constants)
            found = self._find(self._variants(shapes), options, args, kwargs)
        self.latest = found
        return found.run(*tensors) if found.run else python(*args, **kwargs)

    def _find(self, variants: Any, options: Any, args: Any, kwargs: dict[str, Any]) -> Capture:
        self._credit = min(self._credit + 1, _BURST * _PRICE)
        for known, found in tuple(variants):
            if known == options and found.holds():
                return found
        if variants:
            if self._credit < _PRICE:
                return Capture((), (), reason="its attributes or arguments keep changing")
            self._credit -= _PRICE
        found = capture(self.module, args, kwargs, self.twin)
        variants.appendleft((options, found))
        return found


def _reason_for_python(tensors: list[Tensor], constants: list[Any]) -> str:
    if _has_any_global_hook():
        return "a global hook is registered"
    if is_watched():
        return "a tracer or a mode is watching"
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    for t in tensors:
        if not (t.is_cpu or t.is_cuda) or t.layout is not torch.strided or t.is_nested:
            return "an input is not a dense tensor on the CPU or on CUDA"
    if not all(map(is_constant, constants)):
        return "an argument is neither a plain tensor nor a constant"
    if len(set(map(id, tensors))) < len(tensors):
        return "it is given one tensor twice"
    return ""
