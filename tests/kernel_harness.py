"""Runs the CPU programs on tensors that lie against inaccessible pages, beside float64 PyTorch.

Inputs are small integers, so every sum is exact and the comparisons need no tolerance.
"""

import ctypes
import math
import mmap
import random

import numpy as np
import torch
from torch.nn import functional

from convpool import cpu
from convpool.geometry import AdaptiveAxis, Axis, Convolution, Pooling

NUMPY_MODES = {"replicate": "edge", "circular": "wrap"}
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(count, dtype, rng):
    """A flat tensor with an inaccessible page right before it or right after it."""
    size, page = count * dtype.itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert mprotect(address, page, 0) == mprotect(address + page + room, page, 0) == 0
    offset = page + rng.choice([0, room - size])
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)


def strides_of(shape, layout, rng):
    order = {"nchw": [0, 1, 2, 3], "nhwc": [0, 2, 3, 1]}.get(layout) if len(shape) == 4 else None
    order = order or rng.sample(range(len(shape)), len(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        gap = rng.choice([1, 1, 1, 2, 0]) if layout == "odd" else 1
        strides[axis] = step * gap
        step *= shape[axis] * max(gap, 1)
    return strides


def tensor(shape, layout, dtype, rng, output=False):
    """Small integers or, for an output, NaN: an element that is never written then shows."""
    strides = strides_of(shape, layout, rng)
    flat = guarded(1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)), dtype, rng)
    if output:
        flat.fill_(math.nan if dtype.is_floating_point else 99)
    else:
        flat.random_(-3, 4, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    return flat.as_strided(shape, strides)


def launch(program, *tensors):
    program(*(0 if t is None else t.data_ptr() for t in tensors))
    return program


def pad(x, conv):
    if conv.padding_mode == "zeros":
        return functional.pad(
            x, (conv.width.low, conv.width.high, conv.height.low, conv.height.high)
        )
    mode = NUMPY_MODES.get(conv.padding_mode, conv.padding_mode)
    rows, columns = (
        np.pad(np.arange(a.size), (a.low, a.high), mode) for a in (conv.height, conv.width)
    )
    return x[:, :, rows][:, :, :, columns]


def expected_conv(conv, x, w, bias, dy):
    """y, dx, dw and db in float64."""
    x, w = (t.double().contiguous().detach().requires_grad_() for t in (x, w))
    strides = conv.height.stride, conv.width.stride
    dilations = conv.height.dilation, conv.width.dilation
    bias = None if bias is None else bias.double()
    y = functional.conv2d(pad(x, conv).contiguous(), w, bias, strides, 0, dilations, conv.groups)
    dy = dy.double().contiguous()
    return y.detach(), *torch.autograd.grad(y, (x, w), dy), dy.sum((0, 2, 3))


def run_conv(conv, x, w, bias, dy, layout, rng, algorithm="direct"):
    """y, dx, dw and db from our kernels."""
    shapes = conv.output_shape, conv.input_shape, conv.weight_shape, [conv.out_channels]
    y, dx, dw, db = (tensor(shape, layout, x.dtype, rng, output=True) for shape in shapes)
    db = None if bias is None else db
    launch(cpu.plan_conv(conv, x, w, bias, y, algorithm), x, w, bias, y)
    launch(cpu.plan_conv_input_grad(conv, dy, w, None, dx, algorithm), dy, w, None, dx)
    launch(cpu.plan_conv_weight_grad(conv, x, dy, dw, db, algorithm), x, dy, dw, db)
    return y, dx, dw, db


def check_conv(conv, rng, dtype=torch.float32, algorithm="direct", tolerance=0):
    layout = rng.choice(["nchw", "nhwc"])
    shapes = conv.input_shape, conv.weight_shape, [conv.out_channels], conv.output_shape
    x, w, bias, dy = (tensor(s, rng.choice([layout] * 5 + ["odd"]), dtype, rng) for s in shapes)
    bias = rng.choice([bias, bias, None])
    ours = run_conv(conv, x, w, bias, dy, layout, rng, algorithm)
    expected = expected_conv(conv, x, w, bias, dy)
    for name, got, want in zip(["y", "dx", "dw", "db"], ours, expected, strict=True):
        if got is not None:
            assert (got - want).norm() <= tolerance * want.norm(), (name, layout, conv)


def random_axis(rng, longest, kernels=(1, 1, 2, 3, 3, 3, 4, 5, 7, 9, 13)):
    kernel, stride = rng.choice(kernels), rng.choice([1, 1, 1, 1, 2, 2, 3, 5])
    dilation = rng.choice([1, 1, 1, 1, 2, 3])
    span = (kernel - 1) * dilation + 1
    low, high = rng.choice([(0, 0), (span // 2,) * 2, (rng.randint(0, 6), rng.randint(0, 6))])
    size = max(rng.randint(1, longest), span - low - high)
    return Axis(size, kernel, stride, dilation, low, high)


def random_conv(seed):
    rng = random.Random(seed)
    counts = [1, 2, 3, 4, 6, 7, 8, 9, 15, 16, 17, 24, 33, 40]
    groups, c, k = rng.choice(
        [
            (1, rng.choice(counts), rng.choice(counts)),
            (1, rng.choice(counts), rng.choice(counts)),
            (rng.choice(counts), 1, 1),
            (rng.choice([2, 3, 9]), rng.choice(counts[:8]), rng.choice(counts[:8])),
        ]
    )
    batch, longest = rng.choice([(1, 70), (2, 40), (3, 20), (8, 9), (17, 9), (33, 6)])
    height, width = random_axis(rng, longest), random_axis(rng, longest)
    mode = rng.choice(["zeros"] * 10 + ["reflect", "replicate", "circular", "symmetric"])
    return Convolution(batch, groups * c, groups * k, height, width, groups, mode)


def random_pool(seed):
    rng = random.Random(seed)
    batch, longest = rng.choice([(1, 70), (1, 70), (2, 40), (3, 20), (9, 9)])
    if rng.random() < 0.2:
        axes = [AdaptiveAxis(rng.randint(1, longest), rng.randint(1, 12)) for _ in "hw"]
    else:
        ceil_mode = rng.random() < 0.3
        axes = [random_axis(rng, longest, (1, 2, 2, 3, 3, 5, 7, 17)) for _ in "hw"]
        axes = [
            Axis(a.size, a.kernel, a.stride, a.dilation, a.low, a.high, ceil_mode) for a in axes
        ]
    channels = rng.choice([1, 2, 3, 4, 6, 8, 13, 16, 33, 70])
    mode, divisor = rng.choice(["max", "max", "min", "avg", "avg"]), rng.choice([None] * 4 + [3])
    return Pooling(batch, channels, *axes, mode, rng.random() < 0.5, divisor)


def expected_pool(pool, x, dy):
    """y, dx and the indices in float64, a window at a time."""
    x = x.double().numpy()
    y, dx, indices = (
        np.zeros(pool.output_shape),
        np.zeros(x.shape),
        np.full(pool.output_shape, -1),
    )
    images, channels = np.indices(x.shape[:2])
    for h, w in np.ndindex(*y.shape[2:]):
        sides = (pool.height, pool.height.window(h)), (pool.width, pool.width.window(w))
        rows, columns = (np.array([c for c in cells if 0 <= c < a.size], int) for a, cells in sides)
        window = x[:, :, rows[:, None], columns].reshape(*x.shape[:2], -1)
        gradient = dy[:, :, h, w].double().numpy()
        if window.size == 0:
            y[:, :, h, w] = {"max": -math.inf, "min": math.inf, "avg": 0}[pool.mode]
        elif pool.mode == "avg":
            count = window.shape[-1]
            if pool.count_include_pad and isinstance(pool.height, Axis):
                count = math.prod(sum(c < a.size + a.high for c in cells) for a, cells in sides)
            y[:, :, h, w] = window.sum(-1) / (pool.divisor or count)
            dx[:, :, rows[:, None], columns] += gradient[..., None, None] / (pool.divisor or count)
        else:
            best = window.argmax(-1) if pool.mode == "max" else window.argmin(-1)
            row, column = rows[best // len(columns)], columns[best % len(columns)]
            y[:, :, h, w], indices[:, :, h, w] = (
                x[images, channels, row, column],
                row * x.shape[3] + column,
            )
            dx[images, channels, row, column] += gradient
    return map(torch.from_numpy, (y, dx, indices))


def check_pool(pool, rng, dtype=torch.float32):
    layout = rng.choice(["nchw", "nhwc"])
    keep = None if pool.mode == "avg" else rng.choice([None, "choices", "choices", "indices"])
    shapes = pool.input_shape, pool.output_shape
    x, dy = (tensor(shape, rng.choice([layout] * 4 + ["odd"]), dtype, rng) for shape in shapes)
    dx, y = (tensor(shape, layout, dtype, rng, output=True) for shape in shapes)
    want_y, want_dx, want_indices = expected_pool(pool, x, dy)

    program = cpu.plan_pool(pool, x, y, layout == "nhwc", keep)
    kept = guarded(program.kept_bytes, torch.uint8, rng) if keep else None
    launch(program, x, y, kept)
    assert torch.equal(y, want_y.to(dtype)), (layout, keep, pool)
    if keep == "indices":
        assert torch.equal(kept.view(torch.int64).as_strided(y.shape, y.stride()), want_indices)
    if keep or pool.mode == "avg":
        launch(cpu.plan_pool_grad(pool, dy, dx, layout == "nhwc", keep), dy, dx, kept)
        exact = {"rtol": 0, "atol": 0} if keep else {}
        torch.testing.assert_close(dx, want_dx.to(dtype), **exact)


def random_3x3(seed):
    """A convolution that Winograd can do."""
    rng = random.Random(seed)
    counts = [1, 3, 8, 16, 17, 24, 40, 72, 136]
    groups, c, k = rng.choice([1, 1, 1, 2]), rng.choice(counts), rng.choice(counts)
    batch, longest = rng.choice([(1, 50), (1, 12), (2, 24), (5, 10)])
    pads = [rng.choice([(0, 0), (1, 1), (1, 1), (2, 0), (3, 5)]) for _ in "hw"]
    height, width = (Axis(rng.randint(3, longest), 3, 1, 1, *pad) for pad in pads)
    mode = rng.choice(["zeros"] * 5 + ["reflect", "circular"])
    return Convolution(batch, groups * c, groups * k, height, width, groups, mode)
