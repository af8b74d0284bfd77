"""A module's twin: another object with the very same attributes, whose forward is a runner's.

The two share one `__dict__`, so parameters, hooks and the training mode cannot drift apart. The
twin that the user holds shows the original layers, and twins of the modules that contain them.
A forward that stays in Python is given an inner twin, in which the layers too are twins.
"""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from functools import wraps
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.nn import Module

from convpool.capture.obstacles import is_stock
from convpool.nn import convolution, pooling

_CONVOLUTIONS = convolution.Conv2d, convolution.ConvTranspose2d
_POOLS = pooling.MaxPool2d, pooling.AvgPool2d, pooling.AdaptiveAvgPool2d, pooling.AdaptiveMaxPool2d
LAYERS = tuple(ours.__bases__[0] for ours in _CONVOLUTIONS + _POOLS)  # PyTorch's

_classes: WeakValueDictionary[int, type] = WeakValueDictionary()


def original(module: Any) -> Any:
    return module._original if isinstance(module, Twin) else module


def is_layer(module: Module) -> bool:
    """Whether it contains no modules, or only those that compute its weights."""
    return not module._modules.keys() - {"parametrizations"}


def twin(module: Module, runner: Any, inner: bool = False) -> Any:
    found, kind = runner.twins.get(inner), type(module)
    if found is None or found._original is not module:
        found = object.__new__(_twin_class(kind))
        state = vars(module), module, runner, inner
        for name, value in zip(("__dict__", *Twin.__slots__), state, strict=True):
            object.__setattr__(found, name, value)
        runner.twins[inner] = found
    if found._kind is not kind:  # a parametrisation or a lazy layer has changed its class
        vars(object)["__class__"].__set__(found, _twin_class(kind))
    return found


class Twin(Module):
    __slots__ = ("_original", "_runner", "_is_inner")  # noqa: RUF023
    _original: Module
    _runner: Any
    _is_inner: bool
    _kind: type

    def __init_subclass__(cls) -> None:
        """Keep twins out of any register that the user's class has of its subclasses."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    @property
    def _modules(self) -> Any:  # type: ignore[override]
        return _Children(self)

    def _own_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _child(self, name: str) -> Any:
        child = self._original._modules[name]
        if child is None or isinstance(child, Twin | torch.jit.ScriptModule):
            return child
        if is_layer(child) and not (self._is_inner and _may_gain(child)):
            return child
        return twin(child, self._runner.child(name), self._is_inner)

    def __getattr__(self, name: str) -> Any:
        if name in self._original._modules:
            return self._child(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, _Children):
            value = value.parent._original._modules
        elif name == "_modules":
            value = {key: original(child) for key, child in value.items()}
        setattr(self._original, name, original(value))
        if name == "__class__":
            vars(object)["__class__"].__set__(self, _twin_class(value))

    def __eq__(self, other: object) -> bool:
        """A hook is handed the twin, and may look it up in a dict of the original modules."""
        return self._original is original(other)

    def __hash__(self) -> int:
        return hash(self._original)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Tools that walk a model often test `type(m) is nn.Conv2d`, so they get the originals."""
        return self._original.named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        """A forward that loops over its children is to call their twins."""
        return super().named_children() if self._is_inner else self._original.named_children()

    def apply(self, fn: Callable[[Module], None]) -> Self:
        self._original.apply(fn)
        return self

    def _like(self, module: Module) -> Any:
        return _new_twin(module, type(self._runner), copy.copy(self._runner.capturer))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_twin, (self._original, type(self._runner), self._runner.capturer)

    def __copy__(self) -> Any:
        return self._like(copy.copy(self._original))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._like(copy.deepcopy(self._original, memo))

    def __prepare_scriptable__(self) -> Module:
        return self._original

    def _replicate_for_data_parallel(self) -> Any:
        return self._original._replicate_for_data_parallel()


def _new_twin(module: Module, runner_class: type, capturer: Any) -> Any:
    return twin(module, runner_class(capturer, is_root=True))


class _Children(MutableMapping[str, Any]):
    """A twin's `_modules`: twins come out, and originals go in."""

    def __init__(self, parent: Twin) -> None:
        self.parent = parent

    def __getitem__(self, name: str) -> Any:
        return self.parent._child(name)

    def __setitem__(self, name: str, module: Any) -> None:
        self.parent._original._modules[name] = original(module)

    def __delitem__(self, name: str) -> None:
        del self.parent._original._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parent._original._modules)

    def __len__(self) -> int:
        return len(self.parent._original._modules)


def _may_gain(layer: Module) -> bool:
    return isinstance(layer, (*LAYERS, nn.Linear)) or not is_stock(layer)


def our_layer(kind: type) -> type | None:
    """Our class for a layer of PyTorch's, if there is one."""
    convolutions = [ours for ours in _CONVOLUTIONS if issubclass(kind, ours.__bases__)]
    pools = [ours for ours in _POOLS if kind in ours.__bases__ or issubclass(kind, ours)]
    return next(iter(convolutions + pools), None)


def _algorithm(layer: Twin) -> str:
    return layer._runner.capturer.algorithm or vars(layer).get("algorithm", "auto")


def _twin_class(kind: Any) -> type:
    if found := _classes.get(id(kind)):
        return found

    @wraps(kind.forward, assigned=("__name__", "__doc__"))
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it cannot follow a twin to its children
            return kind.forward(self._original, *args, **kwargs)
        return self._runner.call(self._original, args, kwargs)

    members = {"_kind": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
    members["forward"] = forward
    bases: tuple[type, ...] = () if kind is Module else (kind,)
    if ours := our_layer(kind):
        members["algorithm"] = property(_algorithm)
        if not issubclass(kind, ours):
            # Ours goes between a user's subclass and PyTorch's layer, where `super()` finds it.
            bases = (ours,) if kind in ours.__bases__ else (kind, ours)
    return _classes.setdefault(id(kind), type(kind)(kind.__name__, (Twin, *bases), members))
