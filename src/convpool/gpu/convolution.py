"""Convolutions that mix few channels, and their gradients.

There is no `tl.dot` here, so float32 is never cut down to TF32, and no atomic, so the same input
gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convpool.gpu.tiles import at, cell_under, channels_of, my_tile, output_over, pixels_of


class Groups(NamedTuple):
    SEVERAL: tl.constexpr
    READ: tl.constexpr  # channels in each group of the image that is read
    WRITTEN: tl.constexpr  # and of the one that is written
    TRANSPOSED: tl.constexpr  # whether those are the convolution's output and its input


@triton.jit
def window_sums(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    cells: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    groups: tl.tuple,
    tiling: tl.tuple,
) -> tl.tensor:
    """bias[k] + Σ over c, i and j of x[n, c, row(h, i), column(w, j)] × weight[k, c, i, j]"""
    n, k, h, w, exists = cells
    has_k = k < tiling.channels
    total = tl.zeros([tiling.CHANNELS, tiling.PIXELS], tiling.SUM)
    if bias is not None:
        total += tl.load(bias + k, has_k, other=0)
    if not groups.SEVERAL:
        # One load of a pixel then serves every channel of the tile.
        first, readable = 0, exists
    else:
        first, readable = k // groups.WRITTEN * groups.READ, exists & has_k
    for step in range(groups.READ * rows.TAPS):
        c, i = tl.cast(step, tiling.INDEX) // rows.TAPS, tl.cast(step, tiling.INDEX) % rows.TAPS
        row, has_row = _source(rows, h, i, groups)
        for across in range(columns.TAPS):
            j = tl.cast(across, tiling.INDEX)
            column, has_column = _source(columns, w, j, groups)
            pixel = tl.load(at(x, n, first + c, row, column), readable & has_row & has_column, 0)
            if groups.TRANSPOSED:
                factor = tl.load(at(weight, first + c, k % groups.WRITTEN, i, j), has_k, 0)
            else:
                factor = tl.load(at(weight, k, c, i, j), has_k, 0)
            total += pixel * factor
    return total


@triton.jit
def _source(window: tl.tuple, place: tl.tensor, tap: tl.tensor, groups: tl.tuple) -> tl.tuple:
    if groups.TRANSPOSED:
        return output_over(window, place, tap)
    else:
        return cell_under(window, place, tap)


@triton.jit
def convolve(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    y: tl.tuple,
    size: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    groups: tl.tuple,
    tiling: tl.tuple,
) -> None:
    """The forward pass or, transposed, the input gradient. `size` is that of y's planes."""
    cells = my_tile(tiling, size[0], size[1])
    total = window_sums(x, weight, bias, cells, rows, columns, groups, tiling)
    n, k, h, w, exists = cells
    tl.store(at(y, n, k, h, w), total, exists & (k < tiling.channels))


@triton.jit
def weight_sums(
    x: tl.tuple,
    dy: tl.tuple,
    sums: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    groups: tl.tuple,
    tiling: tl.tuple,
    TAPS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """sums[share, k, tap] = Σ over a share of the pixels of dy[k, pixel] × x[tap, pixel]

    A tap is one (c, i, j). One more, which meets a 1 at every pixel, gives the bias gradient.
    A program takes so many `TAPS` through a share, which is so many `TILES` of pixels.
    """
    taps: tl.constexpr = groups.READ * rows.TAPS * columns.TAPS
    tap_tiles: tl.constexpr = taps // TAPS + 1
    across = tl.cdiv(tiling.channels, tiling.CHANNELS)
    tap = tl.program_id(0).to(tiling.INDEX) % tap_tiles * TAPS + tl.arange(0, TAPS)[:, None, None]
    k = channels_of(tl.program_id(0) // tap_tiles % across, tiling)[None]
    share = tl.program_id(0) // tap_tiles // across
    c, i, j = tap // (rows.TAPS * columns.TAPS), tap // columns.TAPS % rows.TAPS, tap % columns.TAPS
    readable = tap < taps
    if groups.SEVERAL:
        c, readable = c + k // groups.WRITTEN * groups.READ, readable & (k < tiling.channels)

    total = tl.zeros([TAPS, tiling.CHANNELS, tiling.PIXELS], tiling.SUM)
    for turn in range(TILES):
        n, h, w, exists = pixels_of(share * TILES + turn, tiling, rows.outputs, columns.outputs)
        n, h, w, exists = n[None], h[None], w[None], exists[None]
        row, has_row = cell_under(rows, h, i)
        column, has_column = cell_under(columns, w, j)
        pixel = tl.load(at(x, n, c, row, column), readable & exists & has_row & has_column, 0)
        gradient = tl.load(at(dy, n, k, h, w), exists & (k < tiling.channels), 0)
        total += tl.where(tap == taps, 1, pixel) * gradient
    place = (share.to(tiling.INDEX) * tiling.channels + k) * (taps + 1) + tap
    tl.store(sums + place, tl.sum(total, 2, keep_dims=True), (tap <= taps) & (k < tiling.channels))


@triton.jit
def add_shares(
    sums: tl.tensor,
    dw: tl.tuple,
    db: tl.tensor,
    shares: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    groups: tl.tuple,
    tiling: tl.tuple,
) -> None:
    """Finish `weight_sums`. Here a tile is [weights, shares]."""
    taps: tl.constexpr = groups.READ * rows.TAPS * columns.TAPS
    place = channels_of(tl.program_id(0), tiling)
    share, exists = tl.arange(0, tiling.PIXELS)[None, :].to(tiling.INDEX), place < tiling.channels
    terms = tl.load(sums + share * tiling.channels + place, exists & (share < shares), 0)
    total = tl.sum(terms, 1, keep_dims=True)
    k, tap = place // (taps + 1), place % (taps + 1)
    c, i, j = tap // (rows.TAPS * columns.TAPS), tap // columns.TAPS % rows.TAPS, tap % columns.TAPS
    tl.store(at(dw, k, c, i, j), total, exists & (tap < taps))
    if db is not None:
        tl.store(db + k, total, exists & (tap == taps))
