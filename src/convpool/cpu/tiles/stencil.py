"""The micro-kernel of every convolution that mixes few channels: depthwise layers and filters.

    out[u, t] = Σ over k and c of  x[u, t × stride + k × dilation, c] × w[k, c]

With no other channel to share a loaded value with, the only reuse is between neighbouring
windows. So a block of outputs along t stays in registers, and each input along that axis is loaded
once and added to every window that covers it. The weight gradient is the same sum, with the
weights as outputs and the upstream gradient as the kernel.

    t  outputs that share inputs     k  taps along t      p  the inputs' positions along t
    u  outputs that share nothing    c  taps across t     m  input channels      v  lanes

`sliding` says which of a convolution's axes plays each part.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from convpool.cpu.tiles.elementwise import Function, side_by_side
from convpool.cpu.tiles.prefetching import fetch_some
from convpool.simd import Array, Lanes, Number, Value, Variable, constant, cover, kernel, loop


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


@kernel("utv utv upcvm ukcvm WX", fixed="vWX")
def stencil(
    out: Array,
    start: Array | None,
    x: Array,
    w: Array,
    wishes: Array | None,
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
            fetch_some(wishes)
            _add_window(sums, inputs, weights, block, taps)

        outputs = out.from_(u0, t0, v0)
        for u, t, v in cells if add else ():
            sums[u, t, v].value += outputs[u, t, lanes[v]]
        results = side_by_side(finish, [sums[cell].value for cell in cells])
        for (u, t, v), result in zip(cells, results, strict=True):
            outputs[u, t, lanes[v]] = result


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
