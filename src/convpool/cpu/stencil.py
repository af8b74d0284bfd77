"""The micro-kernel of every convolution that keeps channels apart: depthwise layers and filters.

    out[u, t] = Σ over k and c of  x[u, t × stride + k × dilation, c] × w[k, c]

With no other channel to share a loaded value with, the only reuse is between neighbouring
windows. So a block of outputs along t stays in registers, and each input along that axis is loaded
once and added to every window that covers it. The weight gradient is the same sum, with the
weights as outputs and the upstream gradient as the kernel.
"""

import itertools
import math
from typing import NamedTuple

from convpool.cpu.axes import even_share, fitting_width, full_width
from convpool.cpu.product import whole_vectors
from convpool.simd import (
    Array,
    Lanes,
    Number,
    Variable,
    View,
    constant,
    cover,
    kernel,
    loop,
    recorder,
    run,
    runs,
    tiles,
)


class Block(NamedTuple):
    """The outputs that stay in registers: u × t × vectors, each of `width` lanes."""

    u: int
    t: int
    vectors: int
    width: int


class Taps(NamedTuple):
    """How the window slides along t. Its taps go by in chunks whose weights fit in registers."""

    stride: int
    dilation: int
    chunk: int
    ragged: bool  # whether some are left after the last whole chunk


Sums = dict[tuple[int, int, int], Variable]


@kernel("utv utv upcv ukcv", fixed="v")
def _stencil(
    out: Array, start: Array | None, x: Array, w: Array, *, block: Block, taps: Taps, add: bool
) -> None:
    zero = constant(0, out.dtype, block.width)
    cells = list(itertools.product(range(block.u), range(block.t), range(block.vectors)))
    in_chunks = w.shape[1] // taps.chunk * taps.chunk
    with (
        cover(out.shape[0], block.u) as u0,
        cover(out.shape[1], block.t) as t0,
        cover(out.shape[2], block.vectors * block.width) as v0,
    ):
        lanes = [Lanes(v * block.width, block.width) for v in range(block.vectors)]
        starts = [start.from_(u0, 0, v0)[0, 0, v] if start else zero for v in lanes]
        sums = {(u, t, v): Variable(starts[v]) for u, t, v in cells}

        inputs, weights = x.from_(u0, t0 * taps.stride, 0, v0), w.from_(u0, 0, 0, v0)
        with loop(in_chunks, step=taps.chunk) as k:
            _add_chunk(sums, inputs, weights, k, block, taps)
        if taps.ragged:
            with loop(w.shape[1], start=in_chunks) as k:
                _add_chunk(sums, inputs, weights, k, block, taps._replace(chunk=1))

        outputs = out.from_(u0, t0, v0)
        for (u, t, v), result in sums.items():
            outputs[u, t, lanes[v]] = (
                result.value + outputs[u, t, lanes[v]] if add else result.value
            )


def _add_chunk(sums: Sums, x: Array, w: Array, first: Number, block: Block, taps: Taps) -> None:
    """Add a chunk of taps along t, for every tap c across it."""
    users: dict[int, list[tuple[int, int]]] = {}  # the windows and taps that read each position
    for t, k in itertools.product(range(block.t), range(taps.chunk)):
        users.setdefault(t * taps.stride + k * taps.dilation, []).append((t, k))

    with loop(w.shape[2]) as c:
        inputs, weights = x.from_(0, first * taps.dilation, c), w.from_(0, first, c)
        for v in range(block.vectors):
            lanes = Lanes(v * block.width, block.width)
            chunk = [weights[0, k, 0, lanes] for k in range(taps.chunk)]
            for u, position in itertools.product(range(block.u), sorted(users)):
                value = inputs[u, position, 0, lanes]
                for t, k in users[position]:
                    sums[u, t, v].add_product(value, chunk[k])


def slide(out: View, windows: View, w: View, lanes: str, start: View | None = None) -> None:
    """out = start + Σ over i and j of windows × w, with the axis g or w in the lanes."""
    # Neighbours in a row already share a vector when w is in the lanes, so then we slide down.
    down = lanes == "w" or out.shape["w"] < min(out.shape["h"], 4)
    axes = ("hij" if down else "wji") + lanes + ("g" if lanes == "w" else "w" if down else "h")
    out, windows, w = (_cast(view, axes) for view in (out, windows, w))

    registers = recorder().machine.registers
    width = fitting_width(out.shape["v"], full_width(out))
    chunk = even_share(w.shape["k"], 7 if registers < 32 else 11)
    most_sums = min(registers - chunk - 1, 16)
    if lanes == "w" and chunk <= 3:  # little to reuse: rather read few rows, in whole cache lines
        vectors = min(out.shape["v"] // width, 3 if registers < 32 else 4)
    else:
        vectors = 1
    t = even_share(out.shape["t"], min(most_sums // vectors, 8 if registers < 32 else 14))
    block = Block(1, t, vectors, width)
    _launch(out, start and _cast(start, axes), windows, w, block, chunk, add=False)


def slide_over_gradient(sums: View, windows: View, dy: View, lanes: str) -> None:
    """sums += Σ over n, h and w of windows × dy. With w in the lanes, they stay apart along l."""
    parts = whole_vectors(sums, windows, dy, "w") if lanes == "w" else [(sums, windows, dy)]
    for part in parts:
        out, x, w = (_cast(view, "ihwlj" if lanes == "w" else "jwhgi") for view in part)
        most_sums, chunk = (11, 4) if recorder().machine.registers < 32 else (25, 6)
        t = even_share(out.shape["t"], most_sums)
        u = even_share(out.shape["u"], most_sums // t)
        for tile in tiles({"u": runs(out.shape["u"], u), "t": runs(out.shape["t"], t)}):
            block = Block(tile["u"].size, tile["t"].size, 1, min(out.shape["v"], full_width(out)))
            _launch(out[tile], None, x[tile], w, block, chunk, add=True)


def _cast(view: View, axes: str) -> View:
    """Give five axes the kernel's roles. The single channel in and out of a group disappears."""
    return view.at(c=0, k=0).rename(axes, "tkcvu")


def _launch(
    out: View, start: View | None, windows: View, w: View, block: Block, chunk: int, add: bool
) -> None:
    # Fold the windows (t) and their taps (k) back into the one axis of positions that they share.
    pitch = math.gcd(windows.strides["t"], windows.strides["k"]) or 1
    stride, dilation = windows.strides["t"] // pitch, windows.strides["k"] // pitch
    positions = (out.shape["t"] - 1) * stride + (w.shape["k"] - 1) * dilation + 1
    x = windows.at(t=0, k=0)
    x.shape["p"], x.strides["p"] = positions, pitch
    taps = Taps(stride, dilation, chunk, ragged=add or w.shape["k"] % chunk > 0)
    run(_stencil, out, start, x, w, block=block, taps=taps, add=add)
