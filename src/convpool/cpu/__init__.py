"""The CPU kernels, and the plans that put them to work. docs/kernels.md is the guided tour."""

from convpool.cpu.conv.choosing import ALGORITHMS
from convpool.cpu.memory import allocate
from convpool.cpu.peak import peak_flops
from convpool.cpu.plans import (
    plan_conv,
    plan_conv_input_grad,
    plan_conv_weight_grad,
    plan_pool,
    plan_pool_grad,
)
from convpool.simd import Program

__all__ = [
    "ALGORITHMS",
    "Program",
    "allocate",
    "peak_flops",
    "plan_conv",
    "plan_conv_input_grad",
    "plan_conv_weight_grad",
    "plan_pool",
    "plan_pool_grad",
]
