"""A convolution, its activation and its pooling as one Triton kernel, differentiable."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from convpool.geometry import Axis, Convolution, Pooling
from convpool.gpu.families import Activation
from convpool.internals import is_watched
from convpool.ops import choose, on_gpu
from convpool.ops.autograd import Remembered, differentiate, needs_grad, ordinary_layouts
from convpool.ops.convolution import Forward
from convpool.ops.launch import Launcher, Layouts, bind_tensors, describe, examples
from convpool.ops.passes import Tensors, empty

Layers = tuple[Convolution, Activation, Pooling | None]


@dataclass(frozen=True, eq=False)
class BlockPlan:
    step: Forward
    activation: Activation
    pool: Pooling
    launch: Launcher


def run_block(layers: Layers, tensors: Tensors, unfused: Callable[..., Tensor]) -> Tensor:
    """`unfused(x, weight, bias)` is the same in separate operators, for what the kernel lacks."""
    cuda = tensors[0].is_cuda
    watched = is_watched() or torch.is_autocast_enabled("cuda")
    layouts = None if watched else ordinary_layouts(tensors, cuda)
    recording = needs_grad(tensors)
    block = layouts and _plan(layers, layouts, recording)
    if not block:
        return unfused(*tensors)
    return TritonBlock.apply(block, unfused, *tensors) if recording else block.launch(tensors)[0]


@lru_cache(256)
def _plan(layers: Layers, layouts: Layouts, recording: bool) -> BlockPlan | None:
    conv, activation, pooling = layers
    x, w, bias = inputs = examples(layouts)
    if x.dim() != 4 or not x.numel() or x.dtype != torch.float32:
        return None
    step = choose.convolve(Forward, conv, conv.out_channels, on_gpu.TRITON, x, w, bias)
    if not isinstance(step, Forward) or isinstance(on_gpu.for_triton(step), str):
        return None
    batch, channels, *sizes = conv.output_shape
    pool = pooling or Pooling(batch, channels, Axis(sizes[0], 1), Axis(sizes[1], 1), "avg")
    if pool.divisor or not (_tiles_evenly(pool.height) and _tiles_evenly(pool.width)):
        return None
    # Outputs that no pooling window reaches need not be computed.
    sides = zip((step.conv.height, step.conv.width), (pool.height, pool.width), strict=True)
    height, width = (_without_spare(*pair) for pair in sides)
    step = replace(step, conv=replace(step.conv, height=height, width=width))
    pool = replace(
        pool,
        height=replace(pool.height, size=height.outputs),
        width=replace(pool.width, size=width.outputs),
    )

    y = empty(x, pool.output_shape, step.channels_last)
    slopes = step.empty_outputs(x)[0] if recording else None
    program = on_gpu.planners(on_gpu.TRITON).plan_block(step.conv, activation, pool, x, w, y)
    return BlockPlan(step, activation, pool, bind_tensors(program, inputs, [y, slopes]))


def _tiles_evenly(axis: Any) -> bool:
    return axis == Axis(axis.size, axis.kernel, stride=axis.kernel)


def _without_spare(conv: Axis, pool: Any) -> Axis:
    return replace(conv, high=conv.high - pool.size % pool.kernel * conv.stride)


@lru_cache(256)
def _way_back(block: BlockPlan, layouts: Layouts) -> Launcher:
    dy, slopes = inputs = examples(layouts)
    program = on_gpu.planners(on_gpu.TRITON).plan_block_grad(
        block.activation, block.pool, dy, slopes
    )
    return bind_tensors(program, inputs, block.step.empty_outputs(dy))


class TritonBlock(Function):
    @staticmethod
    def forward(
        ctx: Any, block: BlockPlan, unfused: Callable[..., Tensor], *tensors: Any
    ) -> Tensor:
        y, slopes = block.launch(tensors)
        ctx.block, ctx.unfused, ctx.bias = block, unfused, Remembered(tensors[2:])
        ctx.save_for_backward(*tensors[:2], slopes)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        (x, w, slopes), (dy,), needed = ctx.saved_tensors, grads, ctx.needs_input_grad[2:]
        plain = not (torch.is_grad_enabled() or is_watched())
        if plain and ordinary_layouts((dy, slopes), dy.is_cuda):
            before = _way_back(ctx.block, describe((dy, slopes)))((dy, slopes))
            return None, None, *ctx.block.step.backward((x, w), before, needed)
        inputs = x, w, *ctx.bias.unchanged()
        return None, None, *differentiate(lambda *t: [ctx.unfused(*t)], inputs, grads)
