"""The micro-kernel of every convolution that mixes few channels: depthwise layers and filters.

    out[u, t] = Σ over k and c of  x[u, t × stride + k × dilation, c] × w[k, c]

With no other channel to share a loaded value with, the only reuse is between neighbouring
windows. So a block of outputs along t stays in registers, and each input along that axis is loaded
once and added to every window that covers it. The weight gradient is the same sum, with the
weights as outputs and the upstream gradient as the kernel.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from convpool.cpu.tiles.axes import even_share, fitting_width, full_width
from convpool.cpu.tiles.elementwise import Function, identity
from convpool.cpu.tiles.multiplying import whole_vectors
from convpool.simd import (
    Array,
    Lanes,
    Number,
    Value,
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
    t_outside: bool = False  # the order of the loops over blocks


class Taps(NamedTuple):
    """How the window slides along t. Its taps go by in chunks whose weights fit in registers."""

    stride: int
    dilation: int
    chunk: int
    rest: int  # those left after the last whole chunk go by so many at a time
    unrolled: int  # if not 0, the window is one chunk long and this wide, and needs no loop
    mixes: bool  # whether it also sums over a few channels, along m


Sums = dict[tuple[int, int, int], Variable]


@kernel("utv utv upcvm ukcvm", fixed="v")
def _stencil(
    out: Array,
    start: Array | None,
    x: Array,
    w: Array,
    *,
    block: Block,
    taps: Taps,
    add: bool,
    finish: Function,
) -> None:
    zero = constant(0, w.dtype, block.width)
    cells = list(itertools.product(range(block.u), range(block.t), range(block.vectors)))
    lanes = [Lanes(v * block.width, block.width) for v in range(block.vectors)]
    with _each_block(out, block) as (u0, t0, v0):
        starts = [start.from_(u0, 0, v0)[0, 0, v] if start else zero for v in lanes]
        sums = {(u, t, v): Variable(starts[v]) for u, t, v in cells}
        with loop(w.shape[4]) if taps.mixes else nullcontext(0) as m:
            inputs, weights = x.from_(u0, t0 * taps.stride, 0, v0, m), w.from_(u0, 0, 0, v0, m)
            _add_window(sums, inputs, weights, block, taps)

        outputs = out.from_(u0, t0, v0)
        for (u, t, v), result in sums.items():
            if add:
                result.value += outputs[u, t, lanes[v]]
            outputs[u, t, lanes[v]] = finish(result.value)


@contextmanager
def _each_block(out: Array, block: Block) -> Iterator[tuple[Value, Value, Value]]:
    outer, inner = (1, 0) if block.t_outside else (0, 1)
    with (
        cover(out.shape[outer], block[outer]) as first,
        cover(out.shape[inner], block[inner]) as second,
        cover(out.shape[2], block.vectors * block.width) as v,
    ):
        yield (second, first, v) if block.t_outside else (first, second, v)


def _add_window(sums: Sums, x: Array, w: Array, block: Block, taps: Taps) -> None:
    def add_chunk(k: Number, c: Number, taps: Taps) -> None:
        _add_chunk(sums, x.from_(0, k * taps.dilation, c), w.from_(0, k, c), block, taps)

    if taps.unrolled:
        for across in range(taps.unrolled):
            add_chunk(0, across, taps)
        return
    in_chunks = w.shape[1] // taps.chunk * taps.chunk
    with loop(in_chunks, step=taps.chunk) as k, loop(w.shape[2]) as c:
        add_chunk(k, c, taps)
    if taps.rest:
        with loop(w.shape[1], start=in_chunks, step=taps.rest) as k, loop(w.shape[2]) as c:
            add_chunk(k, c, taps._replace(chunk=taps.rest))


def _add_chunk(sums: Sums, x: Array, w: Array, block: Block, taps: Taps) -> None:
    """Add a chunk of taps along t. Each input is loaded once, for all the windows that hold it."""
    users: dict[int, list[tuple[int, int]]] = {}
    for t, k in itertools.product(range(block.t), range(taps.chunk)):
        users.setdefault(t * taps.stride + k * taps.dilation, []).append((t, k))

    broadcast = isinstance(w.strides[3], int) and w.strides[3] == 0
    weights: list[Value] = []
    for v in range(block.vectors):
        lanes = Lanes(v * block.width, block.width)
        if not (weights and broadcast):
            weights = [w[0, k, 0, lanes, 0] for k in range(taps.chunk)]
        for u, position in itertools.product(range(block.u), sorted(users)):
            value = x[u, position, 0, lanes, 0].to(w.dtype)
            for t, k in users[position]:
                sums[u, t, v].add_product(value, weights[k])


def slide(
    out: View, windows: View, w: View, lanes: str, start: View | None, finish: Function
) -> None:
    """out = finish(start + Σ over c, i and j of windows × w), with the axis g or w in the lanes.

    The sums have the type of `w`. Pixels of another are converted as they are loaded and stored.
    """
    # Sliding down the image lets the loops run along its rows, which the prefetcher follows.
    streams = lanes == "w" or (windows.buffer.is_argument and out.shape["h"] > 1)
    down = streams or out.shape["w"] < min(out.shape["h"], 4)
    axes = ("hij" if down else "wji") + lanes + ("g" if lanes == "w" else "w" if down else "h")
    out, windows, w = (_cast(view, axes) for view in (out, windows, w))

    few_registers = recorder().machine.registers < 32
    width = fitting_width(out.shape["v"], full_width(w))
    chunk = even_share(w.shape["k"], 7 if few_registers else 11)
    most_sums = min(15 - chunk, 12) if few_registers else 16
    # With little to reuse, it is better to read few rows, in whole cache lines.
    vectors = (
        min(out.shape["v"] // width, 3 if lanes == "w" else 2) if streams and chunk <= 3 else 1
    )
    t = even_share(out.shape["t"], min(most_sums // vectors, 8 if few_registers else 14))
    block = Block(1, t, vectors, width, t_outside=down and lanes == "g")
    _launch(out, start and _cast(start, axes), windows, w, block, chunk, add=False, finish=finish)


def slide_over_gradient(sums: View, windows: View, dy: View, lanes: str) -> None:
    """sums += Σ over n, h and w of windows × dy. With w in the lanes, they stay apart along l."""
    parts = whole_vectors(sums, windows, dy, "w") if lanes == "w" else [(sums, windows, dy)]
    for part in parts:
        out, x, w = (_cast(view, "ihwlj" if lanes == "w" else "jwhgi", "CK") for view in part)
        most_sums, chunk = (11, 4) if recorder().machine.registers < 32 else (25, 6)
        t = even_share(out.shape["t"], most_sums)
        u = even_share(out.shape["u"], most_sums // t)
        for tile in tiles({"u": runs(out.shape["u"], u), "t": runs(out.shape["t"], t)}):
            block = Block(tile["u"].size, tile["t"].size, 1, min(out.shape["v"], full_width(out)))
            _launch(out[tile], None, x[tile], w, block, chunk, add=True)


def _cast(view: View, axes: str, channels: str = "mK") -> View:
    """Give five axes the kernel's roles. Channels with a capital letter are looped over outside."""
    return view.rename("ck" + axes, channels + "tkcvu")


def _launch(
    out: View,
    start: View | None,
    windows: View,
    w: View,
    block: Block,
    chunk: int,
    add: bool,
    finish: Function = identity,
) -> None:
    # Fold the windows (t) and their taps (k) back into the one axis of positions that they share.
    pitch = math.gcd(windows.strides["t"], windows.strides["k"]) or 1
    stride, dilation = windows.strides["t"] // pitch, windows.strides["k"] // pitch
    positions = (out.shape["t"] - 1) * stride + (w.shape["k"] - 1) * dilation + 1
    x = windows.at(t=0, k=0)
    x.shape["p"], x.strides["p"] = positions, pitch
    rest = 1 if add else w.shape["k"] % chunk  # for a gradient, that follows the image's size
    small = not add and w.shape["k"] == chunk and chunk * w.shape["c"] <= 9
    taps = Taps(
        stride,
        dilation,
        chunk,
        rest,
        unrolled=w.shape["c"] if small else 0,
        mixes=w.shape.get("m", 1) > 1,
    )
    run(_stencil, out, start, x, w, block=block, taps=taps, add=add, finish=finish)
