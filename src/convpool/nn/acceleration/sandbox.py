"""Running a user's forward so that all it reads is noted, and nothing it does has any effect.

The forward meets no real object. Its `self`, its globals and its closure hand it constants, which
are guarded; tensors, which are recorded; or stand-ins, which do the same in their turn. Whatever
cannot be treated so, such as `print` or `random.random`, is refused before it runs.
"""

import builtins
import dis
import enum
import numbers
import operator
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import lru_cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import is_parametrized

from convpool.nn.acceleration.shapes import example, like
from convpool.nn.acceleration.tracer import CONSTANTS, Probe, Tracer, Value, refuse
from convpool.ops.dispatch import OPERATORS

_ABSENT = object()
_LONGEST = 1024  # items in a list or dict, each of which is checked at every call
_PURE = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, getattr, hasattr, int),
    *(iter, len, list, map, max, min, next, pow, range, reversed, round, set, slice, sorted, str),
    *(sum, tuple, zip, torch.Size, torch.device, torch.jit.is_scripting),
)
_PURE_IDS = frozenset(map(id, _PURE))
_PURE_HOMES = ("math", "_operator", "torch.nn.modules.utils", "torch.nn.modules.container")
_FORBIDDEN = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "it sets an attribute"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "it sets a global variable"),
    "PUSH_EXC_INFO": "it has a `with` or a `try`",
    "IMPORT_NAME": "it imports a module",
    "MATCH_CLASS": "it has a `match`",
    "MATCH_SEQUENCE": "it has a `match`",
    "MATCH_MAPPING": "it has a `match`",
}


def original(module: Any) -> Any:
    """The module of which this is an accelerated twin, or else the argument."""
    return module._twin_of if hasattr(type(module), "_twin_of") else module


def is_constant(value: Any) -> bool:
    if issubclass(type(value), tuple | frozenset):
        return all(map(is_constant, value))
    return type(value) in CONSTANTS or issubclass(type(value), enum.Enum)


class Sandbox:
    """`call_module(module, *args, **kwargs)` is what happens when the forward calls a module."""

    def __init__(self, tracer: Tracer, call_module: Callable[..., Any]) -> None:
        self.tracer, self.call_module = tracer, call_module
        # Whether the current forward may have read something that other Python could change.
        self.is_sensitive = False
        self.tensors: dict[Any, Value] = {}
        self._stand_ins: dict[int, StandIn] = {}

    def read(self, owner: Any, name: str, start: Any = None) -> Any:
        """`owner.name`. A method is looked for in `start` if it is given, as by `super`."""
        key = id(owner), name, start and start.__thisclass__
        found = getattr(type(owner), name, None)
        if isinstance(found, property) and not start:
            self.tracer.guard(key, partial(getattr, type(owner), name, None))
            if isinstance(owner, Module) and is_parametrized(owner, name):
                return self.tracer.state(partial(getattr, owner, name), name)
            return self.disguise(found.fget)(self.disguise(owner))
        fetch = partial(getattr, start or owner, name, _ABSENT)
        for kind in ("_parameters", "_buffers", "_modules") if isinstance(owner, Module) else ():
            if name in (store := getattr(owner, kind)):  # ten times as quick as through getattr
                self.tracer.guard((id(owner), kind, None), partial(getattr, owner, kind))
                fetch = partial(store.get, name, _ABSENT)
        was_sensitive = self.is_sensitive
        value = self.look(key, fetch, name)
        if name in ("training", "_modules"):
            self.is_sensitive = was_sensitive
        if value is _ABSENT:
            raise AttributeError(f"{type(owner).__name__} has no attribute {name!r}")
        return value

    def look(self, key: Any, fetch: Probe, name: str = "") -> Any:
        """Guard what `fetch` returns, and give what the forward is to see in its place."""
        value = fetch()
        if isinstance(value, Tensor):
            self.is_sensitive |= not isinstance(value, Parameter)
            size, dtype = value.shape, value.dtype
            if not _is_like(fetch, size, dtype):
                refuse(f"it uses a {type(value).__name__}")
            self.tracer.guard(("tensor", key), partial(_is_like, fetch, size, dtype))
            if key not in self.tensors:
                self.tensors[key] = self.tracer.state(fetch, name, like(value))
            return self.tensors[key]
        if isinstance(value, MethodType | BuiltinFunctionType) and fetch() is not value:
            self.tracer.guard(key, lambda: type(now := fetch()) is type(value) and now == value)
        else:
            self.tracer.guard(("value", key), fetch)
        return self.disguise(value)

    def disguise(self, value: Any) -> Any:
        if value is _ABSENT or is_constant(value) or isinstance(value, list | tuple | dict):
            self.is_sensitive = True
            return value if value is _ABSENT or is_constant(value) else self._contents(value)
        if isinstance(value, np.generic) and isinstance(value, numbers.Number):
            return self.disguise(value.item())
        if isinstance(value, Tensor):
            return self.look(id(value), lambda: value)
        if id(value) in _PURE_IDS:
            return value
        value = original(value)
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = StandIn(self, value)
        return self._stand_ins[id(value)]

    def _contents(self, value: Any) -> Any:
        """A copy that cannot be changed, of a list, tuple or dict."""
        if len(value) > _LONGEST:
            refuse(f"it reads a {type(value).__name__} of {len(value)} items")
        if isinstance(value, dict):
            keys = list(value)
            if not is_constant(tuple(keys)):
                refuse("it reads a dict whose keys are objects")
            self.tracer.guard(("keys", id(value)), lambda: list(value) == keys)
        else:
            keys = list(range(len(value)))
            self.tracer.guard(("keys", id(value)), lambda: len(value) == len(keys))
        items = [self.look((id(value), k), partial(operator.getitem, value, k)) for k in keys]
        if isinstance(value, dict):
            return immutable_dict(zip(keys, items, strict=True))
        return tuple(items) if isinstance(value, tuple) else immutable_list(items)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call what a stand-in stands for."""
        home = getattr(function, "__module__", None) or ""
        if isinstance(function, Module) or _is_unseen(function):
            return self.call_module(function, *args, **kwargs)
        if isinstance(function, MethodType):
            return self.call(function.__func__, self.disguise(function.__self__), *args, **kwargs)
        if isinstance(function, partial):
            given = *self.disguise(function.args), *args
            return self.call(function.func, *given, **self.disguise(function.keywords) | kwargs)
        if function is isinstance:
            return _isinstance(*args)
        if isinstance(function, FunctionType | BuiltinFunctionType):
            if home in _PURE_HOMES:
                return function(*args, **kwargs)
            is_torch = home.split(".")[0] == "torch" and not home.startswith("torch.nn.modules")
            if is_torch or function in OPERATORS:
                return self.tracer.call(function, *args, **kwargs)
        if not isinstance(function, FunctionType):
            refuse(f"it calls {getattr(function, '__name__', type(function).__name__)}")
        if function.__name__ == "_check_input_dim" and example(args[1].node) is None:
            check = partial(function, _secret(args[0])[1])
            self.tracer.run(check, args[1]).node.meta["checks_rank"] = True
            return None
        return self._confine(function, args)(*args, **kwargs)

    def _confine(self, function: FunctionType, args: tuple[Any, ...]) -> FunctionType:
        """A copy of a Python function, with disguised globals, closure and defaults."""
        code = function.__code__
        self.is_sensitive |= _inspect(code, code.co_freevars)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        seen = {n: self.look(id(c), partial(getattr, c, "cell_contents")) for n, c in cells.items()}
        scope = _Globals(self, function.__globals__)
        scope["super"] = partial(_Super, seen.get("__class__"), args[0] if args else None)
        defaults = tuple(map(self._default, function.__defaults__ or ()))
        copy = FunctionType(code, scope, None, defaults, tuple(map(CellType, seen.values())))
        keywords = function.__kwdefaults__ or {}
        copy.__kwdefaults__ = {name: self._default(value) for name, value in keywords.items()}
        return copy

    def _default(self, value: Any) -> Any:
        return value if is_constant(value) else self.disguise(value)


class StandIn:
    """Takes the place of a module, a function, or any other object."""

    def __init__(self, sandbox: Sandbox, real: Any) -> None:
        object.__setattr__(self, "secret", (sandbox, real))

    def __getattribute__(self, name: str) -> Any:
        sandbox, real = _secret(self)
        return real.__class__ if name == "__class__" else sandbox.read(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse("it sets an attribute")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, real = _secret(self)
        return sandbox.call(real, *args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        sandbox, real = _secret(self)
        if isinstance(index, slice) and isinstance(real, Module):
            sandbox.read(real, "_modules")
            return sandbox.disguise(real[index])  # type: ignore[index]
        return _special(self, "__getitem__", index)

    def __iter__(self) -> Any:
        return _special(self, "__iter__")

    def __len__(self) -> int:
        return _special(self, "__len__")

    def __contains__(self, item: Any) -> bool:
        return _special(self, "__contains__", item)

    def __bool__(self) -> bool:
        kind = type(_secret(self)[1])
        if hasattr(kind, "__bool__"):
            return _special(self, "__bool__")
        return not hasattr(kind, "__len__") or len(self) > 0

    def __eq__(self, other: object) -> bool:
        if any(x.__class__.__eq__ is not object.__eq__ for x in (self, other) if x is not None):
            refuse(f"it compares a {self.__class__.__name__}")
        return self is other

    def __str__(self) -> str:
        refuse(f"it formats a {self.__class__.__name__}")

    __hash__ = object.__hash__


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        self.sandbox, self.real = sandbox, real

    def __missing__(self, name: str) -> Any:
        fetch = partial(self.real.get, name, getattr(builtins, name, _ABSENT))
        value = self.sandbox.look((id(self.real), name), fetch)
        return refuse(f"{name} is not defined") if value is _ABSENT else value


class _Super:
    """`super()`, or `super(kind, self)` if these follow the method's own class and object."""

    def __init__(self, *args: Any) -> None:
        self.secret = args[-2:]

    def __getattribute__(self, name: str) -> Any:
        (sandbox, kind), (_, real) = map(_secret, _secret(self))
        return sandbox.read(real, name, start=super(kind, real))


def _secret(stand_in: Any) -> Any:
    return object.__getattribute__(stand_in, "secret")


def _special(stand_in: StandIn, name: str, *args: Any) -> Any:
    sandbox, real = _secret(stand_in)
    if not isinstance(getattr(type(real), name, None), FunctionType):
        refuse(f"it looks into a {type(real).__name__}")
    return sandbox.read(real, name)(*args)


def _isinstance(value: Any, kinds: Any) -> bool:
    if type(kinds) is tuple:
        return any(_isinstance(value, kind) for kind in kinds)
    real = _secret(kinds)[1] if type(kinds) is StandIn else kinds
    if type(value) is not Value:
        return isinstance(value, real)
    if real is not Tensor and issubclass(real, Tensor):
        refuse(f"it asks whether a tensor is a {real.__name__}")
    return isinstance(value.known(), real)


def _is_like(fetch: Probe, size: torch.Size, dtype: torch.dtype) -> bool:
    now = fetch()
    return type(now) in (Parameter, Tensor) and now.shape == size and now.dtype is dtype


def _is_unseen(function: Any) -> bool:
    """Whether this is an autograd function or makes a record. Neither can be looked into."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return True
    is_record = is_dataclass(function) or hasattr(function, "_fields")
    return isinstance(function, type) and is_record


@lru_cache(1024)
def _inspect(code: CodeType, outer: tuple[str, ...]) -> bool:
    """Refuse what stand-ins cannot intercept. Return whether the code asks what kind a thing is."""
    if {"__class__", "__dict__", "__setattr__"} & set(code.co_names):
        refuse("it goes behind an object's attributes")
    asks = bool({"getattr", "hasattr"} & set(code.co_names))
    for previous, instruction in pairwise(dis.get_instructions(code)):  # the first is a preamble
        name = instruction.opname
        if name == "IS_OP" and previous.opname != "LOAD_CONST":  # `x.relu_() is x` would be false
            refuse("it compares two objects with `is`")
        if name in _FORBIDDEN:
            refuse(_FORBIDDEN[name])
        if name == "STORE_DEREF" and instruction.argval in outer:
            refuse("it sets a variable of an enclosing function")
        asks |= name == "IS_OP" or name.endswith("_NONE")
    nested = [_inspect(inner, outer) for inner in code.co_consts if isinstance(inner, CodeType)]
    return asks or any(nested)
