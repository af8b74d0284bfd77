"""Which work the Triton kernels take, and which of it they take without being asked."""

import os
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from convpool.geometry import Convolution, Pooling

# A name goes in here once `make check-gpu` has shown it right, and faster than PyTorch, on a real
# GPU: "filter", "thin", "depthwise", "pool", "block" (fused, in `accelerate`) or "graph" (the
# trainer's replay). None has run on one yet.
PROVEN: frozenset[str] = frozenset()

# Beyond this many weights for each cell of a window and group, matrix products are the better way.
MOST_CHANNEL_PAIRS = 256


def family(geometry: Convolution | Pooling) -> str | None:
    """None for a wide dense layer."""
    if isinstance(geometry, Pooling):
        return "pool"
    inputs, outputs = geometry.weight_shape[1], geometry.out_channels // geometry.groups
    if inputs * outputs > MOST_CHANNEL_PAIRS:
        return None
    if inputs == outputs == 1 and geometry.groups <= 3:
        return "filter"
    return "thin" if geometry.groups == 1 else "depthwise"


def is_default(name: str) -> bool:
    return name in PROVEN and has_triton()


def can_run_on(device: torch.device) -> bool:
    """Triton's interpreter runs the same kernels on the CPU, slowly."""
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return has_triton() and (device.type == "cuda" or interpreted)


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


class Activation(NamedTuple):
    """What a block applies between its convolution and its pooling."""

    name: str
    low: float = 0.0  # the limits of "clamp"
    high: float = 6.0
