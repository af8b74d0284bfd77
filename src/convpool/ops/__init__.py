"""The functions, and all that lies between them and the kernels.

A function in `functional` hands its parameters to `dispatch`, which has `choose` turn them into a
pass or leaves them to `stock`. The passes are in `convolution` and `pooling`. `autograd` and
`registry` show a pass to PyTorch, and `launch` runs it.
"""

from convpool.ops.functional import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    conv2d,
    conv_transpose2d,
    max_pool2d,
)
from convpool.ops.report import Plan, plan
from convpool.ops.textbook import corr2d, pool2d

__all__ = [
    "Plan",
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "avg_pool2d",
    "conv2d",
    "conv_transpose2d",
    "corr2d",
    "max_pool2d",
    "plan",
    "pool2d",
]
