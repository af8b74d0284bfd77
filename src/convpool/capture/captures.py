"""What capturing a forward gives, what it raises, and how a model's forwards are captured."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import Module

from convpool.capture.lowering import Lowered, Store

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Forward = Callable[[Module, Arguments, Keywords], Any]

OLDEST_PYTORCH = "2.13"


class CaptureError(RuntimeError):
    """The model runs, but cannot be turned into a fixed graph."""


class Refusal(Exception):
    """A forward is to stay in Python. The message completes "not captured, because ..."."""

    def __init__(self, reason: str, place: str = "", *, fails: bool = False) -> None:
        super().__init__(reason)
        self.place = place  # the user's line that is to blame
        self.fails = fails  # whether the forward seems to raise an error on this input


BRANCHES = "it branches on the values in a tensor"


class Capture(NamedTuple):
    holds: Forward  # whether `run` does what the forward would do with these arguments
    run: Forward
    lowered: Lowered | None  # None if the forward calls no operator


class Capturer:
    """Captures the forwards of one accelerated model, whose graphs share one store."""

    freezes = False  # if so, hooks are captured too, and even a single layer is worth capturing

    def __init__(self, algorithm: str | None = None) -> None:
        self.algorithm, self.store = algorithm, Store()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.algorithm,)

    def capture(
        self, module: Module, args: Arguments, kwargs: Keywords, seen: Any, is_root: bool
    ) -> Capture:
        """Raises `Refusal`. `seen` is the module's own dict of the sizes that it has met."""
        return dynamo().capture(module, args, kwargs, seen, self.lower)

    def lower(self, graph: fx.GraphModule, constants: dict[fx.Node, Tensor]) -> Lowered:
        return Lowered(graph, self.store, constants, self.algorithm)


def dynamo() -> Any:
    """Our way into Dynamo, which takes a second to import and so waits until it is needed."""
    if torch.__version__ < OLDEST_PYTORCH:
        raise Refusal(f"capturing needs PyTorch {OLDEST_PYTORCH}, not {torch.__version__}")
    try:
        from convpool.capture import dynamo as module
    except (ImportError, AttributeError) as error:
        raise Refusal(f"this PyTorch lacks what capturing needs: {error}") from error
    return module
