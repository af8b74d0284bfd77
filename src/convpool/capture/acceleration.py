"""Running a user's model, with its own parameters, as a few fused programs."""

from typing import TypeVar

import torch
from torch.nn import Module

from convpool.capture.captures import Capturer
from convpool.capture.runner import Runner
from convpool.capture.twins import Twin, original, twin
from convpool.geometry.arguments import one_of
from convpool.ops.on_gpu import POOL_ALGORITHMS

M = TypeVar("M", bound=Module)


def accelerate(model: M, *, algorithm: str | None = None) -> M:
    """Return the same model, with the same parameters and results, running fused on our kernels.

    The two share all their state, so either may be trained, saved, hooked or changed. `model`
    itself goes on running as before. `convpool.describe` says what was fused.

    `algorithm="triton"` selects our GPU kernels for the layers of the result, and "auto" leaves the
    choice to us whatever the layers ask for.
    """
    if not isinstance(model, Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if algorithm is not None:
        one_of("algorithm", algorithm, POOL_ALGORITHMS)
    if isinstance(model, torch.jit.ScriptModule) or (isinstance(model, Twin) and not algorithm):
        return model
    return twin(original(model), Runner(Capturer(algorithm), is_root=True))
