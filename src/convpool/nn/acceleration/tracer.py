"""Recording a forward pass as a torch.fx graph, with the conditions under which it holds."""

import operator
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import Module
from torch.nn import functional as F

from convpool.nn.acceleration.shapes import example

Probe = Callable[[], Any]

CONSTANTS = frozenset(
    {type(None), type(...), bool, int, float, complex, str, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_VIEWS = ("T", "mT", "data", "device", "real", "imag")
_RESHAPE_IN_PLACE = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"}
    | {"resize_", "resize_as_", "as_strided_", "set_"}
)


class Refusal(Exception):
    """Why a forward has to stay in Python."""


def refuse(reason: str) -> NoReturn:
    raise Refusal(reason)


class Tracer(GraphAppendingTracer):
    """Unlike `torch.fx.Tracer` it patches nothing global, so other threads may go on working."""

    def __init__(self, module: Module) -> None:
        super().__init__(Graph())
        self.owner = module  # whose forward is being recorded
        self.guards: dict[Any, tuple[Probe, Any]] = {}

    def guard(self, key: Any, probe: Probe) -> None:
        """The graph holds only while `probe` returns the very object that it does now."""
        self.guards.setdefault(key, (probe, probe()))

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of a function, or of the method that a string names."""
        if target in _DROPOUTS and _drops_nothing(*args, **kwargs):
            return args[0]
        if "out" in kwargs or getattr(target, "__name__", target) in _RESHAPE_IN_PLACE:
            refuse("it may change a tensor's shape in place")
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self.create_proxy(kind, target, args, kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Value":
        """Record a call of something that must not be tried out now."""

        def unseen(*args: Any, **kwargs: Any) -> Any:  # torch.fx writes calls of functions only
            return function(*args, **kwargs)

        value = self.call(unseen, *args, **kwargs)
        value.node.meta["example"] = None
        return value

    def state(self, fetch: Probe, name: str, tensor: Tensor | None = None) -> "Value":
        """A parameter or buffer, fetched at each call so that it may be replaced."""
        value = self.run(fetch)
        value.node.meta.update(is_state=True, fetch=fetch, name=name, example=tensor)
        return value

    def proxy(self, node: Node) -> "Value":
        node.meta["owner"] = self.owner
        return Value(node, self)

    def create_arg(self, a: Any) -> Any:
        if type(a) not in CONSTANTS and not issubclass(type(a), _ARGUMENTS):
            refuse(f"it passes on or returns a {a.__class__.__name__}")
        return super().create_arg(a)

    def to_bool(self, obj: Proxy) -> bool:
        refuse("it branches on the values in a tensor")

    def iter(self, obj: Any) -> Iterator[Any]:
        return (obj[index] for index in range(len(obj)))


class Value(Proxy):
    """A tensor in a forward that is being recorded. Its shape is known, and its numbers are not."""

    tracer: Tracer

    def known(self) -> Any:
        found = example(self.node)
        if not isinstance(found, Tensor | tuple | list):
            refuse("it needs a shape or type that is known only when it runs")
        return found

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "dtype"):
            if name in ("shape", "size") and example(self.node) is None:
                return self._later(name)
            return getattr(self.known(), name)
        if name in _VIEWS or (callable(getattr(Tensor, name, None)) and name[0] != "_"):
            return self._later(name)
        if name.startswith("__"):
            raise AttributeError(name)
        refuse(f"it reads a tensor's {name}")

    def _later(self, name: str) -> Any:
        if callable(getattr(Tensor, name)):
            return _Method(self.tracer.call, name, self)
        return self.tracer.call(getattr, self, name)

    def add_(self, *args: Any, **kwargs: Any) -> "Value":
        meta = self.node.meta
        if meta.get("name") == "num_batches_tracked" and not kwargs and type(args[0]) is int:
            # No layer reads batch norm's counter, so counting need not end a segment.
            fetch = meta["fetch"]
            return self.tracer.state(lambda: fetch().add_(*args), "count")
        return self.tracer.call("add_", self, *args, **kwargs)

    def __len__(self) -> int:
        return len(self.known())

    def __str__(self) -> str:
        refuse("it formats a tensor")

    def _apply(self, function: Any, *others: Any) -> "Value":
        return self.tracer.call(function, self, *others)


class _Method(partial[Any]):
    """What is taken for a tensor's method may be another object's field: `x.device.type` is."""

    def _refuse(self, *_: Any) -> NoReturn:
        refuse(f"it tests a {self.args[0]} that is known only when it runs")

    __eq__ = __ne__ = __hash__ = __bool__ = __str__ = _refuse


# torch.fx would turn `x += y` into `x = x + y`, which leaves the other names for x behind.
for _name in (
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"),
    *("iand", "ior", "ixor", "ilshift", "irshift", "setitem"),
):
    setattr(Value, f"__{_name}__", partialmethod(Value._apply, getattr(operator, _name)))

_ARGUMENTS = (Value, tuple, list, dict, slice)


def _drops_nothing(
    input: Any = None, p: Any = 0.5, training: Any = True, inplace: Any = False
) -> bool:
    return type(input) is Value and 0 <= p <= 1 and (p == 0 or not training)
