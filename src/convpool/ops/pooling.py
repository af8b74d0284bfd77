"""The two passes of a pooling, which differentiate into each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from convpool.geometry import AdaptiveAxis, Axis, Pooling
from convpool.internals import is_watched
from convpool.ops.autograd import apply
from convpool.ops.launch import layouts_of
from convpool.ops.on_gpu import planners
from convpool.ops.passes import Compiled, Pass, Tensors, empty, fold, unfold
from convpool.ops.registry import registered


@dataclass(frozen=True)
class PoolPass(Pass):
    pool: Pooling
    channels_last: bool
    # How max and min pooling record the cell that won each window: not at all, as PyTorch's int64
    # "indices", or as "choices", which are small codes that only the gradient's kernel can read.
    keep: str | None = None
    algorithm: str = "auto"

    settings = (
        "SymInt[] counts, SymInt[] height, SymInt[] width, str mode, bool count_include_pad, "
        "int? divisor, bool channels_last, bool indices, str algorithm"
    )

    @property
    def geometry(self) -> Pooling:
        return self.pool

    def flatten(self) -> tuple[Any, ...]:
        pool = self.pool
        axes = [
            [a.size, a.kernel, a.stride, a.dilation, a.low, a.high, int(a.ceil_mode)]
            if isinstance(a, Axis)
            else [a.size, a.outputs]
            for a in (pool.height, pool.width)
        ]
        options = pool.mode, pool.count_include_pad, pool.divisor
        choices = self.channels_last, bool(self.keep), self.algorithm
        return [pool.batch, pool.channels], *axes, *options, *choices

    @classmethod
    def unflatten(cls, *settings: Any) -> Self:
        (batch, channels), height, width, *options, channels_last, indices, algorithm = settings
        pool = Pooling(batch, channels, _axis(height), _axis(width), *options)
        return cls(pool, channels_last, "indices" if indices else None, algorithm)

    def vmap(self, count: int, inputs: Tensors, dims: Sequence[int | None]) -> Tensors:
        step = replace(self, pool=replace(self.pool, batch=count * self.pool.batch))
        folded = [fold(tensor, dim, count, 0) for tensor, dim in zip(inputs, dims, strict=True)]
        if len(folded) == 2:
            folded[1] = self._dense(folded[1])
        return [unfold(output, count, 0) for output in apply(step, *folded)]

    def _dense(self, indices: Any) -> Any:
        """Indices with the strides that the gradient's kernel assumes."""
        if indices is None:
            return None
        if self.channels_last:  # vmap refuses contiguous(memory_format=torch.channels_last)
            return indices.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return indices.contiguous()

    def _select(self, x: Tensor, indices: Tensor | None) -> Tensor:
        """The pooling as a linear map: averages, or the cells that `indices` name."""
        if indices is None:
            return apply(Pool(self.pool, self.channels_last, None, self.algorithm), x)[0]
        batch, channels, height, width = self.pool.input_shape
        cells = indices.reshape(batch, channels, indices.shape[2] * indices.shape[3])
        real = cells.clamp(0, height * width - 1)  # a window that holds only padding names no cell
        values = x.reshape(batch, channels, height * width).gather(2, real)
        return values.masked_fill(cells != real, 0).view(indices.shape)


@registered
class Pool(PoolPass):
    """y from x, and the record of the winning cells if one is kept."""

    name = "pool_forward"
    inputs = "Tensor image"
    output_count = 2

    @property
    def returns_indices(self) -> bool:
        return self.keep == "indices"

    @cached_property
    def grad(self) -> "PoolGrad":
        return PoolGrad(self.pool, self.channels_last, self.keep, self.algorithm)

    def recording(self, compact: bool) -> Self:
        if self.pool.mode == "avg" or self.keep == "indices":
            return self
        keep = "choices" if compact else "indices"
        return type(self)(self.pool, self.channels_last, keep, self.algorithm)

    def empty_outputs(self, like: Tensor) -> Tensors:
        y = empty(like, self.pool.output_shape, self.channels_last)
        if not self.returns_indices:
            return y, None
        return y, empty(like, self.pool.output_shape, self.channels_last, torch.int64)

    def kernel(self, inputs: Tensors, outputs: Tensors) -> Compiled:
        (x,), (y, kept) = inputs, outputs
        program = planners(self.algorithm).plan_pool(self.pool, x, y, self.channels_last, self.keep)
        if self.keep == "choices":
            kept = x.new_empty(program.kept_bytes, dtype=torch.uint8)
        return Compiled(program, program.description, (y, kept))

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return None if self._is_mean else inputs[0], outputs[1] if self.keep else None

    @cached_property
    def _is_mean(self) -> bool:
        """PyTorch saves x for every pool but this one, after which x may be changed in place."""
        pool = self.pool
        is_global = isinstance(pool.height, AdaptiveAxis) and pool.output_shape[2:] == (1, 1)
        return pool.mode == "avg" and is_global

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
        (x, kept), dy = saved, grads[0]
        if self.keep == "indices":
            return apply(self.grad, dy, self._dense(kept))
        if self.pool.mode == "avg" or (self.keep and _is_last_derivative(dy, kept)):
            return apply(self.grad, dy, kept)
        step = self.recording(compact=False)  # only indices can be differentiated through
        return apply(step.grad, dy, apply(step, x.detach())[1])

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return self._select(tangents[0], saved[1]), None

    def gradient_passes(self, inputs: Tensors) -> dict[str, tuple[Pass, Tensors]]:
        return {"input": (self.grad, self.kernel(inputs, self.empty_outputs(inputs[0])).outputs)}


@registered
class PoolGrad(PoolPass):
    """dx from dy and the record that the forward pass kept."""

    name = "pool_grad"
    inputs = "Tensor output_grad, Tensor? kept"

    def empty_outputs(self, like: Tensor) -> Tensors:
        return (empty(like, self.pool.input_shape, self.channels_last),)

    def kernel(self, inputs: Tensors, outputs: Tensors) -> Compiled:
        (dy, kept), (dx,) = inputs, outputs
        program = planners(self.algorithm).plan_pool_grad(
            self.pool, dy, dx, self.channels_last, self.keep
        )
        if self.keep and not self._is_record(kept, program.kept_bytes):
            raise RuntimeError(f"{kept} is not what the forward pass of {self.pool} kept")
        return Compiled(lambda dy, kept, dx: program(dy, dx, kept), program.description, outputs)

    def _is_record(self, kept: Tensor | None, size: int) -> bool:
        """The planner takes the record on trust, and the kernel reads `size` bytes of it."""
        if kept is None or kept.nbytes != size:
            return False
        if self.keep == "indices" and self.channels_last:
            return kept.is_contiguous(memory_format=torch.channels_last)
        return kept.is_contiguous()

    def saved(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return (inputs[1],)

    def backward(self, saved: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
        return self._select(grads[0], saved[0]), None

    def jvp(self, saved: Tensors, tangents: Tensors) -> Tensors:
        return apply(self, tangents[0], saved[0])


def _is_last_derivative(dy: Tensor, choices: Tensor | None) -> bool:
    """Whether a backward pass goes straight to its kernel, neither traced nor transformed."""
    if is_watched() or torch.is_grad_enabled():
        return False
    return layouts_of((dy, choices), dy.is_cuda) is not None


def _axis(numbers: Sequence[int]) -> Axis | AdaptiveAxis:
    if len(numbers) == 2:
        return AdaptiveAxis(*numbers)
    size, kernel, stride, dilation, low, high, ceil_mode = numbers
    return Axis(size, kernel, stride, dilation, low, high, bool(ceil_mode))
