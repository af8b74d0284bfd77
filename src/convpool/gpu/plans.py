"""From an operator's geometry and example tensors to a program, as in `cpu.plans`."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from convpool.geometry import AdaptiveAxis, Axis, Convolution, Pooling
from convpool.gpu import block, convolution, launching, pooling
from convpool.gpu.families import Activation
from convpool.gpu.launching import (
    THREADS,
    TritonProgram,
    describe,
    images,
    programs,
    tile,
    tiling,
)
from convpool.gpu.tiles import Images, Window

SUMS_A_THREAD = 32


def plan_conv(
    conv: Convolution,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    y: Tensor,
    algorithm: str,
    transposed: bool = False,
) -> TritonProgram:
    shapes = (conv.input_shape, conv.output_shape)[:: -1 if transposed else 1]
    _check([x, y, w], [*shapes, conv.weight_shape])
    _check([bias], [y.shape[1:2]])
    tiles = tile(y.shape, x, [w, y], shared=conv.groups == 1)
    fixed = tuple(y.shape[2:]), *_sliding(conv, transposed), tiles

    def run(x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor) -> None:
        tensors = images(x), images(w), _dense(bias), images(y)
        launching.start(convolution.convolve, programs(tiles), *tensors, *fixed)

    return TritonProgram(run, describe("convolution", tiles))


def plan_conv_input_grad(conv: Convolution, *tensors: Any, algorithm: str) -> TritonProgram:
    dy, w, bias, dx = tensors
    return plan_conv(conv, dy, w, bias, dx, algorithm, transposed=True)


def plan_conv_weight_grad(
    conv: Convolution, x: Tensor, dy: Tensor, dw: Tensor, db: Tensor | None, algorithm: str
) -> TritonProgram:
    """Shares of the pixels are summed apart, and a second kernel adds them up in a fixed order."""
    _check([x, dy, dw], [conv.input_shape, conv.output_shape, conv.weight_shape])
    channels, taps = conv.out_channels, math.prod(conv.weight_shape[1:]) + 1
    interleaved = conv.groups > 1 and x.stride(1) == 1
    deep = min(
        triton.next_power_of_2(channels), 32 if interleaved else 4 if conv.groups == 1 else 1
    )
    long = THREADS // deep if interleaved else THREADS
    wide = min(triton.next_power_of_2(taps), 16, SUMS_A_THREAD * THREADS // (deep * long))
    tiles = tiling(channels, dy.numel() // channels, deep, long, [x, dy, dw])
    each_share = triton.cdiv(channels, deep) * triton.cdiv(taps, wide)
    count = triton.cdiv(tiles.pixels, long)
    turns = triton.next_power_of_2(
        triton.cdiv(count, triton.cdiv(2 * launching.ENOUGH_PROGRAMS, each_share))
    )
    shares = triton.cdiv(count, turns)
    # Here a row of the tile holds all of one weight's shares.
    room = triton.next_power_of_2(shares)
    ends = tiling(channels * taps, 1, max(8 * THREADS // room, 1), room, [x, dy, dw])
    sliding = _sliding(conv)

    def run(x: Tensor, dy: Tensor, dw: Tensor, db: Tensor | None) -> None:
        sums = x.new_empty(shares * channels * taps)
        given = images(x), images(dy), sums, *sliding, tiles, wide, turns
        launching.start(convolution.weight_sums, shares * each_share, *given)
        launching.start(
            convolution.add_shares, programs(ends), sums, images(dw), db, shares, *sliding, ends
        )

    return TritonProgram(run, describe(f"weight sums in {shares} shares", tiles))


def plan_pool(
    pool: Pooling, x: Tensor, y: Tensor, channels_last: bool, keep: str | None
) -> TritonProgram:
    _check([x, y], [pool.input_shape, pool.output_shape])
    return _plan_pool(pooling.pool, pool, x, y, channels_last, keep)


def plan_pool_grad(
    pool: Pooling, dy: Tensor, dx: Tensor, channels_last: bool, keep: str | None
) -> TritonProgram:
    _check([dx, dy], [pool.input_shape, pool.output_shape])
    if (keep is None) != (pool.mode == "avg"):
        raise ValueError(f"the gradient of {pool.mode} pooling cannot use keep={keep!r}")
    return _plan_pool(pooling.pool_grad, pool, dy, dx, channels_last, keep)


def _plan_pool(
    kernel: Any,
    pool: Pooling,
    source: Tensor,
    target: Tensor,
    channels_last: bool,
    keep: str | None,
) -> TritonProgram:
    rows, columns = _windows(pool.height), _windows(pool.width)
    rule = pooling.Rule(
        *_fixed(pool.mode, pool.count_include_pad, pool.divisor or 0, keep == "indices")
    )
    # A window that holds only padding names a tap past its last.
    names = (rows.TAPS.value + 1) * (columns.TAPS.value + 1)
    dtype = torch.int64 if keep == "indices" else torch.uint8 if names <= 256 else torch.int32
    layout = torch.channels_last if channels_last else torch.contiguous_format
    winners = torch.empty(pool.output_shape, dtype=dtype, device="meta", memory_format=layout)
    tiles, strides = tile(target.shape, source, [target]), winners.stride()

    def run(source: Tensor, target: Tensor, kept: Any) -> None:
        record = Images(kept.view(dtype), *strides) if keep else None
        launching.start(
            kernel,
            programs(tiles),
            images(source),
            images(target),
            record,
            rows,
            columns,
            rule,
            tiles,
        )

    return TritonProgram(run, describe(f"{pool.mode} pooling", tiles), winners.nbytes)


def plan_block(
    conv: Convolution, activation: Activation, pool: Pooling, x: Tensor, w: Tensor, y: Tensor
) -> TritonProgram:
    """It is called with x, w, a bias or None, y, and the slopes or None."""
    _check([x, w, y], [conv.input_shape, conv.weight_shape, pool.output_shape])
    slopes = y.new_empty(conv.output_shape)
    tiles = tile(y.shape, x, [w, slopes], shared=conv.groups == 1)
    fixed = *_sliding(conv), _ending(activation, pool), tiles

    def run(x: Tensor, w: Tensor, bias: Tensor | None, y: Tensor, slopes: Tensor | None) -> None:
        tensors = images(x), images(w), _dense(bias), images(y), images(slopes)
        launching.start(block.block, programs(tiles), *tensors, *fixed)

    return TritonProgram(run, describe("convolution, activation and pooling", tiles))


def plan_block_grad(
    activation: Activation, pool: Pooling, dy: Tensor, slopes: Tensor
) -> TritonProgram:
    """It is called with dy, the slopes, and a result like them."""
    _check([dy, slopes], [pool.output_shape, pool.input_shape])
    tiles, ending = tile(slopes.shape, slopes, [dy]), _ending(activation, pool)

    def run(*tensors: Tensor) -> None:
        launching.start(
            block.block_grad,
            programs(tiles),
            *map(images, tensors),
            pool.input_shape[2:],
            ending,
            tiles,
        )

    return TritonProgram(run, describe("slopes", tiles))


def _ending(activation: Activation, pool: Any) -> block.Ending:
    window = pool.mode, pool.height.kernel, pool.width.kernel
    return block.Ending(*_fixed(activation.name, activation.low, activation.high, *window))


def _sliding(conv: Convolution, transposed: bool = False) -> tuple[Any, ...]:
    """The rows, columns and groups that the convolution kernels take."""
    rows, columns = (
        Window(a.size, a.outputs, a.low, *_fixed(a.kernel, a.stride, a.dilation))
        for a in (conv.height, conv.width)
    )
    read, written = (conv.weight_shape[1], conv.out_channels // conv.groups)[
        :: -1 if transposed else 1
    ]
    return rows, columns, convolution.Groups(*_fixed(conv.groups > 1, read, written, transposed))


def _windows(axis: Axis | AdaptiveAxis) -> pooling.Windows:
    if isinstance(axis, AdaptiveAxis):
        uneven = axis.size % axis.outputs > 0
        taps = triton.cdiv(axis.size, axis.outputs) + uneven
        overlap = triton.cdiv(axis.outputs, axis.size) + uneven
        return pooling.Windows(axis.size, axis.outputs, 0, 0, *_fixed(taps, overlap, 0, 1))
    fixed = _fixed(axis.kernel, triton.cdiv(axis.span, axis.stride), axis.stride, axis.dilation)
    return pooling.Windows(axis.size, axis.outputs, axis.low, axis.high, *fixed)


def _fixed(*values: Any) -> list[tl.constexpr]:
    return list(map(tl.constexpr, values))


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def _check(tensors: list[Tensor | None], shapes: list[Any]) -> None:
    """Kernels use raw pointers."""
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            raise ValueError(
                f"the plan needs a tensor of shape {tuple(shape)}, not {tuple(tensor.shape)}"
            )
