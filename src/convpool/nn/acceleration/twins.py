"""A module's twin: another object with the very same attributes, whose forward is ours.

The two share one `__dict__`, so parameters, hooks and the training mode cannot drift apart. They
differ in their class, and in that a twin's children are twins.
"""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from functools import wraps
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch.nn import Module

from convpool.nn import convolution, pooling
from convpool.nn.acceleration.forward import Captures
from convpool.nn.acceleration.sandbox import original

_CONVOLUTIONS = convolution.Conv2d, convolution.ConvTranspose2d
_POOLS = pooling.MaxPool2d, pooling.AvgPool2d, pooling.AdaptiveAvgPool2d, pooling.AdaptiveMaxPool2d
LAYERS = tuple(ours.__bases__[0] for ours in _CONVOLUTIONS + _POOLS)  # PyTorch's

_twins: WeakValueDictionary[int, "Twin"] = WeakValueDictionary()
_classes: WeakValueDictionary[int, type] = WeakValueDictionary()


def twin(module: Any) -> Any:
    """The module's twin, or the module itself if there is nothing in it to speed up."""
    if not isinstance(module, Module) or isinstance(module, Twin | torch.jit.ScriptModule):
        return module
    kind = type(module)
    found = _twins.get(id(module))
    if found is None:
        is_stock = kind.__module__.startswith(("torch.", "convpool.nn."))
        if is_stock and not _our_layer(kind) and not vars(module).get("_modules"):
            return module
        found = object.__new__(_twin_class(kind))
        state: Any = vars(module), module, {}, Captures(module, twin)
        for name, value in zip(("__dict__", *Twin.__slots__), state, strict=True):
            object.__setattr__(found, name, value)
        found = _twins.setdefault(id(module), found)
    if found._kind is not kind:  # a parametrisation or a lazy layer has changed its class
        vars(object)["__class__"].__set__(found, _twin_class(kind))
    return found


class Twin(Module):
    __slots__ = ("_twin_of", "_kept", "_captures")  # noqa: RUF023
    _twin_of: Module
    _kept: dict[str, Module]  # the children's twins live as long as this one
    _captures: Captures
    _kind: type

    def __init_subclass__(cls) -> None:
        """Keep twins out of any register that the user's class has of its subclasses."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._twin_of)

    @property
    def _modules(self) -> Any:  # type: ignore[override]
        return _Children(self)

    def _child(self, name: str) -> Any:
        self._kept[name] = child = twin(self._twin_of._modules[name])
        return child

    def __getattr__(self, name: str) -> Any:
        if name in self._twin_of._modules:
            return self._child(name)
        return getattr(self._twin_of, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, _Children):
            value = value.parent._twin_of._modules
        elif name == "_modules":
            value = {key: original(child) for key, child in value.items()}
        setattr(self._twin_of, name, original(value))
        if name == "__class__":
            twin(self._twin_of)

    def __eq__(self, other: object) -> bool:
        """A hook is handed the twin, and may look it up in a dict of the original modules."""
        return self._twin_of is original(other)

    def __hash__(self) -> int:
        return hash(self._twin_of)

    def apply(self, fn: Callable[[Module], None]) -> Self:
        """`fn` is given the original modules, as it often tests `type(m) == nn.Conv2d`."""
        self._twin_of.apply(fn)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return twin, (self._twin_of,)

    def __copy__(self) -> Any:
        return twin(copy.copy(self._twin_of))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return twin(copy.deepcopy(self._twin_of, memo))

    def __prepare_scriptable__(self) -> Module:
        return self._twin_of

    def _replicate_for_data_parallel(self) -> Any:
        return self._twin_of._replicate_for_data_parallel()


class _Children(MutableMapping[str, Any]):
    """A twin's `_modules`: twins come out, and originals go in."""

    def __init__(self, parent: Twin) -> None:
        self.parent = parent

    def __getitem__(self, name: str) -> Any:
        return self.parent._child(name)

    def __setitem__(self, name: str, module: Any) -> None:
        self.parent._twin_of._modules[name] = original(module)

    def __delitem__(self, name: str) -> None:
        del self.parent._twin_of._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parent._twin_of._modules)

    def __len__(self) -> int:
        return len(self.parent._twin_of._modules)


def _our_layer(kind: type) -> tuple[type, ...]:
    """Our class for a layer of PyTorch's, if there is one."""
    convolutions = [ours for ours in _CONVOLUTIONS if issubclass(kind, ours.__bases__)]
    pools = [ours for ours in _POOLS if kind in ours.__bases__]
    return tuple(ours for ours in convolutions + pools if not issubclass(kind, ours))


def _twin_class(kind: Any) -> type:
    if found := _classes.get(id(kind)):
        return found

    @wraps(kind.forward, assigned=("__name__", "__doc__"))
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it cannot follow a twin to its children
            return kind.forward(self._twin_of, *args, **kwargs)
        python = super(Twin, self).forward
        if torch.compiler.is_compiling():
            return python(*args, **kwargs)
        return self._captures.call(python, args, kwargs)

    ours = _our_layer(kind)
    members = {"_kind": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
    if not (ours and kind.forward is ours[0].__bases__[0].forward):  # type: ignore[attr-defined]
        members["forward"] = forward
    # Our layer goes between a user's subclass and PyTorch's layer, where `super()` finds it.
    bases = ours if ours and kind in ours[0].__bases__ else (kind, *ours)
    if kind is Module:
        bases = ()
    return _classes.setdefault(id(kind), type(kind)(kind.__name__, (Twin, *bases), members))
