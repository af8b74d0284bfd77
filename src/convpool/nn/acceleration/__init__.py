"""Running a user's model, with its own parameters, as a few fused programs.

`twins` makes the object that the user holds. At each call, `forward` finds a `capture` whose guards
hold, or makes one: the forward runs in a `sandbox` while a `tracer` records it, and the `layers`
in the graph, however they are spelt (`idioms`), are gathered into segments.
"""

from typing import TypeVar

from torch.nn import Module

from convpool.geometry.arguments import one_of
from convpool.nn.acceleration.report import describe
from convpool.nn.acceleration.twins import LAYERS, twin
from convpool.ops.on_gpu import POOL_ALGORITHMS

__all__ = ["accelerate", "describe"]

M = TypeVar("M", bound=Module)


def accelerate(model: M, *, algorithm: str | None = None) -> M:
    """Return the same model, with the same parameters and results, running fused on our kernels.

    The two share all their state, so either may be trained, saved, hooked or changed. `model`
    itself goes on running as before. `convpool.describe` says what was fused.

    `algorithm="triton"` selects our GPU kernels for the model's layers, and "auto" undoes that.
    """
    if not isinstance(model, Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if algorithm is not None:
        one_of("algorithm", algorithm, POOL_ALGORITHMS)
        for module in model.modules():
            if isinstance(module, LAYERS):
                vars(module)["algorithm"] = algorithm  # PyTorch's own layers ignore it
    return twin(model)
