"""What `freeze` returns: a private copy of a model, and a program for each kind of call."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from threading import RLock
from typing import Any, Self
from weakref import ref

import torch
from torch import Tensor, nn
from torch._C import _get_dispatch_mode, _TorchDispatchModeKey
from torch.utils.weak import WeakTensorKeyDictionary

from convpool.nn.freezing.capture import CaptureError, capture, explain
from convpool.nn.freezing.inputs import Dimension, Signature, read_call
from convpool.nn.freezing.program import Program

REMEMBERED_CALLS = 64

_CAPTURING = RLock()  # torch.export keeps its state in globals
_FAKE = _TorchDispatchModeKey.FAKE


class Snapshot(nn.Module):
    """A model for inference alone. It takes the model's arguments and returns its results."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training = False
        # In a helper, the copy is out of reach of `parameters`, `train` and `load_state_dict`.
        self._programs = _Programs(_private_copy(model))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # While any thread exports, nn.Module.__call__ is the tracer's.
        return self._call_impl(*arguments, **keywords)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            if torch.compiler.is_dynamo_compiling() or _get_dispatch_mode(_FAKE):
                return self._programs.model(*arguments, **keywords)  # a tracer wants the layers
            signature, tensors = read_call(arguments, keywords)
            return self._programs.find(signature)(tensors)

    def describe(self, *arguments: Any, **keywords: Any) -> str:
        """What such a call runs: each network's kernels, and the operators left to PyTorch."""
        signature, tensors = read_call(arguments, keywords)
        program = self._programs.find(signature)
        with torch.no_grad():
            return program.describe(tensors)

    def train(self, mode: bool = True) -> Self:
        return self  # a larger model that holds a snapshot can still be trained

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `double` and their kin convert the copy, and the next call captures it anew."""
        model = self._programs.model
        if any(fn(tensor) is not tensor for tensor in (*model.parameters(), *model.buffers())):
            self._programs = _Programs(model._apply(fn))
        return self

    def extra_repr(self) -> str:
        return type(self._programs.model).__name__


class _Programs:
    """Captures the model again whenever a call fits none of the programs so far.

    Sizes that have varied are left free, so that one more program usually serves all the rest.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.find = lru_cache(REMEMBERED_CALLS)(self._find)
        self.made: list[ref[Program]] = []  # each lives as long as `find` remembers it
        self.seen: dict[Dimension, int] = {}  # the first size of each dimension
        self.varied: set[Dimension] = set()
        self.fixed: set[Dimension] = set()  # those that the model needs as plain numbers
        self.own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self.copies = WeakTensorKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Programs, (self.model,)

    def _find(self, signature: Signature) -> Program:
        if program := self._fitting(signature):
            return program
        with _CAPTURING:
            if program := self._fitting(signature):  # made while this thread waited
                return program
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                program = self._make(signature)
            self.made = [*map(ref, self._alive()), ref(program)]
            return program

    def _alive(self) -> list[Program]:
        return [program for reference in self.made if (program := reference())]

    def _fitting(self, signature: Signature) -> Program | None:
        return next((program for program in self._alive() if program.accepts(signature)), None)

    def _make(self, signature: Signature) -> Program:
        sizes = signature.sizes
        varied = self.varied | {d for d, size in sizes.items() if size != self.seen.get(d, size)}
        free = {d for d in varied - self.fixed if sizes.get(d, 0) > 1}
        program = None
        if free:
            with suppress(Exception):  # if it matters, the plainer attempt will fail too
                program = self._program(signature, free)
        try:
            program = program or self._program(signature, set())
        except Exception as error:
            failure = error
        else:
            self.seen, self.varied = sizes | self.seen, varied
            self.fixed |= free - program.free
            return program
        raise explain(self.model, signature, failure) from failure

    def _program(self, signature: Signature, free: set[Dimension]) -> Program:
        known = [part for program in self._alive() for part in program.parts.values()]
        return Program(signature, capture(self.model, signature, free, self._keep), known)

    def _keep(self, tensor: Tensor) -> Tensor:
        """A tensor that the model reaches through a closure or a global was not copied with it."""
        if id(tensor) in self.own:
            return tensor.detach()
        if tensor not in self.copies:
            self.copies[tensor] = tensor.detach().clone()
        return self.copies[tensor]


def _private_copy(model: nn.Module) -> nn.Module:
    for name, module in model.named_modules():
        where = name or type(model).__name__
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(f"{where} is TorchScript: freeze the model that it was made from")
        if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
            raise CaptureError(f"the lazy layer {where} has no weights yet: call the model first")
    # deepcopy refuses a tensor with a history, such as weight_norm leaves or a hook has saved.
    held = (attribute for module in model.modules() for attribute in vars(module).values())
    with torch.inference_mode(False):
        detached = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor)}
        try:
            copy = deepcopy(model, detached)
        except (TypeError, RuntimeError) as error:
            raise CaptureError(f"cannot copy {type(model).__name__}: {error}") from error
        copy.eval()
        return copy.requires_grad_(False)
