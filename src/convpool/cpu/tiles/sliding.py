"""From views with named axes to calls of the `stencil` kernel."""

import math
from typing import NamedTuple

from convpool.cpu.tiles.axes import even_share, fitting_width, full_width
from convpool.cpu.tiles.elementwise import Function, identity
from convpool.cpu.tiles.multiplying import whole_vectors
from convpool.cpu.tiles.prefetching import wishes
from convpool.cpu.tiles.stencil import Block, Taps, stencil
from convpool.simd import View, recorder, run, runs, tiles


class Roles(NamedTuple):
    """Which axis of a convolution plays each of the kernel's parts."""

    slide: str  # neighbouring outputs along it share their inputs
    tap: str  # the window's extent in that direction
    cross: str  # and in the other
    lanes: str
    side: str  # outputs that share nothing
    mix: str = ""  # input channels

    def cast(self, view: View) -> View:
        """Rename axes to the kernel's. The others get capitals, and become loops around it."""
        names = dict(zip(self, "tkcvum", strict=True))
        return view.rename(
            "".join(view.shape), "".join(names.get(a, a.upper()) for a in view.shape)
        )


def slide(
    out: View, windows: View, w: View, lanes: str, start: View | None, finish: Function
) -> None:
    """out = finish(start + Σ over c, i and j of windows × w), with g, k or w in the lanes.

    The sums have the type of `w`. Pixels of another are converted as they are loaded and stored.
    """
    # Sliding down the image lets the loops run along its rows, which the prefetcher follows.
    streams = lanes == "w" or (lanes == "g" and windows.buffer.is_argument and out.shape["h"] > 1)
    down = streams or out.shape["w"] < min(out.shape["h"], 4)
    if down:
        roles = Roles("h", "i", "j", lanes, side="g" if lanes == "w" else "w", mix="c")
    else:
        roles = Roles("w", "j", "i", lanes, side="h", mix="c")
    out, windows, w = map(roles.cast, (out, windows, w))

    few_registers = recorder().machine.registers < 32
    width = fitting_width(out.shape["v"], full_width(w))
    chunk = even_share(w.shape["k"], 7 if few_registers else 11)
    most_sums = min(15 - chunk, 12) if few_registers else 16
    # With little to reuse, it is better to read few rows, in whole cache lines.
    most_vectors = (3 if lanes == "w" else 2) if streams and chunk <= 3 else 1
    vectors = min(out.shape["v"] // width, most_vectors)
    t = even_share(out.shape["t"], min(most_sums // vectors, 8 if few_registers else 14))
    block = Block(1, t, vectors, width, t_outside=down and lanes == "g")
    _launch(out, start and roles.cast(start), windows, w, block, chunk, finish=finish)


def slide_over_gradient(sums: View, windows: View, dy: View, lanes: str) -> None:
    """sums += Σ over n, h and w of windows × dy. With w in the lanes, they stay apart along l.

    The weights are now the outputs, and the upstream gradient is the window.
    """
    if lanes == "w":
        roles, parts = Roles("i", "h", "w", "l", side="j"), whole_vectors(sums, windows, dy, "w")
    else:
        roles, parts = Roles("j", "w", "h", "g", side="i"), [(sums, windows, dy)]
    most_sums, chunk = (11, 4) if recorder().machine.registers < 32 else (25, 6)
    for part in parts:
        out, x, w = map(roles.cast, part)
        t = even_share(out.shape["t"], most_sums)
        u = even_share(out.shape["u"], most_sums // t)
        for tile in tiles({"u": runs(out.shape["u"], u), "t": runs(out.shape["t"], t)}):
            block = Block(tile["u"].size, tile["t"].size, 1, min(out.shape["v"], full_width(out)))
            _launch(out[tile], None, x[tile], w, block, chunk, add=True)


def _launch(
    out: View,
    start: View | None,
    windows: View,
    w: View,
    block: Block,
    chunk: int,
    add: bool = False,
    finish: Function = identity,
) -> None:
    x, stride, dilation = _unfolded(windows)
    is_small = not add and w.shape["k"] == chunk and chunk * w.shape["c"] <= 9
    taps = Taps(
        stride,
        dilation,
        chunk,
        rest=1 if add else w.shape["k"] % chunk,  # for a gradient, that follows the image's size
        unrolled=w.shape["c"] if is_small else 0,
        mixes=w.shape.get("m", 1) > 1,
    )
    run(stencil, out, start, x, w, wishes(), block=block, taps=taps, add=add, finish=finish)


def _unfolded(windows: View) -> tuple[View, int, int]:
    """The one axis of positions (p) that windows (t) and their taps (k) share, and their steps."""
    pitch = math.gcd(windows.strides["t"], windows.strides["k"]) or 1
    stride, dilation = windows.strides["t"] // pitch, windows.strides["k"] // pitch
    x = windows.at(t=0, k=0)
    x.shape["p"] = (windows.shape["t"] - 1) * stride + (windows.shape["k"] - 1) * dilation + 1
    x.strides["p"] = pitch
    return x, stride, dilation
