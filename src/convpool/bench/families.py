"""The families of shapes, and the speed that each one aims for."""

from enum import StrEnum


class Family(StrEnum):
    FILTER = "filter"  # one to three large planes
    THIN = "thin"  # few channels in or out
    DEPTHWISE = "depthwise"  # depthwise and grouped
    WIDE = "wide3x3"  # stride 1, 32 or more channels, maps from 14×14
    DENSE = "dense"  # the rest: 1×1, strided, dilated, 5×5
    POOL = "pool"
    TRANSPOSED = "transposed"
    ADAPTIVE = "adaptive"


class TimedPass(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"  # forward, then every gradient

    @property
    def label(self) -> str:
        return "forward" if self is TimedPass.FORWARD else "fwd+bwd"


class Layout(StrEnum):
    CONTIGUOUS = "contiguous"
    CHANNELS_LAST = "channels_last"


class Precision(StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


# Geometric means over PyTorch: (forward, forward and backward).
FLOAT32_TARGETS: dict[str, tuple[float, float]] = {
    Family.FILTER: (15, 15),
    Family.THIN: (1.5, 3),
    Family.DEPTHWISE: (2, 4),
    Family.WIDE: (2, 1.8),
    Family.DENSE: (1, 1.2),
    Family.POOL: (4, 3),
}
FLOAT64_TARGET = 3.0
CUDA_FAMILIES, CUDA_TARGET = [Family.FILTER, Family.THIN, Family.DEPTHWISE, Family.POOL], 2.0

# No case may fall below this ratio, unless it is so short that it only times Python.
LOWEST_RATIO = 0.9
SHORTEST_SECONDS = 50e-6


def target(family: str, timed: TimedPass, precision: Precision, device: Device) -> float | None:
    """The geometric mean that a family aims for, if it has one."""
    if device is Device.CUDA:
        return CUDA_TARGET if family in CUDA_FAMILIES else None
    if family not in FLOAT32_TARGETS:
        return None
    if precision is Precision.FLOAT64:
        return FLOAT64_TARGET
    forward, backward = FLOAT32_TARGETS[family]
    return forward if timed is TimedPass.FORWARD else backward
