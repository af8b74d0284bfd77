"""Running a replica, with a step noted for each layer and for each function called between them."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from convpool.ops.dispatch import OPERATORS
from convpool.teach.summarizing.flow import Extents, Flow, OperatorWork, tensors_in
from convpool.teach.summarizing.misfits import (
    Misfit,
    check_call,
    explain_failure,
    warn_of_mixing,
    window_rank,
)
from convpool.teach.summarizing.replica import replicate
from convpool.teach.summarizing.table import LayerRow, Summary


@dataclass
class ModuleCall:
    name: str
    kind: str
    shape: tuple[int, ...]
    extents: Extents
    multiply_adds: int
    weights: set[Tensor]
    is_heavy: bool  # it slides a window or multiplies matrices


@dataclass
class Frame:
    """A module whose forward is running."""

    name: str
    module: nn.Module
    start: int  # the number of steps before it
    calls_modules: bool = False
    kind: str = field(init=False)

    def __post_init__(self) -> None:
        self.kind = kind_of(self.module)

    @property
    def is_standard(self) -> bool:
        home = getattr(type(self.module).forward, "__module__", "")
        return home.startswith(("torch.nn.", "convpool.nn.")) and not self.calls_modules


class Trace(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: list[Tensor], device: str) -> None:
        super().__init__()
        self.kind = kind_of(model)
        self.model, copies = replicate(model, device)
        self.inputs, self.arguments = inputs, [_filled(x, device) for x in inputs]
        self.flow = Flow(self.arguments, set(self.model.parameters()), copies)
        self.flow.after_operator = self._after_operator
        self.steps: list[ModuleCall] = []
        self.results: list[tuple[str, tuple[int, ...], list[Tensor]]] = []  # name, shape, marks
        self.frames: list[Frame] = []
        self.notes: list[str] = []
        self.function = ""  # the one that is running, or that failed
        self.error: Exception | None = None
        self.lacks_batch = inputs[0].dim() == 1
        self._names = {id(module): name for name, module in self.model.named_modules()}
        for name, module in self.model.named_modules():
            if "parametrizations" not in name and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._enter, prepend=True)
                module.register_forward_hook(self._leave)

    @property
    def progress(self) -> tuple[bool, bool, int]:
        """How well the input suited the model."""
        return not self.error, not self.lacks_batch, len(self.steps)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch.ScriptMethod | torch.jit.ScriptFunction):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "forward")
        if name == "__get__":  # a property, such as x.T
            name = getattr(func.__self__, "__name__", name)
        self.function = name
        x = next(iter(tensors_in((args, kwargs))), None)
        origin = None if x is None else self.flow.origins.get(x)
        if x is not None and origin and window_rank(name) and not self.flow.slid:
            self.lacks_batch |= self.inputs[0].dim() == x.dim() <= window_rank(name) + 1
        check_call(name, args, kwargs, origin.unflattened if origin else ())
        try:
            result = _call_simply(func, args, kwargs)
        except (RuntimeError, ValueError) as error:
            raise explain_failure(name, args, kwargs) or error from None
        self._note(name.strip("_"), result)
        if origin and (warning := warn_of_mixing(name, x, result)):
            self.notes.append(warning)
        self.function = ""
        return result

    def _after_operator(self, name: str) -> None:
        if not self.function:  # TorchScript calls operators directly
            self._note(name.strip("_"), None)

    def _note(self, kind: str, result: Any) -> None:
        work, self.flow.work = self.flow.work, OperatorWork()
        if work.output is not None or work.multiply_adds:
            name = self.frames[-1].name if self.frames else ""
            is_heavy = work.has_window or work.multiply_adds > 0
            found = self._measure((result, work.output))
            self.steps.append(
                ModuleCall(name, kind, *found, work.multiply_adds, work.weights, is_heavy)
            )

    def _measure(self, result: Any) -> tuple[tuple[int, ...], Extents]:
        for tensor in tensors_in(result):
            origin = self.flow.origins.get(tensor)
            return tuple(tensor.shape), origin.extents if origin else ()
        return (), ()

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self.frames:
            self.frames[-1].calls_modules = True
        self.function = ""
        self.frames.append(Frame(self._names.get(id(module), ""), module, len(self.steps)))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        """Merge the steps of a module that is one layer."""
        while (frame := self.frames.pop()).module is not module:
            pass  # a module that raised, and whose caller went on
        if isinstance(result, Tensor):
            origin = self.flow.origins.get(result)
            self.results.append((frame.name, tuple(result.shape), origin.marks if origin else []))
        steps = self.steps[frame.start :]
        is_simple = self.frames and not frame.calls_modules and sum(s.is_heavy for s in steps) < 2
        if frame.is_standard or is_simple:
            weights = set(module.parameters(recurse=False)).union(*(s.weights for s in steps))
            work = sum(step.multiply_adds for step in steps)
            merged = ModuleCall(frame.name, frame.kind, *self._measure(result), work, weights, True)
            self.steps[frame.start :] = [merged]
            for tensor in tensors_in(result):
                self.flow.made_of.pop(tensor, None)  # its weights have their row now

    def summary(self, notes: tuple[str, ...]) -> Summary:
        notes, rank = (*self.notes, *notes), self.flow.rank
        axes = range(2, rank) if rank > 3 and self.flow.slid <= set(range(2, rank)) else ()
        axes = axes or sorted(self.flow.slid)  # type: ignore[assignment]
        weights = {weight for weight in self.model.parameters() if not is_lazy(weight)}
        layers, counted = [], set[Tensor]()
        error = self._describe_error()
        for step in self.steps:
            own = step.weights & weights
            field: Any = tuple(step.extents[a] for a in axes) if len(step.extents) == rank else ()
            counts = _count(own - counted), step.multiply_adds
            known = field if field and None not in field else None
            layers.append(
                LayerRow(step.name, step.kind, step.shape, *counts, known, bool(own & counted))
            )
            counted |= own
        if (unused := _count(weights - counted)) and not error:
            notes += (f"{unused:,} of the parameters belong to no row above.",)
        trainable = _count({weight for weight in weights if weight.requires_grad})
        shapes = tuple(tuple(x.shape) for x in self.inputs)
        return Summary(self.kind, shapes, tuple(layers), _count(weights), trainable, error, notes)

    def _describe_error(self) -> str | None:
        if self.error is None:
            return None
        place, subject = "", self.function.strip("_") or self.kind
        if self.frames:
            frame = self.frames[-1]
            place = f"At layer {frame.name}: " if frame.name else ""
            if frame.is_standard or not self.function:
                subject = frame.kind
            if frame.is_standard:
                del self.steps[frame.start :]
        if isinstance(self.error, Misfit):
            return f"{place}{subject} {self.error}"
        return f"{place}{subject} raised {type(self.error).__name__}: {self.error}"


def trace(model: nn.Module, inputs: list[Tensor], device: str) -> Trace:
    with _leaving_no_trace(), torch.inference_mode(False):
        found = Trace(model, inputs, device)
        try:
            # Attention is spelt out in matrix products, which can be counted and followed.
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), found.flow, found:
                found.model(*found.arguments)
        except Exception as error:
            found.error = error
    return found


def kind_of(module: nn.Module) -> str:
    return getattr(module, "original_name", type(module).__name__)  # TorchScript keeps it there


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _filled(x: Tensor, device: str) -> Tensor:
    if not x.is_meta or device == "meta":
        return x.to(device, copy=True)
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.dtype)


def _call_simply(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call PyTorch's operators for ours, and pad with zeros where padding would join far edges."""
    if func in OPERATORS:
        options = kwargs | {"padding_mode": "zeros"} if "padding_mode" in kwargs else kwargs
        return OPERATORS[func].stock(*args, *options.values())
    if func is F.pad and kwargs.get("mode") == "circular":
        kwargs = kwargs | {"mode": "constant"}
    return func(*args, **kwargs)


def _count(weights: set[Any]) -> int:
    return sum(weight.numel() for weight in weights)
