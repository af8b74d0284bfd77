"""Choosing, at each call of a module, between a captured forward and its own.

A forward is captured whole or not at all. If not, it runs in Python on a twin of the module, whose
submodules have runners of their own.
"""

from collections.abc import Hashable
from functools import partial
from itertools import groupby
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Module

from convpool import internals
from convpool.capture import obstacles
from convpool.capture.captures import Arguments, Capture, Capturer, Forward, Keywords, Refusal
from convpool.capture.recomputing import repeatably
from convpool.capture.twins import LAYERS, is_layer, original, twin

# A capture takes as long as hundreds of calls. So a module that has been captured this often is
# captured again only once in `_PRICE` calls, and its least useful capture is then dropped.
MOST_CAPTURES, _PRICE = 12, 500

_CAPTURING = RLock()  # Dynamo does one thing at a time in any case


class Way(NamedTuple):
    """How one call of a module runs."""

    run: Forward
    capture: Capture | None = None
    reason: str = ""  # why the module is not captured
    pieces: tuple["Module | Neighbours", ...] = ()  # what a Sequential is cut into


class Neighbours(NamedTuple):
    """Neighbours in a Sequential, captured together."""

    layers: nn.Sequential
    runner: "Runner"

    def __call__(self, input: Any) -> Any:
        return self.runner.call(self.layers, (input,), {})


class Runner:
    """Runs whichever module holds one place in a model."""

    def __init__(self, capturer: Capturer, is_root: bool = False) -> None:
        self.capturer, self.is_root = capturer, is_root
        self.latest: Way | None = None
        self.children: dict[str, Runner] = {}
        self.twins: dict[bool, Any] = {}  # the user's, and the one that a forward is given
        self.refusals: dict[Hashable, Refusal] = {}
        self._ways: list[Way] = []  # with captures, the latest to be used first
        self._pieces: dict[tuple[str, ...], Neighbours] = {}
        self._sizes: dict[str, Any] = {}
        self._credit = MOST_CAPTURES * _PRICE

    def child(self, name: str) -> "Runner":
        return self.children.get(name) or self.children.setdefault(name, Runner(self.capturer))

    def call(self, module: Module, args: Arguments, kwargs: Keywords) -> Any:
        """Do what `module.forward(*args, **kwargs)` does."""
        return self.choose(module, args, kwargs).run(module, args, kwargs)

    def choose(self, module: Module, args: Arguments, kwargs: Keywords) -> Way:
        self.latest = way = repeatably(self, self._choose, module, args, kwargs)
        return way

    def has_captured(self) -> bool:
        """Whether this runner or one below it has a capture."""
        below = *self.children.values(), *(piece.runner for piece in self._pieces.values())
        return bool(self._ways) or any(runner.has_captured() for runner in below)

    def _choose(self, module: Module, args: Arguments, kwargs: Keywords) -> Way:
        if obstacles.is_being_recorded():
            return Way(_run_original, reason=obstacles.WATCHED)
        if internals.has_global_hook():
            return Way(self._run_twin, reason="a global hook is registered")
        if not internals.is_watched():
            return self._find(module, args, kwargs)
        if not obstacles.is_cpu_the_default_device():
            return Way(self._run_twin, reason=obstacles.WATCHED)
        with internals.without_innermost_mode():
            way = self._choose(module, args, kwargs)
        return way._replace(run=partial(_run_without_mode, way.run)) if way.capture else way

    def _find(self, module: Module, args: Arguments, kwargs: Keywords) -> Way:
        self._credit = min(self._credit + 1, MOST_CAPTURES * _PRICE)
        if way := self._holding(module, args, kwargs):
            return way
        if not self._is_worth_capturing(module):
            return Way(self._run_twin)
        if not self.capturer.freezes:
            for name, reason in obstacles.hooked(module):
                return self._in_python(module, args, kwargs, f"{name} {reason}")
        kind = _kind_of_call(module, args, kwargs)
        if refusal := self.refusals.get(kind):
            return self._in_python(module, args, kwargs, str(refusal))
        if reason := obstacles.in_the_call(module, args, kwargs, self.capturer.algorithm):
            return Way(self._run_twin, reason=reason)
        if self._credit < _PRICE:
            reason = "its attributes, arguments or sizes keep changing"
            return self._in_python(module, args, kwargs, reason)
        with _CAPTURING:  # another thread may have done the work while this one waited
            return self._holding(module, args, kwargs) or self._capture(module, args, kwargs, kind)

    def _holding(self, module: Module, args: Arguments, kwargs: Keywords) -> Way | None:
        ways = self._ways
        for way in ways:
            if way.capture and way.capture.holds(module, args, kwargs):
                if way is not ways[0]:
                    self._put_first(way)
                return way
        return None

    def _put_first(self, way: Way) -> None:
        self._ways = [way, *(other for other in self._ways if other is not way)][:MOST_CAPTURES]

    def _capture(self, module: Module, args: Arguments, kwargs: Keywords, kind: Hashable) -> Way:
        try:
            capture = self.capturer.capture(module, args, kwargs, self._sizes, self.is_root)
        except Refusal as raised:
            refusal = Refusal(str(raised), raised.place)  # without the frames, and their tensors
            if raised.fails:
                return Way(partial(self._try_original, kind, refusal), reason=str(refusal))
            self._remember(kind, refusal)
            return self._in_python(module, args, kwargs, str(refusal))
        self._credit -= _PRICE
        self._put_first(way := Way(capture.run, capture))
        return way

    def _remember(self, kind: Hashable, refusal: Refusal) -> None:
        self._credit -= _PRICE
        self.refusals = dict([*self.refusals.items(), (kind, refusal)][-MOST_CAPTURES:])

    def _try_original(
        self, kind: Hashable, refusal: Refusal, module: Module, args: Arguments, kwargs: Keywords
    ) -> Any:
        """A wrong input gets PyTorch's own error, and is not held against later ones."""
        result = _run_original(module, args, kwargs)
        self._remember(kind, refusal)
        return result

    def _is_worth_capturing(self, module: Module) -> bool:
        if is_layer(module) and obstacles.is_stock(module):
            return self.capturer.freezes and (self.is_root or _has_weights(module))
        return self.is_root or _has_work(module)

    def _in_python(self, module: Module, args: Arguments, kwargs: Keywords, reason: str) -> Way:
        if type(module).forward is not nn.Sequential.forward or len(args) != 1 or kwargs:
            return Way(self._run_twin, reason=reason)
        pieces = tuple(self._cut(module))
        return Way(partial(_run_in_turn, pieces), reason=reason, pieces=pieces)

    def _run_twin(self, module: Module, args: Arguments, kwargs: Keywords) -> Any:
        return twin(module, self, inner=True)._own_forward(*args, **kwargs)

    def _cut(self, sequence: Any) -> list["Module | Neighbours"]:
        """Cut at the layers that have hooks or, if none has, at those that are the user's own."""
        layers = sequence._modules
        apart = {name for name, layer in layers.items() if _holds_hook(layer)}
        apart = apart or {name for name, layer in layers.items() if not _is_all_stock(layer)}
        inner, pieces = twin(sequence, self, inner=True), []
        for is_apart, group in groupby(layers, (apart or set(layers)).__contains__):
            names = tuple(group)
            if is_apart or len(names) == 1:
                pieces += [inner._modules[name] for name in names]
            else:
                pieces.append(self._piece({name: layers[name] for name in names}))
        return pieces

    def _piece(self, layers: dict[str, Any]) -> Neighbours:
        piece = self._pieces.get(tuple(layers))
        if piece is None or piece.layers._modules != layers:
            sequence = nn.Sequential()
            sequence._modules.update(layers)
            runner = piece.runner if piece else Runner(self.capturer)
            piece = self._pieces[tuple(layers)] = Neighbours(sequence, runner)
        return piece


def _run_original(module: Module, args: Arguments, kwargs: Keywords) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _run_without_mode(run: Forward, *call: Any) -> Any:
    with internals.without_innermost_mode():
        return run(*call)


def _run_in_turn(pieces: Any, module: Module, args: Arguments, kwargs: Keywords) -> Any:
    (value,) = args
    for piece in pieces:
        value = piece(value)
    return value


def _kind_of_call(module: Module, args: Arguments, kwargs: Keywords) -> Any:
    """If one call could not be captured, neither will those be that are of its kind."""
    values = tuple(
        (value.dim(), value.dtype) if isinstance(value, Tensor) else _kind_of_value(value)
        for value in (*args, *kwargs.values())
    )
    flags = tuple(value for value in vars(module).values() if type(value) is bool)
    children = tuple(map(type, module._modules.values()))
    return type(module), children, flags, torch.is_grad_enabled(), tuple(kwargs), values


def _kind_of_value(value: Any) -> Any:
    return value if type(value) is bool else type(value)


def _holds_hook(module: Any) -> bool:
    return bool(obstacles.in_calling(module) or any(obstacles.hooked(module)))


def _is_all_stock(module: Any) -> bool:
    return all(map(obstacles.is_stock, original(module).modules()))


def _has_weights(module: Module) -> bool:
    return isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)


def _has_work(module: Module) -> bool:
    """Whether there is a convolution, a pooling or a matrix in it."""
    if isinstance(module, LAYERS):
        return True
    if any(weight is not None and weight.dim() > 1 for weight in module._parameters.values()):
        return True
    return any(child is not None and _has_work(child) for child in module._modules.values())
