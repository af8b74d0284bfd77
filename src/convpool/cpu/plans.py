"""From an operator's geometry and example tensors to a program.

Only the examples' shapes, strides and dtype are read. The program is then called with the address
of each tensor, in the same order, and 0 for one that is absent.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from convpool.cpu.conv.choosing import convolve, convolve_weight_grad
from convpool.cpu.conv.input_grad import input_grad
from convpool.cpu.conv.problem import Problem, sweeps
from convpool.cpu.pool import pooling
from convpool.geometry import Convolution, Pooling
from convpool.simd import Program, Recorder, View, recorder

DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}

# Waking a thread takes a microsecond or two, so each must get at least this many operations.
LEAST_WORK = 60_000
OPERATIONS_PER_ELEMENT = 8  # what moving an element costs, in multiply-adds


def plan_conv(
    conv: Convolution,
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    y: torch.Tensor,
    algorithm: str = "auto",
) -> Program:
    with Recorder(threads_for(operations(conv))) as program:
        source = _images(x, conv.input_shape, conv.groups, "c")
        weights, start = _weights(w, conv), _bias(bias, conv.out_channels, conv.groups)
        target = _images(y, conv.output_shape, conv.groups, "k")
        return program.program(
            convolve(Problem(source, weights, target, sweeps(conv)), start, algorithm)
        )


def plan_conv_input_grad(
    conv: Convolution,
    dy: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    dx: torch.Tensor,
    algorithm: str = "auto",
) -> Program:
    """With a bias, this is a transposed convolution."""
    with Recorder(threads_for(operations(conv))) as program:
        source = _images(dy, conv.output_shape, conv.groups, "c")
        weights, start = _weights(w, conv), _bias(bias, conv.in_channels, conv.groups)
        target = _images(dx, conv.input_shape, conv.groups, "k")
        return program.program(input_grad(conv, source, weights, start, target, algorithm))


def plan_conv_weight_grad(
    conv: Convolution,
    x: torch.Tensor,
    dy: torch.Tensor,
    dw: torch.Tensor,
    db: torch.Tensor | None,
    algorithm: str = "auto",
) -> Program:
    with Recorder(threads_for(operations(conv))) as program:
        source = _images(x, conv.input_shape, conv.groups, "c")
        gradient = _images(dy, conv.output_shape, conv.groups, "k")
        problem = Problem(source, _weights(dw, conv), gradient, sweeps(conv))
        bias = _bias(db, conv.out_channels, conv.groups)
        planned = program.program(convolve_weight_grad(problem, bias, algorithm))
    examples = [t if t is None else meta_like(t) for t in (x, dy, dw, db)]
    planned.fallback = functools.cache(lambda: plan_conv_weight_grad(conv, *examples, "direct"))  # type: ignore[call-arg, arg-type]
    return planned


def plan_pool(
    pool: Pooling, x: torch.Tensor, y: torch.Tensor, channels_last: bool, keep: str | None = None
) -> Program:
    """The third argument of the program receives what max and min pooling `keep`.

    That is nothing, PyTorch's int64 "indices", or `program.kept_bytes` bytes of "choices".
    """
    return _plan_pool(pool, x, y, channels_last, keep, backward=False)


def plan_pool_grad(
    pool: Pooling, dy: torch.Tensor, dx: torch.Tensor, channels_last: bool, keep: str | None = None
) -> Program:
    """`channels_last` and `keep` are those of the forward pass."""
    if (keep is None) != (pool.mode == "avg"):
        raise ValueError(f"the gradient of {pool.mode} pooling cannot use keep={keep!r}")
    return _plan_pool(pool, dy, dx, channels_last, keep, backward=True)


def _plan_pool(
    pool: Pooling,
    source: torch.Tensor,
    target: torch.Tensor,
    channels_last: bool,
    keep: str | None,
    backward: bool,
) -> Program:
    shapes = [pool.input_shape, pool.output_shape][:: -1 if backward else 1]
    with Recorder(threads_for(operations(pool))) as record:
        x, y = _argument(source, "nchw", shapes[0]), _argument(target, "nchw", shapes[1])
        dtype, length = pooling.choices_layout(pool, channels_last, keep)
        kept = record.argument(dtype, {"i": length}, [1])
        how = pooling.record_pooling(pool, x, y, kept if keep else None, channels_last, backward)
        program = record.program(how)
    program.kept_bytes = length * dtype.itemsize
    return program


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """An example that does not keep a real tensor's memory alive."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def threads_for(operations: int) -> int:
    return max(1, min(torch.get_num_threads(), operations // LEAST_WORK))


def operations(geometry: Convolution | Pooling) -> int:
    inputs, outputs = math.prod(geometry.input_shape), math.prod(geometry.output_shape)
    taps = math.prod(geometry.weight_shape[1:]) if isinstance(geometry, Convolution) else 0
    return outputs * taps + OPERATIONS_PER_ELEMENT * (inputs + outputs)


def _argument(tensor: torch.Tensor, axes: str, shape: Sequence[int]) -> View:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(
            f"the plan needs a tensor of shape {tuple(shape)}, not {tuple(tensor.shape)}"
        )
    return recorder().argument(
        DTYPES[tensor.dtype], dict(zip(axes, shape, strict=True)), tensor.stride()
    )


def _images(tensor: torch.Tensor, shape: Sequence[int], groups: int, channel: str) -> View:
    return _argument(tensor, "nghw", shape).split("g", channel, shape[1] // groups)


def _weights(tensor: torch.Tensor, conv: Convolution) -> View:
    return _argument(tensor, "gcij", conv.weight_shape).split(
        "g", "k", conv.out_channels // conv.groups
    )


def _bias(tensor: torch.Tensor | None, channels: int, groups: int) -> View | None:
    if tensor is None:
        recorder().argument(np.dtype(np.uint8), {}, [])  # its place among the arguments remains
        return None
    return _argument(tensor, "g", [channels]).split("g", "k", channels // groups)
