"""The gradient of max pooling, for when few cells get any: zero them all, then visit those few.

The vector kernel asks every cell whether a window chose it. This one asks every window which cell
it chose, one number at a time, and needs no transposing.
"""

import numpy as np

from convpool.cpu.pool.links import most_taps
from convpool.cpu.tiles.elementwise import fill
from convpool.cpu.tiles.tiling import Shrink, is_balanced, shrink
from convpool.geometry import Pooling
from convpool.simd import INT, Array, View, kernel, loop, recorder, run, runs, tiles, when


@kernel("aHWb ahwb ahwb aHwb h w")
def _scatter(
    dx: Array,
    dy: Array,
    choices: Array,
    row_choices: Array | None,  # the column that each row chose, if pooling went axis by axis
    tops: Array,
    lefts: Array,
    *,
    columns: int,
    dilations: tuple[int, int],
) -> None:
    _, height, width, _ = dx.shape
    with (
        loop(dy.shape[0]) as a,
        loop(dy.shape[1]) as h,
        loop(dy.shape[2]) as w,
        loop(dy.shape[3]) as b,
    ):
        code = choices[a, h, w, b].to(INT)
        i = code if row_choices else code // columns
        row = tops[h] + i * dilations[0]
        with when((row >= 0) & (row < height)):  # a window may have had no real cell to choose
            j = row_choices[a, row, w, b].to(INT) if row_choices else code - i * columns
            column = lefts[w] + j * dilations[1]
            with when((column >= 0) & (column < width)):
                dx[a, row, column, b] += dy[a, h, w, b]


def is_faster(pool: Pooling, channels_last: bool) -> bool:
    sparse = pool.height.size * pool.width.size >= 25 * pool.height.outputs * pool.width.outputs
    planes = pool.batch * (pool.channels // 16 if channels_last else pool.channels)
    return sparse and max(planes, pool.batch) >= recorder().workers


def scatter(pool: Pooling, dy: View, dx: View, choices: list[View], channels_last: bool) -> str:
    axes = {"h": pool.height, "w": pool.width}
    corners = [
        recorder().table(name, np.array([axis.window(o).start for o in range(axis.outputs)]))
        for name, axis in axes.items()
    ]
    dilations = tuple(axis.window(0).step for axis in axes.values())
    extent = {axis: dx.shape[axis] for axis in "nc"}
    most_planes = recorder().machine.l1_bytes // (dx.shape["h"] * dx.shape["w"] * dx.dtype.itemsize)

    def is_good(tile: dict[str, int]) -> bool:
        return tile["n"] * (1 if channels_last else tile["c"]) <= max(
            most_planes, 1
        ) and is_balanced(extent, tile)

    size = shrink(extent, [Shrink("n"), Shrink("c", multiple=16 if channels_last else 1)], is_good)
    for tile in tiles({axis: runs(extent[axis], size[axis]) for axis in "nc"}, parallel=True):
        fill(dx[tile])
        target, gradient, *chosen = (
            v[tile].rename("nc", "ab" if channels_last else "Aa") for v in (dx, dy, *choices)
        )
        row_choices = chosen[0].rename("h", "H") if len(chosen) == 2 else None
        operands = target.rename("hw", "HW"), gradient, chosen[-1], row_choices, *corners
        run(_scatter, *operands, columns=most_taps(pool.width), dilations=dilations)
    return f"{pool.mode} pooling's gradient, scattered to the chosen cells"
