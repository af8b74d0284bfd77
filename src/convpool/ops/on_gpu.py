"""Which calls go to the Triton kernels."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from convpool import cpu
from convpool.geometry import Convolution
from convpool.gpu import families

TRITON = "triton"
ALGORITHMS = (*cpu.ALGORITHMS, TRITON)
POOL_ALGORITHMS = ("auto", TRITON)
UNPROVEN = (
    "convpool's kernel for this has not been shown faster on a GPU; algorithm='triton' selects it"
)


def may_take(algorithm: Any) -> bool:
    """Whether a call on CUDA tensors is worth a closer look."""
    return algorithm == TRITON or (algorithm == "auto" and bool(families.PROVEN))


def for_triton(step: Any) -> Any:
    """This pass on the Triton kernels, or the reason to leave it to PyTorch."""
    geometry = step.geometry
    family = families.family(geometry)
    if family is None:
        return "wide dense layers stay with cuDNN, which uses TF32 if PyTorch's settings allow it"
    if isinstance(geometry, Convolution) and geometry.padding_mode != "zeros":
        return "the Triton kernels pad only with zeros"
    if step.algorithm != TRITON and not families.is_default(family):
        return UNPROVEN
    return replace(step, algorithm=TRITON)


def planners(algorithm: str) -> ModuleType:
    """The module whose `plan_conv` and so on serve this algorithm."""
    if algorithm != TRITON:
        return cpu
    if not families.has_triton():
        raise ValueError("algorithm='triton' needs Triton, which is in convpool's gpu extra")
    from convpool.gpu import plans  # late: Triton is optional

    return plans
